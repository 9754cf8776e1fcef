"""Rules that compute in polar form.

On the dispatched route, torch differentiates these ops itself. The gradients here follow torch's
formulas in torch's order, so both routes have the same range. They also give the same bits if the
operands are polar. With a plain or real operand, the routes may run different kernels.
"""

import functools

import torch
from torch import Tensor

from torch_polar._compat.private import Op
from torch_polar.dispatch.fallback import read
from torch_polar.dispatch.operands import Operand, as_planes, as_tensor, plane_dtype, result_dtype
from torch_polar.dispatch.operations import Operation, fused
from torch_polar.dispatch.registry import rule
from torch_polar.dispatch.terms import Term, a, b, grad, result
from torch_polar.primitives import Planes, pointwise, products
from torch_polar.primitives.primitive import alike, on_device
from torch_polar.tensors import PolarTensor

aten = torch.ops.aten
_from_planes = PolarTensor._from_planes


@fused(pointwise.plain_mul_plain, pointwise.plain_mul_real, pointwise.mul_plain, commutes=True)
def _times(x: Tensor, factor: Operand) -> Tensor:
    """Our kernels read a conjugated or real factor as it is, where torch's would first copy it."""
    return x * factor


@fused(
    pointwise.plain_div_plain,
    pointwise.plain_div_real,
    pointwise.plain_div,
    pointwise.div,
    pointwise.div_real,
)
def _over(x: Tensor, divisor: Operand) -> Tensor:
    """Torch's complex division is several times as slow as these."""
    return x / divisor


mul = Operation(
    pointwise.mul,
    pointwise.mul_real,
    pointwise.mul_plain,
    rule_for=[aten.mul.Tensor, aten.mul.Scalar],
    commutes=True,
    splits_numbers=True,
    gradients=[_times(grad, b.conj()), _times(grad, a.conj())],
)
div = Operation(
    pointwise.div,
    pointwise.div_real,
    pointwise.real_div,
    pointwise.div_plain,
    pointwise.plain_div,
    rule_for=[aten.div.Tensor, aten.div.Scalar],
    splits_numbers=True,
    gradients=[_over(grad, b.conj()), _times(-grad, _over(a / b, b).conj())],
)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div_with_mode(a: Operand, b: Operand, *, rounding_mode: str | None) -> Tensor:
    return div(a, b) if rounding_mode is None else NotImplemented


def _flat_in_base(gradient: Tensor, w: Operand) -> Tensor:
    """z ** 0 is constant, even at z = 0, where the formula gives NaN."""
    if isinstance(w, Tensor):
        return gradient.masked_fill(on_device(w == 0, gradient.device), 0)
    return gradient if w else torch.zeros_like(gradient)


def _flat_in_exponent(slope: Tensor, modulus: Tensor, w: Tensor) -> Tensor:
    """As in torch, 0 ** w counts as constant for a real w >= 0."""
    is_flat = modulus.logical_not() & (w.real >= 0)
    return slope.masked_fill(is_flat & w.imag.logical_not() if w.is_complex() else is_flat, 0)


_plain_b = Term(functools.partial(read, "pow"), b, name="cart")  # Not differentiable.
polar_pow = Operation(
    pointwise.pow,
    pointwise.pow_real,
    pointwise.pow_plain,
    gradients=[
        Term(_flat_in_base, grad * (b * a ** (b - 1)).conj(), _plain_b),
        grad * Term(_flat_in_exponent, (result * a.log()).conj(), a.abs(), _plain_b),
    ],
)


@rule(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def pow(base: Operand, exponent: Operand) -> Tensor:
    if isinstance(base, PolarTensor):
        return polar_pow(base, exponent)
    dtype = result_dtype(base, exponent)
    z = as_tensor(base if isinstance(base, Tensor) else complex(base))
    z = z if z.is_complex() else z.to(torch.promote_types(dtype, torch.complex64))
    return pointwise.plain_pow(z, as_planes(exponent, dtype), dtype=dtype)


neg = Operation(pointwise.neg, rule_for=[aten.neg.default], gradients=[-grad])
reciprocal = Operation(
    pointwise.reciprocal,
    rule_for=[aten.reciprocal.default],
    gradients=[-grad * (result * result).conj()],
)
sqrt = Operation(
    pointwise.sqrt, rule_for=[aten.sqrt.default], gradients=[grad / (result.conj() * 2)]
)
rsqrt = Operation(
    pointwise.rsqrt, rule_for=[aten.rsqrt.default], gradients=[grad * -0.5 * (result**3).conj()]
)
sgn = Operation(pointwise.sgn, rule_for=[aten.sgn.default])
exp = Operation(
    pointwise.exp,
    pointwise.exp_plain,
    rule_for=[aten.exp.default],
    gradients=[grad * result.conj()],
)


@rule(aten.conj_physical.default, aten._conj_physical.default)
def conj_physical(z: PolarTensor) -> PolarTensor:
    magnitude, phase = z._planes()
    return _from_planes(alike(pointwise.anew(magnitude), -phase))


def _along(primitive: Op, z: PolarTensor, dim: int, dtype: torch.dtype | None) -> Planes:
    """Runs prod or cumprod, which need a dimension: a 0-d tensor is given one."""
    planes = z._planes() if z.dim() else (plane.unsqueeze(0) for plane in z._planes())
    return Planes(*primitive(*planes, dim, plane_dtype(dtype or z.dtype)))


@rule(aten.prod.default, aten.prod.dim_int)
def prod(
    z: PolarTensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> PolarTensor:
    if dtype is not None and not dtype.is_complex:
        return NotImplemented
    if dim is None:
        z, dim = _from_planes([plane.reshape(-1) for plane in z._planes()]), 0
    planes = _along(products.prod, z, dim, dtype)
    return _from_planes(planes if keepdim and z.dim() else [plane.squeeze(dim) for plane in planes])


@rule(aten.cumprod.default)
def cumprod(z: PolarTensor, dim: int, *, dtype: torch.dtype | None = None) -> PolarTensor:
    if dtype is not None and not dtype.is_complex:
        return NotImplemented
    planes = _along(products.cumprod, z, dim, dtype)
    return _from_planes(planes if z.dim() else [plane.squeeze(0) for plane in planes])
