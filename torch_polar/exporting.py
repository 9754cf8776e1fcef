"""Makes the results of an exported graph plain tensors.

When export lowers a graph, it replaces a subclass among the results by its inner tensors: the model
would return a magnitude and a phase where it promised one value. No hook of a subclass comes
between, but the graph is run by an fx interpreter, whose last step is the place to convert.
"""

from typing import Any

import torch
from torch.fx import Interpreter

from torch_polar import _torch_private as private
from torch_polar.functions import cart
from torch_polar.tensors import PlanarTensor

_output = Interpreter.output


def _plain_output(*args: Any, **kwargs: Any) -> Any:
    results = _output(*args, **kwargs)
    if torch.compiler.is_exporting() and not private.is_recording_calls():
        return private.tree_map_only(PlanarTensor, cart, results)
    return results


Interpreter.output = _plain_output  # type: ignore[method-assign]
