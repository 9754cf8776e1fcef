"""The pointwise primitives, each with its portable twin. csrc/math/ explains the formulas.

In a name, `real` and `plain` give the kind of the operand on that side; the others are polar.
A twin never returns one of its inputs.
"""

from math import inf, nan

import torch
from torch import Tensor, where

from torch_polar.primitives.phase import (
    absolute,
    arctangent,
    hypotenuse,
    is_nan,
    opposite,
    over_pi,
    phase_of,
    phasor,
    sign_bit,
    signed,
    times_pi,
    wrap,
)
from torch_polar.primitives.primitive import (
    FusiblePrimitive,
    Pair,
    Parts,
    Planes,
    Primitive,
    WidePrimitive,
)


def _select[Z: (Planes, Parts)](mask: Tensor, yes: Z, no: Z) -> Z:
    return type(yes)(where(mask, yes[0], no[0]), where(mask, yes[1], no[1]))


def _has_nan(z: Parts) -> Tensor:
    return is_nan(z.real) | is_nan(z.imag)


def _nan_gradient_where(mask: Tensor, x: Tensor) -> Tensor:
    """`x` itself, but in an exported graph its gradient is NaN where `mask` holds.

    Note [Gradients of a lowered graph]
    A lowered graph holds the twins, and autograd differentiates them as they stand. That is right
    except where a twin singles out a value. A zero has no phase, so `to_polar` passes back only the
    gradient along one axis; and a branch for `w == 0` does not depend on `w` at all. Such a
    gradient would look plausible, so each of those twins makes it NaN, by the slope of sqrt at 0.
    """
    return x - where(mask, x - x, 0).sqrt() if torch.compiler.is_exporting() else x


def anew(magnitude: Tensor) -> Tensor:
    """A copy that Inductor keeps. It drops a clone, and two tensors would then share one plane."""
    return absolute(magnitude)


def _visible_phase(z: Planes) -> Tensor:
    """The phase that cart(z) has: a zero lies on the real axis, and a NaN has none."""
    on_axis = signed((z.phase.abs() > 0.5).to(z.phase.dtype), z.phase)
    return where(z.magnitude > 0, z.phase, where(z.magnitude == 0, on_axis, nan))


def _textbook_product(a: Parts, b: Parts) -> Parts:
    return Parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _from_logarithm(x: Tensor, phase: Tensor) -> Planes:
    return Planes(where(is_nan(phase) & (x.abs() < inf), nan, x.exp()), phase)


@Primitive
def polar(radius: Tensor, angle: Tensor) -> Planes:
    phase = phase_of(angle, signed(torch.ones_like(radius), radius))
    return Planes(where(is_nan(phase), nan, absolute(radius)), phase)


@FusiblePrimitive
def from_real(x: Tensor) -> Planes:
    # Not from signbit, for which Inductor has no vector code.
    return Planes(absolute(x), 0.5 - signed(torch.full_like(x, 0.5), x))


def _planes_of(z: Parts) -> Planes:
    """Without hypot and atan2, which many back ends lack or get wrong on the axes."""
    x, y = absolute(z.real), absolute(z.imag)
    is_steep = y > x
    small, large = where(is_steep, x, y), where(is_steep, y, x)
    is_corner = (x == inf) & (y == inf)
    slope = where(is_corner, 1, small) / where(is_corner | (large == 0), 1, large)
    phase = arctangent(slope)
    phase = where(is_steep, 0.5 - phase, phase)
    phase = where(sign_bit(z.real), 1 - phase, phase)
    magnitude = where((x == inf) | (y == inf), inf, hypotenuse(large, slope))
    return Planes(magnitude, signed(phase, z.imag))


@Primitive
def to_polar(z: Parts) -> Planes:
    if torch.compiler.is_exporting():  # See Note [Gradients of a lowered graph].
        z = Parts(*(_nan_gradient_where((z.real == 0) & (z.imag == 0), part) for part in z))
    return _planes_of(z)


@Primitive
def cart(z: Planes) -> Parts:
    lost = is_nan(z.phase) & ((z.magnitude == 0) | (z.magnitude == inf))
    x, y = (
        where((unit == 0) & (z.magnitude == inf), unit, z.magnitude * unit)
        for unit in phasor(z.phase)
    )
    return Parts(where(lost, z.magnitude, x), where(lost, z.magnitude * 0, y))


