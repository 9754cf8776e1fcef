"""A quick way to index a polar tensor by tensors.

On the CPU, aten.index spends its time on working out each element's address, so indexing two planes
takes twice as long as indexing a plain tensor. index_select picks the same elements several times
as fast. So the indices are made into one list of positions, which serves both planes.
"""

import math

import torch
from torch import Tensor

from torch_polar._compat import private
from torch_polar.dispatch.indexing import Indices
from torch_polar.tensors import PolarTensor

# For fewer elements than this, the extra calls cost more than they save.
_WORTHWHILE = 2048


def _positions(sizes: torch.Size, indices: list[Tensor]) -> Tensor | None:
    """What the indices pick from a contiguous tensor of these sizes, as positions in its storage.

    None if they are malformed or out of range, which torch's own op will report.
    """
    positions, dim = None, 0
    for index in indices:
        if index.dtype is torch.bool:
            if index.shape != sizes[dim : dim + index.dim()]:
                return None
            size, dim = index.numel(), dim + index.dim()
            index = index.view(-1).nonzero().view(-1)
        else:
            size, dim = sizes[dim], dim + 1
            low, high = map(int, index.aminmax())
            if low < -size or high >= size:
                return None
            index = index.long() % size if low < 0 else index.long()
        try:
            positions = index if positions is None else positions * size + index
        except RuntimeError:  # They do not broadcast.
            return None
    return positions


def _is_usual(index: Tensor | None) -> bool:
    return (
        type(index) is Tensor
        and index.dtype in (torch.int64, torch.int32, torch.bool)
        and index.is_cpu
        and index.is_contiguous()
        and index.dim() > 0
        and index.numel() > 0
    )


def select(z: PolarTensor, indices: Indices) -> PolarTensor | None:
    """What aten.index gives, or None to leave the work to that.

    The indices must be adjacent and everything contiguous, or torch's result would have another
    layout. Nothing may be tracing, since this looks at the values of the indices.
    """
    if not z.is_cpu or not z.is_contiguous() or z._is_traced() or private.has_dispatch_modes():
        return None
    start = next((dim for dim, index in enumerate(indices) if index is not None), 0)
    given: list[Tensor] = indices[start:]  # type: ignore[assignment]
    if not all(map(_is_usual, given)):
        return None
    stop = start + sum(index.dim() if index.dtype is torch.bool else 1 for index in given)
    before, within, after = z.shape[:start], z.shape[start:stop], z.shape[stop:]
    indexed = math.prod(index.numel() for index in given) * before.numel() * after.numel()
    if indexed < _WORTHWHILE or not start < stop <= z.dim():
        return None
    if (positions := _positions(within, given)) is None:
        return None
    planes = (
        plane.flatten(start, stop - 1).index_select(start, positions.view(-1))
        for plane in z._planes()
    )
    return PolarTensor._from_planes([x.view(*before, *positions.shape, *after) for x in planes])
