"""Compiled functions that write to their input and return views, against plain eager torch."""

import pytest
import torch
from common import assert_close, random_polar
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._dynamo.exc import Unsupported

import torch_polar as tp

INPUTS = [
    *("z", "z[1:]", "z.conj()", "z[1:].conj()", "z.T", "z[1:, ::2]"),
    *("z[1:].real", "z.conj().imag", "torch.view_as_real(z[1:])"),
]
WRITES = [
    *("None", "v.mul_(2)", "v.add_(1)", "v[0].mul_(2)", "v[1].zero_()", "v[1:].add_(v[:1])"),
    "v.masked_fill_(torch.arange(v.shape[-1]) == 1, 3)",
    "v.index_put_((torch.tensor([1]),), v[:1] * 2)",
]
RESULTS = [
    *("v", "v[1:]", "v.conj()", "v.conj()[1]", "v.real[1:]", "v.transpose(0, 1)", "v.real * 2"),
    *("v.conj().imag if v.is_complex() else v[1]", "(y := v * 2, y.conj())"),
    "((y := v * 2).real[1:], y)",
    "((y := tp.to_polar(v * 2j)).real, y.imag)",
]


def observe(convert, function, input, requires_grad):
    """What is seen after the call, after a write to its last result, and in the gradient."""
    torch.manual_seed(0)
    leaf = torch.randn(5, 6, dtype=torch.complex64, requires_grad=requires_grad)
    z = convert(leaf * 1)
    results = function(eval(input))
    tensors = [z, *results] if isinstance(results, tuple) else [z, results]
    seen = [tp.cart(t).detach().clone() for t in tensors]
    tensors[-1].mul_(3)
    seen += [tp.cart(t).detach().clone() for t in tensors]
    if requires_grad:
        seen += torch.autograd.grad(sum((t + 1 + 2j).abs().sum() for t in tensors), leaf)
    return seen


def check(input, write, result, requires_grad, **options):
    torch.compiler.reset()
    function = eval(f"lambda v: ({write}, {result})[1]")
    compiled = torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)
    found = observe(tp.to_polar, compiled, input, requires_grad)
    for a, b in zip(found, observe(tp.cart, function, input, requires_grad), strict=True):
        assert_close(a, b, rtol=1e-4, atol=1e-4)


@settings(max_examples=60)
@given(*map(st.sampled_from, (INPUTS, WRITES, RESULTS)), st.booleans(), st.booleans())
@example("z.conj()", "v.mul_(2)", "v", True, False)
@example("z", "v.mul_(2)", "v.conj()", False, False)
@example("z[1:]", "v[1].zero_()", "v.real[1:]", True, True)
@example("torch.view_as_real(z[1:])", "v.add_(1)", "v[1:]", True, True)
@example("z[1:].real", "v[1:].add_(v[:1])", "v", False, False)
@example("z", "None", RESULTS[-1], True, False)
@example("z[1:, ::2]", "v.mul_(2)", "v", False, True)
@example("z[1:, ::2]", "v.add_(1)", "v.conj()", True, True)
def test_writes_and_views(input, write, result, requires_grad, dynamic):
    check(input, write, result, requires_grad, dynamic=dynamic)


@pytest.mark.parametrize(
    "case",
    [
        ("z", "None", "(-(y := v * v), y.abs(), y * -1, v * 1j)", False),
        ("z", "None", "(y := v * v * 1j, y.conj() / 1j)", False),
        ("z[1:, ::2]", "v.add_(1)", "v.conj()[1]", True),
    ],
    ids=["input's plane", "result's plane", "written input"],
)
def test_inductor(case):
    check(*case, backend="inductor")


@pytest.mark.parametrize(
    ("write", "result", "way_out"),
    [
        ("v.mul_(2)", "v[-1]", "outside"),
        ("None", "((y := v + 1).real, y.imag)", "clone"),
        ("None", "((y := v * 2)[1:], y[:-1])", "clone"),
    ],
)
def test_what_cannot_be_traced_runs_eagerly(write, result, way_out):
    check("z", write, result, True, dynamic=True, fullgraph=False)
    with pytest.raises(Unsupported, match=way_out):
        check("z", write, result, True, dynamic=True)


def test_a_returned_view_follows_the_offset_of_each_call():
    torch.compiler.reset()
    compiled = torch.compile(lambda v: v.mul_(2)[1].imag, fullgraph=True, backend="aot_eager")
    z = random_polar(9, 4)
    for start in (0, 3, 6):
        assert_close(compiled(z[start : start + 3]), z[start + 1].imag)


def test_a_number_may_change_between_calls():
    torch.compiler.reset()
    compiled = torch.compile(torch.masked_fill, fullgraph=True, backend="aot_eager")
    z, mask = random_polar(4), torch.arange(4) > 1
    for value in (0.5, -1.5, 2.5):
        assert_close(compiled(z, mask, value), z.masked_fill(mask, value))


@pytest.mark.parametrize(
    "write", ["t.mul_(2)", "t.add_(1)", "t[1:].zero_()", "t.imag.fill_(3)", "compiled_write(t)"]
)
def test_a_write_to_saved_planes_makes_backward_raise(write, route):
    torch.compiler.reset()
    function = torch.compile(lambda z: (y := z * 2, y.angle() + z.angle()), backend="aot_eager")
    names = {"compiled_write": torch.compile(lambda t: t.mul_(2), backend="aot_eager")}
    for written in ("input", "result", "other"):
        z = random_polar(4, requires_grad=True)
        y, angles = function(z)
        eval(write, names | {"t": {"input": z, "result": y, "other": z * 1}[written].detach()})
        if written == "other":
            angles.sum().backward()
            assert_close(z.grad, 2j / tp.cart(z).conj())
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                angles.sum().backward()