def _identical[Z: (Planes, Parts)](a: Z, b: Z) -> Tensor:
    first, second = (
        ((x == y) & (x.signbit() == y.signbit())) | (is_nan(x) & is_nan(y))
        for x, y in zip(a, b, strict=True)
    )
    return first & second


@WidePrimitive
def unbias(z: Planes, before: Parts, after: Parts) -> Parts:
    unbiased = (
        where((new - old).abs() < old.abs() * 2**-8, exact + (new - old), new)
        for exact, old, new in zip(cart.twin(z), before, after, strict=True)
    )
    return _select(_identical(before, after), after, Parts(*unbiased))


@WidePrimitive
def convert_changes(z: Planes, before: Parts, after: Parts) -> Planes:
    same = _identical(before, after)
    return _select(same, z, to_polar.twin(Parts(*(_nan_gradient_where(same, x) for x in after))))


def _moved(z: Planes, step: Parts) -> Planes:
    along, across = _textbook_product(step, phasor(-z.phase))
    slope = across / (z.magnitude + along)
    growth = along + across * slope / (1 + (1 + slope * slope).sqrt())
    return Planes(z.magnitude + growth, z.phase + arctangent(slope))


def _stepped(z: Planes, before: Parts, step: Parts, after: Parts) -> Planes:
    length = step.real.abs() + step.imag.abs()
    longest = z.magnitude / 8 - torch.finfo(length.dtype).smallest_normal
    clearance = after.real.abs().minimum(where(z.phase < 0, -after.imag, after.imag))
    is_short = (length < longest) & (length < clearance * 16)
    # Elsewhere `_moved` gets harmless operands, or its NaN would spoil a lowered graph's gradient.
    start = Planes(where(is_short, z.magnitude, 1), where(is_short, z.phase, 0))
    moved = _moved(start, Parts(*(where(is_short, part, 0) for part in step)))
    return _select(is_short, moved, convert_changes.twin(z, before, after))


@Primitive
def rewrite(z: Planes, after: Parts) -> Planes:
    before = cart.twin(z)
    return _stepped(z, before, Parts(after.real - before.real, after.imag - before.imag), after)


@Primitive
def advance(z: Planes, step: Parts) -> Planes:
    before = cart.twin(z)
    return _stepped(z, before, step, Parts(before.real + step.real, before.imag + step.imag))


@WidePrimitive
def recall(z: Planes, converted: Planes, kept: Parts) -> Parts:
    magnitude = _nan_gradient_where(z.magnitude == 0, z.magnitude)  # A kept 0 may be a mere blank.
    return _select(_identical(z, converted), kept, cart.twin(Planes(magnitude, z.phase)))


@Primitive
def real(z: Planes) -> Tensor:
    return cart.twin(z).real


@Primitive
def imag(z: Planes) -> Tensor:
    return cart.twin(z).imag


@FusiblePrimitive
def abs(magnitude: Tensor) -> Tensor:
    # Torch gives abs a gradient of 0 at 0. See Note [Gradients of a lowered graph].
    return where(magnitude == 0, 0, magnitude) if torch.compiler.is_exporting() else anew(magnitude)


@FusiblePrimitive
def angle(z: Planes) -> Tensor:
    return times_pi(_visible_phase(z))


@FusiblePrimitive
def mul(a: Planes, b: Planes) -> Planes:
    return Planes(anew(a.magnitude * b.magnitude), wrap(a.phase + b.phase))


@FusiblePrimitive
def mul_real(a: Planes, b: Tensor) -> Planes:
    return mul.twin(a, from_real.twin(b))


@Primitive
def plain_mul_plain(a: Parts, b: Parts) -> Parts:
    out = _textbook_product(a, b)
    return _select(_has_nan(out), cart.twin(mul.twin(_planes_of(a), _planes_of(b))), out)


@Primitive
def mul_plain(a: Planes, b: Parts) -> Parts:
    return plain_mul_plain.twin(cart.twin(a), b)


@FusiblePrimitive
def div(a: Planes, b: Planes) -> Planes:
    return Planes(anew(a.magnitude / b.magnitude), wrap(a.phase - b.phase))


@FusiblePrimitive
def div_real(a: Planes, b: Tensor) -> Planes:
    return div.twin(a, from_real.twin(b))


@FusiblePrimitive
def real_div(a: Tensor, b: Planes) -> Planes:
    return div.twin(from_real.twin(a), b)


@Primitive
def cart_of_div(a: Planes, b: Planes) -> Parts:
    return cart.twin(div.twin(a, b))


