"""The __torch_dispatch__ of the tensor types, which finds each op's rule or falls back."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_polar._compat import private
from torch_polar._compat.private import Op
from torch_polar.dispatch import (  # noqa: F401 (importing registers the rules)
    arithmetic,
    collectives,
    factories,
    movement,
    readers,
    real_only,
    views,
    writes,
)
from torch_polar.dispatch.fallback import Args, Kwargs, fall_back, read
from torch_polar.dispatch.indexing import is_selective
from torch_polar.dispatch.operands import as_gradient
from torch_polar.dispatch.registry import REGISTRY, Role, rule_behind
from torch_polar.primitives import shortcut
from torch_polar.primitives.devices import may_use_complex
from torch_polar.tensors import PolarTensor, RealView

aten = torch.ops.aten
# The rules know these types. An op on any other subclass falls back, and leaves it to that one.
_FAMILIAR = frozenset((PolarTensor, RealView, *private.TRACING_TYPES))
_PRODUCTS = frozenset((aten.mul.Tensor, aten.div.Tensor))
_COPIES = frozenset((aten.detach.default, aten.clone.default))


def _by_rule(rule: Callable[..., Any], op: Op, *args: Any, **kwargs: Any) -> Any:
    result = writes.apply_rule(op, rule, args, kwargs)
    return _without_rule(op)(op, *args, **kwargs) if result is NotImplemented else result


def _short_first(name: str, usual: Callable[..., Any], op: Op, *args: Any, **kwargs: Any) -> Any:
    """The short path also serves the ops that a composite op or a backward pass is made of."""
    result = shortcut("serve_op", name, private.callable_of(op), args, kwargs)
    return usual(op, *args, **kwargs) if result is NotImplemented else result


@functools.cache
def _route(op: Op) -> Callable[..., Any]:
    """The function that runs this op. It takes the op, then the op's arguments."""
    usual, rule = _usual_route(op), REGISTRY.get((op, Role.REAL_ONLY_RULE))
    is_written = any(a.is_written for a in private.arguments_of(op))
    if op.namespace == "aten" and not is_written and not private.is_composite(op):
        usual = functools.partial(_short_first, private.name_of(op), usual)
    if is_written and is_selective(op):
        usual = functools.partial(writes.unless_parts_are_kept, usual)
    return functools.partial(real_only.by_device, rule, usual) if rule else usual


def _usual_route(op: Op) -> Callable[..., Any]:
    if (op, Role.HANDLER) in REGISTRY:
        return REGISTRY[op, Role.HANDLER]
    if (op, Role.RULE) in REGISTRY:
        return functools.partial(_by_rule, REGISTRY[op, Role.RULE])
    if op.namespace in collectives.NAMESPACES:
        return collectives.collective
    if any(a.is_written for a in private.arguments_of(op)) and (rule := rule_behind(op)):
        return writes.derive(op, rule)
    return _without_rule(op)


@functools.cache
def _without_rule(op: Op) -> Callable[..., Any]:
    """The route of an op that has no rule, or whose rule returned NotImplemented."""
    if private.is_composite(op):  # Autograd has taken these apart, except under inference_mode.
        return private.decompose
    if op is aten.clone.default:
        return views.clone_real_view
    if torch.Tag.inplace_view in op.tags:
        return views.restride
    if op.is_view:
        return views.view
    if private.name_of(op).startswith("_foreach_"):
        return writes.write_each
    return fall_back


def _for_torch(op: Op, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
    """Runs an op that torch called on its own, and keeps gradients plain.

    Torch's derivatives multiply the incoming gradient by saved tensors. A plain complex gradient
    stays plain in such a product. A real one, as in abs and the norms, would turn polar and lose
    its smaller part, so it is made complex first. A gradient that a user's code made polar is
    converted when AccumulateGrad copies it into a leaf's `.grad`.
    """
    if op in _PRODUCTS and PolarTensor in types and private.current_autograd_node() is not None:
        args = tuple(map(as_gradient, args))
    elif (
        op in _COPIES
        and (node := private.current_autograd_node())
        and node.name().endswith("AccumulateGrad")
        and (isinstance(args[0], RealView) or may_use_complex(args[0].device))
    ):
        return read("grad", args[0])
    return _run(op, types, args, kwargs)


def _run(op: Op, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
    route = _route(op) if _FAMILIAR.issuperset(types) else fall_back
    return route(op, *args, **kwargs)


def torch_dispatch(
    cls: type, op: Op, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    # Our __torch_function__ switches itself off for the call that it passes on. So if it is still
    # on, the op did not come from Python: torch called it, as in a backward pass.
    if not private.torch_function_enabled():
        return _run(op, types, args, kwargs or {})
    with private.no_torch_function():
        return _for_torch(op, types, args, kwargs or {})


private.never_compile_alone(torch_dispatch)
