"""RealView: `.real`, `.imag`, `view_as_real`, and every view of those."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_polar import _torch_private as private
from torch_polar.kernels import Planes, pointwise
from torch_polar.kernels.devices import has_complex
from torch_polar.kernels.primitive import alike, same_layout
from torch_polar.tensors.carving import carve
from torch_polar.tensors.planar import Geometry, PlanarTensor, geometry_of

_PARTS = pointwise.real, pointwise.imag


def span(geometry: Geometry) -> int:
    """How many elements lie from the first that a tensor touches to the last."""
    sizes, strides, _ = geometry
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _odd_dims(geometry: Geometry) -> list[int]:
    sizes, strides, _ = geometry
    return [d for d, stride in enumerate(strides) if stride % 2 and sizes[d] > 1 and 0 not in sizes]


def _is_paired(geometry: Geometry, odd_dims: list[int]) -> bool:
    """Whether one dimension runs over whole (real, imag) pairs, and no other splits them."""
    sizes, strides, offset = geometry
    d = odd_dims[0]
    return len(odd_dims) == 1 and strides[d] == 1 and sizes[d] % 2 == 0 and offset % 2 == 0


def _cover(geometry: Geometry) -> Geometry:
    """The complex elements that a real view touches; if it is irregular, all between its ends."""
    sizes, strides, offset = (
        list(geometry.sizes),
        [s // 2 for s in geometry.strides],
        geometry.offset,
    )
    if odd_dims := _odd_dims(geometry):
        if not _is_paired(geometry, odd_dims):
            return Geometry([(offset % 2 + span(geometry) + 1) // 2], [1], offset // 2)
        sizes.append(sizes.pop(odd_dims[0]) // 2)
        del strides[odd_dims[0]]
        strides.append(1)
    return Geometry(sizes, strides, offset // 2)


class RealView(PlanarTensor):
    """A real tensor that reads and writes the real and imaginary parts of a polar one.

    Its sizes, strides and offset are those that it would have over a plain tensor's interleaved
    memory, so every view of it is one more RealView. Its planes are the elements that it touches.
    """

    __slots__ = ()

    @classmethod
    def _over(cls, source: PlanarTensor, geometry: Geometry) -> "RealView":
        cover = _cover(geometry)
        planes = [carve(plane, cover) for plane in source._stored()]
        return cls._make(planes, geometry, planes[0].dtype, source)

    def _is_one_part(self) -> bool:
        """Whether it is all real or all imaginary parts, and so has the shape of its planes."""
        return not _odd_dims(geometry_of(self))

    def _part_of(self, planes: Sequence[Tensor]) -> "RealView":
        """The same part, of a view of its planes."""
        sizes, strides, offset = geometry_of(planes[0])
        offset = 2 * offset + geometry_of(self).offset % 2
        geometry = Geometry(sizes, [2 * stride for stride in strides], offset)
        return self._make(planes, geometry, self.dtype, self)

    def _plain(self) -> Tensor:
        geometry = geometry_of(self)
        if _odd_dims(geometry) and not has_complex(self.device):
            parts = [part(self._stored(), dtype=self.dtype) for part in _PARTS]
            values = self._view_in_parts(torch.stack(parts, -1).contiguous())
        elif _odd_dims(geometry):
            values = self._view_in(self._arrange(pointwise.cart(self._stored(), dtype=self.dtype)))
        else:
            values = _PARTS[geometry.offset % 2](self._stored(), dtype=self.dtype)
        return -values if self.is_neg() else values

    def _arrange(self, cartesian: Tensor) -> Tensor:
        runs_over_pairs = _odd_dims(geometry_of(self)) and cartesian.shape[-1] > 1
        return (
            cartesian.contiguous() if runs_over_pairs and cartesian.stride(-1) != 1 else cartesian
        )

    def _view_in(self, cartesian: Tensor) -> Tensor:
        return self._view_in_parts(torch.view_as_real(cartesian))

    def _view_in_parts(self, parts: Tensor) -> Tensor:
        geometry = geometry_of(self)
        odd_dims = _odd_dims(geometry)
        if not odd_dims:
            return parts.select(-1, geometry.offset % 2)
        if _is_paired(geometry, odd_dims):
            return parts.view(*parts.shape[:-2], -1).movedim(-1, odd_dims[0])
        return parts.as_strided(geometry.sizes, geometry.strides, geometry.offset % 2)

    def _cartesian_with(self, values: Tensor) -> Tensor:
        """The cartesian values of the stored planes, with `values` where this tensor lies."""
        cartesian = pointwise.cart(self._stored(), dtype=self.dtype)
        geometry, parts = geometry_of(self), torch.view_as_real(cartesian)
        odd_dims, part = _odd_dims(geometry), geometry.offset % 2
        if not odd_dims:
            parts = parts.select_scatter(values, -1, part)
        elif _is_paired(geometry, odd_dims):
            parts = values.movedim(odd_dims[0], -1).reshape(parts.shape)
        else:
            parts = parts.as_strided_scatter(values, geometry.sizes, geometry.strides, part)
        return torch.complex(*parts.unbind(-1))

    def _describe(self) -> str:
        return private.describe_tensor(self, "tensor", {"": self._plain()})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, bool]]:
        with private.no_torch_function():
            return ["_magnitude", "_phase"], (int(self.storage_offset() % 2), self.is_neg())

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        facts: tuple[int, bool],
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> "RealView":
        part, neg = facts
        planes = alike(inner["_magnitude"], inner["_phase"])
        cover = _cover(Geometry(sizes, strides, part))
        if not same_layout(planes.phase, cover.strides):  # A compiler chose another.
            planes = Planes(*(p.new_empty_strided(*cover[:2]).copy_(p) for p in planes))
        geometry = Geometry(sizes, strides, 2 * geometry_of(planes.phase).offset + part)
        return RealView._make(planes, geometry, planes.phase.dtype, None)._with_bits(False, neg)
