"""The documented error bounds, from plain inputs to a plain result, against a wider reference."""

import mpmath
import numpy as np
import pytest
import torch
from common import eps

import torch_polar as tp
from torch_polar import cart, to_polar

N = 20_011
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for excluded samples.


@pytest.fixture(params=[torch.complex32, torch.complex64, torch.complex128], ids=str)
def dtype(request):
    if request.param == torch.complex128 and np.finfo(np.longdouble).eps > 1e-18:
        pytest.skip("the reference needs a long double")
    return request.param


def wide(x):
    x = cart(x).cpu()
    return (
        x.cdouble().numpy().astype(np.clongdouble)
        if x.is_complex()
        else x.double().numpy().astype(np.longdouble)
    )


def sample(dtype, device, spread=0.45, n=N):
    """Moduli over that share of the exponent range; angles everywhere, and close to each axis."""
    log_modulus = (
        (2 * torch.rand(n, dtype=torch.float64) - 1) * spread * np.log(torch.finfo(dtype).max)
    )
    angle = (2 * torch.rand(n, dtype=torch.float64) - 1) * np.pi
    near_axis = (angle * 4 / np.pi).round() * np.pi / 4 + torch.randn(n) * 10 ** (
        -9 * torch.rand(n)
    )
    angle = torch.where(torch.rand(n) < 0.3, near_axis, angle)
    return torch.polar(log_modulus.exp(), angle).to(device, dtype)


def real_sample(dtype, device, spread=0.45):
    return sample(torch.complex128, device, spread * np.log(torch.finfo(dtype).max) / 709).real.to(
        dtype.to_real()
    )


def check(actual, expected, dtype, bound=8, scale=None):
    assert actual.dtype in (dtype, dtype.to_real())
    info = torch.finfo(dtype)
    normal = (np.abs(expected) > info.tiny) & (np.abs(expected) < info.max / 2)
    assert normal.mean() > 0.5
    scale = np.abs(expected) if scale is None else scale
    error = np.abs(wide(actual) - expected) / (scale * eps(dtype) * bound)
    assert error[normal].max() <= 1


def test_round_trip(dtype, device):
    z = sample(dtype, device, 0.98)
    check(to_polar(z), wide(z), dtype)
    check(to_polar(z).abs(), np.abs(wide(z)), dtype)
    check(to_polar(z).angle(), np.angle(wide(z)), dtype, scale=1)
    check(to_polar(z).real, wide(z).real, dtype, scale=np.abs(wide(z)))
    check(to_polar(z).imag, wide(z).imag, dtype, scale=np.abs(wide(z)))


@pytest.mark.parametrize("spread", [0.02, 0.06, 0.25, 0.98])
def test_polar_at_any_angle(dtype, device, spread):
    r, t = real_sample(dtype, device), real_sample(dtype, device, spread)
    check(tp.polar(r, t), wide(r) * np.exp(1j * wide(t)), dtype)
    check(tp.cis(t), np.exp(1j * wide(t)), dtype)
    assert (tp.cis(t).abs() == 1).all()


@pytest.mark.parametrize("real", [torch.float32, torch.float64])
def test_polar_near_the_cut_lands_on_the_right_side(real, device):
    odd = 2 * torch.randint(-(10**7), 10**7, (200,)) + 1
    t = (torch.cat((odd, torch.arange(-99, 100, 2))).double() * np.pi).to(real)
    with mpmath.workdps(50):
        below = torch.tensor([mpmath.sin(x) < 0 for x in t.tolist()])
    assert torch.equal(tp.cis(t.to(device)).angle().signbit().cpu(), below)


@pytest.mark.parametrize("op", ["mul", "div"])
@pytest.mark.parametrize(
    "kinds", ["polar polar", "polar plain", "plain polar", "polar real", "real polar"]
)
def test_mul_and_div(op, kinds, dtype, device):
    kinds = kinds.split()
    plain = [(real_sample if kind == "real" else sample)(dtype, device) for kind in kinds]
    ours = [to_polar(x) if kind == "polar" else x for x, kind in zip(plain, kinds, strict=True)]
    reference = {"mul": np.multiply, "div": np.divide}[op]
    check(getattr(torch, op)(*ours), reference(*map(wide, plain)), dtype)


UNARY = {
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "sgn": lambda z: z / np.abs(z),
}


@pytest.mark.parametrize("op", UNARY)
def test_unary(op, dtype, device):
    z = sample(dtype, device, 0.85)
    check(getattr(to_polar(z), op)(), UNARY[op](wide(z)), dtype)


def test_exp(dtype, device):
    z = sample(dtype, device, 1.5 / np.log(torch.finfo(dtype).max)) * 2
    check(to_polar(z).exp(), np.exp(wide(z)), dtype, 8 * (1 + np.abs(wide(z))))
    check(tp.exp(z), np.exp(wide(z)), dtype)
    z = torch.complex(
        torch.ones(N, dtype=dtype.to_real(), device=device), real_sample(dtype, device, 0.9)
    )
    check(tp.exp(z), np.exp(wide(z)), dtype)


def test_log(dtype, device):
    z = sample(dtype, device, 0.85)
    expected = np.log(wide(z))
    check(to_polar(z).log(), expected, dtype, scale=1 + np.abs(expected))


