"""For each patch, a program that works with it and goes wrong without it."""

import contextlib
from uuid import uuid4

import pytest
import torch
from common import assert_close, pair, random_polar, run_python
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.utils import parametrizations

import torch_polar as tp
from torch_polar._compat import patches
from torch_polar.tracing import cache


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def assign_data():
    with pytest.raises(RuntimeError):
        torch.zeros(2, dtype=torch.complex64).data = random_polar(2)


def parametrize():
    layer = nn.Linear(3, 3)
    layer.weight = nn.Parameter(random_polar(3, 3))
    weight = parametrizations.orthogonal(layer).weight
    assert_close(weight @ weight.mH, torch.eye(3) + 0j)


def torchscript_save():
    """In a process of its own, since torch would read from a null pointer."""
    program = f"""
import io, pytest, torch, torch_polar
from torch_polar._compat import patches
if {patches.REPLACEMENTS["torchscript_save"] is pass_through}:
    patches.REPLACEMENTS["torchscript_save"] = lambda usual, *a, **k: usual(*a, **k)
layer = torch.nn.Linear(3, 3)
layer.bias = torch.nn.Parameter(torch_polar.cis(torch.ones(3)))
with pytest.raises(RuntimeError):
    torch.jit.save(torch.jit.script(layer), io.BytesIO())
"""
    if not hasattr(torch.jit, "save"):
        pytest.skip("torch has dropped it")
    run_python("-c", program)


def async_save():
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    z = random_polar(64)
    with contextlib.suppress(RuntimeError):
        assert_close(StateDictStager().stage({"z": z})["z"], z)


def graph_results():
    class Phasor(nn.Module):
        def forward(self, angle):
            return tp.cis(angle)

    angle = torch.randn(3)
    lowered = torch.export.export(Phasor(), (angle,)).run_decompositions().module()
    assert_close(lowered(angle), tp.cis(angle))


def check_gradient(function, view=lambda z: z, **options):
    found = []
    for z, f in zip(pair(5, 6, requires_grad=True), (compiled(function, **options), function)):  # noqa: B905
        y = f(view(z * 1))
        found.append((y, *torch.autograd.grad((y + 1j).abs().sum(), z)))
    for a, b in zip(*found, strict=True):
        assert_close(a, b, rtol=1e-4, atol=1e-4)


def traced_tangent():
    check_gradient(lambda z: z * z)


runtime_tangent = traced_tangent


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return tp.to_polar(grad) * 2


def traced_gradients():
    x = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    compiled(lambda x: Double.apply(x))(x).real.sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))


def copy_written_input():
    check_gradient(lambda v: v.mul_(2) * 3, lambda z: z.real)


def count_written_planes():
    check_gradient(lambda v: v.add_(1).conj()[1], lambda z: z[1:, ::2], backend="inductor")


def returned_view():
    z = random_polar(5, 6)
    assert_close(compiled(lambda z: z.mul_(2).conj()[1])(z[1:]), z[2].conj())


def aliased_results():
    z = random_polar(4, requires_grad=True)
    head, tail = compiled(lambda z: ((y := z * 2)[:2], y[1:]), fullgraph=False)(z)
    assert_close(torch.cat((head[:1], tail)), z * 2)


def saved_planes():
    z = random_polar(4, requires_grad=True)
    loss = compiled(lambda z: z.angle().sum())(z)
    z.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def inductor_passes():
    z, x = pair(4)
    _, (code,) = run_and_get_code(compiled(lambda z, x: z + x, backend="inductor"), z, x)
    assert code.count("= torch.ops.aten.") == 1


def cache_misses_after_an_upgrade(function, value):
    counts = torch._dynamo.utils.counters["aot_autograd"]
    compiled(function, backend="inductor")(value)
    before = counts["autograd_cache_miss"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cache, "_source_digest", lambda: str(uuid4()))
        compiled(function, backend="inductor")(value)
    return counts["autograd_cache_miss"] - before


def cache_key():
    assert cache_misses_after_an_upgrade(lambda z: z * 3, random_polar(7)) == 1
    assert cache_misses_after_an_upgrade(lambda x: tp.cart(tp.to_polar(x)), torch.ones(7) * 1j) == 1


def pass_through(usual, *args, **kwargs):
    return usual(*args, **kwargs)


@pytest.mark.parametrize("name", patches.TABLE)
def test_torch_still_needs(name, monkeypatch):
    program = globals()[name]
    program()
    monkeypatch.setitem(patches.REPLACEMENTS, name, pass_through)
    try:
        with torch._functorch.config.patch(enable_autograd_cache=name == "cache_key"):
            program()
    except (Exception, pytest.fail.Exception):
        return
    pytest.skip(f"torch {torch.__version__} does without this patch")


def test_other_graphs_keep_their_cache_keys():
    patches.install(is_traced=True)
    assert cache_misses_after_an_upgrade(lambda x: x @ x, torch.ones(9, 9)) == 0


def test_every_target_exists():
    patches.install(is_traced=True)
    patches.require(*(patches.TABLE.keys() - {"torchscript_save", "async_save"}))


def test_a_renamed_target_costs_only_its_feature():
    program = """
import pytest, torch
del torch._C._nn.pad, torch.nn.utils.parametrize._maybe_set
import torch_polar as tp
from torch_polar._compat import patches
for name in ("assign_data", "returned_view", "copy_written_input"):
    patches.TABLE[name].targets[0] += "_renamed"

with pytest.warns(UserWarning, match="plain.data = polar"):
    z = tp.cis(torch.randn(3)).requires_grad_()
torch.compile(lambda z: z * z, backend="aot_eager")(z).abs().sum().backward()
torch.testing.assert_close(z.grad, 2 * tp.cart(z))
for program, feature in [(lambda z: z[1:], "a view"), (lambda z: z.mul_(2) * 3, "writes")]:
    with pytest.raises(Exception, match=f"cannot support .*{feature}"):
        torch.compile(program, backend="aot_eager", fullgraph=True)(z * 1)
"""
    run_python("-c", program)
