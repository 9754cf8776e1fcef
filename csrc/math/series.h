// Chebyshev fits, written by tools/fit_series.py. Errors are those of S before rounding.
#pragma once

#include "math/lanes.h"

namespace torch_polar::math {

// sin(pi r) = r (pi + u S(u)), u = r^2 in [0, 0.0625].
template <class V>
POLAR_INLINE V sine_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 6.3e-16.
    return horner(u, -5.1677127800499694, 2.5501640398766154, -0.59926452918453854,
                  0.082145877306416246, -0.0073701436435937495, 0.00046221110224187623);
  } else {
    // Within 6.2e-07.
    return horner(u, -5.16771216, 2.549985, -0.591611742);
  }
}

// cos(pi r) = 1 + u S(u), u = r^2 in [0, 0.0625].
template <class V>
POLAR_INLINE V cosine_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 1.9e-18.
    return horner(u, -4.934802200544679, 4.0587121264167649, -1.3352627688538095,
                  0.23533063028399223, -0.025806887964701878, 0.001929493874894941,
                  -0.00010370082971594627);
  } else {
    // Within 3.0e-09.
    return horner(u, -4.9348022, 4.05871057, -1.33513781, 0.232125414);
  }
}

// atan(t) / pi = t (1/4 + (1 - u) S(u)), u = t^2 in [0, 1].
template <class V>
POLAR_INLINE V arctangent_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 5.0e-18.
    return horner(u, 0.068309886183790663, -0.037793409210802167, 0.025868568025410144,
                  -0.019604272828532946, 0.015763491453610477, -0.013173755796113172,
                  0.011311438451034618, -0.0099076652359217383, 0.0088065523173156465,
                  -0.0078984717919414887, 0.0070760606632752293, -0.0062092501290055844,
                  0.0051680897567588056, -0.0039092397270512188, 0.0025599309728108442,
                  -0.0013779739221460546, 0.00057529303118791081, -0.00017265812380702636,
                  3.2884052144206005e-05, -2.9696879648205713e-06);
  } else {
    // Within 2.6e-09.
    return horner(u, 0.0683098835, -0.0377929693, 0.0258565112, -0.0194738034, 0.01503174,
                  -0.0107443569, 0.00613060727, -0.00230090134, 0.000405818843);
  }
}

}  // namespace torch_polar::math
