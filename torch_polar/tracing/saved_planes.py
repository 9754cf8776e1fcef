"""Lets a compiled backward pass notice a write to a polar tensor whose planes it has saved.

    y = compiled(a, b)    # Saves the planes of b.
    b.mul_(2)
    y.backward()          # Must raise, as it does for a plain b.

Autograd checks the version of each tensor that was saved, but a write counts in the version of the
wrapper alone. So the graph is made to save aliases of the planes that have the wrapper's version.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_polar._compat import private
from torch_polar.tensors import PlanarTensor
from torch_polar.tracing.aliases import holds_planar


def _wrappers_by_storage(values: list[Any]) -> dict[int, PlanarTensor]:
    planar = (x for x in values if isinstance(x, PlanarTensor))
    return {private.storage_id(plane): x for x in planar for plane in x._stored()}


def watch_saved_planes(
    usual: Callable[..., Any], stage: Any, *args: Any, runtime_metadata: Any, **kwargs: Any
) -> Any:
    """Wraps the function that takes a graph's inputs, and returns its results and what it saves."""
    forward = usual(stage, *args, runtime_metadata=runtime_metadata, **kwargs)
    count = stage.num_fw_outs_saved_for_bw
    records = (*runtime_metadata.subclass_inp_meta, *runtime_metadata.subclass_fw_graph_out_meta)
    if not count or not holds_planar(records):
        return forward

    def watched(inputs: list[Any]) -> list[Any]:
        of_inputs = _wrappers_by_storage(inputs)  # `forward` empties the list.
        results = list(forward(inputs))
        wrappers = _wrappers_by_storage(results) | of_inputs
        for k, saved in enumerate(results[-count:], len(results) - count):
            if type(saved) is Tensor and private.storage_id(saved) in wrappers:
                results[k] = private.with_version_of(wrappers[private.storage_id(saved)], saved)
        return results

    vars(watched).update(vars(forward))  # They tell torch how to call it.
    return watched
