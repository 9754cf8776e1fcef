"""The one table of what to do for each op. An op that is not in it converts: see fallback.py."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from torch_polar._compat import private
from torch_polar._compat.private import Op

Signature = tuple[str, ...]


class Role(enum.Enum):
    # Takes its op's own arguments, with real views already read. Returns a new tensor, or
    # NotImplemented to fall back after all. The in-place and out= forms follow (see writes.py).
    RULE = enum.auto()
    # For an op that aliases, writes or only looks at metadata. Takes the op, then its arguments
    # untouched.
    HANDLER = enum.auto()
    # A rule that is tried ahead of those two on a device with no complex dtype (see real_only.py).
    REAL_ONLY_RULE = enum.auto()


REGISTRY: dict[tuple[Op, Role], Callable[..., Any]] = {}


def listed_in[F: Callable](table: dict[Any, Callable[..., Any]], *keys: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def rule[F: Callable](*ops: Op, role: Role = Role.RULE) -> Callable[[F], F]:
    return listed_in(REGISTRY, *((op, role) for op in ops))


def handler[F: Callable](*ops: Op) -> Callable[[F], F]:
    return rule(*ops, role=Role.HANDLER)


def rule_family[F: Callable](*ops: Op, role: Role = Role.RULE) -> Callable[[F], F]:
    """As `rule`, for a function that takes the op first."""

    def register(function: F) -> F:
        REGISTRY.update({(op, role): functools.partial(function, op) for op in ops})
        return function

    return register


def rules() -> dict[Op, Callable[..., Any]]:
    return {op: function for (op, role), function in REGISTRY.items() if role is Role.RULE}


@functools.cache
def _signature(op: Op) -> Signature:
    """What an op has in common with its in-place and out= forms."""
    arguments = (a.type for a in private.arguments_of(op) if not a.is_out)
    return (op.namespace, private.name_of(op).removesuffix("_"), *arguments)


def rule_behind(op: Op) -> Callable[..., Any] | None:
    """The rule of which `op` is the in-place or the out= form."""
    return next((f for other, f in rules().items() if _signature(other) == _signature(op)), None)
