"""Compiled autograd, hooks on saved tensors and the profiler work as they do on plain tensors."""

import pytest
import torch
from common import assert_close, each, random_polar
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import torch_polar as tp
from torch_polar.primitives import native

# a and b are polar, x is plain complex, r and t are real.
ARITHMETIC = """
    a * b.conj(); x * a; a * r; a * 0.3; (1 + 2j) * a; a / b; a / x; x / a; a / r; r / a; 2 / a
    a**b; a**x; a**r; a**0.3; a**0; a**1j; -a; a.reciprocal(); a.sqrt(); a.rsqrt(); a.exp()
    a.log(); a.abs(); a.angle(); a + b; (a * 1).mul_(b); (a * 1).div_(x); (x * 1).mul_(a)
"""
FUNCTIONS = """
    tp.polar(r, t); tp.cis(t); tp.exp(x); tp.to_polar(x); tp.cart(a); modrelu(a, r); modrelu(x, r)
    a.sgn(); a.prod(0); a.cumprod(1); a[1:].T.imag; a.real * r; a @ x; tp.linear_scan(a, x, 0)
"""
GROUPS = {
    name: [source.strip() for source in table.strip().replace("\n", ";").split(";")]
    for name, table in (("arithmetic", ARITHMETIC), ("functions", FUNCTIONS))
}
SOURCES = [source for group in GROUPS.values() for source in group]


def operands():
    torch.manual_seed(0)
    values = {name: random_polar(3, 3, dtype=torch.complex128) for name in "abx"}
    values |= {name: torch.randn(3, 3, dtype=torch.float64) for name in "rt"}
    values["x"] = tp.cart(values["x"])
    return {name: value.requires_grad_() for name, value in values.items()}


def evaluate(source, values):
    return eval(source, {"tp": tp, "modrelu": tp.nn.functional.modrelu} | values)


def loss_of(sources, values):
    y = torch.cat([tp.cart(evaluate(source, values)).flatten() for source in sources])
    return (y * torch.randn(y.shape, dtype=y.dtype)).real.sum()


def gradients(sources, backward=torch.Tensor.backward):
    values = operands()
    backward(loss_of(sources, values))
    return [value.grad for value in values.values() if value.grad is not None]


def assert_same_gradients(found, expected):
    assert expected
    for actual, wanted in zip(found, expected, strict=True):
        assert type(actual) is torch.Tensor
        assert_close(actual, wanted, rtol=1e-11, atol=1e-11)


def compiled(backend):
    def backward(loss):
        torch._dynamo.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend=backend)()
        # One backward graph was captured, and Dynamo did not have to break it up.
        assert counters["compiled_autograd"]["captures"] == counters["stats"]["unique_graphs"] == 1

    return backward


@each("sources", GROUPS)
def test_compiled_autograd(sources, route):
    assert_same_gradients(gradients(sources, compiled("aot_eager")), gradients(sources))


@pytest.mark.skipif(not native, reason="needs the native kernels")
def test_compiled_autograd_through_writes_to_views(route):
    def gradients(kind, backward):
        a, b, x, r, _ = operands().values()
        z = kind(a) * 1
        z[0].mul_(x[0])
        z[1] = b[0]
        z.T[1:, [0, 2]] = x[1:, 1:]
        z[:, 1:].T.div_(r[1:])
        backward(loss_of(["z"], {"z": z}))
        return [leaf.grad for leaf in (a, b, x, r)]

    found = gradients(tp.to_polar, compiled("aot_eager"))
    assert_same_gradients(found, gradients(tp.cart, torch.Tensor.backward))


def test_compiled_autograd_with_inductor():
    sources = ["tp.polar(r, t) * a", "a**0.3", "modrelu(b, r).abs()"]
    assert_same_gradients(gradients(sources, compiled("inductor")), gradients(sources))


@pytest.mark.skipif(not native, reason="needs the native kernels")
def test_compiled_autograd_reuses_its_graph_for_another_number():
    torch._dynamo.reset()
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return graph

    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    for sources in (["a**0.3 * 0.1j"], ["a**-1.7 * 2j"], ["a**0 * 1j"]):
        assert_same_gradients(gradients(sources, backward), gradients(sources))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:Using backward")
