"""Turns a portable twin into a torch op, for which csrc/ registers native kernels.

    @Primitive
    def mul(a: Planes, b: Planes) -> Planes: ...

declares `torch_polar::mul`, with the twin as its kernel on devices that have no other, and while
tracing. `mul(a, b, dtype=torch.float32)` runs the op; `mul.twin(a, b)` is the bare formula.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

LIBRARY = torch.library.Library("torch_polar", "FRAGMENT")


class Planes(NamedTuple):
    """Magnitude >= 0, and phase in half-turns in [-1, 1]."""

    magnitude: Tensor
    phase: Tensor


class Parts(NamedTuple):
    """How a twin sees a plain complex tensor."""

    real: Tensor
    imag: Tensor


class Pair(NamedTuple):
    """Two real results."""

    first: Tensor
    second: Tensor


def define(name: str, signature: str, portable: Callable[..., Any]) -> Any:
    LIBRARY.define(name + signature)
    LIBRARY.impl(name, portable, "CompositeImplicitAutograd")
    return getattr(torch.ops.torch_polar, name).default


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def alike(magnitude: Tensor, phase: Tensor) -> Planes:
    """Gives both planes one size and one layout."""
    if magnitude.shape != phase.shape or magnitude.stride() != phase.stride():
        magnitude, phase = (
            plane.clone(memory_format=torch.contiguous_format)
            for plane in torch.broadcast_tensors(magnitude, phase)
        )
    return Planes(magnitude, phase)


class Primitive:
    """A pointwise op. Its operands broadcast, and are read in any floating-point dtype.

    `dtype` is that of the real components of the result. The work is done in at least float32,
    and in float64 if the primitive is `wide`.
    """

    def __init__(self, twin: Callable[..., Any], wide: bool = False) -> None:
        self.twin = twin
        self.wide = wide
        self.name = twin.__name__
        self.operands = dict(twin.__annotations__)
        self.result = self.operands.pop("return")
        arguments = "".join(
            f"Tensor {name}_magnitude, Tensor {name}_phase, "
            if kind is Planes
            else f"Tensor {name}, "
            for name, kind in self.operands.items()
        )
        returns = "(Tensor, Tensor)" if self.result in (Planes, Pair) else "Tensor"
        self.op = define(self.name, f"({arguments}ScalarType dtype) -> {returns}", self.portable)
        for key in ("Conjugate", "Negative"):
            LIBRARY.impl(self.name, torch.library.fallthrough_kernel, key)

    def __call__(self, *operands: Tensor | Planes, dtype: torch.dtype) -> Any:
        tensors: list[Tensor] = []
        for operand in operands:
            tensors += operand if isinstance(operand, tuple) else (operand,)
        result = self.op(*tensors, dtype)
        return Planes(*result) if self.result is Planes else result

    def portable(self, *arguments: Any) -> Any:
        """The op in terms of its twin: differentiable, and for any device."""
        *tensors, dtype = arguments
        # Only 0-d tensors on the CPU may join tensors on another device.
        is_scalar = [t.is_cpu and t.dim() == 0 for t in tensors]
        device = next(
            (t for t, s in zip(tensors, is_scalar, strict=True) if not s), tensors[0]
        ).device
        working = torch.promote_types(dtype, widest_float(device) if self.wide else torch.float32)

        def reals() -> Iterator[Tensor]:
            for tensor, scalar in zip(tensors, is_scalar, strict=True):
                parts = (
                    torch.view_as_real(tensor.resolve_conj()).unbind(-1)
                    if tensor.is_complex()
                    else [tensor]
                )
                yield from (part.to(device if scalar else part.device, working) for part in parts)

        real = reals()
        result = self.twin(
            *(
                next(real) if kind is Tensor else kind(next(real), next(real))
                for kind in self.operands.values()
            )
        )
        if self.result is Tensor:
            return result.to(dtype)
        first, second = (part.to(dtype) for part in result)
        return torch.complex(first, second) if self.result is Parts else tuple(alike(first, second))


WidePrimitive = functools.partial(Primitive, wide=True)
