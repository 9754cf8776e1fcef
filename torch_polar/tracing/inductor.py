"""Spares a graph that Inductor compiles the passes over memory that eager mode does not make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_polar._compat.private import Op
from torch_polar.tracing.cache import uses_package
from torch_polar.tracing.derivative_kernels import use_eager_kernels


def _for_real_operands(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor takes pointwise ops apart, to fuse the pieces. But it generates no code for complex
    tensors, such as gradients, so each piece would be a pass of its own: three for a sum."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in args)
        return NotImplemented if is_complex else decomposition(*args, **kwargs)

    return decompose if isinstance(op, Op) and torch.Tag.pointwise in op.tags else decomposition


def _after_rewriting(
    stage: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    use_eager_kernels(module.graph)
    module.recompile()
    return stage(module, *args, **kwargs)


def spare_passes(
    usual: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], **options: Any
) -> Any:
    """Changes the options with which Inductor hands a graph of ours to AOTAutograd.

    Other back ends keep theirs, since they may have no kernels for the ops that they take apart.
    """
    partition: Any = options.get("partition_fn")
    is_inductor = getattr(partition, "__module__", "").startswith("torch._inductor")
    if is_inductor and uses_package(module, inputs):
        options["decompositions"] = {
            op: _for_real_operands(op, decomposition)
            for op, decomposition in options["decompositions"].items()
        }
        # A traced graph goes first to one of these two, as it has a backward pass or not.
        options["partition_fn"] = functools.partial(_after_rewriting, partition)
        if hasattr(compiler := options["inference_compiler"], "compiler_fn"):
            compiler.compiler_fn = functools.partial(_after_rewriting, compiler.compiler_fn)
    return usual(module, inputs, **options)