def test_compiled_autograd_can_be_differentiated(route):
    def twice(first):
        a = operands()["a"]
        first(loss_of(["a.sqrt()", "a.exp()", "a**3"], {"a": a}))
        return torch.autograd.grad(a.grad.abs().sum(), a)

    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            loss.backward(create_graph=True)

    assert_same_gradients(twice(backward), twice(lambda loss: loss.backward(create_graph=True)))


def giving_back(kind):
    def pack(x):
        return kind(x.detach()) if x.is_complex() or kind is tp.cart else x.detach()

    return lambda: saved_tensors_hooks(pack, lambda x: x)


HOOKS = {
    "plain": giving_back(tp.cart),
    "polar": giving_back(tp.to_polar),
    "save_on_cpu": lambda: save_on_cpu(pin_memory=True),  # It copies into a new plain tensor.
}


@each("hooks", HOOKS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_saved_tensor_may_come_back_as_another_kind(source, hooks, route):
    def derivatives(create_graph):
        values = operands()
        loss = loss_of([source], values)
        used = [*values.values()]
        first = torch.autograd.grad(loss, used, create_graph=create_graph, allow_unused=True)
        first = [gradient for gradient in first if gradient is not None]
        if not create_graph or not any(gradient.requires_grad for gradient in first):
            return first
        total = sum(gradient.sum().real for gradient in first)
        return torch.autograd.grad(total, used, materialize_grads=True)

    for create_graph in (False, True):
        with hooks():
            found = derivatives(create_graph)
        assert_same_gradients(found, derivatives(create_graph))


def test_products_that_come_back_plain_keep_their_range(route):
    z = tp.polar(torch.tensor([1e30, 1e30, 1e-30, 1e-30]), 0.5).requires_grad_()
    (expected,) = torch.autograd.grad(z.prod().real, z)
    with HOOKS["plain"]():
        loss = z.prod().real
    assert_close(torch.autograd.grad(loss, z)[0], expected, rtol=1e-5, atol=0)


@pytest.mark.skipif(not native, reason="needs the native kernels")
@pytest.mark.parametrize("source", SOURCES)
def test_checkpointing_may_recompute_by_the_other_route(source):
    values = operands()
    loss = checkpoint(loss_of, [source], values, use_reentrant=False)
    native.enable_short_path(False)
    try:
        loss.backward()
    finally:
        native.enable_short_path(True)
    found = [value.grad for value in values.values() if value.grad is not None]
    assert_same_gradients(found, gradients([source]))


PROFILED = {
    "a * b": "aten::mul",
    "x / a": "aten::div",
    "a**2": "aten::pow",
    "-a": "aten::neg",
    "a.abs()": "aten::abs",
    "a.mul_(b)": "aten::mul_",
    "a + b": "aten::add",
    "a.add_(b)": "aten::add_",
    "a[1]": "aten::select",
    "a.view(-1)": "aten::view",
    "a.conj()": "aten::conj",
    "a.real": "aten::real",
    "a.transpose(dim0=0, dim1=1)": "aten::transpose",
    "a.flip(0)": "aten::flip",
    "tp.cis(t)": "torch_polar::polar",
    "tp.cart(a)": "torch_polar::cart",
    "modrelu(a, r)": "torch_polar::modrelu",
}


@pytest.mark.skipif(not native, reason="needs the native kernels")
def test_the_profiler_sees_the_short_path():
    values = {name: value.detach() for name, value in operands().items()}
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        for source in PROFILED:
            with torch.profiler.record_function(source):
                evaluate(source, values)
    events = {event.name: event.cpu_children for event in profile.events()}
    for source, name in PROFILED.items():
        found = [event for event in events[source] if event.name == name]
        assert found, source
        assert [3, 3] in found[0].input_shapes
    assert [event.name for event in events["a * b"]] == ["aten::mul"]
    assert [event.name for event in events["a * b"][0].cpu_children] == ["torch_polar::mul"]
