"""Ops on views with random sizes, strides and overlaps. tools/sanitize.sh makes the most of it."""

import math
import operator

import torch
from common import assert_close, bits
from hypothesis import given, settings
from hypothesis import strategies as st
from nn.helpers import UNITARY, assert_same_function, make

import torch_polar as tp

SIZES = st.sampled_from([0, 1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 65, 257, 1031])
SHAPES = st.lists(SIZES, max_size=4).filter(lambda sizes: math.prod(sizes) < 40_000)
DTYPES = st.sampled_from([torch.complex32, torch.complex64, torch.complex128])
KINDS = ["polar", "plain", "real"]


@st.composite
def geometries(draw, shape):
    """Strides in any order, which may pack, leave gaps, repeat or overlap; and an offset."""
    strides, extent = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = draw(st.sampled_from([extent] * 4 + [extent + 1, 2 * extent, 0, 1, 3]))
        extent += strides[dim] * max(shape[dim] - 1, 0)
    return shape, strides, draw(st.sampled_from([0, 0, 1, 5]))


def end_of(geometry):
    shape, strides, offset = geometry
    return offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))


def memory(size, dtype, kind="polar"):
    """Moduli near 1, and angles off the cut, so that no op is ill-conditioned."""
    z = torch.polar(1 + 1e-3 * torch.randn(size), 2 * torch.rand(size) - 1).to(dtype)
    return {"polar": tp.to_polar, "plain": torch.clone, "real": lambda z: z.real.clone()}[kind](z)


@st.composite
def views(draw, shape, dtype, kind="polar"):
    """Each ends where its memory does."""
    geometry = draw(geometries(shape))
    view = memory(end_of(geometry), dtype, kind).as_strided(*geometry)
    return view.conj() if draw(st.booleans()) else view


def exact(x):
    return tp.cart(x).to(torch.complex128)


def check(actual, expected, dtype, factors=1):
    tolerance = 16 * factors * torch.finfo(dtype).eps
    assert_close(exact(actual), exact(expected), rtol=tolerance, atol=tolerance)


UNARY = [tp.cart, torch.abs, torch.angle, torch.neg, torch.sqrt, torch.exp, torch.log, torch.sgn]
BINARY = [operator.mul, operator.truediv, operator.pow]
IN_PLACE = [operator.imul, operator.itruediv, operator.ipow, operator.iadd]


@settings(max_examples=200)
@given(st.sampled_from(UNARY), SHAPES, DTYPES, st.data())
def test_unary(op, shape, dtype, data):
    z = data.draw(views(shape, dtype))
    check(op(z), op(exact(z)), dtype)
    w = data.draw(views(shape, dtype, "plain"))
    check(tp.to_polar(w), w, dtype)


@settings(max_examples=400)
@given(st.sampled_from(BINARY), SHAPES, DTYPES, st.data())
def test_binary(op, shape, dtype, data):
    kinds = data.draw(st.permutations(["polar", data.draw(st.sampled_from(KINDS))]))
    smaller = [data.draw(st.sampled_from([n, n, 1])) for n in shape][data.draw(st.integers(0, 2)) :]
    shapes = data.draw(st.permutations([shape, smaller]))
    a, b = (data.draw(views(s, dtype, kind)) for s, kind in zip(shapes, kinds, strict=True))
    check(op(a, b), op(exact(a), exact(b)), dtype)


@settings(max_examples=300)
@given(st.sampled_from([torch.prod, torch.cumprod]), SHAPES.filter(len), DTYPES, st.data())
def test_products(op, shape, dtype, data):
    z, dim = data.draw(views(shape, dtype)), data.draw(st.integers(0, len(shape) - 1))
    expected = op(exact(z.to(torch.complex128)), dim)
    check(op(z, dim), expected, dtype, 1 + shape[dim] * (dtype == torch.complex128))


@settings(max_examples=400)
@given(st.sampled_from(IN_PLACE), SHAPES, DTYPES, st.data())
def test_in_place_on_one_memory(op, shape, dtype, data):
    target = data.draw(geometries(shape))
    source = data.draw(st.just(target) | geometries(shape))
    source = (*source[:2], source[2] + data.draw(st.sampled_from([0, end_of(target)])))
    z = memory(max(end_of(target), end_of(source)), dtype)
    before, places = z.clone(), torch.arange(len(z))
    written, read = (places.as_strided(*geometry) for geometry in (target, source))
    is_defined = written.unique().numel() == written.numel() and (
        source == target or not torch.isin(read, written).any()
    )
    try:
        op(z.as_strided(*target), z.as_strided(*source))
    except RuntimeError as error:
        assert "single memory location" in str(error) and not is_defined
        return
    untouched = ~torch.isin(places, written)
    assert torch.equal(bits(z)[untouched], bits(before)[untouched])
    if is_defined:
        check(z[written], op(exact(before[written]), exact(before[read])), dtype)


@settings(max_examples=100)
@given(SHAPES.filter(lambda shape: shape and min(shape) > 0 and max(shape) < 100), st.data())
def test_scan(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    smaller = [data.draw(st.sampled_from([n, 1])) for n in shape]
    a, b = (data.draw(views(s, torch.complex128, "plain")) for s in (smaller, shape))
    h, states = 0, []
    for factor, term in zip(
        a.requires_grad_().expand(shape).unbind(dim), b.requires_grad_().unbind(dim), strict=True
    ):
        states.append(h := factor * h + term)
    assert_same_function([tp.linear_scan(a, b, dim)], [torch.stack(states, dim)], [a, b], 1e-12)


@settings(max_examples=40)
@given(st.sampled_from(list(UNITARY.values())), st.integers(3, 70), st.data())
def test_recurrent_layers(kind, hidden, data):
    """The last row of a batch, which has the least room beyond it, is as it would be alone."""
    shape = [data.draw(st.integers(1, most)) for most in (4, 35, 9)]
    layer = make(kind, shape[2], hidden)
    x = data.draw(views(shape, torch.complex128, "real")).requires_grad_()
    together, alone = layer(x)[0][:, -1:], layer(x[:, -1:].contiguous())[0]
    assert_same_function([together], [alone], [x, *layer.parameters()], 1e-10)
