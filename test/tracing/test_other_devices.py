"""Devices with no kernel of ours, and with no complex dtype or float64."""

import pytest
import torch
from common import assert_close, random_polar
from torch import view_as_real
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_polar as tp
from torch_polar.tensors import PlanarTensor

TWINS = DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd


class RealOnly(TorchDispatchMode):
    """The CPU as such a device. Meta tensors, and numbers in 0-d tensors, are not on it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, PlanarTensor) for kind in types):
            return NotImplemented
        if op.namespace == "torch_polar":
            keys = [key for key in TWINS if op.has_kernel_for_dispatch_key(key)]
            with self:
                return op._op_dk(keys[0], *args)
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        for t in tensors:
            is_number = t.dtype != torch.complex64 and t.dim() == 0
            if (t.is_complex() or t.dtype == torch.float64) and not (is_number or t.is_meta):
                raise RuntimeError(f"{op}: this device has no {t.dtype}")
        return result


INDEX = torch.tensor([2, 0, 2])


def updated(z, w, r):
    y = z * w
    y += w
    y -= r
    return y.mul_(z)


# Between them they use every rule for such devices. z and w are polar, r is real.
PROGRAMS = {
    "polar": lambda z, w, r: -((z * w.conj() / z.roll(1, 0) * r * 2j).sqrt().rsqrt() ** 0.3),
    "constructors": lambda z, w, r: tp.cis(r) * tp.exp(z) * tp.exp(r) * tp.to_polar(r) * z.sgn(),
    "readers": lambda z, w, r: z.abs() * w.angle() + z.norm(),
    "parts": lambda z, w, r: z.real * w.conj().imag + view_as_real(z * w).flatten(1)[:, 3:7],
    "add": lambda z, w, r: (z + w - r + 1j) * (2 - z) * torch.add(z, w, alpha=1 - 2j) * (r - w),
    "sum": lambda z, w, r: z.sum() * w.sum(0) * z.mean() * w.mean(1, keepdim=True) * z.cumsum(0),
    "matmul": lambda z, w, r: (z @ w.mH) * (z @ w[0]) * (z[0] @ w[1]) * z[0].vdot(w[2]),
    "batched": lambda z, w, r: torch.einsum("bij,bjk->bik", z.view(2, 2, 4), w.view(2, 4, 2)),
    "linear": lambda z, w, r: torch.nn.functional.linear(z, w, z[0]).log(),
    "indexing": lambda z, w, r: (
        z[INDEX] * w.index_select(0, INDEX.to(r.device)) * z[1:] * w.diagonal()
    ),
    "gather": lambda z, w, r: torch.cat((z.gather(1, INDEX[None].to(r.device)), w[:1]), 1),
    "factories": lambda z, w, r: z * torch.ones_like(w) + w.new_zeros(4) + z.new_full((4,), -2j),
    "in place": updated,
}


def value_and_gradients(program, polar, leaves):
    result = program(polar(*leaves[:2]), polar(*leaves[2:4]), leaves[4])
    loss = (result - 0.5).abs().square().sum()
    return result, *torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    leaves = [(torch.rand(4, 4) + 0.5).requires_grad_() for _ in range(5)]
    with RealOnly():
        found = value_and_gradients(PROGRAMS[name], tp.polar, leaves)
    expected = value_and_gradients(PROGRAMS[name], torch.polar, leaves)
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, rtol=1e-4, atol=1e-5 * (1 + b.abs().max().item()))


def test_the_device_refuses_what_it_lacks():
    with RealOnly():
        for dtype in (torch.complex64, torch.float64):
            with pytest.raises(RuntimeError, match="this device has no"):
                torch.ones(3, dtype=dtype)
        with pytest.raises(RuntimeError, match="this device has no"):
            torch.fft.fft(tp.cis(torch.ones(4)))


def test_products_and_items():
    z = random_polar(3, 5)
    with RealOnly():
        found = z.prod(0), z.cumprod(1), z[1, 2].item(), 2**z * z**1j
    assert_close(found[0], z.prod(0))
    assert_close(found[1], z.cumprod(1))
    assert_close(found[3], 2**z * z**1j)
    assert found[2] == pytest.approx(z[1, 2].item())


def train_circuit(polar, qubits=3, layers=3, steps=60):
    """Rotations and a ring of controlled-Z gates, which learn to make a GHZ state."""
    torch.manual_seed(0)
    angles = torch.randn(layers, qubits, 2, requires_grad=True)
    optimiser = torch.optim.Adam([angles], lr=0.1)
    bits = (torch.arange(2**qubits)[:, None] >> torch.arange(qubits)) & 1
    entangler = 1.0 - 2 * ((bits * bits.roll(1, 1))[:, 1:].sum(1) % 2)
    start, sides = torch.eye(2**qubits)[0], torch.tensor([[-0.5], [0.5]])
    losses = []
    for _ in range(steps):
        state = polar(start, torch.zeros_like(start))
        for layer in angles:
            for qubit, (y, z) in enumerate(layer):
                c, s = (y / 2).cos(), (y / 2).sin()
                rotation = torch.stack((c, -s, s, c)).view(2, 2)
                gate = polar(torch.ones(2, 1), sides * z) * rotation
                state = (gate @ state.view(2**qubit, 2, -1)).reshape(-1)
            state = state * entangler
        loss = 1 - (state[0] + state[-1]).abs().square() / 2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_a_quantum_circuit_trains():
    with RealOnly():
        found = train_circuit(tp.polar, steps=25)
    assert found == pytest.approx(train_circuit(torch.polar, steps=25), abs=1e-3)
    assert found[-1] < 0.1 * found[0]


def test_a_polar_parameter_takes_gradient_steps():
    z = random_polar(5)
    ours, plain = (torch.nn.Parameter(value) for value in (z.clone(), tp.cart(z)))

    def descend(p):
        for _ in range(2):
            (p * p - 1).abs().sum().backward()
        torch.optim.SGD([p], lr=0.01).step()

    with RealOnly():
        descend(ours)
    descend(plain)
    assert_close(ours, plain)


@pytest.mark.parametrize("name", PROGRAMS)
def test_meta(name):
    leaves = [torch.rand(4, 4, device="meta", requires_grad=True)] * 5
    found = value_and_gradients(PROGRAMS[name], tp.polar, leaves)
    expected = value_and_gradients(
        PROGRAMS[name], tp.polar, [torch.rand(4, 4).requires_grad_()] * 5
    )
    for a, b in zip(found, expected, strict=True):
        assert (type(a), a.shape, a.dtype, a.is_meta) == (type(b), b.shape, b.dtype, True)
