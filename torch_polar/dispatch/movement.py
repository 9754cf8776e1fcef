"""Rules that only move elements about, and so act on each plane in turn."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_polar._compat.private import Op
from torch_polar.dispatch.indexing import Indices
from torch_polar.dispatch.operands import (
    Operand,
    as_planes,
    is_plain_complex,
    plane_dtype,
    result_dtype,
    split_number,
)
from torch_polar.dispatch.registry import rule, rule_family
from torch_polar.dispatch.selection import select
from torch_polar.primitives import Planes
from torch_polar.primitives.primitive import alike
from torch_polar.tensors import PolarTensor

aten = torch.ops.aten


def _join(magnitude: Tensor | list[Tensor], phase: Tensor | list[Tensor]) -> Any:
    if isinstance(magnitude, Tensor) and isinstance(phase, Tensor):
        return PolarTensor._from_planes(alike(magnitude, phase))
    return list(map(_join, magnitude, phase))


def _planes_of(x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [plane.to(dtype) for plane in as_planes(x, dtype)]


@rule_family(
    aten.clone.default,
    aten._pin_memory.default,
    aten._unsafe_index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.take.default,
    aten.masked_select.default,
    aten.roll.default,
    aten.flip.default,
    aten.rot90.default,
    aten.repeat.default,
    aten.tril.default,
    aten.triu.default,
    aten.diag_embed.default,
    *(
        getattr(aten, f"{mode}_pad{n}d").default
        for mode in ("reflection", "replication")
        for n in (1, 2, 3)
    ),
    aten.as_strided_copy.default,
)
def rearrange(op: Op, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(z, PolarTensor):
        return NotImplemented
    return _join(*(op(plane, *args, **kwargs) for plane in z._planes()))


@rule(aten.index.Tensor)
def index(z: Tensor, indices: Indices) -> PolarTensor:
    selected = select(z, indices) if isinstance(z, PolarTensor) else None
    return rearrange(aten.index.Tensor, z, indices) if selected is None else selected


@rule(aten._to_copy.default)
def to_copy(z: PolarTensor, *, dtype: torch.dtype | None = None, **kwargs: Any) -> PolarTensor:
    dtype = dtype or z.dtype
    if dtype not in (torch.complex32, torch.complex64, torch.complex128):
        return NotImplemented
    return rearrange(aten._to_copy.default, z, dtype=plane_dtype(dtype), **kwargs)


@rule_family(aten.cat.default, aten.stack.default)
def concatenate(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> PolarTensor:
    if any(map(is_plain_complex, tensors)):
        return NotImplemented
    dtype = plane_dtype(functools.reduce(torch.promote_types, {t.dtype for t in tensors}))
    return _join(
        *(op(planes, dim) for planes in zip(*(as_planes(t, dtype) for t in tensors), strict=True))
    )


@rule(aten.where.self)
def where(condition: Tensor, a: Tensor, b: Tensor) -> PolarTensor:
    if condition.is_complex() or is_plain_complex(a) or is_plain_complex(b):
        return NotImplemented
    dtype = result_dtype(a, b)
    pairs = zip(_planes_of(a, dtype), _planes_of(b, dtype), strict=True)
    return _join(*(torch.where(condition, x, y) for x, y in pairs))


# Ops that put a number or a tensor into their first argument, and where among the rest it stands.
_INSERTED_AT = {
    aten.constant_pad_nd.default: 1,
    aten.masked_fill.Scalar: 1,
    aten.masked_fill.Tensor: 1,
    aten.index_fill.int_Scalar: 2,
    aten.index_fill.int_Tensor: 2,
    aten.scatter.value: 2,
    aten.slice_scatter.default: 0,
    aten.select_scatter.default: 0,
    aten.diagonal_scatter.default: 0,
    aten.as_strided_scatter.default: 0,
    aten.copy.default: 0,
}


def split_value(value: Operand, dtype: torch.dtype) -> Sequence[Tensor | float]:
    return _planes_of(value, dtype) if isinstance(value, Tensor) else split_number(value)


@rule_family(*_INSERTED_AT)
def insert(op: Op, z: Tensor, *args: Any) -> PolarTensor:
    at = _INSERTED_AT[op]
    value = args[at] if at < len(args) else 0
    if not isinstance(z, PolarTensor) or is_plain_complex(value):
        return NotImplemented
    values = split_value(value, z._phase.dtype)
    return _join(
        *(
            op(plane, *args[:at], v, *args[at + 1 :])
            for plane, v in zip(z._planes(), values, strict=True)
        )
    )


def pack(planes: Planes) -> Tensor:
    """Magnitude and phase as the two parts of one complex tensor, so that they move together.

    Where the index of a scatter repeats, any one source may win. Moving the planes separately could
    pair the magnitude of one source with the phase of another.
    """
    return torch.complex(
        *(plane.to(torch.promote_types(plane.dtype, torch.float32)) for plane in planes)
    )


def unpack(packed: Tensor, dtype: torch.dtype) -> Planes:
    return Planes(*(part.to(dtype, copy=True) for part in torch.view_as_real(packed).unbind(-1)))


# Ops that copy a source into indexed elements, and where the source stands among the rest.
_SCATTERED_AT = {
    aten.index_put.default: 1,
    aten.index_copy.default: 2,
    aten.scatter.src: 2,
    aten.masked_scatter.default: 1,
    aten.put.default: 1,
}


@rule_family(*_SCATTERED_AT)
def scatter(op: Op, z: Tensor, *args: Any) -> PolarTensor:
    at = _SCATTERED_AT[op]
    source, accumulate = args[at], any(args[at + 1 :])
    if (
        accumulate
        or not isinstance(z, PolarTensor)
        or not isinstance(source, PolarTensor)
        or z.dtype != source.dtype
    ):
        return NotImplemented
    return _join(*unpack(op(pack(z._planes()), *args[:at], pack(source._planes())), z._phase.dtype))
