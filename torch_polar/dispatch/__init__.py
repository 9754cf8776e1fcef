"""Gives the tensor types their __torch_dispatch__, which finds each op's rule or falls back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_polar import _torch_private as private
from torch_polar._torch_private import Op
from torch_polar.dispatch import (
    arithmetic,
    collectives,
    factories,
    movement,
    readers,
    views,
    writes,
)
from torch_polar.dispatch.fallback import fall_back, read
from torch_polar.dispatch.registry import HANDLERS, RULES, rule_behind
from torch_polar.tensors import PlanarTensor, PolarTensor, RealView

aten = torch.ops.aten
_FAMILIAR = frozenset((PolarTensor, RealView, *private.TRACING_TYPES))


def _by_rule(op: Op, *args: Any, **kwargs: Any) -> Any:
    result = writes.apply_rule(op, RULES[op], args, kwargs)
    return fall_back(op, *args, **kwargs) if result is NotImplemented else result


@functools.cache
def _route(op: Op) -> Callable[..., Any]:
    if op in HANDLERS:
        return HANDLERS[op]
    if op in RULES:
        return _by_rule
    if op.namespace in collectives.NAMESPACES:
        return collectives.collective
    if any(a.is_written for a in private.arguments_of(op)) and (rule := rule_behind(op)):
        return writes.derive(op, rule)
    if private.is_composite(op):  # Autograd has taken these apart, except under inference_mode.
        return private.decompose
    if torch.Tag.inplace_view in op.tags:
        return views.restride
    if op.is_view:
        return views.view
    if private.name_of(op).startswith("_foreach_"):
        return writes.write_each
    return fall_back


def _keep_gradient_plain(op: Op, args: tuple[Any, ...], node: Any) -> tuple[Any, ...]:
    """Adjusts an op that torch calls on its own in a backward pass, so that it returns plain.

    A derivative is linear in the incoming gradient, so one that is plain and complex stays so. A
    real one would turn polar in a product (as in abs and the norms), and would then lose its
    smaller part. One that a user's code made polar is converted as it reaches a leaf.
    """
    if op in (aten.mul.Tensor, aten.div.Tensor):
        return tuple(
            x.to(torch.promote_types(x.dtype, torch.complex32))
            if isinstance(x, Tensor) and x.is_floating_point()
            else x
            for x in args
        )
    if op in (aten.detach.default, aten.clone.default) and node.name().endswith("AccumulateGrad"):
        return (read("grad", args[0]),)
    return args


def _dispatch(
    cls: type,
    op: Op,
    types: tuple[type, ...],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    # A call from Python has been through __torch_function__, which leaves that switched off.
    if private.torch_function_enabled():
        with private.no_torch_function():
            if (node := private.current_autograd_node()) is not None:
                args = _keep_gradient_plain(op, args, node)
                if op in (aten.detach.default, aten.clone.default) and not isinstance(
                    args[0], PlanarTensor
                ):
                    return args[0]
            return _dispatch(cls, op, types, args, kwargs)
    route = _route(op) if _FAMILIAR.issuperset(types) else fall_back
    return route(op, *args, **(kwargs or {}))


PlanarTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
