"""Trigonometry in half-turns for the twins, as csrc/math/phase.h has it for the kernels."""

from collections.abc import Mapping, Sequence
from math import pi

import torch
from torch import Tensor, where

from torch_polar.primitives import series
from torch_polar.primitives.primitive import Parts

# Each is a sum of two parts. See Note [Bias] in csrc/math/phase.h.
_PI = 3.140625, 9.6765358979323846e-4
_OVER_PI = 0.31640625, 1.9036361837906715e-3


def sign_bit(x: Tensor) -> Tensor:
    """ONNX has no signbit. Its exporter writes x < 0, which misses -0, and so a side of the cut."""
    return (x < 0) | (x.reciprocal() < 0) if torch.compiler.is_exporting() else x.signbit()


def is_nan(x: Tensor) -> Tensor:
    """OpenVINO 2026.5 gives wrong results where it fuses ONNX's IsNaN with logical ops."""
    return x != x if torch.compiler.is_exporting() else x.isnan()


def signed(magnitude: Tensor, sign: Tensor) -> Tensor:
    """copysign, for a magnitude that is not negative. In export it multiplies by 1 or -1."""
    if torch.compiler.is_exporting():
        return magnitude * (1 - 2 * sign_bit(sign).to(magnitude.dtype))
    return magnitude.copysign(sign)


def absolute(x: Tensor) -> Tensor:
    """abs, but with a slope of 1 or -1 at 0 in an exported graph, for gradients on the axes."""
    return signed(x, x) if torch.compiler.is_exporting() else x.abs()


def wrap(phase: Tensor) -> Tensor:
    return where(phase.abs() <= 1, phase, phase - 2 * (phase * 0.5).round())


def opposite(phase: Tensor) -> Tensor:
    return signed(1 - absolute(phase), -phase)


def times_pi(x: Tensor) -> Tensor:
    return x * _PI[0] + x * _PI[1]


def over_pi(x: Tensor) -> Tensor:
    return x * _OVER_PI[0] + x * _OVER_PI[1]


def _polynomial(coefficients: Mapping[torch.dtype, Sequence[float]], u: Tensor) -> Tensor:
    """The twins use the kernels' own series: the sin and atan of most back ends have a bias."""
    *lower, highest = coefficients[u.dtype]
    total = u * highest + lower.pop()
    for coefficient in reversed(lower):
        total = total * u + coefficient
    return total


def phasor(phase: Tensor) -> Parts:
    """e^(i pi phase). The polynomials take r, the distance to the nearest axis."""
    turn = absolute(phase)
    # Not `minimum`, which at a tie would average two opposite gradients.
    from_real_axis = where(turn > 0.5, 1 - turn, turn)
    is_steep = from_real_axis > 0.25
    r = where(is_steep, 0.5 - from_real_axis, from_real_axis)
    u = r * r
    sine = r * 3 + r * _polynomial(series.SINE, u)
    cosine = 1 + u * _polynomial(series.COSINE, u)
    x, y = where(is_steep, sine, cosine), where(is_steep, cosine, sine)
    return Parts(where(turn > 0.5, -x, x), signed(y, phase))


def phase_of(angle: Tensor, sign: Tensor) -> Tensor:
    """The phase of sign * e^(i angle), for a sign of 1 or -1."""
    # The angle is `quarters` right angles, and `rest` half-turns. pi / 2 is in two parts, of which
    # the first has 12 bits, so that its product is exact; the second is added in half-turns.
    quarters = (angle * (2 / pi)).round()
    reduced = angle - quarters * 1.57080078125
    rest = reduced * _OVER_PI[0] + (reduced * _OVER_PI[1] + quarters * 1.417897096967938e-06)
    axis = wrap((quarters + (1 - sign)) * 0.5)
    phase = rest + where(axis.abs() == 1, signed(torch.ones_like(axis), -rest), axis)
    # Two parts are too few for a large angle, or to tell on which side of the real axis a number
    # lies. There the back end's sin and cos serve, since they reduce any angle exactly.
    is_easy = (angle.abs() < 2**12) & ((rest.abs() > 2**-12) | (axis.abs() == 0.5))
    x, y = sign * angle.cos(), sign * angle.sin()
    arc = over_pi((y / x).atan())
    return where(is_easy, phase, where(x < 0, arc + signed(torch.ones_like(y), y), arc))


def arctangent(t: Tensor) -> Tensor:
    """atan(t) / pi, for t in [0, 1]."""
    u = t * t
    return t * ((1 - u) * _polynomial(series.ARCTANGENT, u) + 0.25)


def hypotenuse(large: Tensor, slope: Tensor) -> Tensor:
    """The modulus of large + i slope large. See to_polar in csrc/math/convert.h."""
    u = slope * slope
    d = (1 + u).sqrt() - 1
    modulus = large + large * ((u - d * d) * 0.5)
    eps = torch.finfo(modulus.dtype).eps
    # A modulus within an eps of 1 becomes 1, except on the axes.
    # `round` changes no value here. It cuts the gradient, as `detach` does not in a lowered graph.
    excess = ((modulus - 1) * (2 / eps)).round() * (eps / 2)
    return modulus - where(excess.abs() < slope.clamp(max=1.25 * eps), excess, 0)
