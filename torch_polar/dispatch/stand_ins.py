"""Lets one of torch's own ops write to polar tensors and real views, through plain stand-ins."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_polar import conversion_counts
from torch_polar._compat import private
from torch_polar.primitives import Planes, pointwise
from torch_polar.tensors import Geometry, PlanarTensor, RealView, geometry_of, written_parts
from torch_polar.tensors.planar import span, toggled
from torch_polar.tensors.written_parts import Place

# The ops that only add something to their target, as the step of an optimiser does.
ADDITIVE = [
    prefix + name
    for prefix in ("", "_foreach_")
    for name in ("add_", "sub_", "addcmul_", "addcdiv_")
]


def has_repeats(tensor: Tensor) -> bool:
    """Whether it is expanded, which makes torch refuse most writes."""
    return any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _without_repeats(plane: Tensor, strides: Sequence[int]) -> Tensor:
    for d, stride in enumerate(strides):
        plane = plane.narrow(d, 0, 1) if stride == 0 and plane.shape[d] > 1 else plane
    return plane


def resize_like(out: Tensor, result: Tensor) -> Tensor:
    """An out= argument that has to be resized takes the layout that the op chose."""
    if out.shape == result.shape:
        return out
    strides = torch.empty_like(result, device="meta").stride()
    return out.resize_(result.shape).as_strided_(result.shape, strides)


def overwrite(planes: Planes, new: Iterable[Tensor]) -> None:
    for plane, values in zip(planes, new, strict=True):
        plane.copy_(values)


def updated(planes: Planes, values: Tensor) -> Planes:
    """The planes of plain values that replace, and may well have been computed from, `planes`."""
    dtype = planes.phase.dtype
    if dtype != torch.float16:
        return pointwise.rewrite(planes, values, dtype=dtype)  # type: ignore[no-any-return]
    # `rewrite` would compare the values with those of the planes in single precision.
    before = pointwise.cart(planes, dtype=dtype)
    return pointwise.convert_changes(planes, before, values, dtype=dtype)  # type: ignore[no-any-return]


def _view_of(buffer: Tensor, start: int, tensor: PlanarTensor) -> Tensor:
    """`tensor`, as a view of a complex buffer that stands for its storage from `start` on."""
    sizes, strides, offset = geometry_of(tensor)
    if isinstance(tensor, RealView):
        return torch.view_as_real(buffer).as_strided(sizes, strides, offset - 2 * start)
    return buffer.as_strided(sizes, strides, offset - start)


class _Converted(NamedTuple):
    """The elements of an argument that were converted for its stand-in."""

    place: Place
    planes: Planes  # Views of the argument's own, or copies if `place` lists positions.
    before: Tensor | None  # Their cartesian values, or None if the stand-in started at zero.
    after: Tensor  # The memory of the stand-in: like `before`, or indexed by those positions.


class StandIns(dict[int, Tensor]):
    """Plain stand-ins, by `id`, for the arguments that an op writes and those that alias them.

    Nothing reaches the planes before `commit`, so an op that raises changes nothing. Only the
    change is written back, and an element that the op leaves alone keeps its bits: otherwise the
    same small error would be added at each step of an optimiser.

    With `exact_layout`, each stand-in has the strides of its argument. `selective` says that the op
    writes only some elements. `touched`, from indexing.py, gives the only elements of the first
    argument that need converting. If the op is `additive`, a stand-in may start at zero and end as
    the step to take, which saves a conversion.
    """

    def __init__(
        self,
        name: str,
        written: list[PlanarTensor],
        arguments: list[PlanarTensor],
        *,
        exact_layout: bool = False,
        selective: bool = False,
        additive: bool = False,
        touched: Tensor | None = None,
    ) -> None:
        self._name, self._selective = name, selective
        self._written = {id(tensor) for tensor in written}
        self._writes: list[tuple[PlanarTensor, _Converted, Geometry]] = []
        by_storage: dict[int, list[PlanarTensor]] = defaultdict(list)
        for tensor in arguments:
            by_storage[private.storage_id(tensor._phase)].append(tensor)
        for aliases in by_storage.values():
            group = {id(tensor): tensor for tensor in aliases}
            if touched is not None and len(aliases) == 1 and aliases[0] is arguments[0]:
                self._add_touched(arguments[0], touched)
            elif not self._written.isdisjoint(group):
                first, *others = sorted(group.values(), key=lambda t: id(t) not in self._written)
                if first._is_traced() and self._written.isdisjoint(map(id, others)):
                    others = []  # A graph reads its operands before it writes, so none overlaps.
                if others or exact_layout or has_repeats(first):
                    self._add_together([first, *others])
                elif additive and len(aliases) == 1 and self._can_take_step(first):
                    self._add_zeros(first)
                else:
                    self._add_alone(first)

    def _add(self, tensor: PlanarTensor, converted: _Converted, stand_in: Tensor) -> None:
        self[id(tensor)] = toggled(stand_in, tensor.is_conj(), tensor.is_neg())
        if id(tensor) in self._written:
            self._writes.append((tensor, converted, geometry_of(stand_in)))

    def _add_alone(self, tensor: PlanarTensor) -> None:
        place, planes = tensor._cover(), tensor._stored()
        before = tensor._arrange(self._read(tensor, place, planes))
        after = before.clone()
        self._add(tensor, _Converted(place, planes, before, after), tensor._view_in(after).detach())

    def _can_take_step(self, tensor: PlanarTensor) -> bool:
        """Not with kept parts, which the planes do not tell; nor in a graph, which may be bound for
        a back end that cannot make complex zeros."""
        has_parts = written_parts.exist(tensor._phase) or self._writes_single_parts(tensor)
        return not has_parts and not tensor._is_traced()

    def _add_zeros(self, tensor: PlanarTensor) -> None:
        conversion_counts.record(self._name, tensor._phase.numel())
        dtype = torch.promote_types(tensor._phase.dtype, torch.complex64)
        # -0 changes nothing that it is added to, not even the sign of a zero.
        step = tensor._arrange(torch.full_like(tensor._phase, complex(-0.0, -0.0), dtype=dtype))
        converted = _Converted(tensor._cover(), tensor._stored(), None, step)
        self._add(tensor, converted, tensor._view_in(step).detach())

    def _add_together(self, tensors: list[PlanarTensor]) -> None:
        """Lays the stand-ins out in one buffer, so that the op sees how they overlap."""
        covers = [tensor._cover() for tensor in tensors]
        start = min(cover.offset for cover in covers)
        end = max(cover.offset + span(cover) for cover in covers)
        buffer = None
        for tensor, (_, strides, offset) in zip(tensors, covers, strict=True):
            planes = Planes(*(_without_repeats(plane, strides) for plane in tensor._stored()))
            place = Geometry(planes.phase.shape, strides, offset)
            before = self._read(tensor, place, planes)
            buffer = before.new_empty(end - start) if buffer is None else buffer
            after = buffer.as_strided(place.sizes, strides, offset - start).copy_(before)
            converted = _Converted(place, planes, before, after)
            self._add(tensor, converted, _view_of(buffer, start, tensor))

    def _add_touched(self, tensor: PlanarTensor, positions: Tensor) -> None:
        """The stand-in holds garbage elsewhere. Memory that is never touched costs no time."""
        planes = Planes(*(plane[positions] for plane in tensor._storages()))
        before, cover = self._read(tensor, positions, planes), tensor._cover()
        buffer = before.new_empty(cover.offset + span(cover)).index_put_((positions,), before)
        self._add(
            tensor, _Converted(positions, planes, before, buffer), _view_of(buffer, 0, tensor)
        )

    def _read(self, tensor: PlanarTensor, place: Place, planes: Planes) -> Tensor:
        conversion_counts.record(self._name, planes.phase.numel())
        return written_parts.read(tensor._phase, place, planes)

    def _new_planes(self, planes: Planes, before: Tensor, after: Tensor) -> Planes:
        dtype = planes.phase.dtype
        if written_parts.exist(planes.phase):  # Then `before` need not be `cart` of the planes.
            return pointwise.convert_changes(planes, before, after, dtype=dtype)  # type: ignore[no-any-return]
        return pointwise.rewrite(planes, after, dtype=dtype)  # type: ignore[no-any-return]

    def _writes_single_parts(self, tensor: PlanarTensor) -> bool:
        """Whether the op may write one part of an element alone. See Note [Written parts]."""
        return isinstance(tensor, RealView) and (self._selective or not tensor._has_whole_pairs())

    def commit(self) -> None:
        """Stores what the op has written to the stand-ins."""
        for target, (place, planes, before, after), geometry in self._writes:
            stand_in = self[id(target)]
            # The op may have resized its out=, perhaps twice, or conjugated it lazily.
            if geometry_of(stand_in) != geometry or stand_in.is_conj() != target.is_conj():
                resize_like(target, stand_in).copy_(stand_in)
            elif before is None:
                overwrite(planes, pointwise.advance(planes, after, dtype=planes.phase.dtype))
            else:
                self._store(target, place, planes, before, after)

    def _store(
        self, target: PlanarTensor, place: Place, planes: Planes, before: Tensor, after: Tensor
    ) -> None:
        after = after[place] if isinstance(place, Tensor) else after
        # A selective op must not forget the parts of the elements that it has left alone.
        if self._writes_single_parts(target) or (
            self._selective and written_parts.exist(target._phase)
        ):
            new = written_parts.write(target._phase, place, planes, before, after)
        else:
            new = self._new_planes(planes, before, after)
            written_parts.forget(target)
        if isinstance(place, Tensor):
            for plane, values in zip(target._storages(), new, strict=True):
                plane[place] = values
        else:
            overwrite(planes, new)
