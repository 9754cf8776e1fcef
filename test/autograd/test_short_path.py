"""The short path gives what the dispatched route gives, and steps aside when it is watched."""

import contextlib
import sys

import pytest
import torch
from common import assert_close, assert_same_bits, eps, random_polar
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_polar as tp
from torch_polar.primitives import native

pytestmark = pytest.mark.skipif(not native, reason="needs the native kernels")

# a, b and row are polar, x is plain complex, r and t are real.
BINARY = [
    f"{left} {operator} {right}"
    for operator in ("*", "/", "**")
    for left, right in [
        *(("a", other) for other in ("b", "row", "b.conj()", "b.T", "x", "x.conj()", "r")),
        *(("a", number) for number in ("2", "-0.3", "(1 + 2j)")),
        *((other, "a") for other in ("x", "r", "2", "1j") if operator != "**"),
    ]
]
UNARY = [
    "-a",
    "abs(a)",
    *(f"a.{name}()" for name in ("reciprocal", "sqrt", "rsqrt", "exp", "log", "abs", "angle")),
    *("a.conj().angle()", "a.conj().log()", "torch.abs(a)", "torch.mul(a, b)"),
    *(
        "tp.polar(r, t)",
        "tp.polar(-2, t)",
        "tp.cis(t)",
        "tp.exp(x)",
        "tp.to_polar(x)",
        "tp.cart(a)",
    ),
]
CONVERTED = [
    *("a + b", "x - a", "a.conj() - row", "1j - a", "r + a", "a + 2", "torch.sub(a, b)"),
    *("a.add(b, alpha=2)", "a.sum(0)", "a.mean(dim=1)", "torch.fft.fft(a)", "a.sin()"),
    *("a @ x", "x @ a.mH", "a @ b", "a[:, ::2].T @ row", "torch.nn.functional.linear(x, a, row)"),
    *("torch.einsum('ij,kj->ki', a, x)", "a.diff(dim=0)", "a.diff(n=0)"),
    "torch.tensordot(a, b, 1)",
    *("a.real * r", "a.imag**2", "r / a.real", "torch.view_as_real(a).square()"),
    *("torch.stack((a.real, a.imag))", "(x * 1).add_(a, alpha=2)"),
]
VIEWS = [
    *("a[1]", "a[:, 1::2]", "a[..., None]", "a.T", "a.mH", "a.real", "a.imag", "a.view(-1)"),
    *("a.reshape(1, -1)", "a.flatten()", "a.unbind()[1]", "a.chunk(2, 1)[1]", "a.diagonal()"),
    *("row.expand(2, -1)", "a.narrow(0, 1, 2)", "a.unfold(1, 2, 1)", "torch.view_as_real(a)"),
    *("torch.transpose(a, 0, 1)", "a.transpose(dim0=0, dim1=1)", "row.expand_as(b)"),
    *(
        "a.unflatten(1, (1, -1))",
        "a.view(size=[-1])",
        "a[:5].split([2, 3], dim=0)[1]",
        "a.squeeze()",
    ),
    *("a.movedim((0,), (1,))", "a.diagonal(offset=1)", "a.conj()[1:].T", "a.permute(1, 0)"),
    *("a.imag[1:].T", "torch.view_as_real(a)[1]", "torch.view_as_real(a).unbind(-1)[1]"),
]
IN_PLACE = [
    *("(a * 1).mul_(b)", "(a * 1).mul_(x)", "(a * 1).div_(r)", "(a * 1).pow_(0.3)"),
    *("(x * 1).mul_(a)", "(x * 1).div_(row)"),
]
MOVES = [
    *("a.clone()", "a.T.clone()", "torch.cat((a, b), dim=1)", "torch.stack([a, b.conj()])"),
    *("a.flip(0)", "a.roll(1, 1)", "row.repeat(2, 1)", "a.T.reshape(-1)", "a.conj().flip(0)"),
    *("a[:, [2, 0]]", "a[r > 0]", "a.conj()[torch.tensor([1, 1])]", "a.gather(0, r.argsort(0))"),
    *("a.take(torch.tensor([3, 1]))", "a.masked_select(r > 0)", "row.tile(2)", "row.diag_embed()"),
    *("torch.hstack((a, b))", "torch.vstack((a, row))", "a.index_select(1, torch.tensor([1, 1]))"),
    *("a.T.contiguous()", "a.conj()[:, ::2].contiguous()", "torch.fft.fftshift(a)", "a.square()"),
    *("torch.kron(a[:2], b[1:3].conj())", "torch.outer(row, a[0])"),
]
WITHOUT_GRADIENT = [
    "a.sgn()",
    *("a.add_(x, alpha=2)", "torch.view_as_real(a).addcmul_(r[..., None], t[..., None], value=2)"),
    *("a.add_(b)", "a.sub_(x)", "a.add_(2)", "x.add_(a)", "torch.view_as_real(a).sub_(0.5)"),
]
# These start in Python, and end on the short path, or are refused by it.
OTHERS = [
    *("torch.cat((a, r))", "torch.cat((a, x))", "a.contiguous()", "torch.kron(a, x)"),
    *("a[torch.tensor(1)]", "torch.view_as_real(a).view(-1)[1:]", "torch.view_as_real(a).mT * 2"),
    *("torch.einsum('ii->i', a)", "torch.einsum('i,j', row, row)", "a * b.real"),
    *("(a * 1).addcmul_(x, b, value=2)", "(a * 1).T.cumsum_(0)"),
    *("(c := a * 1).add_(c)", "(a * 1).conj().add_(x)", "(a * 1)[:, ::2].add_(1j)"),
    "torch.view_as_real(a * 1).add_(r[..., None], alpha=0.5)",
]
DIFFERENTIABLE = BINARY + UNARY + CONVERTED + VIEWS + MOVES + IN_PLACE
# For an operand that is not polar, the short path's backward pass runs our kernels where the
# dispatched route runs torch's, which round differently.
BY_OTHER_KERNELS = {
    *("a * x", "a * x.conj()", "x * a", "a / x", "a / x.conj()", "x / a", "a / r", "r / a"),
    *("a * (1 + 2j)", "a / -0.3", "a / (1 + 2j)", "a ** r", "(a * 1).mul_(x)", "(a * 1).div_(r)"),
    *("(x * 1).mul_(a)", "(x * 1).div_(row)"),
    "torch.kron(a, x)",
    "a[:, ::2].T @ row",  # The reverse: torch's derivative runs on a plain copy.
}


