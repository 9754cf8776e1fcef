"""What every op without a rule does: convert, run torch's own op, and return plain tensors."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_polar import conversion_counts
from torch_polar._compat import private
from torch_polar._compat.private import Op
from torch_polar.dispatch.indexing import few_touched, is_selective
from torch_polar.dispatch.layouts import READERS
from torch_polar.dispatch.stand_ins import ADDITIVE, StandIns, resize_like
from torch_polar.primitives import pointwise, shortcut
from torch_polar.tensors import PlanarTensor, PolarTensor, RealView

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """An op's arguments and results nest only in lists and tuples, so pytree's cost is needless."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def read(name: str, tensor: Tensor) -> Tensor:
    """Any tensor as a plain one, on behalf of the op with this name."""
    if not isinstance(tensor, PlanarTensor):
        return tensor
    if conversion_counts.trackers:
        conversion_counts.record(name, tensor._phase.numel())
    return tensor._plain()


def _read_for_kernel(name: str, tensor: Tensor) -> Tensor:
    """As `read`, but the result requires grad if `tensor` does.

    Some kernels look at that flag to decide whether to compute what their backward pass needs.
    """
    plain = read(name, tensor)
    return plain if plain is tensor or not tensor.requires_grad else plain.requires_grad_()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


@functools.cache
def _written_arguments(op: Op) -> list[tuple[int, str]]:
    """The position and the name of each argument that the op writes to."""
    written = [(i, a.name) for i, a in enumerate(private.arguments_of(op)) if a.is_written]
    # Batch normalisation updates its running statistics without saying so.
    statistics = ("running_mean", "running_var") if "batch_norm" in private.name_of(op) else ()
    undeclared = [
        (i, a.name) for i, a in enumerate(private.arguments_of(op)) if a.name in statistics
    ]
    return sorted({*written, *undeclared})


def written_by(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return list(
        tensors_in(
            *(args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(op))
        )
    )


def _stays_half(tensors: list[Tensor], kwargs: Kwargs) -> bool:
    """Whether torch, if it had the kernel, would return half precision for these arguments."""
    deciding = [t for t in tensors if t.dim() and (t.is_complex() or t.is_floating_point())]
    dtypes = (
        {t.dtype for t in deciding or tensors} if kwargs.get("dtype") is None else {kwargs["dtype"]}
    )
    return dtypes.isdisjoint(_NARROWER)


class Conversion:
    """One call of an op on plain stand-ins for its arguments.

    Making it runs the op, and `commit` stores what that wrote. Half precision is widened to single
    for the call and narrowed again afterwards, as few of torch's kernels take complex32.
    """

    def __init__(
        self,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        written: list[Tensor],
        touched: Tensor | None = None,
    ) -> None:
        self._name = private.name_of(op)
        self._written = written
        tensors = list(tensors_in(*args, *kwargs.values()))
        planar = [t for t in tensors if isinstance(t, PlanarTensor)]
        self._stand_ins = StandIns(
            self._name,
            [t for t in written if isinstance(t, PlanarTensor)],
            planar,
            # Which random number goes where depends on the strides.
            exact_layout=torch.Tag.nondeterministic_seeded in op.tags,
            selective=is_selective(op),
            additive=op.namespace == "aten" and self._name in ADDITIVE,
            touched=touched,
        )
        self._widens = any(
            t.dtype == torch.complex32 or (t.dtype == torch.float16 and id(t) in self._stand_ins)
            for t in planar
        )
        self._narrows = self._widens and _stays_half(tensors, kwargs)
        if self._widens and kwargs.get("dtype") in _WIDER:
            kwargs = kwargs | {"dtype": _WIDER[kwargs["dtype"]]}
        self.result = op(*map_tensors(self._stand_in, args), **map_tensors(self._stand_in, kwargs))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            if not self._widens or tensor.dtype not in _WIDER:
                stand_in = read(self._name, tensor)
            elif isinstance(tensor, PolarTensor):
                conversion_counts.record(self._name, tensor.numel())
                stand_in = pointwise.cart(tensor._planes(), dtype=torch.float32)
            else:
                stand_in = read(self._name, tensor).to(_WIDER[tensor.dtype])
            self._stand_ins[id(tensor)] = stand_in
        return self._stand_ins[id(tensor)]

    def commit(self) -> Any:
        """Writes back what the op wrote, and returns its result in terms of the real arguments."""
        self._stand_ins.commit()
        targets = {}
        for target in self._written:
            stand_in = self._stand_ins[id(target)]
            targets[id(stand_in)] = target
            if stand_in is not target and not isinstance(target, PlanarTensor):
                resize_like(target, stand_in).copy_(stand_in)

        def restore(result: Tensor) -> Tensor:
            if id(result) in targets:
                return targets[id(result)]
            return result.to(_NARROWER.get(result.dtype, result.dtype)) if self._narrows else result

        return map_tensors(restore, self.result)


@functools.cache
def _shortcut_of(op: Op) -> str | None:
    """The route of the short path that can do the work of `fall_back` for this op, if any."""
    if any(a.is_keyword and "Tensor" in a.type for a in private.arguments_of(op)):
        return None
    written = [position for position, _ in _written_arguments(op)]
    if written == [0] and torch.Tag.nondeterministic_seeded not in op.tags:
        name = private.name_of(op) if op.namespace == "aten" else ""
        return "add_back" if name in ADDITIVE else "write_back" if name.endswith("_") else None
    return None if written else "convert"


def fall_back(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own op on the cartesian values of its arguments."""
    if (name := private.name_of(op)) in READERS and isinstance(args[0], PlanarTensor):
        conversion_counts.record(name, args[0]._phase.numel())
        args = (READERS[name](args[0]), *args[1:])
    touched = few_touched(op, *args) if is_selective(op) else None
    # The short path converts all of a tensor, and keeps no single parts.
    needs_care = touched is not None or (is_selective(op) and isinstance(args[0], RealView))
    if not needs_care and (short := _shortcut_of(op)):
        result = shortcut("serve_op", short, private.callable_of(op), args, kwargs)
        if result is not NotImplemented:
            return result
    with private.lazy_bits_enabled():
        is_half = any(t.dtype is torch.complex32 for t in tensors_in(*args))
        if _written_arguments(op) or touched is not None or is_half:
            return Conversion(op, args, kwargs, written_by(op, args, kwargs), touched).commit()
        plain = functools.partial(_read_for_kernel, name)
        return op(*map_tensors(plain, args), **map_tensors(plain, kwargs))
