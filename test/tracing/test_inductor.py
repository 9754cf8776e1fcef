"""What only the code generator can get wrong. Each test compiles C++, so there are few."""

import math

import pytest
import torch
from common import assert_close, random_polar
from torch._inductor.utils import run_and_get_code, run_fw_bw_and_get_code

import torch_polar as tp


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def chain(a, b, c):
    return a * b * c.conj() * a * b


def test_a_chain_becomes_one_real_kernel():
    values = [random_polar(5, 37) for _ in range(3)]
    found, (code,) = run_and_get_code(torch.compile(chain, fullgraph=True), *values)
    assert isinstance(found, tp.PolarTensor)
    assert_close(found, chain(*values))
    assert "complex" not in code and "torch.ops.torch_polar" not in code.split("def call")[1]
    assert code.count("async_compile.cpp_pybinding") == 1


def test_complex_ops_stay_whole_and_conjugates_are_not_stored():
    def program(a, b, x):
        return (x * a + x / b.conj()).abs()

    a, b = (random_polar(5, 37, requires_grad=k == 0) for k in range(2))
    x = torch.randn(5, 37, dtype=torch.complex64)
    found, codes = run_fw_bw_and_get_code(lambda: torch.compile(program, fullgraph=True)(a, b, x))
    code = "".join(codes)
    assert "plain_div_conj" in code and "cpp_fused" not in code
    assert [code.count(f"= torch.ops.aten.{name}.") for name in ("add", "abs", "sgn")] == [1, 1, 1]
    assert_close(found, program(a, b, x))
    assert_close(a.grad, torch.autograd.grad(program(a, b, x).sum(), a)[0])


def test_gradients_of_plain_operands_take_one_pass_each():
    def program(z, x, y, r):
        return (z * x * y / r).T.abs()

    values = [random_polar(5, 1), *(torch.randn(n, 5, dtype=torch.complex64).T for n in (1, 37))]
    values.append(torch.rand(37) + 1)
    leaves = [x.requires_grad_() for x in values[:3]]
    found, (_, code) = run_fw_bw_and_get_code(lambda: torch.compile(program)(*values))
    assert all(f"plain_{name}" in code for name in ("mul_plain", "mul_real", "div_real"))
    assert "= torch.ops.aten.clone" not in code
    expected = torch.autograd.grad(program(*values), leaves, torch.ones_like(found))
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert_close(leaf.grad, gradient)


def test_a_conjugate_outlives_a_write_to_its_tensor():
    def program(x, z):
        conjugate = z.conj_physical()
        z.mul_(2j)
        return x * conjugate.conj()

    z, x = random_polar(8), torch.randn(8, dtype=torch.complex64, requires_grad=True)
    expected = tp.cart(z).conj()
    torch.compile(program, fullgraph=True)(x, z).real.sum().backward()
    assert_close(x.grad, expected)


def training_step(p, radius, angle, view):
    z = tp.polar(radius, angle) * p.conj()
    z[1:] /= p
    y = tp.to_polar(torch.fft.fft(z + 1j)).sqrt() ** 0.7 * z.cumprod(0)
    return y, y.abs() * view + z.angle(), y.conj().imag, torch.view_as_real(z.T)


def test_forward_and_backward_with_dynamic_shapes():
    compiled = torch.compile(training_step, fullgraph=True, dynamic=True)
    for rows, columns, stance in ((3, 20, "default"), (5, 37, "fail_on_recompile")):
        leaves = [random_polar(columns), torch.rand(rows, columns) + 0.5]
        leaves += [1e6 * torch.randn(rows, columns), random_polar(rows, columns)]
        leaves = [leaf.requires_grad_() for leaf in leaves]
        with torch.compiler.set_stance(stance):
            found, expected = (f(*leaves[:3], leaves[3].real) for f in (compiled, training_step))
        grads = [torch.randn(y.shape, dtype=y.dtype) for y in expected]
        found, expected = ((*y, *torch.autograd.grad(y, leaves, grads)) for y in (found, expected))
        for a, b in zip(found, expected, strict=True):
            assert type(a) is type(b)
            assert_close(a, b, rtol=1e-3, atol=1e-4)


def test_fused_twins_give_eagers_special_values():
    def program(a, b, r):
        polar = a * b, a / b, a * r, r / a, a / r, -a, a.sqrt(), a.rsqrt(), a.sgn(), 1 / a.conj()
        return *polar, a.abs(), a.angle(), tp.to_polar(r)

    magnitudes = torch.tensor([0, 1e-40, 1e-30, 1, 3e38, math.inf, math.nan])
    angles = torch.tensor([0, -0.0, 1, math.pi / 2, math.pi, -math.pi, -2])
    a = tp.polar(magnitudes[:, None], angles).reshape(-1, 1)
    values = a, a.T.clone(), torch.cat((magnitudes, -magnitudes)).view(-1, 1, 1)
    found = torch.compile(program, fullgraph=True)(*values)
    for x, y in zip(found, program(*values), strict=True):
        assert_close(x, y, rtol=1e-6, atol=0, equal_nan=True)


def test_optimiser_step():
    z = random_polar(3, 4)
    parameters = [torch.nn.Parameter(value) for value in (z, tp.cart(z))]
    ours, plain = (torch.optim.Adam([p], lr=0.1) for p in parameters)
    step = torch.compile(lambda: ours.step())
    for _ in range(3):
        parameters[0].grad = parameters[1].grad = torch.randn(3, 4, dtype=torch.complex64)
        step()
        plain.step()
    assert_close(*parameters)


def test_a_warm_cache_tells_inputs_apart():
    """Compiles twice over, so that the second round loads what the first one saved."""
    hits = torch._dynamo.utils.counters["aot_autograd"]
    z = random_polar(6, 6, requires_grad=True)
    for _ in range(2):
        before = hits["autograd_cache_hit"]
        for view in (z, z.conj(), z.real, z.imag):
            torch.compiler.reset()
            found, expected = (f(view) for f in (torch.compile(thrice, fullgraph=True), thrice))
            assert_close(found, expected)
            grad = torch.randn(6, 6, dtype=found.dtype)
            assert_close(*(torch.autograd.grad(y, z, grad)[0] for y in (found, expected)))
    assert hits["autograd_cache_hit"] - before == 4


def thrice(z):
    return z * 3
