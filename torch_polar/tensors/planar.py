"""The base class of PolarTensor and RealView: two planes, and the methods that export values.

The tensor that users hold is a *wrapper*: it has a dtype, sizes and strides, but no memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from torch_polar._compat import patches, private
from torch_polar.primitives import Planes
from torch_polar.tensors.no_memory import NO_DATA_POINTER, NoStorage, refuse


class Geometry(NamedTuple):
    """Where the elements of a tensor lie in its storage: the arguments of as_strided."""

    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


def span(geometry: Geometry) -> int:
    """How many elements lie from the first that a tensor touches to the last."""
    sizes, strides, _ = geometry
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def positions_of(geometry: Geometry, device: torch.device) -> Tensor:
    """The position in its storage of each element of a tensor with this geometry."""
    positions = torch.full((), geometry.offset, device=device)
    for size, stride in zip(geometry.sizes, geometry.strides, strict=True):
        positions = positions[..., None] + stride * torch.arange(size, device=device)
    return positions


def toggled(tensor: Tensor, conj: bool, neg: bool) -> Tensor:
    """A view with these lazy bits flipped."""
    tensor = tensor.conj() if conj else tensor
    return private.negated_view(tensor) if neg else tensor


class PlanarTensor(Tensor):
    """A tensor whose values live in a magnitude plane and a phase plane.

    `conj()` and torch's lazy negation only set a bit on the wrapper, so the planes hold the values
    without those. A plane's sizes and strides never change, so wrappers may share one.
    """

    __slots__ = ("_input", "_magnitude", "_phase", "_placement")
    _magnitude: Tensor
    _phase: Tensor
    # Only for graphs: see Note [Views of a written input] in tracing/aliases.py.
    _input: Geometry
    _placement: tuple[tuple[int, ...], ...]
    _carve: Callable[[Tensor, Geometry, Geometry], Tensor]  # From _wiring.py.

    @classmethod
    def _make(
        cls,
        planes: Sequence[Tensor],
        geometry: Geometry,
        dtype: torch.dtype,
        base: Tensor | None,
    ) -> Self:
        """A new wrapper around `planes`. If `base` is given, the two share torch's (empty) storage,
        which is how torch tells that they are aliases."""
        # A view is an inference tensor if and only if its base is one.
        if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
            with private.inference_mode_set_to(base.is_inference()):
                return cls._make(planes, geometry, dtype, base)
        patches.install(type(planes[0]) in private.TRACING_TYPES)
        is_new = base is None and type(planes[0]) is Tensor
        nbytes = 2 * planes[0].untyped_storage().nbytes() if is_new else None
        self = private.make_wrapper(cls, geometry, dtype, planes[0].device, nbytes)
        self._magnitude, self._phase = planes
        if base is not None:
            private.share_storage(self, base)
            if private.is_functional(planes[0]) and hasattr(base, "_input"):
                self._input = base._input
        elif is_new:
            private.forbid_data_access(self)
        return self

    @classmethod
    def _over(cls, source: "PlanarTensor", geometry: Geometry) -> Self:
        """The view of the storage of `source` that has this geometry."""
        raise NotImplementedError

    @classmethod
    def _assemble(
        cls, planes: Planes, form: Any, sizes: Sequence[int], strides: Sequence[int]
    ) -> Self:
        """A wrapper around planes that enter or leave a compiled graph. `form` is from `_form`.

        While torch traces, `strides` are taken as given. When the graph runs, the strides come from
        the planes: Inductor may lay them out anew, and torch 2.11 gets dynamic strides wrong.
        """
        raise NotImplementedError

    def _form(self) -> Any:
        """What `_assemble` needs besides sizes and strides. It must hold for any dynamic size."""
        return None

    def _cover(self) -> Geometry:
        """The geometry of the complex elements that this tensor touches.

        In eager mode the planes have it too. In a graph only their sizes can be trusted.
        """
        raise NotImplementedError

    def _planes_at(self, cover: Geometry) -> list[Tensor]:
        """The views of the stored planes that have this geometry in their storage."""
        if self._is_traced():
            return [self._carve(plane, self._cover(), cover) for plane in self._stored()]
        return [plane.as_strided(*cover) for plane in self._stored()]

    def _is_traced(self) -> bool:
        """Whether its planes are the valueless tensors with which torch traces a program."""
        return type(self._phase) is not Tensor

    def _alias(self) -> Self:
        """A new wrapper around the same planes, without the conj and neg bits."""
        return self._make(self._stored(), geometry_of(self), self.dtype, self)

    def _with_bits(self, conj: bool, neg: bool) -> Self:
        if conj:
            private.set_conj(self, True)
        if neg:
            private.set_neg(self, True)
        return self

    def _stored(self) -> Planes:
        """The planes as they are, whatever the conj and neg bits say."""
        return Planes(self._magnitude, self._phase)

    def _storages(self) -> Planes:
        """All of the storage of each plane, in one dimension."""
        size = self._phase.untyped_storage().nbytes() // self._phase.itemsize
        return Planes(*(plane.as_strided((size,), (1,), 0) for plane in self._stored()))

    def _plain(self) -> Tensor:
        """The values, in a new plain tensor that autograd knows nothing of."""
        raise NotImplementedError

    def _describe(self) -> str:
        raise NotImplementedError

    def _arrange(self, cartesian: Tensor) -> Tensor:
        """Takes `cart` of the stored planes, and copies it if `_view_in` could not view it."""
        return cartesian

    def _view_in(self, cartesian: Tensor) -> Tensor:
        """Takes the result of `_arrange`, and returns the view of it that this tensor stands for.

        The conj and neg bits are left for the caller to set.
        """
        return cartesian

    def _rebind(self, other: "PlanarTensor") -> None:
        """Becomes an alias of `other`, and keeps its own identity and place in autograd."""
        with private.no_torch_function():
            private.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        self._magnitude, self._phase = other._stored()

    def _export(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a method of torch's on a plain copy, which it refuses whenever it would this."""
        with private.no_torch_function():
            values = self._plain().requires_grad_(self.requires_grad)
        return method(values, *args, **kwargs)

    def tolist(self) -> Any:
        return self._export(Tensor.tolist)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The cartesian values. A write could not reach this tensor, so the array is read-only."""
        if not force and (self.is_conj() or self.is_neg()):
            bit, method = (
                ("conjugate", "resolve_conj") if self.is_conj() else ("negative", "resolve_neg")
            )
            raise RuntimeError(
                f"Can't call numpy() on Tensor that has {bit} bit set. "
                f"Use tensor.{method}().numpy() instead."
            )
        array: np.ndarray = self._export(Tensor.numpy, force=force)
        # Only then would torch share memory, and the caller expect a write to reach the tensor.
        if self.is_cpu and not self.is_conj() and not self.is_neg():
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with private.no_torch_function(), private.no_dispatch_modes():
            if not self._is_traced() and not self.is_meta:
                return self._describe()
            facts = f"size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
            return f"{type(self).__name__}(..., {facts})"

    def __format__(self, spec: str) -> str:
        if self.dim() == 0 and not self.is_meta:
            return format(self.detach().item(), spec)
        return object.__format__(self, spec)

    data_ptr = const_data_ptr = storage = refuse

    def as_subclass[T: Tensor](self, cls: type[T]) -> T:
        if not isinstance(self, cls):
            raise RuntimeError(
                f"a {cls.__name__} cannot share the memory of a polar tensor: make it of "
                "torch_polar.cart(z)"
            )
        return Tensor.as_subclass(self, cls)

    def untyped_storage(self) -> torch.UntypedStorage:
        with private.no_torch_function():
            storage = Tensor.untyped_storage(self)
        return storage if self._is_traced() else NoStorage.of(storage)

    def __dlpack__(self, *, copy: bool | None = None, **kwargs: Any) -> Any:
        if not copy:
            raise BufferError(NO_DATA_POINTER)
        return self._export(Tensor.__dlpack__, **kwargs)

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(NO_DATA_POINTER)

    def share_memory_(self) -> Self:
        for plane in self._stored():
            plane.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._magnitude.is_shared()  # type: ignore[no-any-return]
