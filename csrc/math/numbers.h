// The forms in which formulas take and return numbers. A bare V is a real number.
#pragma once

#include "math/lanes.h"

namespace torch_polar::math {

// One element of each plane: magnitude >= 0, phase in half-turns in [-1, 1].
// A NaN phase goes with a NaN magnitude, or with a zero or an infinity whose direction is unknown.
template <class V>
struct Polar {
  V magnitude, phase;
};

// One element of a plain complex tensor.
template <class V>
struct Cart {
  V real, imag;
};

// One element of each of two real tensors.
template <class V>
struct Pair {
  V first, second;
};

template <class Mask, class V>
POLAR_INLINE Polar<V> select(Mask mask, Polar<V> yes, Polar<V> no) {
  return {select(mask, yes.magnitude, no.magnitude), select(mask, yes.phase, no.phase)};
}

template <class Mask, class V>
POLAR_INLINE Cart<V> select(Mask mask, Cart<V> yes, Cart<V> no) {
  return {select(mask, yes.real, no.real), select(mask, yes.imag, no.imag)};
}

template <class V>
POLAR_INLINE auto is_nan(Cart<V> z) {
  return either_is_nan(z.real, z.imag);
}

template <class V>
POLAR_INLINE Polar<V> conj(Polar<V> z) {
  return {z.magnitude, -z.phase};
}

}  // namespace torch_polar::math