@contextlib.contextmanager
def dispatched():
    native.enable_short_path(False)
    try:
        yield
    finally:
        native.enable_short_path(True)


def operands(dtype=torch.complex64, requires_grad=False, size=5):
    torch.manual_seed(0)
    values = {
        **{name: random_polar(size, size, dtype=dtype) for name in "ab"},
        **{name: torch.randn(size, size, dtype=dtype.to_real()) for name in "rt"},
        "row": random_polar(size, dtype=dtype),
        "x": torch.randn(size, size, dtype=dtype),
    }
    return {name: value.requires_grad_(requires_grad) for name, value in values.items()}


def evaluate(source, values):
    return eval(source, {"torch": torch, "tp": tp} | values)


def on_both_routes(compute):
    short = compute()
    with dispatched():
        return zip(short, compute(), strict=True)


def gradients(result, values, **kwargs):
    grad = torch.randn(result.shape, dtype=result.dtype)
    found = torch.autograd.grad(result, [*values.values()], grad, allow_unused=True, **kwargs)
    return [gradient for gradient in found if gradient is not None]


def reaches_dispatch(compute):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code))
    try:
        compute()
    finally:
        sys.setprofile(None)
    return tp.PolarTensor.__torch_dispatch__.__code__ in calls


@pytest.mark.parametrize("source", DIFFERENTIABLE + WITHOUT_GRADIENT)
def test_is_taken(source):
    values = operands(requires_grad=source in DIFFERENTIABLE)
    assert not reaches_dispatch(lambda: evaluate(source, values))
    if not source.startswith("tp."):  # The constructors have no op to dispatch.
        with dispatched():
            assert reaches_dispatch(lambda: evaluate(source, values))


@pytest.mark.parametrize("source", ["a * b", "a[1]", "a.real", "a @ x", "torch.stack((a, b))"])
def test_is_taken_under_a_default_device(source):
    values = operands(requires_grad=True)
    expected = evaluate(source, values)
    with torch.device("meta"):
        assert not reaches_dispatch(lambda: evaluate(source, values))
        found = evaluate(source, values)
        assert tp.cis(0.5).is_meta
    assert_same_bits(found, expected)


def test_is_still_taken_after_an_export():
    model, z = torch.nn.Linear(2, 2, dtype=torch.complex64), tp.cis(torch.randn(2))
    model.bias = torch.nn.Parameter(z)
    torch.export.export(model, (tp.cart(z),))
    assert not reaches_dispatch(lambda: z.real)


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize("source", DIFFERENTIABLE + WITHOUT_GRADIENT + OTHERS)
def test_same_bits_layout_and_writes(source, dtype, size):
    def compute():
        values = operands(dtype, size=size)
        return evaluate(source, values), *values.values()

    for short, long in on_both_routes(compute):
        assert_same_bits(short, long)
        for fact in ("stride", "storage_offset", "is_conj", "_is_view"):
            assert getattr(short, fact)() == getattr(long, fact)()
        assert (short._version > 0) == (long._version > 0)


@pytest.mark.parametrize("source", DIFFERENTIABLE + OTHERS)
def test_same_gradients(source, dtype):
    def compute():
        values = operands(dtype, requires_grad=True)
        return gradients(evaluate(source, values), values)

    pairs = list(on_both_routes(compute))
    assert pairs
    for short, long in pairs:
        if source in BY_OTHER_KERNELS:
            assert (type(short), short.dtype) == (type(long), long.dtype)
            assert ((short - long).abs() <= 4 * eps(dtype) * long.abs().max()).all()
        else:
            assert_same_bits(short, long)


