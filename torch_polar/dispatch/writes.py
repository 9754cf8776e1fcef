"""In-place and out= ops. The destination keeps its kind, and is untouched if the op fails."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_polar._compat import private
from torch_polar._compat.private import Op
from torch_polar.dispatch.fallback import (
    Conversion,
    fall_back,
    is_dense,
    map_tensors,
    read,
    tensors_in,
    written_by,
)
from torch_polar.dispatch.indexing import few_touched, indices_of
from torch_polar.dispatch.movement import pack, split_value, unpack
from torch_polar.dispatch.operands import Operand, as_planes, is_plain_complex
from torch_polar.dispatch.registry import handler
from torch_polar.dispatch.stand_ins import has_repeats, overwrite, resize_like, updated
from torch_polar.primitives import Planes
from torch_polar.tensors import PlanarTensor, PolarTensor, RealView, written_parts
from torch_polar.tensors.polar import apply_bits

aten = torch.ops.aten


def apply_rule(
    op: Op, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Reads the real views among the arguments; returns NotImplemented if nothing polar is left."""
    tensors = list(tensors_in(*args))
    kinds = set(map(type, tensors))
    if PolarTensor not in kinds or not all(map(is_dense, tensors)):
        return NotImplemented
    if RealView in kinds:
        args = map_tensors(
            lambda t: read(private.name_of(op), t) if isinstance(t, RealView) else t, args
        )
    return rule(*args, **kwargs)


def _storage(tensor: Tensor) -> int:
    return private.storage_id(tensor._phase if isinstance(tensor, PlanarTensor) else tensor)


def unless_parts_are_kept(
    usual: Callable[..., Any], op: Op, z: Any, *args: Any, **kwargs: Any
) -> Any:
    """For an op that writes only some elements of `z`. The others must keep their parts, and only
    the fallback can tell which those are. See Note [Written parts]."""
    are_kept = isinstance(z, PolarTensor) and written_parts.exist(z._phase)
    return (fall_back if are_kept else usual)(op, z, *args, **kwargs)


