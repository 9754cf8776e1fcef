"""What torch.export needs: the subclass may be neither a constant of its graph nor a result."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter

from torch_polar import _torch_private as private
from torch_polar.functions import cart, polar
from torch_polar.tensors import PlanarTensor, PolarTensor

_output = Interpreter.output


def record_constant(tensor: Tensor) -> Tensor:
    """A polar tensor that is no input, parameter or buffer is made anew in the graph."""
    if not isinstance(tensor, PlanarTensor) or type(tensor._phase) is not Tensor:
        return tensor
    with private.no_dispatch_modes(), private.no_torch_function():
        if not isinstance(tensor, PolarTensor):
            return tensor._plain()
        z = tensor.detach()
        radius, angle = z.abs(), z.angle()
    return polar(radius, angle)


def _plain_output(*args: Any, **kwargs: Any) -> Any:
    """Export would return a magnitude and a phase where it promised one value. No hook of a
    subclass comes between, but it lowers a graph by running it in an fx interpreter."""
    results = _output(*args, **kwargs)
    if torch.compiler.is_exporting() and not private.is_recording_calls():
        return private.tree_map_only(PlanarTensor, cart, results)
    return results


Interpreter.output = _plain_output  # type: ignore[method-assign]
