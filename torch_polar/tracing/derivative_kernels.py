"""Has a traced graph work out its gradients by the kernels that eager mode uses.

Derivatives multiply and divide by conjugates. Torch traces each conjugate as a copy, which it may
keep for the backward pass, but our kernels can conjugate an operand as they read it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_polar._compat import private
from torch_polar.primitives import native, pointwise
from torch_polar.primitives.primitive import Primitive

aten = torch.ops.aten

_KERNELS = {p.op: p for p in vars(pointwise).values() if isinstance(p, Primitive) and not p.fusible}
# By torch's op, and by whether each of its operands is complex. A quotient of two complex tensors
# is left out: ours goes through polar form, and would round away a tiny part of a plain divisor.
_OF_PLAIN_OPERANDS: dict[tuple[Any, ...], Primitive] = {
    (aten.mul.Tensor, True, True): pointwise.plain_mul_plain,
    (aten.mul.Tensor, True, False): pointwise.plain_mul_real,
    (aten.mul.Tensor, False, True): pointwise.plain_mul_real,
    (aten.div.Tensor, True, False): pointwise.plain_div_real,
}


def _value(node: Any) -> Any:
    """The fake tensor that a node gave as it was traced."""
    return node.meta.get("val") if isinstance(node, Node) else None


def _same_strides(a: Tensor, b: Tensor) -> bool:
    """Later ops rely on the layout of a kernel's result, which follows that of its operands."""
    return all(private.always_holds(x == y) for x, y in zip(a.stride(), b.stride(), strict=True))


def _replace_plain_op(node: Node) -> None:
    """On the CPU, torch's ops copy a real or conjugated operand first, and divide slowly."""
    result, *operands = values = [_value(x) for x in (node, *node.args)]
    if not all(isinstance(x, Tensor) and x.is_cpu for x in values):
        return
    primitive = _OF_PLAIN_OPERANDS.get((node.target, *(x.is_complex() for x in operands)))
    dtype = result.dtype.to_real()
    if not primitive or dtype.itemsize < 4 or any(x.dtype.to_real() != dtype for x in operands):
        return
    ordered = node.args if operands[0].is_complex() else node.args[::-1]
    if _same_strides(primitive.op(*map(_value, ordered), dtype), result):
        node.target, node.args = primitive.op, (*ordered, dtype)


def _source(operand: Any, op: Any) -> Node | None:
    """If `operand` is a copy of `op(x)`, or that itself: the node that computes `op(x)`."""
    node = operand
    while node.target is aten.clone.default:
        node = node.args[0]
    if node.target is op and _same_strides(_value(operand), _value(node.args[0])):
        return node  # type: ignore[no-any-return]
    return None


def _skip_conjugated_copies(node: Node) -> None:
    primitive = _KERNELS[node.target]
    conjugated: Any = primitive.conjugated
    for k, argument in enumerate(private.arguments_of(primitive.op)):
        if not isinstance(_value(operand := node.args[k]), Tensor):
            continue
        can_negate = conjugated and argument.name.endswith("_phase")
        if view := _source(operand, aten._conj.default):
            node.update_arg(k, view)
        elif can_negate and (negation := _source(operand, aten.neg.default)):
            node.target = conjugated
            node.update_arg(k, negation.args[0])


def use_eager_kernels(graph: Graph) -> None:
    """Rewrites a functional graph, with its backward pass if it has one."""
    # If the graph writes to an input, a copy may be all that still has the old values.
    writes_input = any(node.target is aten.copy_.default for node in graph.nodes)
    for node in graph.nodes:
        if native and private.is_in_backward_pass(node):
            _replace_plain_op(node)
        if node.target in _KERNELS and not writes_input:
            _skip_conjugated_copies(node)
    graph.eliminate_dead_code()