@Primitive
def div_plain(a: Planes, b: Parts) -> Parts:
    return cart_of_div.twin(a, to_polar.twin(b))


@Primitive
def inverse_phasor(phase: Tensor) -> Parts:
    return phasor(-phase)


@Primitive
def plain_div_unit(a: Parts, magnitude: Tensor, unit: Parts) -> Parts:
    out = Parts(*(part / magnitude for part in _textbook_product(a, unit)))
    divisor = Planes(magnitude, -_planes_of(unit).phase)
    return _select(_has_nan(out), cart.twin(div.twin(_planes_of(a), divisor)), out)


@Primitive
def plain_div(a: Parts, b: Planes) -> Parts:
    return plain_div_unit.twin(a, b.magnitude, inverse_phasor.twin(b.phase))


mul_plain_conj, plain_div_conj = mul_plain.conjugating(), plain_div.conjugating()


@Primitive
def pow_real(z: Planes, w: Tensor) -> Planes:
    magnitude = _nan_gradient_where((z.magnitude == 0) & (w == 1), z.magnitude)
    w = _nan_gradient_where(w == 0, w)
    return Planes(magnitude**w, where(w == 0, 0, wrap(w * _visible_phase(z))))


@Primitive
def pow_plain(z: Planes, w: Parts) -> Planes:
    x, phase = z.magnitude.log(), _visible_phase(z)
    w = Parts(w.real, _nan_gradient_where(w.imag == 0, w.imag))
    out = _from_logarithm(
        w.real * x - w.imag * times_pi(phase), wrap(w.real * phase + w.imag * over_pi(x))
    )
    return _select(w.imag == 0, pow_real.twin(z, w.real), out)


@Primitive
def pow(z: Planes, w: Planes) -> Planes:
    return pow_plain.twin(z, cart.twin(w))


@Primitive
def plain_pow(z: Parts, w: Planes) -> Parts:
    return cart.twin(pow.twin(to_polar.twin(z), w))


@FusiblePrimitive
def reciprocal(z: Planes) -> Planes:
    return Planes(z.magnitude.reciprocal(), -z.phase)


@FusiblePrimitive
def sqrt(z: Planes) -> Planes:
    return Planes(z.magnitude.sqrt(), z.phase * 0.5)


@FusiblePrimitive
def rsqrt(z: Planes) -> Planes:
    return reciprocal.twin(sqrt.twin(z))


@FusiblePrimitive
def neg(z: Planes) -> Planes:
    return Planes(anew(z.magnitude), opposite(z.phase))


@Primitive  # Inductor's code for its NaN tests is slower than a pass of its own.
def sgn(z: Planes) -> Planes:
    zero = z.magnitude == 0
    unit = where(is_nan(z.magnitude) | is_nan(z.phase), nan, torch.ones_like(z.magnitude))
    return Planes(where(zero, 0, unit), where(zero, 0, z.phase))


@Primitive
def exp_plain(z: Parts) -> Planes:
    return _from_logarithm(z.real, phase_of(z.imag, torch.ones_like(z.imag)))


@Primitive
def exp(z: Planes) -> Planes:
    return exp_plain.twin(cart.twin(z))


@Primitive
def log(z: Planes) -> Parts:
    return Parts(z.magnitude.log(), angle.twin(z))


@Primitive
def plain_mul_real(a: Parts, b: Tensor) -> Parts:
    return Parts(a.real * b, a.imag * b)


@Primitive
def plain_div_real(a: Parts, b: Tensor) -> Parts:
    return Parts(a.real / b, a.imag / b)


@Primitive
def plain_div_plain(a: Parts, b: Parts) -> Parts:
    return plain_div.twin(a, to_polar.twin(b))


@Primitive
def polar_backward(grad: Parts, radius: Tensor, angle: Tensor) -> Pair:
    turned = _textbook_product(grad, Parts(angle.cos(), -angle.sin()))
    return Pair(turned.real, radius * turned.imag)


@Primitive
def abs_backward(grad: Tensor, z: Planes) -> Parts:
    return mul_plain.twin(sgn.twin(z), Parts(grad, torch.zeros_like(grad)))


@Primitive
def angle_backward(grad: Tensor, z: Planes) -> Parts:
    zero, nothing = z.magnitude == 0, torch.zeros_like(grad)
    divisor = Planes(where(zero, 1, z.magnitude), where(zero, 0, -z.phase))
    return _select(zero, Parts(nothing, nothing), plain_div.twin(Parts(nothing, grad), divisor))
