"""RealView: `.real`, `.imag`, `view_as_real`, and every view of those."""

import torch
from torch import Tensor

from torch_polar import _torch_private as private
from torch_polar.kernels import pointwise
from torch_polar.tensors.planar import Geometry, PlanarTensor, geometry_of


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
        planes = [plane.as_strided(*cover) for plane in source._stored()]
        return cls._make(planes, geometry, planes[0].dtype, source)

    def _plain(self) -> Tensor:
        geometry = geometry_of(self)
        if _odd_dims(geometry):
            values = self._view_in(self._arrange(pointwise.cart(self._stored(), dtype=self.dtype)))
        else:
            part = pointwise.imag if geometry.offset % 2 else pointwise.real
            values = part(self._stored(), dtype=self.dtype)
        return -values if self.is_neg() else values

    def _arrange(self, cartesian: Tensor) -> Tensor:
        runs_over_pairs = _odd_dims(geometry_of(self)) and cartesian.shape[-1] > 1
        return (
            cartesian.contiguous() if runs_over_pairs and cartesian.stride(-1) != 1 else cartesian
        )

    def _view_in(self, cartesian: Tensor) -> Tensor:
        geometry, parts = geometry_of(self), torch.view_as_real(cartesian)
        odd_dims = _odd_dims(geometry)
        if not odd_dims:
            return parts.select(-1, geometry.offset % 2)
        if _is_paired(geometry, odd_dims):
            return parts.view(*parts.shape[:-2], -1).movedim(-1, odd_dims[0])
        return parts.as_strided(geometry.sizes, geometry.strides, geometry.offset % 2)

    def _describe(self) -> str:
        return private.describe_tensor(self, "tensor", {"": self._plain()})
