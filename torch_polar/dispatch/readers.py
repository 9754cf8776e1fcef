"""Rules that read a plain result straight from the planes."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from torch_polar._compat.private import Op
from torch_polar.dispatch.operands import as_gradient
from torch_polar.dispatch.operations import Operation, fused
from torch_polar.dispatch.registry import rule, rule_family
from torch_polar.dispatch.terms import a, grad
from torch_polar.primitives import pointwise
from torch_polar.primitives.devices import may_use_complex
from torch_polar.primitives.phase import is_nan
from torch_polar.tensors import PolarTensor

aten = torch.ops.aten


@fused(pointwise.abs_backward)
def abs_gradient(grad: Tensor, z: Tensor) -> Tensor:
    return as_gradient(grad) * z.sgn()


@fused(pointwise.angle_backward)
def angle_gradient(grad: Tensor, z: Tensor) -> Tensor:
    """i grad / conj(z), and 0 at 0. Torch's own squares the modulus, and is NaN below 5e-20."""
    zero = z.abs() == 0
    divisor = z.conj().masked_fill(zero, 1)
    if not may_use_complex(z.device):
        return (grad / divisor * 1j).masked_fill(zero, 0)
    return (torch.complex(torch.zeros_like(grad), grad) / divisor).masked_fill(zero, 0)


abs = Operation(pointwise.abs, rule_for=[aten.abs.default], gradients=[abs_gradient(grad, a)])
angle = Operation(
    pointwise.angle, rule_for=[aten.angle.default], gradients=[angle_gradient(grad, a)]
)
log = Operation(pointwise.log, rule_for=[aten.log.default], gradients=[grad / a.conj()])


@rule(aten.isnan.default)
def isnan(z: PolarTensor) -> Tensor:
    return is_nan(z._magnitude) | (is_nan(z._phase) & (z._magnitude == inf))


@rule_family(
    aten.isinf.default,
    aten.nonzero.default,
    aten.count_nonzero.default,
    aten.count_nonzero.dim_IntList,
    aten.logical_not.default,
    *(
        getattr(op, overload)
        for op in (aten.any, aten.all)
        for overload in ("default", "dim", "dims")
    ),
    aten.linalg_vector_norm.default,
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
)
def of_magnitude(op: Op, z: PolarTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the op on the magnitude, which is all that its result depends on.

    A norm then agrees with abs to the bit. Torch's gradient of the inf-norm relies on that: it
    finds the largest element by comparing the two.
    """
    if (dtype := kwargs.get("dtype")) is not None:
        if not dtype.is_complex:
            return NotImplemented
        kwargs["dtype"] = dtype.to_real()
    return op(z._magnitude, *args, **kwargs)
