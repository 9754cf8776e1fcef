"""The sizes and layouts at which csrc/cuda/ changes course. They hold on any device."""

import pytest
import torch
from common import assert_same_bits, emulated, launches

import torch_polar as tp
from torch_polar.primitives import native, pointwise, products

pytestmark = pytest.mark.skipif(not native, reason="only native kernels promise the same bits")
every_real = pytest.mark.parametrize("real", [torch.float16, torch.float32, torch.float64], ids=str)


def planes(shape, real, device):
    return torch.rand(shape).add(0.5).to(device, real), torch.rand(shape).to(device, real)


def spread(tensor):
    """The same values at every other place, which rules packs out."""
    return torch.stack((tensor, tensor), -1)[..., 0]


LAYOUTS = {
    "whole packs": lambda x: x[:64],
    "ragged end": lambda x: x[: 2**16 + 3],
    "misaligned": lambda x: x[1:65],
    "aligned rows": lambda x: x[:640].view(10, 64)[:, :32],
    "misaligned rows": lambda x: x[:650].view(10, 65)[:, :32],
    "ragged rows": lambda x: x[:640].view(10, 64)[:, :31],
    "columns": lambda x: x[:640].view(16, 40).t(),
}
BROADCASTS = {
    "none": lambda x: x,
    "innermost": lambda x: x[..., :1],
    "outermost": lambda x: x[:1],
    "CPU scalar": lambda x: x.flatten()[0].cpu(),
}


@every_real
@pytest.mark.parametrize("broadcast", BROADCASTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packs_give_the_bits_of_single_elements(layout, broadcast, real, device):
    lay, shrink = LAYOUTS[layout], BROADCASTS[broadcast]
    magnitude, phase = map(lay, planes(2**17, real, device))
    plain = lay(torch.randn(2**17, dtype=torch.complex64).to(device, real.to_complex()))
    for tensors in (
        (magnitude, phase, shrink(plain).conj()),
        (shrink(magnitude), shrink(phase)._neg_view(), plain),
    ):
        dense = torch.broadcast_tensors(*(t.to(device) for t in tensors))
        assert_same_bits(
            pointwise.mul_plain.op(*tensors, real),
            pointwise.mul_plain.op(*map(spread, dense), real),
        )


def test_offsets_beyond_32_bits(device):
    memory = torch.empty(2**30 + 2**20, device=device)  # Of which a few pages are touched.
    far_apart = memory.as_strided((2, 3, 24), (24, 2**29 + 8, 1))
    magnitude, phase = planes(far_apart.shape, torch.float32, device)
    far_apart.copy_(magnitude)
    assert_same_bits(
        pointwise.cart.op(far_apart, phase, torch.float32),
        pointwise.cart.op(magnitude, phase, torch.float32),
    )
    for op in (products.prod, products.cumprod):
        for dim in range(3):
            torch.testing.assert_close(
                op(far_apart, phase, dim, torch.float32), op(magnitude, phase, dim, torch.float32)
            )


@pytest.mark.parametrize("op", [products.prod, products.cumprod], ids=["prod", "cumprod"])
@pytest.mark.parametrize(
    "shape",
    [(0, 3), (1, 1), (16, 17), (257, 3), (4099, 2), (70_001,), (3, 33, 5), (20_000, 35)],
    ids=str,
)
def test_products_over_several_passes(op, shape, device):
    """Phases in 64ths add exactly, so a factor that is lost or taken twice shows in any length."""
    logarithm = 1e-3 * torch.randn(shape, dtype=torch.float64, device=device)
    steps = torch.randint(1, 64, shape, dtype=torch.float64, device=device)
    for dim in range(len(shape)):
        for lay in (
            torch.clone,
            spread,
            lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        ):
            magnitude, phase = op(lay(logarithm.exp()), lay(steps / 64), dim, torch.float64)
            log_total, total = (
                x.sum(dim, keepdim=True) if op is products.prod else x.cumsum(dim)
                for x in (logarithm, steps)
            )
            torch.testing.assert_close(magnitude, log_total.exp(), rtol=1e-11, atol=0)
            assert torch.equal(64 * phase % 128, total % 128)
            assert (phase.abs() <= 1).all()


@emulated
@pytest.mark.parametrize("layout", ["whole packs", "misaligned", "columns"])
def test_a_product_in_place_is_one_launch(layout):
    z, w = (tuple(map(LAYOUTS[layout], planes(640, torch.float32, "cpu"))) for _ in range(2))
    inputs = *z, w[0], w[1]._neg_view()
    expected = pointwise.mul.op(*inputs, torch.float32)
    into = torch.ops.torch_polar.pointwise_into
    assert launches(lambda: into("mul", z, inputs, torch.float32)) == 1
    assert_same_bits(torch.stack(z), torch.stack(expected))


def test_the_short_path_writes_in_place_on_a_device_with_kernels():
    if native.enable_short_path.__name__ == "<lambda>":
        pytest.skip("the emulation turns the short path off")
    z, w = (tp.cis(torch.ones(4, device="meta")) for _ in range(2))
    calls = []
    with torch.library._scoped_library("torch_polar", "IMPL") as library:
        library.impl("pointwise_into", lambda *arguments: calls.append(arguments), "Meta")
        z *= w.conj()
        z /= 2
    assert [name for name, *_ in calls] == ["mul", "div_real"] and z._version == 2
    _, outputs, inputs, _ = calls[0]
    assert outputs[0] is z._magnitude and outputs[1] is z._phase and inputs[3].is_neg()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_wide_ops_round_once_in_single_precision(scale, device):
    magnitude, phase = planes(5000, torch.float32, device)
    z = scale * magnitude, 2 * phase - 1
    before = pointwise.cart.op(*z, torch.float32)
    after = before * (1 + 1e-4 * torch.randn_like(before))
    convert = pointwise.convert_changes.op
    found, exact = (convert(*z, before, after, t) for t in (torch.float, torch.double))
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours != theirs.float()).sum() <= 2
        torch.testing.assert_close(ours.double(), theirs, rtol=1.01 * 2**-24, atol=1e-12)
