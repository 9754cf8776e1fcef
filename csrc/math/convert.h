// Into and out of polar form.
#pragma once

#include "math/phase.h"

namespace torch_polar::math {

template <class V>
POLAR_INLINE Cart<V> cart(Polar<V> z) {
  const Cart<V> unit = phasor(z.phase);
  Cart<V> out{z.magnitude * unit.real, z.magnitude * unit.imag};
  if (C10_UNLIKELY(any(is_nan(out)))) {
    // inf * 0 is NaN, but an infinity on an axis has 0 as its other part. And a zero or an infinity
    // stays one even if its phase is NaN.
    const auto infinite = z.magnitude == V(kInfinity);
    const auto lost = is_nan(z.phase);
    out.real = select(infinite && unit.real == V(0), unit.real, out.real);
    out.imag = select(infinite && unit.imag == V(0), unit.imag, out.imag);
    out.real = select(lost && infinite, z.magnitude, out.real);
    out = select(lost && z.magnitude == V(0), Cart<V>{V(0), V(0)}, out);
  }
  return out;
}

template <class V>
POLAR_INLINE V real(Polar<V> z) {
  return cart(z).real;
}

template <class V>
POLAR_INLINE V imag(Polar<V> z) {
  return cart(z).imag;
}

// The modulus of large + i slope large, for a slope in [0, 1]. See Note [Bias].
template <class V>
POLAR_INLINE V hypotenuse(V large, V slope) {
  // With u = slope^2 and d = sqrt(1 + u) - 1, the modulus is large (1 + d). A root just above 1 is
  // mostly rounded down, so d is refined by the identity d = (u - d^2) / 2.
  const V d = sqrt(mad(slope, slope, V(1))) - V(1);
  return mad(large * V(0.5), mad(-d, d, slope * slope), large);
}

// One division serves both the modulus and the arctangent, and keeps squares from overflowing.
template <class V>
POLAR_INLINE Polar<V> to_polar(Cart<V> z) {
  const V x = abs(z.real), y = abs(z.imag);
  const V small = min(x, y), large = max(y, x);  // In this order, a NaN in x or y reaches one.
  V slope = small / large;
  V magnitude = hypotenuse(large, slope);
  const V from_one = abs(magnitude - V(1)), reach(1.25 * (kIsDouble<V> ? 0x1p-52 : 0x1p-23));
  if (C10_UNLIKELY(any(!(from_one > reach)))) {  // Near 1, or NaN.
    // Floats are twice as dense below 1 as above it, so even correct rounding would shrink phasors
    // on average. A modulus within an eps of 1 becomes 1, except on the axes, where it is exact.
    magnitude = select(from_one < min(slope, reach), V(1), magnitude);
    if (C10_UNLIKELY(any(is_nan(magnitude)))) {
      // Zeros and infinities lead to 0 / 0, inf / inf or 0 * inf.
      const V infinity(kInfinity);
      const auto zero = x == V(0) && y == V(0);
      slope = select(zero, V(0), select(x == infinity && y == infinity, V(1), slope));
      magnitude = select(zero, V(0), select(x == infinity || y == infinity, infinity, magnitude));
    }
  }
  V phase = arctangent(slope);
  phase = select(y > x, V(0.5) - phase, phase);
  phase = select(sign_bit(z.real), V(1) - phase, phase);
  return {magnitude, flipsign(phase, z.imag)};
}

template <class V>
POLAR_INLINE Polar<V> from_real(V x) {
  return {abs(x), select(sign_bit(x), V(1), V(0))};
}

// angle / pi = first - second, to twice the precision of V, unless the angle is huge.
template <class V>
POLAR_INLINE Pair<V> in_half_turns(V angle) {
  const V leading(kIsDouble<V> ? 0x1.45f306dc9c883p-2 : 0x1.45f306p-2);  // 1 / pi, in two parts.
  const V trailing(kIsDouble<V> ? -0x1.6b01ec5417056p-56 : 0x1.b9391p-27);
  const V high = angle * leading;
  return {high, fma(-angle, trailing, fma(-angle, leading, high))};
}

template <class V>
POLAR_INLINE auto is_huge(V angle) {
  return abs(angle) > V(kIsDouble<V> ? 0x1p52 : 0x1p23);
}

// The phase of an angle in radians, half a turn further where `flipped`; NaN unless it is finite.
template <class V, class Mask>
POLAR_INLINE V phase_of(V angle, Mask flipped) {
  const auto [high, excess] = in_half_turns(angle);
  // `rest` is the offset from the nearer half of the real axis. On the negative half, its sign says
  // on which side of the branch cut the phase lies.
  const V half_turns = whole(high);
  const V rest = (high - half_turns) - excess;
  const auto odd = nearest(half_turns * V(0.5)) * V(2) != half_turns;
  V phase = select(odd != flipped, rest - copysign(V(1), rest), rest);
  // Two parts are too few if the angle is huge, or so near an axis that the side is in doubt.
  const auto hard = is_huge(angle) || abs(rest) < abs(high) * V(kIsDouble<V> ? 0x1p-102 : 0x1p-44);
  if (C10_UNLIKELY(any(hard))) {
    const V exact = to_polar(Cart<V>{cos(angle), sin(angle)}).phase;
    phase = select(hard, select(flipped, opposite(exact), exact), phase);
  }
  return phase;
}

template <class V>
POLAR_INLINE V phase_of(V angle) {
  return phase_of(angle, V(0) != V(0));
}

// cos(angle) + i sin(angle). It is quicker than phasor(phase_of(angle)), since it need not tell the
// sides of the branch cut apart: phasor() is also right up to a quarter beyond 1 and -1.
template <class V>
POLAR_INLINE Cart<V> phasor_of(V angle) {
  const auto [high, excess] = in_half_turns(angle);
  const Cart<V> unit = phasor(wrap(high) - excess);
  if (C10_LIKELY(!any(is_huge(angle)))) return unit;
  return select(is_huge(angle), Cart<V>{cos(angle), sin(angle)}, unit);
}

template <class V>
POLAR_INLINE Polar<V> polar(V radius, V angle) {
  const V phase = phase_of(angle, sign_bit(radius));
  return {select(is_nan(phase), phase, abs(radius)), phase};
}

// The phase that cart(z) has. It differs from the stored one for a zero, whose parts keep only
// their signs and so lie on the real axis, and for a NaN.
template <class V>
POLAR_INLINE V visible_phase(Polar<V> z) {
  const auto degenerate = !(z.magnitude > V(0));
  if (C10_LIKELY(!any(degenerate))) return z.phase;
  const V on_axis = copysign(select(abs(z.phase) > V(0.5), V(1), V(0)), z.phase);
  return select(degenerate, select(is_nan(z.magnitude), z.magnitude, on_axis), z.phase);
}

template <class V>
POLAR_INLINE V angle(Polar<V> z) {
  return times_pi(visible_phase(z));
}

}  // namespace torch_polar::math
