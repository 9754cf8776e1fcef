"""Views of a plane by its new geometry, without as_strided while tracing.

In a graph, as_strided ties the result to the layout that its operand had while it was traced. ONNX
and Inductor keep no such layout, and would read the wrong elements.
"""

import math

from torch import Tensor

from torch_polar.tensors.planar import Geometry, geometry_of


def _real_dims(geometry: Geometry) -> list[int]:
    """Those that step through memory, outermost first."""
    dims: list[int] = []
    for d, (size, stride) in enumerate(zip(geometry.sizes, geometry.strides, strict=True)):
        if size != 1 and stride != 0:
            dims.insert(sum(bool(geometry.strides[e] >= stride) for e in dims), d)
    return dims


def _core(plane: Tensor) -> Tensor:
    """Its real dimensions alone."""
    dims = _real_dims(geometry_of(plane))
    plane = plane.permute([*dims, *(d for d in range(plane.dim()) if d not in dims)])
    while plane.dim() > len(dims):
        plane = plane.select(-1, 0)
    return plane


def _slice(core: Tensor, sizes: list[int], strides: list[int], offset: int) -> Tensor:
    """Slices or selects in each dimension, as the wanted strides suggest."""
    rest, kept = offset - core.storage_offset(), 0
    for stride in core.stride():
        start, rest = rest // stride, rest % stride
        if kept < len(strides) and strides[kept] >= stride:
            step = strides[kept] // stride
            core = core[(*[slice(None)] * kept, slice(start, start + sizes[kept] * step, step))]
            kept += 1
        else:
            core = core.select(kept, start)
    return core


def carve(plane: Tensor, geometry: Geometry) -> Tensor:
    if type(plane) is Tensor:
        return plane.as_strided(*geometry)
    if any(size == 0 for size in geometry.sizes):
        return plane.new_empty(geometry.sizes)
    dims, core = _real_dims(geometry), _core(plane)
    sizes, strides = ([values[d] for d in dims] for values in geometry[:2])
    if math.prod(sizes) == core.numel():
        core = core.reshape(sizes)
    elif core.is_contiguous() and strides == [math.prod(sizes[d + 1 :]) for d in range(len(dims))]:
        start = geometry.offset - core.storage_offset()
        core = core.reshape(-1)[start : start + math.prod(sizes)].view(sizes)
    else:
        core = _slice(core, sizes, strides, geometry.offset)
    found = geometry_of(core)
    if (list(found.sizes), list(found.strides), found.offset) != (sizes, strides, geometry.offset):
        raise NotImplementedError(
            "this view of the real and imaginary parts of a polar tensor cannot be traced: take "
            "it of torch_polar.cart(z), or take the view first and the parts afterwards"
        )
    core = core.permute([dims.index(d) for d in sorted(dims)])
    for d in range(len(geometry.sizes)):
        core = core if d in dims else core.unsqueeze(d)
    # A write through an expand is traced as adding a difference, which rounds.
    return core if list(core.shape) == list(geometry.sizes) else core.expand(geometry.sizes)
