"""Spares a graph that Inductor compiles the passes over memory that eager mode does not make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_polar._compat import private
from torch_polar._compat.private import Op
from torch_polar.primitives import pointwise
from torch_polar.primitives.primitive import Primitive
from torch_polar.tracing.cache import uses_package

aten = torch.ops.aten

_CONJUGATING = {
    primitive.op: primitive.conjugated
    for primitive in vars(pointwise).values()
    if isinstance(primitive, Primitive) and primitive.conjugated
}


def _for_real_operands(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor takes pointwise ops apart, to fuse the pieces. But it generates no code for complex
    tensors, such as gradients, so each piece would be a pass of its own: three for a sum."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in args)
        return NotImplemented if is_complex else decomposition(*args, **kwargs)

    return decompose if isinstance(op, Op) and torch.Tag.pointwise in op.tags else decomposition


def _before_negation(plane: Node) -> Node | None:
    """The node of which `plane` is the negation, if a kernel can read that in its place."""
    negation: Any = plane
    while negation.target is aten.clone.default:
        negation = negation.args[0]
    if negation.target is not aten.neg.default:
        return None
    source: Node = negation.args[0]
    # Later ops rely on the layout of the kernel's result, which follows that of its operands.
    strides = zip(plane.meta["val"].stride(), source.meta["val"].stride(), strict=True)
    return source if all(private.always_holds(a == b) for a, b in strides) else None


def _conjugate_in_kernels(graph: Graph) -> None:
    """Has a kernel conjugate its polar operand as it reads, as in eager mode.

    Derivatives multiply by conjugates. Torch traces each as a negated copy of the phase plane, and
    would keep those copies for the backward pass.
    """
    if any(node.target is aten.copy_.default for node in graph.nodes):
        return  # The graph writes to an input, so a copy may be all that has the old phases.
    for node in graph.nodes:
        if node.target in _CONJUGATING:
            names = [argument.name for argument in private.arguments_of(node.target)]
            at = next(k for k, name in enumerate(names) if name.endswith("_phase"))
            if source := _before_negation(node.args[at]):
                node.target = _CONJUGATING[node.target]
                node.update_arg(at, source)
    graph.eliminate_dead_code()


def _after_conjugating(
    stage: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    _conjugate_in_kernels(module.graph)
    module.recompile()
    return stage(module, *args, **kwargs)


def spare_passes(
    usual: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], **options: Any
) -> Any:
    """Changes the options with which Inductor hands a graph of ours to AOTAutograd.

    Other back ends keep theirs, since they may have no kernels for the ops that they take apart.
    """
    partition = options.get("partition_fn")
    is_inductor = getattr(partition, "__module__", "").startswith("torch._inductor")
    if is_inductor and uses_package(module, inputs):
        options["decompositions"] = {
            op: _for_real_operands(op, decomposition)
            for op, decomposition in options["decompositions"].items()
        }
        # A traced graph goes first to one of these two, as it has a backward pass or not.
        options["partition_fn"] = functools.partial(_after_conjugating, partition)
        if hasattr(compiler := options["inference_compiler"], "compiler_fn"):
            compiler.compiler_fn = functools.partial(_after_conjugating, compiler.compiler_fn)
    return usual(module, inputs, **options)