def derive(op: Op, rule: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of a rule's in-place or out= form: compute, then copy.

    Whatever is out of the ordinary is left to the fallback, for torch's own casts and errors.
    """
    names = [a.name for a in private.arguments_of(op)]
    out = next((a.name for a in private.arguments_of(op) if a.is_out), None)
    # Torch casts the result of these into a target of another complex dtype. Other ops refuse.
    casts = private.name_of(op).removesuffix("_") in ("mul", "div", "pow")

    def write(op: Op, *args: Any, **kwargs: Any) -> Tensor:
        if not out and few_touched(op, *args) is not None:
            return put_elements(op, *args, **kwargs)  # The rule would copy all the rest too.
        target = kwargs[out] if out else args[0]
        operands = args
        if isinstance(target, PolarTensor) and not out:
            # Plain operands are made polar, and not the target plain: then multiplying by ones
            # leaves every bit of the target as it was.
            operands = tuple(
                PolarTensor._from_planes(as_planes(x, x.dtype.to_real()))
                if is_plain_complex(x) and is_dense(x) and name != "exponent"
                else x
                for name, x in zip(names, args, strict=False)
            )
        result = apply_rule(op, rule, operands, {k: v for k, v in kwargs.items() if k != out})
        if (
            result is NotImplemented
            or not (result.dtype == target.dtype or (casts and target.is_complex()))
            or not (result.shape == target.shape or (out and target.numel() == 0))
            or result.device != target.device
            or has_repeats(target)
        ):
            return fall_back(op, *args, **kwargs)
        others = args if out else args[1:]
        if any(_storage(t) == _storage(target) for t in tensors_in(*others)):
            with private.lazy_bits_enabled():
                Conversion(op, args, kwargs, [target])  # Raises if torch forbids this overlap.
        return resize_like(target, result).copy_(result)

    return write


def write_each(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For foreach ops, which mark their tensors as changed in the kernel, and not in autograd.

    The kernel sees only stand-ins, so without this a backward pass would miss the write.
    """
    result = fall_back(op, *args, **kwargs)
    torch.autograd.graph.increment_version(written_by(op, args, kwargs))
    return result


def _to_store(z: PolarTensor, planes: Planes) -> Planes:
    """What the planes of `z` must hold for it to have these values, given its lazy bits."""
    return apply_bits(planes, z.is_conj(), z.is_neg())


@handler(aten.copy_.default)
def copy_(op: Op, z: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    if (
        isinstance(z, RealView)
        and isinstance(source, RealView)
        and z._is_traced()
        and not private.is_functional(z._phase)
    ):
        # A compiled graph that writes to an input ends with this copy, which torch traces without
        # removing writes. It allows none but those to the planes, so a stand-in cannot be used.
        with private.no_functionalization():  # Or the constants in a twin would be functional.
            values = read("copy_", source).to(z.dtype).expand(z.shape)
            after = z._cartesian_with(-values if z.is_neg() else values)
            overwrite(z._stored(), updated(z._stored(), after))
        return z
    if (
        not isinstance(z, PolarTensor)
        or has_repeats(z)
        or not all(map(is_dense, tensors_in(source)))
    ):
        return fall_back(op, z, source, non_blocking)
    stored, dtype = z._stored(), z._phase.dtype
    if isinstance(source, RealView):
        if _storage(source) == _storage(z):  # Only torch can tell whether it allows this overlap.
            return fall_back(op, z, source, non_blocking)
        source = read("copy_", source)
    if isinstance(source, Tensor) and is_plain_complex(source):
        values = source.to(z.device).expand(z.shape)
        values = values.conj() if z.is_conj() else values
        overwrite(stored, updated(stored, -values if z.is_neg() else values))
    else:
        for plane, values in zip(stored, _to_store(z, as_planes(source, dtype)), strict=True):
            plane.copy_(values, non_blocking)
    written_parts.forget(z)
    return z


@handler(
    aten.zero_.default,
    aten.fill_.Scalar,
    aten.fill_.Tensor,
    aten.masked_fill_.Scalar,
    aten.masked_fill_.Tensor,
)
def fill_(op: Op, z: Tensor, *args: Any) -> Tensor:
    if not isinstance(z, PolarTensor) or z.is_conj() or z.is_neg() or RealView in map(type, args):
        return fall_back(op, z, *args)
    if not args:
        op, args = aten.fill_.Scalar, (0,)
    for plane, value in zip(z._stored(), split_value(args[-1], z._phase.dtype), strict=True):
        op(plane, *args[:-1], value)
    written_parts.forget(z)
    return z


@handler(aten.index_put_.default, aten._index_put_impl_.default)
def put_elements(op: Op, z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For the ops that copy a source into indexed elements: index_put_, scatter_ and their kin.

    A polar source moves bit for bit, and at a cost that does not grow with `z`.
    """
    at = next((k for k, x in enumerate(args) if isinstance(x, PolarTensor)), None)
    if (
        at is None
        or not isinstance(z, PolarTensor)
        or any((*args[at + 1 : at + 2], *kwargs.values()))  # The flag `accumulate`.
        or args[at].dtype != z.dtype
        or _storage(args[at]) == _storage(z)
    ):
        return fall_back(op, z, *args, **kwargs)
    # A rehearsal on empty memory finds bad indices before anything is written, and settles which
    # source wins where an index repeats.
    source = pack(_to_store(z, args[at]._planes()))
    rehearsal = op(source.new_empty(z.shape, device=z.device), *args[:at], source, *args[at + 1 :])
    indices = indices_of(op, z, *args)
    winners = unpack(aten.index.Tensor(rehearsal, indices), z._phase.dtype)
    for plane, values in zip(z._stored(), winners, strict=True):
        aten.index_put_.default(plane, indices, values)
    return z
