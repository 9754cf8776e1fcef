"""Views of a plane by its new geometry, without as_strided while tracing.

In a graph, as_strided ties the result to the layout that its operand had while it was traced. ONNX
and Inductor keep no such layout, and would read the wrong elements.
"""

import math

from torch import Tensor

from torch_polar.tensors.planar import Geometry


def _real_dims(geometry: Geometry) -> list[int]:
    """Those that step through memory, outermost first."""
    dims: list[int] = []
    for d, (size, stride) in enumerate(zip(geometry.sizes, geometry.strides, strict=True)):
        if size != 1 and stride != 0:
            dims.insert(sum(bool(geometry.strides[e] >= stride) for e in dims), d)
    return dims


def _core(geometry: Geometry) -> Geometry:
    """Its real dimensions alone."""
    sizes, strides = ([values[d] for d in _real_dims(geometry)] for values in geometry[:2])
    return Geometry(sizes, strides, geometry.offset)


def _merged(core: Geometry) -> Geometry:
    """With as few dimensions as can be."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(core.sizes, core.strides, strict=True):
        if strides and strides[-1] == size * stride:
            size, _ = size * sizes.pop(), strides.pop()
        sizes.append(size)
        strides.append(stride)
    return Geometry(sizes, strides, core.offset)


def _slice(plane: Tensor, have: Geometry, want: Geometry) -> Tensor | None:
    """Slices or selects in each dimension, if that gives the wanted geometry."""
    rest, kept = want.offset - have.offset, 0
    for size, stride in zip(have.sizes, have.strides, strict=True):
        start, rest, last = rest // stride, rest % stride, rest // stride
        is_kept = kept < len(want.sizes) and want.strides[kept] >= stride
        if is_kept:
            step = want.strides[kept] // stride
            last = start + (want.sizes[kept] - 1) * step
        if start < 0 or last >= size or (is_kept and want.strides[kept] != step * stride):
            return None
        plane = plane[(*[slice(None)] * kept, slice(start, last + 1, step) if is_kept else start)]
        kept += bool(is_kept)
    return plane if rest == 0 and kept == len(want.sizes) else None


def _carve_core(plane: Tensor, have: Geometry, want: Geometry) -> Tensor | None:
    whole, part = _merged(have), _merged(want)
    if math.prod(want.sizes) == math.prod(have.sizes):
        return plane.view(want.sizes) if whole == part else None
    if len(whole.sizes) == len(part.sizes) == 1:
        run = _slice(plane.view(-1), whole, part)
        return None if run is None else run.view(want.sizes)
    return _slice(plane, have, want)


def carve(plane: Tensor, have: Geometry, want: Geometry) -> Tensor:
    """The view that has the geometry `want`, of a plane that has, or stands for, `have`."""
    if type(plane) is Tensor:
        return plane.as_strided(*want)
    if any(size == 0 for size in want.sizes):
        return plane.new_empty(want.sizes)
    dims = _real_dims(have)
    plane = plane.permute([*dims, *(d for d in range(plane.dim()) if d not in dims)])
    while plane.dim() > len(dims):
        plane = plane.select(-1, 0)
    if (core := _carve_core(plane, _core(have), _core(want))) is None:
        raise NotImplementedError(
            "this view of the real and imaginary parts of a polar tensor cannot be traced: take "
            "it of torch_polar.cart(z), or take the view first and the parts afterwards"
        )
    dims = _real_dims(want)
    core = core.permute([dims.index(d) for d in sorted(dims)])
    for d in range(len(want.sizes)):
        core = core if d in dims else core.unsqueeze(d)
    # A write through an expand is traced as adding a difference, which rounds.
    return core if list(core.shape) == list(want.sizes) else core.expand(want.sizes)
