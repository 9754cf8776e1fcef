"""Every primitive against its twin, in every layout, and with bad arguments."""

import contextlib
import itertools
import math

import pytest
import torch
from common import assert_same_bits, random_polar
from hypothesis import example, given, settings
from hypothesis import strategies as st

import torch_polar as tp
from torch_polar.primitives import native, pointwise, products
from torch_polar.primitives.primitive import Parts, Planes, Primitive

PRIMITIVES = [p for p in vars(pointwise).values() if isinstance(p, Primitive)]
every_primitive = pytest.mark.parametrize("primitive", PRIMITIVES, ids=lambda p: p.name)
needs_native = pytest.mark.skipif(native is None, reason="only native kernels promise this")


def inputs(primitive, shape, real=torch.float32, device="cpu"):
    tensors = []
    for name, kind in primitive.operands.items():
        z = torch.randn(shape, dtype=real.to_complex())
        x = {"magnitude": z.abs(), "phase": z.angle() / 3.15}.get(name, z.real.clone())
        tensors += {Planes: [z.abs(), z.angle() / 3.15], Parts: [z]}.get(kind, [x])
    return [tensor.to(device) for tensor in tensors]


def run(function, tensors, real=torch.float32):
    result = function(*tensors, real)
    return [result] if isinstance(result, torch.Tensor) else list(result)


def assert_all_same_bits(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert_same_bits(a, e)


@needs_native
@every_primitive
def test_has_a_native_kernel(primitive):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(primitive.op.name(), "CPU")


@every_primitive
@pytest.mark.parametrize("real", [torch.float16, torch.float32, torch.float64], ids=str)
def test_matches_its_twin(primitive, real, device):
    tensors = inputs(primitive, (131,), real if real != torch.float16 else torch.float32, device)
    tensors = [t.to(real.to_complex() if t.is_complex() else real) for t in tensors]
    tolerance = (4 if real == torch.float16 else 64) * torch.finfo(real).eps
    for a, e in zip(
        run(primitive.op, tensors, real), run(primitive.portable, tensors, real), strict=True
    ):
        assert a.dtype == e.dtype
        a, e = (x.to(torch.complex128) for x in (a, e))
        torch.testing.assert_close(a, e, rtol=tolerance, atol=tolerance)


@needs_native
@every_primitive
@pytest.mark.parametrize("real", [torch.float32, torch.float64], ids=str)
def test_bits_do_not_depend_on_neighbours(primitive, real, device):
    """Rare paths are taken by whole vectors, so special values are mixed in among the others."""
    special = torch.tensor([0, -0.0, 1, 2, 1e30, torch.inf, torch.nan], dtype=real, device=device)
    tensors = inputs(primitive, (67,), real, device)
    for tensor in tensors:
        parts = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)
        parts[torch.randint(len(parts), (14,))] = special.repeat(2)
    alone = [run(primitive.op, [t[i] for t in tensors], real) for i in range(67)]
    assert_all_same_bits(
        run(primitive.op, tensors, real), map(torch.stack, zip(*alone, strict=True))
    )


@st.composite
def relaid(draw, tensor):
    """A tensor that broadcasts to the same shape, with other strides and lazy bits."""
    for dim in range(tensor.dim()):
        how = draw(st.sampled_from(["keep", "keep", "step", "one", "expand"]))
        if how == "step":
            tensor = torch.stack((tensor, tensor), dim + 1).select(dim + 1, 1)
        elif how != "keep" and tensor.shape[dim]:
            one = tensor.narrow(dim, 0, 1).clone()
            tensor = one.expand_as(tensor) if how == "expand" else one
    if draw(st.booleans()):
        order = draw(st.permutations(range(tensor.dim())))
        tensor = (
            tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
        )
    tensor = tensor.conj() if draw(st.booleans()) else tensor
    return torch._neg_view(tensor) if draw(st.integers(0, 4)) == 0 else tensor


SHAPES = [
    (),
    (0, 3),
    (1,),
    (37,),
    (1100,),
    (300, 2),
    (3, 70),
    (70, 65),
    (5, 4, 3),
    (2, 600),
    (40, 3, 21),
    (70, 4, 16),
    (9, 2, 3, 2, 12),
]


