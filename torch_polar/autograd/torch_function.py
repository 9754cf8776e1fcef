"""The __torch_function__ of the tensor types, which tries the short path and overrides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_polar._compat import private
from torch_polar.autograd.overrides import OVERRIDES, override
from torch_polar.autograd.replay import replayed_by_geometry
from torch_polar.dispatch.fallback import map_tensors, tensors_in
from torch_polar.functions import cart
from torch_polar.primitives import shortcut
from torch_polar.tensors import PlanarTensor, PolarTensor, RealView

# Hooks and recomputation run inside these, and need __torch_function__ as the forward pass did.
_BACKWARD_PASSES = {
    f: private.past_torch_function(f) for f in (torch.autograd.backward, torch.autograd.grad)
}


@override(Tensor.backward)
def backward(z: Tensor, gradient: Tensor | None = None, **kwargs: Any) -> None:
    """Torch's own would come back here once more, by way of torch.autograd.backward."""
    _BACKWARD_PASSES[torch.autograd.backward](z, gradient, **kwargs)


def _is_write(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def torch_function(
    cls: Any,
    function: Callable[..., Any],
    types: tuple[type, ...],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    if torch.compiler.is_dynamo_compiling():  # The next stage of the compiler comes here again.
        with private.no_torch_function():
            return function(*args, **(kwargs or {}))
    if torch.compiler.is_exporting() and private.is_recording_calls() and not _is_write(function):
        args = map_tensors(cls._record_constant, args)
    kwargs = kwargs or {}
    if (result := shortcut("serve", function, function, args, kwargs)) is not NotImplemented:
        return result
    if len(types) > 1 and not all(issubclass(kind, Tensor) for kind in types):
        return NotImplemented  # A proxy of torch.fx, say, must record this tensor and not a copy.
    if (
        function in OVERRIDES
        and (result := OVERRIDES[function](*args, **kwargs)) is not NotImplemented
    ):
        return result
    if function in _BACKWARD_PASSES:
        return _BACKWARD_PASSES[function](*args, **kwargs)
    if len(types) > 1 and not {PolarTensor, RealView, Tensor}.issuperset(types):
        # Another subclass has a say, and knows nothing of ours.
        written = tensors_in(args[0] if args and _is_write(function) else None, kwargs.get("out"))
        if not any(isinstance(tensor, PlanarTensor) for tensor in written):
            return function(*map_tensors(cart, args), **map_tensors(cart, kwargs))
    with private.no_torch_function():
        result = function(*args, **kwargs)
        if not isinstance(result, PlanarTensor | tuple | list):
            return result
        if isinstance(result, PlanarTensor) and not private.is_view(result):
            return result
        given = set(map(id, tensors_in(*args, *kwargs.values())))  # An in-place op returns one.
        return map_tensors(lambda x: x if id(x) in given else replayed_by_geometry(x), result)


private.never_compile_alone(torch_function)
