"""Complex tensors stored as magnitude and phase."""

from torch_polar import _wiring, nn, serialization  # noqa: F401
from torch_polar.conversion_counts import track_conversions
from torch_polar.functions import cart, cis, exp, polar, to_polar
from torch_polar.primitives import cpu_capability
from torch_polar.recurrent.linear_scan import linear_scan
from torch_polar.recurrent.recurrence import recurrence
from torch_polar.tensors import PolarTensor

__version__ = "0.3.0"
__all__ = [
    "PolarTensor",
    "cart",
    "cis",
    "cpu_capability",
    "exp",
    "linear_scan",
    "nn",
    "polar",
    "recurrence",
    "to_polar",
    "track_conversions",
]