@needs_native
@settings(max_examples=400)
@given(
    st.sampled_from(PRIMITIVES),
    st.sampled_from(SHAPES),
    st.sampled_from([torch.float16, torch.float32, torch.float64]),
    st.data(),
)
def test_bits_do_not_depend_on_layout(primitive, shape, real, data):
    tensors = [data.draw(relaid(t)) for t in inputs(primitive, shape)]
    dense = [t.resolve_conj().resolve_neg().contiguous() for t in torch.broadcast_tensors(*tensors)]
    assert_all_same_bits(run(primitive.op, tensors, real), run(primitive.op, dense, real))


LAYOUTS = {
    "dense": lambda t: t,
    "unaligned": lambda t: torch.cat((t[:, :3], t), 1)[:, 3:],
    "every second": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "every third": lambda t: t.repeat_interleave(3, 1)[:, 2::3],
    "transposed": lambda t: t.T.contiguous().T,
    "column": lambda t: t[:, :1],
}


@needs_native
@pytest.mark.parametrize("name", ["mul", "div", "mul_real", "mul_plain", "plain_mul_plain"])
@pytest.mark.parametrize("real", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(37, 53), (19, 261), (2, 515)], ids=str)
def test_layouts_that_have_their_own_loads(name, real, shape):
    """Against the same numbers with a step of 5, which are moved one at a time."""
    primitive = getattr(pointwise, name)
    first, *others = inputs(primitive, shape)
    for one, rest in itertools.product(LAYOUTS.values(), repeat=2):
        tensors = [
            layout(t.to(real.to_complex() if t.is_complex() else real))
            for layout, t in [(one, first), *((rest, other) for other in others)]
        ]
        spread = [t.repeat_interleave(5, 1)[:, ::5] for t in tensors]
        for a, e in zip(
            run(primitive.op, tensors, real), run(primitive.op, spread, real), strict=True
        ):
            assert torch.equal(*(t.to(torch.complex128) for t in (a, e)))


@needs_native
@pytest.mark.parametrize("name", ["div", "mul_plain", "pow_real"])
@pytest.mark.parametrize("real", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(70, 1027), (2, 133, 1100), (3, 35, 50)], ids=str)
def test_a_transposed_operand_that_takes_several_tiles(name, real, shape):
    primitive = getattr(pointwise, name)
    dense = [t.to(real.to_complex() if t.is_complex() else real) for t in inputs(primitive, shape)]
    tensors = [*dense[:2], *(t.mT.contiguous().mT for t in dense[2:])]
    for a, e in zip(run(primitive.op, tensors, real), run(primitive.op, dense, real), strict=True):
        assert torch.equal(*(t.to(torch.complex128) for t in (a, e)))


@pytest.mark.parametrize("columns", [5, 16, 21, 53, 70])
@pytest.mark.parametrize("factor", ["row", "row in each layer", "column"])
def test_writing_in_place_takes_each_factor_once(columns, factor, dtype):
    shape = {"row": (columns,), "row in each layer": (4, 1, columns), "column": (9, 1)}[factor]
    z, w = random_polar(4, 10, 80, dtype=dtype), random_polar(*shape, dtype=dtype)
    expected, window = z.clone(), (..., slice(1, None), slice(3, 3 + columns))
    expected[window] = z[window] * w
    z[window].mul_(w)
    assert_same_bits(z, expected)


@contextlib.contextmanager
def on_threads(count):
    original = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(original)


@st.composite
def broadcast_shapes(draw):
    """Two shapes, of which at least one has each dimension's full size."""
    sizes = st.sampled_from([2, 3, 8, 12, 32, 50, 301, 2500])
    shape = draw(st.lists(sizes, min_size=2, max_size=5))
    while math.prod(shape) > 150_000:
        shape[shape.index(max(shape))] //= 3
    pairs = [draw(st.sampled_from([(n, n), (n, 1), (1, n)])) for n in shape]
    return tuple(zip(*pairs, strict=True))