@pytest.mark.parametrize("source", BINARY + UNARY + CONVERTED + MOVES + IN_PLACE)
def test_same_second_derivatives(source):
    def compute():
        values = operands(torch.complex128, requires_grad=True)
        first = gradients(evaluate(source, values).abs().square(), values, create_graph=True)
        return gradients(sum(gradient.sum().real for gradient in first), values)

    for short, long in on_both_routes(compute):
        assert_close(short, long)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a * b[:2]", "must match the size"),
        ("row.mul_(a)", "doesn't match the broadcast shape"),
        ("row.add_(a)", "doesn't match the broadcast shape"),
        ("row.expand(5, 5).add_(b)", "more than one element"),
        ("a.view(-1)[1:].add_(a.view(-1)[:-1])", "refer to a single memory location"),
        ("r.add_(a)", "can't be cast"),
        ("a.requires_grad_().mul_(b)", "leaf Variable"),
        ("a.requires_grad_().add_(b)", "leaf Variable"),
        ("torch.cat((a, row))", "same number of dimensions"),
        ("a.view(7)", "invalid for input of size"),
    ],
)
def test_errors_leave_the_operands_alone(source, message, route):
    values = operands()
    with pytest.raises(RuntimeError, match=message):
        evaluate(source, values)
    for after, before in zip(values.values(), operands().values(), strict=True):
        assert_same_bits(after, before)


@pytest.mark.parametrize("write", ["a.mul_(2)", "a.add_(2)", "torch.view_as_real(a).sub_(2)"])
def test_a_write_to_a_saved_tensor_is_noticed(write, route):
    values = operands()
    result = values["a"] * values["x"].requires_grad_()
    evaluate(write, values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.abs().sum().backward()


class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Ops, Functions])
@pytest.mark.parametrize(
    "source",
    ["a * b", "a + x", "x / a", "a ** 2", "-a", "a.abs()", "a[1]", "a.T", "a.mul_(b)", "a.add_(b)"],
)
@pytest.mark.parametrize(
    "outer", [contextlib.nullcontext(), torch.device("cpu")], ids=["", "device"]
)
def test_a_mode_sees_what_it_would_for_plain_tensors(source, kind, outer):
    def seen(values):
        mode = kind()
        mode.seen = []
        with outer, mode:
            evaluate(source, values)
        return mode.seen

    expected = seen({name: tp.cart(value) for name, value in operands().items()})
    assert expected
    assert seen(operands()) == expected


@pytest.mark.parametrize(
    "source",
    [
        *(
            "z[i]",
            "z[:, i]",
            "z.index_select(0, i)",
            "z.repeat(i.shape[0], 1)",
            "z.roll(i.shape[0])",
        ),
        *(
            "z.reshape(i.shape[0], -1)",
            "torch.cat([z[0], i])",
            "z * i[0]",
            "z + i[0]",
            "z.sum(i.dim())",
        ),
        "torch.where(z.abs() > 1, z, i[0])",
    ],
)
def test_a_symbolic_trace_holds_the_tensor_itself(source, route):
    z, index = random_polar(4, 4), torch.tensor([2, 1])
    traced = torch.fx.symbolic_trace(lambda i: evaluate(source, {"z": z, "i": i}))
    z.neg_()
    assert_close(traced(index), evaluate(source, {"z": tp.cart(z), "i": index}))


def program(polar, r, t, x):
    z = polar(r, t)
    return ((x * z / z.conj().sqrt()) * z.T**2).abs() + z.angle()


def jvp_by_dual(function, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(t, t.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, t: torch.func.vmap(f)(torch.stack((t, 2 * t))),
        lambda f, t: torch.func.grad(lambda t: f(t).sum())(t),
        lambda f, t: torch.func.jvp(f, (t,), (t.cos(),))[1],
        lambda f, t: torch.autograd.functional.jacobian(f, t, vectorize=True),
        lambda f, t: torch.autograd.grad(
            checkpoint(f, t.requires_grad_(), use_reentrant=False).sum(), t
        )[0],
        jvp_by_dual,
    ],
    ids=["vmap", "grad", "jvp", "batched gradients", "checkpoint", "forward AD"],
)
def test_transforms(transform):
    values = operands(torch.complex128)
    r, t, x = values["r"].abs(), values["t"], values["x"]

    def from_parts(r, t):
        return torch.complex(r * t.cos(), r * t.sin())

    ours, plain = (
        transform(lambda t, polar=polar: program(polar, r, t, x), t.clone())
        for polar in (tp.polar, from_parts)
    )
    assert_close(ours, plain)


def test_compile_sees_every_op():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def function(a, b, x):
        return (x * (a / b).T ** 2).abs() + a.conj().angle()

    a, b, x = (operands()[name] for name in "abx")
    compiled = torch.compile(function, backend=record, fullgraph=True)
    assert_same_bits(compiled(a, b, x), function(a, b, x))
    assert_same_bits(compiled(b, a, x), function(b, a, x))
    (graph,) = graphs
    assert sum(node.op.startswith("call") for node in graph.graph.nodes) == 8
