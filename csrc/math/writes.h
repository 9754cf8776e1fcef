// Storing what one of torch's ops has written. The op was given `before`, the cartesian value of z
// in the tensor's own precision, and left `after`.
//
// Note [Storing a change]
// `after` has inherited the rounding error of `before`. While an optimiser moves z only a little,
// that error and the error of converting back keep their signs from step to step, and would add up.
// So a short step, after - before, is added to the planes themselves, and a long one is converted.
// Either way the error is in proportion to the step, apart from one rounding of each plane.
#pragma once

#include "math/convert.h"

namespace torch_polar::math {

// Equal, with the same sign if they are zeros; or both NaN.
template <class V>
POLAR_INLINE auto identical(V a, V b) {
  return (a == b && copysign(V(1), a) == copysign(V(1), b)) || (is_nan(a) && is_nan(b));
}

template <class V>
POLAR_INLINE auto identical(Cart<V> a, Cart<V> b) {
  return identical(a.real, b.real) && identical(a.imag, b.imag);
}

// The polar form of `after`; or z itself, bit for bit, if the op has left it alone.
template <class V>
POLAR_INLINE Polar<V> convert_changes(Polar<V> z, Cart<V> before, Cart<V> after) {
  return select(identical(before, after), z, to_polar(after));
}

// z + step, where `unit` is the phasor of z. The phase is not wrapped.
template <class V>
POLAR_INLINE Polar<V> moved(Polar<V> z, Cart<V> unit, Cart<V> step) {
  const V along = mad(step.real, unit.real, step.imag * unit.imag);
  const V across = mad(step.imag, unit.real, -(step.real * unit.imag));
  const V slope = across / (z.magnitude + along), u = slope * slope;
  // The Taylor series of (sqrt(1 + u) - 1) / u, and of atan(slope) / (pi slope).
  const V stretch = horner(u, 1. / 2, -1. / 8, 1. / 16);
  const V turn = horner(u, 1 / kPi, -1 / (3 * kPi), 1 / (5 * kPi), -1 / (7 * kPi));
  return {z.magnitude + mad(across * slope, stretch, along), mad(slope, turn, z.phase)};
}

// Whether `moved` may take z by `step`. `end` is where that leads, at least roughly.
template <class V>
POLAR_INLINE auto is_short(Polar<V> z, Cart<V> step, Cart<V> end) {
  // Up to this length the series are within 0.03 eps. It is negative for a subnormal magnitude,
  // beside which a step has too few digits.
  const V fraction(kIsDouble<V> ? 0x1p-7 : 0x1p-3), tiny(kIsDouble<V> ? 0x1p-1022 : 0x1p-126);
  const V longest = mad(z.magnitude, fraction, -tiny);
  // A step that ends on or beside an axis, or crosses the real one, counts as long. That keeps a
  // zero part exact, a tiny part accurate, and the phase on its side of the cut.
  const V clearance = min(abs(end.real), flipsign(end.imag, z.phase));
  return abs(step.real) + abs(step.imag) < min(longest, clearance * V(16));
}

// `convert_changes` from cart(z), with its comparisons off the common path.
template <class V>
POLAR_INLINE Polar<V> converted(Polar<V> z, Cart<V> after) {
  const Cart<V> before = cart(z);
  const auto differs = abs(after.real - before.real) + abs(after.imag - before.imag) > V(0);
  const Polar<V> out = to_polar(after);
  return any(!differs) ? select(identical(before, after), z, out) : out;
}

// The planes that replace z, given what an op has made of cart(z). See Note [Storing a change].
template <class V>
POLAR_INLINE Polar<V> rewrite(Polar<V> z, Cart<V> after) {
  const Cart<V> unit = phasor(z.phase);
  // The two products round as they do in `cart`, so a part that was left alone has a step of 0.
  const Cart<V> step{after.real - z.magnitude * unit.real, after.imag - z.magnitude * unit.imag};
  const auto moves = is_short(z, step, after);
  if (!any(!moves)) return moved(z, unit, step);
  const Polar<V> out = converted(z, after);
  return any(moves) ? select(moves, moved(z, unit, step), out) : out;
}

// The planes of z + step: as `rewrite`, for an op that never needed cart(z).
template <class V>
POLAR_INLINE Polar<V> advance(Polar<V> z, Cart<V> step) {
  const Cart<V> unit = phasor(z.phase);
  const auto moves = is_short(
      z, step, {mad(z.magnitude, unit.real, step.real), mad(z.magnitude, unit.imag, step.imag)});
  if (!any(!moves)) return moved(z, unit, step);
  const Cart<V> before = cart(z);
  const Polar<V> out = converted(z, {before.real + step.real, before.imag + step.imag});
  return any(moves) ? select(moves, moved(z, unit, step), out) : out;
}

// A part that moved only a little was probably computed from `before`, so move `exact` instead.
template <class V>
POLAR_INLINE V unbiased(V exact, V before, V after) {
  return select(abs(after - before) < abs(before) * V(0x1p-8), exact + (after - before), after);
}

// `after`, without the error that it took over from `before`: the counterpart of `rewrite` for
// values that are kept in cartesian form. V must be wider than the tensor's own precision.
template <class V>
POLAR_INLINE Cart<V> unbias(Polar<V> z, Cart<V> before, Cart<V> after) {
  const Cart<V> exact = cart(z);
  return select(identical(before, after), after,
                Cart<V>{unbiased(exact.real, before.real, after.real),
                        unbiased(exact.imag, before.imag, after.imag)});
}

// The cartesian value of z. That is `kept` if z still holds `converted`, the polar form of `kept`.
// See Note [Written parts] in torch_polar/tensors/written_parts.py.
template <class V>
POLAR_INLINE Cart<V> recall(Polar<V> z, Polar<V> converted, Cart<V> kept) {
  const auto is_current =
      identical(z.magnitude, converted.magnitude) && identical(z.phase, converted.phase);
  return any(!is_current) ? select(is_current, kept, cart(z)) : kept;
}

}  // namespace torch_polar::math