@needs_native
@settings(max_examples=150)
@given(
    st.sampled_from(["mul", "mul_plain", "plain_div", "div_plain", "plain_div_plain", "pow"]),
    broadcast_shapes(),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
    st.sampled_from([1, 3]),
)
@example("mul_plain", ((700, 1, 12), (2, 700, 6, 12)), torch.float32, True, 3)
@example("plain_div", ((60, 2500), (2500,)), torch.float32, True, 3)
@example("div_plain", ((900, 2, 40), (900, 1, 40)), torch.float64, True, 3)
@example("mul_plain", ((17_000,), (3, 17_000)), torch.float32, False, 1)
@example("pow", ((50, 70), (50, 1)), torch.float32, True, 1)
def test_broadcasting_keeps_the_bits(name, shapes, real, conj, threads):
    """All but `mul` convert a broadcast operand in a pass of its own."""
    primitive = getattr(pointwise, name)
    count = 2 if next(iter(primitive.operands.values())) is Planes else 1
    first, second = (inputs(primitive, shape, real) for shape in shapes)
    tensors = [*first[:count], *second[count:]]
    for tensor in (tensors[0], tensors[count]):
        for special in (0, torch.inf, torch.nan)[: tensor.numel() // 4]:
            tensor.view(-1)[torch.randint(tensor.numel(), ())] = special
    for k in (count - 1, -1) if conj else ():
        tensors[k] = tensors[k].conj() if tensors[k].is_complex() else torch._neg_view(tensors[k])
    dense = [t.resolve_conj().resolve_neg().contiguous() for t in torch.broadcast_tensors(*tensors)]
    with on_threads(threads):
        actual = run(primitive.op, tensors, real)
    assert_all_same_bits(actual, run(primitive.op, dense, real))


@needs_native
def test_bits_do_not_depend_on_the_thread_count():
    z = tp.polar(1 + 1e-3 * torch.randn(301, 701), torch.randn(301, 701))

    def results(threads):
        with on_threads(threads):
            products = z.prod(), z.prod(0), z.prod(1), z.cumprod(0), z.cumprod(1)
            return [z * z, z**z, tp.cart(z.t()[::2]), *products]

    assert_all_same_bits(results(3), results(1))


@every_primitive
def test_outputs_are_new_and_laid_out_alike(primitive):
    tensors = [t.t() for t in inputs(primitive, (5, 3))]
    for function in (primitive.op, primitive.portable):
        outputs = run(function, tensors)
        assert len({out.stride() for out in outputs}) == 1
        assert not any(torch._C._is_alias_of(out, t) for out in outputs for t in tensors)


@needs_native
@every_primitive
def test_checks_its_arguments(primitive):
    good = inputs(primitive, (4, 5))
    with pytest.raises(RuntimeError, match="dtype must be"):
        run(primitive.op, good, torch.int8)
    for i, tensor in enumerate(good):
        freed = tensor.clone()
        freed.untyped_storage().resize_(8)
        bad = {
            "expected a": tensor.real if tensor.is_complex() else tensor.cfloat(),
            "but got Short": tensor.real.short(),
            "does not fit its storage": freed,
        }
        if len(good) > 1:
            bad["must match"] = tensor[:3]
        for message, replacement in bad.items():
            with pytest.raises(RuntimeError, match=message):
                run(primitive.op, [*good[:i], replacement, *good[i + 1 :]])


@needs_native
@pytest.mark.parametrize("op", [products.prod, products.cumprod])
def test_products_check_their_arguments(op):
    x = torch.rand(3, 4)
    for planes in ((x, x[:2]), (x, x.double()), (x[0, 0], x[0, 0]), (x.cfloat(), x.cfloat())):
        with pytest.raises(RuntimeError, match="expected"):
            op(*planes, 0, torch.float32)
    with pytest.raises(IndexError):
        op(x, x, 2, torch.float32)


@needs_native
@pytest.mark.parametrize(
    "expression",
    [
        "z * w",
        "z * z.conj()",
        "w / z",
        "w.view(50, 4, 200) * z[:50, None]",
        "z * mask",
        "z.t() ** 0.3",
        "z / z[0]",
        "2 ** z",
        "z.cumprod(0)",
        "z.log()",
        "polar(2, x)",
    ],
)
def test_allocates_nothing_but_the_result(expression):
    z, w = random_polar(200, 200), torch.randn(200, 200, dtype=torch.complex64)
    names = {"z": z, "w": w, "x": w.abs(), "mask": w.real > 0, "polar": tp.polar}
    with torch.profiler.profile(profile_memory=True) as profile:
        result = eval(expression, names)
    events = profile.profiler.kineto_results.events()
    allocated = sum(
        event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0
    )
    assert 1 <= allocated / (result.numel() * result.itemsize) < 1.05
