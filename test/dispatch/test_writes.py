"""In-place and out= ops: what they keep, what they refuse, and what autograd makes of them."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_same_bits, bits, eps, pair, random_polar

import torch_polar as tp

pytestmark = pytest.mark.usefixtures("route")


def named(**functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


@named(
    add=lambda z: z.add_(0),
    mul=lambda z: z.mul_(1),
    mul_plain=lambda z: z.mul_(torch.ones_like(z)),
    div=lambda z: z.div_(1 + 0j),
    real=lambda z: z.real.mul_(1),
    conj_imag=lambda z: z.conj().imag.add_(0),
    parts=lambda z: torch.view_as_real(z).clamp_(-100, 100),
    copy=lambda z: z.copy_(tp.cart(z)),
    copy_conj=lambda z: z.conj().copy_(tp.cart(z).conj()),
    copy_part=lambda z: z.real.copy_(z.real.clone()),
    assign_part=lambda z: setattr(z, "imag", z.imag.clone()),
    assign_rows=lambda z: z.__setitem__([1, 3], tp.cart(z)[[1, 3]]),
    lerp=lambda z: z.lerp_(torch.zeros_like(z), 0),
    out=lambda z: torch.add(z, 0, out=z),
    foreach=lambda z: torch._foreach_add_([z], 0),
)
def test_a_write_of_the_same_values_keeps_the_bits(function, dtype, device):
    z = random_polar(50, 20, dtype=dtype, device=device)
    before = z.clone()
    function(z)
    assert_same_bits(z, before)


@named(
    index_add=lambda z, i: z.index_add_(0, i, torch.ones_like(z[i])),
    accumulate=lambda z, i: z.index_put_((i,), torch.ones_like(z[i]), accumulate=True),
    scatter=lambda z, i: z.scatter_(0, i, torch.ones_like(z[i])),
    index_copy=lambda z, i: z.index_copy_(0, i, torch.ones_like(z[i])),
    index_fill=lambda z, i: z.index_fill_(0, i, 2j),
    real=lambda z, i: z.real.__setitem__(i, 5),
    parts=lambda z, i: torch.view_as_real(z).view(-1).__setitem__(2 * i + 1, 5),
)
def test_elements_that_are_not_written_keep_their_bits(function, device):
    z = random_polar(200, device=device)
    before, written = bits(z), torch.tensor([3, 77], device=device)
    function(z, written)
    assert (bits(z) != before).any(-1).nonzero().flatten().tolist() == [3, 77]


@named(
    add=lambda z, step: z.add_(step),
    parts=lambda z, step: torch.view_as_real(z).add_(torch.view_as_real(step)),
    data=lambda z, step: setattr(z, "data", z.data + step),
    copy=lambda z, step: z.copy_(z + step),
    indexed=lambda z, step: z.__setitem__(torch.arange(64), z + step),
    part_then_whole=lambda z, step: (
        setattr(z, "real", z.real + step.real),
        z.add_(1j * step.imag),
    ),
    part_then_copy=lambda z, step: (z.real.add_(step.real), z.copy_(z + 1j * step.imag)),
    one_part=lambda z, step: (setattr(z, "real", z.real + step.real), z.imag.add_(step.imag)),
)
def test_small_updates_do_not_drift(function):
    """Unbiased rounding grows as the square root of the steps, and a bias as their number."""
    steps = 1600
    z = tp.cis(torch.linspace(-3, 3, 64))
    exact = tp.cart(z).cdouble()
    for step in 1e-5 * torch.randn(steps, 64, dtype=torch.complex64):
        function(z, step)
        exact += step
    assert_close(z.cdouble(), exact, rtol=0, atol=4 * steps**0.5 * eps(torch.float32))


each_way_to_step = named(
    add=lambda z, step: z.add_(step),
    sub=lambda z, step: z.sub_(-step),
    copy=lambda z, step: z.copy_(z + step),
)


@each_way_to_step
@pytest.mark.parametrize("size", [1e-5, 1e-3])
def test_steps_to_and_fro_do_not_drift(size, function, dtype, device):
    """A parameter that stays near one value meets the same rounding errors again and again."""
    steps = 400
    z = tp.polar(1.5, torch.linspace(-3, 3, 512, dtype=dtype.to_real(), device=device))
    start = tp.cart(z)
    for step in size * torch.randn(steps, 512, dtype=dtype, device=device):
        function(function(z, step), -step)
    assert_close(z, start, rtol=0, atol=steps**0.5 * eps(dtype))


@each_way_to_step
@pytest.mark.parametrize("scale", ["subnormal", "small", "one", "large"])
def test_a_step_of_any_length_arrives(scale, function, dtype, device):
    """Most of the points lie close to an axis, and the steps often cross it."""
    real, n = dtype.to_real(), 20_000
    info = torch.finfo(real)
    scale = {"subnormal": info.tiny * info.eps * 64, "small": info.tiny * 8, "one": 1}.get(
        scale, info.max / 64
    )

    def spread():
        return torch.randn(n, dtype=real) * torch.exp2(-30 * torch.rand(n, dtype=real))

    z = tp.polar(scale, (torch.randint(-2, 3, (n,)).to(real) / 2 + spread()) * torch.pi).to(device)
    step = torch.complex(scale * spread(), scale * spread()).to(device)
    expected = tp.cart(z) + step
    found = tp.cart(function(z, step))
    assert z._phase.abs().max() <= 1
    assert (found.imag.sign() * expected.imag.sign() >= 0).all()
    assert ((found - expected).abs() <= 4 * info.eps * expected.abs().clamp(min=info.tiny)).all()


@each_way_to_step
@pytest.mark.parametrize("part", ["real", "imag"])
def test_a_short_step_onto_an_axis_is_exact(part, function, dtype, device):
    z = tp.polar(
        3, torch.pi / 2 * torch.arange(4) + 1e-3 * torch.randn(50, 4, dtype=dtype.to_real())
    )
    z = z.to(device)
    function(z, tp.cart(getattr(z, part)) * (-1 + 0j if part == "real" else -1j))
    assert not getattr(z, part).any()


@named(
    mul=lambda z: z.mul_(2),
    add=lambda z: z.add_(1),
    view=lambda z: z[0].zero_(),
    real=lambda z: z.real.fill_(1),
    parts=lambda z: torch.view_as_real(z.detach()).neg_(),
    index=lambda z: z.__setitem__([0], 1j),
    out=lambda z: torch.exp(z, out=z),
    foreach=lambda z: torch._foreach_mul_([z], 2),
    foreach_parts=lambda z: torch._foreach_add_([torch.view_as_real(z)], 2),
)
@pytest.mark.parametrize("use", [torch.abs, torch.angle, torch.sin, lambda z: z * z, torch.prod])
def test_changing_a_saved_tensor_makes_backward_raise(use, function):
    z = random_polar(3, requires_grad=True).clone()
    loss = use(z).sum().real
    with torch.no_grad():
        function(z)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


BAD_INDEX = torch.tensor([0, 1, 9])


@named(
    broadcast=lambda z: z.mul_(torch.ones(2, 4)),
    shape=lambda z: z.add_(torch.ones(3)),
    copy=lambda z: z.copy_(random_polar(3)),
    complex_into_real=lambda z: z.real.mul_(1j),
    overlap=lambda z: z[1:].mul_(z[:-1]),
    overlap_copy=lambda z: z[1:].copy_(z[:-1]),
    expanded=lambda z: z[:1].expand(4).mul_(2),
    index_put=lambda z: z.__setitem__(BAD_INDEX, 1j),
    index_add=lambda z: z.index_add_(0, BAD_INDEX, torch.ones_like(z[:3])),
    index_fill=lambda z: z.index_fill_(0, BAD_INDEX, 1j),
    scatter=lambda z: z.scatter_(0, BAD_INDEX, 1j),
    real_index=lambda z: z.real.__setitem__(BAD_INDEX, 1),
    mask=lambda z: z.masked_fill_(torch.ones(3, dtype=torch.bool), 1j),
    overflow=lambda z: z.fill_(1e300),
    foreach=lambda z: torch._foreach_add_([z.clone(), z], [torch.ones(4), torch.ones(3)]),
    unsupported=lambda z: z.floor_(),
    leaf=lambda z: z.requires_grad_().mul_(2),
    view_of_leaf=lambda z: z.requires_grad_().real.zero_(),
    sparse=lambda z: z.copy_(torch.ones_like(z).to_sparse()),
)
def test_a_failed_write_changes_nothing(function):
    z, plain = pair(4)
    before = z.clone()
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(plain)
    with pytest.raises(expected.type):
        function(z)
    assert_same_bits(z, before)


@named(
    foreach_twice=lambda z: torch._foreach_add_([z, z], 1),
    foreach_views=lambda z: torch._foreach_mul_([z, z[0], z.t()], 2j),
    foreach_parts=lambda z: torch._foreach_add_([z.real, z.imag], [z.imag, z.real]),
    foreach_copy=lambda z: torch._foreach_copy_([z[0], z[1]], [z[1], z[2]]),
    both_parts_out=lambda z: torch.aminmax(torch.randn(2, 5, 5), dim=0, out=(z.real, z.imag)),
    swap_parts=lambda z: z.real.copy_(z.imag),
    own_part=lambda z: z[0].copy_(z[1].imag),
    data=lambda z: z.data.imag.mul_(2),
    random_strided=lambda z: z[:, :4].normal_(),
    random_part=lambda z: z.imag.uniform_(),
    statistics=lambda z: F.batch_norm(torch.randn(8, 5), z[0].real, z[1].imag, training=True),
    max_norm=lambda z: F.embedding(torch.tensor([1, 2]), z.real, max_norm=0.5),
    rank_out=lambda z: z.fill_(torch.linalg.matrix_rank(z, out=torch.tensor(7)).item()),
    apply=lambda z: z.apply_(lambda x: 2 * x),
    map=lambda z: z.imag.map_(z.real, lambda x, y: x - y),
    sparse=lambda z: z.mul_(torch.eye(5, dtype=z.dtype).to_sparse()),
)
def test_unusual_writes_arrive(function):
    z, plain = pair(5, 5)
    for tensor in (z, plain):
        torch.manual_seed(0)
        function(tensor)
    assert type(z) is tp.PolarTensor
    assert_close(z, plain)


@named(
    add=lambda zs, xs: torch._foreach_add_(zs, xs, alpha=0.5),
    addcdiv=lambda zs, xs: torch._foreach_addcdiv_(
        *([*map(torch.view_as_real, ts)] for ts in (zs, xs, xs)), [1, 2, 3]
    ),
    mul=lambda zs, xs: torch._foreach_mul_(zs, 2j),
    lerp=lambda zs, xs: torch._foreach_lerp_(zs, xs, 0.3),
    into_plain=lambda zs, xs: torch._foreach_sub_(xs, zs),
    each_other=lambda zs, xs: torch._foreach_add_([zs[0], zs[2]], [zs[2], zs[0]]),
)
def test_a_foreach_op_writes_a_list_of_both_kinds(function, device):
    zs, plain = zip(*(pair(4, 5, device=device) for _ in range(3)), strict=True)
    xs = [torch.randn_like(x) for x in plain]
    found = [zs[0], tp.cart(zs[1]), zs[2].mT.contiguous().mT], [x.clone() for x in xs]
    versions = []
    for lists in (found, ([*plain], xs)):
        before = [t._version for ts in lists for t in ts]
        function(*lists)
        versions.append(
            [t._version > n for t, n in zip((*lists[0], *lists[1]), before, strict=True)]
        )
    assert versions[0] == versions[1]
    for actual, expected in zip((*found[0], *found[1]), [*plain, *xs], strict=True):
        assert_close(actual, expected)


def test_a_resized_real_view_does_not_take_in_garbage():
    for size in range(1, 40):
        torch.full((2 * size,), torch.nan)  # What the allocator is likely to hand out next.
        part, values = random_polar(0).real, torch.randn(2 * size - 1)
        assert_close(torch.neg(values, out=part), -values)


@named(
    t=lambda v: v.t_(),
    transpose=lambda v: v.transpose_(0, 1),
    unsqueeze=lambda v: v.unsqueeze_(1),
    twice=lambda v: v.unsqueeze_(0).swapaxes_(1, 2).squeeze_(),
)
def test_gradients_of_a_view_that_changed_its_strides_before_a_write(function):
    leaves = pair(2, 3, 3, requires_grad=True)
    for leaf in leaves:
        torch.manual_seed(0)
        z = leaf.clone()
        view = z[1]
        assert function(view) is view
        view[0].mul_(torch.randn(3))
        z.mul_(torch.randn(3, 3))
        (view * torch.randn(view.shape)).sum().real.backward()
    assert_close(leaves[0].grad, leaves[1].grad)


def test_an_op_may_resize_its_target(route):
    (z, x), a, b = pair(1), *torch.randn(2, 2, 3, 3, dtype=torch.complex64)
    assert_close(z.addbmm_(a, b), x.addbmm_(a, b))


def test_an_op_may_conjugate_its_out_lazily(route):
    (z, x), (a, b) = pair(3, 3), torch.randn(2, 3, 3, dtype=torch.complex64)
    for out in (z, x):
        torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b, left=False, adjoint=True, out=out)
    assert_close(z, x)


def test_squeezing_a_negated_view_in_place_changes_no_value(route):
    z, x = pair(5, 1, 3)
    assert_close(z.conj().imag.squeeze_(1), -x.imag.squeeze(1))
    assert_close(z, x)


def test_a_composite_op_on_a_negated_view_in_inference_mode(route):
    with torch.inference_mode():
        assert_close(*(torch.fft.hfft2(z.conj().imag) for z in pair(3, 4)))
