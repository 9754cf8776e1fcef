"""Keeps views and writes right across the boundary of a compiled graph.

Note [Views of a written input]
Torch remakes a result that is a view of an input from that input and the result's geometry. But
the planes of a written input have lost theirs: see Note [Geometry in a graph] in boundary.py.

    def f(z): return z.mul_(2)[1, ::2]

So each traced view of an input remembers the input's geometry, as `_input`. If the graph writes to
it, a view leaves the graph with a *placement*: its start, and then each of its strides, as an index
into the input. Here these are (1, 0) and (0, 2). Indices hold for every dynamic size and offset, so
at run time they give the view's geometry over the real input. Each index ends with one more entry,
which is 1 for a move from a real part to its imaginary part, and else 0.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_polar._compat import patches, private
from torch_polar.tensors.planar import Geometry, PlanarTensor, geometry_of, toggled

Index = tuple[int, ...]


def in_reals(tensor: Tensor) -> Geometry:
    """Its geometry with strides and offset counted in real numbers, two to a complex element."""
    sizes, strides, offset = geometry_of(tensor)
    unit = 1 + tensor.is_complex()
    return Geometry(sizes, [unit * stride for stride in strides], unit * offset)


def _distance_to(index: Sequence[int], base: Geometry) -> int:
    """How many reals lie between the start of `base` and this index into it."""
    return sum(map(operator.mul, index, (*base.strides, 1)))


def _index_at(distance: int, base: Geometry) -> Index:
    """The inverse of `_distance_to`. It is found for the sizes of the call being traced, and then
    proved for all sizes."""
    rest, strides = private.example_of(distance), map(private.example_of, base.strides)
    index = [0] * len(base.sizes)
    for stride, d in sorted(((stride, d) for d, stride in enumerate(strides)), reverse=True):
        if stride and private.example_of(base.sizes[d]) > 1:
            index[d], rest = divmod(rest, stride)
    if not private.always_holds(_distance_to((*index, rest), base) == distance):
        raise private.cannot_trace(
            "a graph that writes to a polar input cannot return a view of it whose start or steps "
            "depend on a dynamic size: take the view outside the compiled function"
        )
    return *index, rest


def placement_of(tensor: PlanarTensor) -> tuple[Index, ...] | None:
    """None unless it is a view of a written input. See Note [Views of a written input]."""
    if not hasattr(tensor, "_input") or not private.was_written(tensor._phase):
        return getattr(tensor, "_placement", None)
    if tensor.requires_grad:
        patches.require("copy_written_input", "count_written_planes")
    sizes, strides, offset = in_reals(tensor)
    # The stride of a dimension of size 1 is arbitrary, and need not be an index into the input.
    strides = [
        0 if private.always_holds(n == 1) else s for n, s in zip(sizes, strides, strict=True)
    ]
    return tuple(_index_at(x, tensor._input) for x in (offset - tensor._input.offset, *strides))


def _view_like(target: PlanarTensor, base: Tensor, geometry: Geometry) -> Tensor:
    """The view of `base` with this geometry, and with the dtype and the lazy bits of `target`."""
    sizes, strides, offset = geometry
    view = toggled(base, base.is_conj(), base.is_neg())
    if target.is_complex() and not base.is_complex():
        pairs = view.as_strided([*sizes, 2], [*(2 * stride for stride in strides), 1], 2 * offset)
        view = torch.view_as_complex(pairs)
    else:
        view = view if view.dtype == target.dtype else torch.view_as_real(view)
        view = view.as_strided(*geometry)
    return toggled(view, target.is_conj(), target.is_neg())


def remake_input(view: PlanarTensor, base: Tensor, symbolic: Any = None, *_: Any) -> Tensor:
    """Makes the fake twin of an input that is a view, from the fake twin of its base.

    Torch would replay the ops that made the view, and cannot tie the bounds of a slice to dynamic
    sizes. `symbolic` turns a number into a dynamic size.
    """
    with private.no_torch_function():
        sizes, strides, offset = geometry_of(view)
    symbolic = symbolic or (lambda size: size)
    geometry = Geometry([*map(symbolic, sizes)], [*map(symbolic, strides)], symbolic(offset))
    return _view_like(view, base, geometry)


def remake_result(
    usual: Callable[..., Tensor],
    base: Any,
    result: Any,
    needs_grad: bool,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """At run time, turns what the graph returned for a view of `base` into a true view of it.

    Torch would drop the result's lazy bits, and trust the geometry of its planes.
    """
    if not isinstance(base, PlanarTensor) or not isinstance(result, PlanarTensor):
        return usual(base, result, needs_grad, *args, **kwargs)
    geometry = geometry_of(result)
    if hasattr(result, "_placement"):
        whole, unit = in_reals(base), 1 + result.is_complex()
        start, *distances = (_distance_to(index, whole) for index in result._placement)
        strides = [distance // unit for distance in distances]
        geometry = Geometry(result.shape, strides, (whole.offset + start) // unit)
    view = _view_like(result, base, geometry)
    return view if base.requires_grad == needs_grad else view.detach().requires_grad_(needs_grad)


class _Duplicate(Function):
    """A copy with the same type, lazy bits and geometry."""

    @staticmethod
    def forward(ctx: Any, tensor: PlanarTensor) -> PlanarTensor:
        # `copy_`, not `clone`: the new planes lack the wrapper's offset, and that of a plane is
        # ignored only once it has been written to. See Note [Geometry in a graph] in boundary.py.
        planes = [p.new_empty_strided(p.shape, p.stride()).copy_(p) for p in tensor._stored()]
        copy = tensor._make(planes, geometry_of(tensor), tensor.dtype, None)
        return copy._with_bits(tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def copy_written_input(usual: Callable[..., Any], index: int, tensor: Any, *args: Any) -> Any:
    """To differentiate a write to an input, torch traces the write on a clone of it.

    It takes the clone for the input's equal. But a clone of a real view is plain, and any clone
    loses lazy bits and gaps.
    """
    copy = usual(index, tensor, *args)
    was_cloned = isinstance(tensor, PlanarTensor) and copy is not tensor
    return _Duplicate.apply(tensor) if was_cloned else copy


def holds_planar(records: Sequence[Any]) -> bool:
    """Whether one of AOTAutograd's records of inputs or results is of a tensor of ours."""
    # A record that is ready for the cache has just the type of its tensor.
    kinds = (
        getattr(r, "original_subclass_type", None) or type(getattr(r, "original_subclass", None))
        for r in records
    )
    return any(issubclass(kind, PlanarTensor) for kind in kinds)


def count_written_planes(usual: Callable[..., list[int]], outer: Any, inner: Any) -> list[int]:
    """Corrects torch's count of the tensors that the forward graph returns ahead of the saved ones.

    `outer` describes the function of polar tensors, and `inner` the graph of planes. That returns
    the planes of each written input too, which torch forgets to count. Inductor then takes them
    for saved tensors, and compiles the backward pass for the wrong strides.
    """
    written = usual(outer, inner)
    if holds_planar(outer.subclass_inp_meta):
        inner.num_forward += len(written) - inner.num_mutated_inp_runtime_indices
    return written


def refuse_aliased_results(usual: Callable[..., bool], inputs: Any, graph: Any) -> bool:
    """Has Dynamo run eagerly a graph for which AOTAutograd would fail an assertion.

    If several results are views of one hidden tensor, torch makes that an extra result, to take
    their gradients. It cannot do so in a graph that takes or returns a subclass.
    """
    records = (*graph.subclass_inp_meta, *graph.subclass_fw_graph_out_meta)
    if graph.num_intermediate_bases and holds_planar(records):
        raise private.cannot_trace(
            "a graph with gradients and polar tensors cannot return several views of one tensor: "
            "return that tensor too, or clone the views"
        )
    return usual(inputs, graph)
