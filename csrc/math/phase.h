// Trigonometry in half-turns. Errors are in eps, the spacing of V at 1.
#pragma once

#include "math/numbers.h"
#include "math/series.h"

namespace torch_polar::math {

// The nearest integer, and never -0, so that subtracting it keeps the sign of a zero.
template <class V>
POLAR_INLINE V whole(V x) {
  return nearest(x) + V(0);
}

// The same direction in [-1, 1]. Exact; a phase that is already there keeps its bits.
template <class V>
POLAR_INLINE V wrap(V phase) {
  return mad(whole(phase * V(0.5)), V(-2), phase);
}

// The phase of -z. Both parts of z change sign, zeros too, so it crosses the real axis.
template <class V>
POLAR_INLINE V opposite(V phase) {
  return copysign(V(1) - abs(phase), -phase);
}

// cos(pi phase) + i sin(pi phase), for a phase in [-1, 1]. Each part is within 1 eps of itself,
// and exact on the axes.
template <class V>
POLAR_INLINE Cart<V> phasor(V phase) {
  const V turn = abs(phase);
  const V from_real_axis = min(turn, V(1) - turn);
  const V r = min(from_real_axis, V(0.5) - from_real_axis);
  const V u = r * r;
  const V sine = r * mad(u, sine_series(u), V(kPi));
  const V cosine = mad(u, cosine_series(u), V(1));
  const auto steep = from_real_axis > V(0.25);
  return {flipsign(select(steep, sine, cosine), V(0.5) - turn),
          flipsign(select(steep, cosine, sine), phase)};
}

// atan(t) / pi, for t in [0, 1]. Within 1.5 eps of itself, and exact at both ends.
template <class V>
POLAR_INLINE V arctangent(V t) {
  const V u = t * t;
  return t * mad(V(1) - u, arctangent_series(u), V(0.25));
}

}  // namespace torch_polar::math
