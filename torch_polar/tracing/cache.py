"""The keys under which torch keeps compiled graphs on disk."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from torch_polar._compat import private
from torch_polar.tensors import PlanarTensor, geometry_of
from torch_polar.tracing.boundary import flatten


def describe_input(tensor: PlanarTensor) -> str:
    """All about a polar input that a graph depends on. Torch's default would pickle the wrapper."""
    planes = [(plane.dtype, plane.device, geometry_of(plane)) for plane in tensor._stored()]
    with private.no_torch_function():
        facts = tensor.requires_grad, geometry_of(tensor), flatten(tensor)[1]
    return repr((type(tensor).__name__, planes, facts))


def uses_package(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether a graph that Dynamo has recorded takes a polar tensor, or makes one."""
    calls_us = any("torch.ops.torch_polar" in getattr(m, "code", "") for m in graph.modules())
    return calls_us or any(isinstance(x, PlanarTensor) for x in inputs)


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def add_source_to_key(
    usual: Callable[..., None],
    key: Any,
    graph: GraphModule,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """A cached graph has our rules and twins traced into it, so it must not outlive an upgrade.

    Torch hashes every attribute of `key`.
    """
    usual(key, graph, inputs, *args, **kwargs)
    if uses_package(graph, inputs):
        key.torch_polar_source = _source_digest()
