"""An op that converts above autograd leaves no copy in the graph, and notices later writes."""

import pytest
import torch
from common import assert_close, each, pair
from torch.autograd.graph import saved_tensors_hooks

import torch_polar as tp
from torch_polar._compat import private
from torch_polar.autograd.short_path import FAMILIES
from torch_polar.dispatch.registry import rules
from torch_polar.primitives import native

pytestmark = pytest.mark.skipif(not native, reason="needs the native kernels")

SIZE = 32
USES = {
    "matmul": lambda z, x: x @ z,
    "adjoint": lambda z, x: z.mH @ x.T,
    "vector": lambda z, x: z @ x[0],
    "batches": lambda z, x: x.view(2, 1, -1) @ z.view(2, SIZE, -1),
    "linear": lambda z, x: torch.nn.functional.linear(x, z),
    "einsum": lambda z, x: torch.einsum("ij,kj->ki", z, x),
    "no sum": lambda z, x: torch.einsum("ij,kj->kij", z, x),
    "tensordot": lambda z, x: torch.tensordot(x, z, 1),
    "part": lambda z, x: z.imag @ x[0].real,
    "rfft": lambda z, x: torch.fft.rfft(z.real) * x[0, 0],
    "conv": lambda z, x: torch.conv1d(x[:, None], z[:, None]),
    "folded slice": lambda z, x: z.view(2, -1, SIZE)[..., :2] @ x,
    "strided": lambda z, x: x @ z[:, ::2],
}


def operands():
    return *pair(SIZE, SIZE, requires_grad=True), pair(2, SIZE, requires_grad=True)[1]


def bytes_kept(compute):
    with torch.profiler.profile(profile_memory=True) as profile:
        _kept = compute()
    return sum(event.self_cpu_memory_usage for event in profile.events())


@each("use", USES)
def test_no_more_memory_is_kept(use):
    z, plain, x = operands()
    kept = bytes_kept(lambda: [use(z, x) for _ in range(10)])
    assert 0 < kept <= bytes_kept(lambda: [use(plain, x) for _ in range(10)])


def test_nor_by_a_move():
    z, plain, _ = operands()
    index = torch.tensor([[1, 0]])
    kept = bytes_kept(lambda: [z.gather(1, index) for _ in range(10)])
    assert kept < plain.nbytes


def test_indexing_a_conjugate_copies_only_what_it_picks():
    z, plain = pair(1000, SIZE)
    index = torch.tensor([7, 2])
    with torch.profiler.profile(profile_memory=True) as profile:
        picked = z.conj()[index]
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= picked.nbytes
    assert_close(picked, plain[index].conj())


@pytest.mark.parametrize("step", [1, 2])
def test_nor_in_the_graph_of_a_backward_pass(step):
    z, plain, x = operands()

    def gradient(table):
        y, table = x, table[:, ::step]
        for _ in range(10):
            y = torch.nn.functional.linear(y @ table, table)
        return torch.autograd.grad(y.abs().sum(), x, create_graph=True)

    assert 0 < bytes_kept(lambda: gradient(z)) <= bytes_kept(lambda: gradient(plain))


def test_a_hook_on_saved_tensors_gets_no_copy():
    z, _, x = operands()
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(type(tensor)), lambda _: None):
        x @ z
    assert tp.PolarTensor in saved


@each("use", USES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_may_be_taken_twice(use, create_graph):
    z, plain, x = operands()
    ours, expected = (use(table, x).abs().sum() for table in (z, plain))
    wanted = torch.autograd.grad(expected, (plain, x))
    for _ in range(2):
        found = torch.autograd.grad(ours, (z, x), retain_graph=True, create_graph=create_graph)
        for actual, reference in zip(found, wanted, strict=True):
            assert_close(actual, reference, rtol=1e-4, atol=1e-4)


@each("use", USES)
def test_a_later_write_is_noticed(use):
    z, _, x = operands()
    loss = use(z, x).abs().sum()
    z.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_between_two_backward_passes_is_noticed():
    z, _, x = operands()
    (first,) = torch.autograd.grad((x @ z).abs().sum(), x, create_graph=True)
    z.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(first.abs().sum(), z)


def fill_next(z, x):
    cache = z.view(2, -1, SIZE) * 1
    y = cache[:, :3] @ x.T
    cache[:, 3] = 1
    return y


def write_after_expand(z, x):
    table = z * 1
    y = table.expand(3, -1, -1) @ x.T
    table.mul_(2)
    return y


def detach_later(z, x):
    weight = z * 2
    y = torch.nn.functional.linear(x, weight)
    weight.detach_()
    return y


def view_without_history(z, x):
    with torch.no_grad():
        view = z[:]
    view[[1, 0]].abs().sum().backward()
    (view @ view).abs().sum().backward()
    return x @ z


@pytest.mark.parametrize(
    "program", [fill_next, write_after_expand, detach_later, view_without_history]
)
def test_what_torch_allows_is_allowed(program):
    z, plain, x = operands()
    found, wanted = (torch.autograd.grad(program(w, x).abs().sum(), (w, x)) for w in (z, plain))
    for actual, reference in zip(found, wanted, strict=True):
        assert_close(actual, reference, rtol=1e-4, atol=1e-4)


def test_autocast_caches_no_copy():
    z, _, x = operands()
    rows = x.real.detach()
    with torch.no_grad(), torch.autocast("cpu"):
        assert bytes_kept(lambda: [(rows @ z.real).shape for _ in range(10)]) == 0


def test_hooks_on_the_operand_see_its_gradient():
    z, plain, x = operands()
    seen = []
    for leaf in (z, plain):
        table = leaf * 2
        table.retain_grad()
        leaf.register_hook(seen.append)
        (x @ table + leaf[0]).abs().sum().backward()
        seen.append(table.grad)
    for actual, expected in zip(seen[:2], seen[2:], strict=True):
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_no_rule_is_bypassed():
    converted = {*FAMILIES["convert"].split(), *FAMILIES["convert_linear"].split()}
    assert converted.isdisjoint(map(private.name_of, rules()))