@pytest.mark.parametrize("real", [torch.float32, torch.float64], ids=str)
def test_exp_and_log_of_reals_from_underflow_to_overflow(real, device):
    """Subnormal numbers too, whose error is that of their spacing."""
    info = torch.finfo(real)
    least, reach = info.tiny * info.eps, 1.3 * np.log(info.max)
    x = torch.cat((torch.linspace(-reach, reach, N), torch.randn(N), 1e-3 * torch.randn(N)))
    x = torch.cat((x, torch.tensor([-1e30, 1e30]))).to(device, real)
    modulus = tp.exp(torch.complex(x, torch.zeros_like(x))).abs()
    actual, expected = wide(modulus), np.exp(wide(x))
    fits = expected <= info.max
    assert np.isposinf(actual[~fits]).all()
    assert (np.abs(actual - expected) <= 2 * info.eps * expected + least)[fits].all()

    modulus = modulus[(modulus > 0) & modulus.isfinite()]
    actual, expected = wide(tp.polar(modulus, 0.0).log().real), np.log(wide(modulus))
    assert (np.abs(actual - expected) <= 2 * info.eps * np.abs(expected)).all()


@pytest.mark.parametrize("spread", [0.02, 0.06, 0.18, 0.98])
def test_gradient_of_polar_at_any_angle(dtype, device, spread):
    r, t = (real_sample(dtype, device, s).requires_grad_() for s in (0.1, spread))
    grad = sample(dtype, device, 0.1)
    by_radius, by_angle = torch.autograd.grad(tp.polar(r, t), (r, t), grad)
    r, turned = wide(r.detach()), wide(grad) * np.exp(-1j * wide(t.detach()))
    check(by_radius, turned.real, dtype, scale=np.abs(turned))
    check(by_angle, r * turned.imag, dtype, scale=np.abs(r * turned))


def check_pow(actual, z, w, dtype):
    check(actual, np.exp(w * np.log(z)), dtype, 8 * (1 + np.abs(w) * (1 + np.abs(np.log(z)))))


@pytest.mark.parametrize("w", [0, 1, 2, 3, 4, -1, -2, 0.5, 0.3, -2.5, 1j, 0.7 - 0.2j, 2 + 0j])
def test_pow_of_a_number(w, dtype, device):
    z = sample(dtype, device, 0.2)
    check_pow(to_polar(z) ** w, wide(z), w, dtype)


@pytest.mark.parametrize("kind", ["real", "integer", "plain", "polar"])
def test_pow_of_a_tensor(kind, dtype, device):
    z, w = sample(dtype, device, 0.1), torch.randn(N, dtype=torch.complex128).to(device, dtype)
    w = {"real": w.real, "integer": (2 * w.real).long()}.get(kind, w)
    check_pow(to_polar(z) ** (to_polar(w) if kind == "polar" else w), wide(z), wide(w), dtype)


@pytest.mark.parametrize("base", [2, 0.3, -1.5, 1 + 2j])
def test_number_as_base(base, dtype, device):
    w = torch.randn(N, dtype=torch.complex128).to(device, dtype)
    check_pow(torch.pow(base, to_polar(w)), np.clongdouble(base), wide(w), dtype)


@pytest.mark.parametrize(
    "shape, dim",
    [((300,), 0), ((70, 33), 0), ((70, 33), 1), ((9, 5, 3), 1), ((1100, 3), 0), ((3, 1029), 1)]
    + [((203, length), 1) for length in (1, 2, 3, 4, 5, 8, 9)],
)
def test_products(shape, dim, dtype, device):
    z = torch.polar(1 + 0.1 * torch.randn(shape).double(), 3 * torch.randn(shape).double()).to(
        device, dtype
    )
    factors = np.cumsum(np.ones(shape), dim)
    check(to_polar(z).cumprod(dim), np.cumprod(wide(z), dim), dtype, 8 * factors)
    check(
        to_polar(z).prod(dim, keepdim=True),
        np.prod(wide(z), dim, keepdims=True),
        dtype,
        8 * shape[dim],
    )


def test_a_long_product_of_phasors_keeps_its_modulus(device):
    t = torch.rand(100_000, device=device)
    assert (tp.cis(t).cumprod(0).abs() == 1).all()
    assert tp.cis(t).prod().abs() == 1
    # Far below the bound of 8 eps a factor.
    error = abs(tp.cis(t).prod().item() - np.exp(1j * t.double().sum().item()))
    assert error < 1e-4


@pytest.mark.parametrize("lines", [1, 40])
@pytest.mark.parametrize("real", [torch.float32, torch.float64])
def test_products_come_back_from_far_out_of_range(real, lines, device):
    huge = 2.0 ** (100 if real == torch.float32 else 1000)
    r = torch.tensor(
        [huge] * 50 + [1 / huge] * 100 + [huge] * 50 + [3.0], dtype=real, device=device
    )
    z = tp.polar(r[:, None].expand(-1, lines), 0.0)
    assert (z.prod(0).abs() == 3).all()
    expected = {
        0: huge,
        1: torch.inf,
        97: torch.inf,
        98: huge,
        99: 1,
        100: 1 / huge,
        101: 0,
        199: 1,
        200: 3,
    }
    assert z.cumprod(0).abs()[list(expected), -1].tolist() == list(expected.values())
