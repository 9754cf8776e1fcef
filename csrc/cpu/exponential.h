// exp and log of a vector V of T, each within an eps. ATen's call Sleef, and a call empties every
// register of the loop around it. Inlined, these make a power about twice as fast.
#pragma once

#include <cstdint>

#include "math/series.h"

namespace torch_polar::cpu::CPU_CAPABILITY {

// The bits of the floating-point numbers in a V, as integers.
template <class T, class V>
struct Bits {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Words [[gnu::vector_size(sizeof(V))]] = Word;
  static constexpr int kOfFraction = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // From here to twice as much, T holds just the integers, and its last bits count them.
  static constexpr Word kWhole = Word{1} << kOfFraction;

  static constexpr Word word(T x) { return __builtin_bit_cast(Word, x); }
  static POLAR_INLINE Words words(V x) { return Words(typename V::Register(x.raw)); }
  static POLAR_INLINE V numbers(Words x) { return typename V::Raw(typename V::Register(x)); }
};

// log(2), in two parts. The first has so few bits that its product with any exponent is exact.
inline constexpr double kLogTwo = 0.693359375, kLogTwoRest = -2.1219444005469058e-4;

template <class T, class V>
POLAR_INLINE V exp_by_series(V x) {
  using B = Bits<T, V>;
  const V limit(sizeof(T) == 4 ? 110 : 750);  // From there on the result is 0 or inf.
  x = min(limit, max(-limit, x));             // A NaN passes.
  // e^x = 2^n e^r, where n is the integer nearest to x / log(2).
  const V offset(1.5 * B::kWhole + 2 * B::kBias);
  const V counter = fma(x, V(1.4426950408889634), offset), n = counter - offset;
  // r is rounded alike for every x with the same n, which is a bias. So the series' term r is added
  // in two parts, of which the larger is exact. See Note [Bias].
  const V most = fma(n, V(-kLogTwo), x), rest = n * V(-kLogTwoRest), r = most + rest, u = r * r;
  const V beyond_one = most + mad(u, mad(r, math::sinh_series(u), math::cosh_series(u)), rest);
  // 2^n may not fit T where the result does, so it is applied as two factors. The last bits of
  // `counter` are the sum of their biased exponents, and the shifts drop its other bits.
  const auto both = B::words(counter), first = both >> 1;
  const V scale = B::numbers(first << B::kOfFraction);
  return fma(beyond_one, scale, scale) * B::numbers((both - first) << B::kOfFraction);
}

// Only for an x that is positive, finite and not subnormal.
template <class T, class V>
POLAR_INLINE V log_by_series(V x) {
  using B = Bits<T, V>;
  // x = 2^n m, with m between sqrt(1/2) and sqrt(2). The sum carries into the exponent at sqrt(2).
  constexpr auto kLeast = B::word(T(0.7071067811865476)), kWhole = B::word(T(B::kWhole));
  const auto sum = B::words(x) + (B::word(1) - kLeast);
  const V n = B::numbers((sum >> B::kOfFraction) | kWhole) - V(B::kWhole + B::kBias);
  const V m = B::numbers((sum & (B::kWhole - 1)) + kLeast);
  // m = 1 + f = (1 + s) / (1 - s). The series starts with 2 s = f - s f, of which f is exact.
  const V f = m - V(1), s = f / (m + V(1)), u = s * s;
  const V rest = mad(s, mad(u, math::logarithm_series(u), -f), n * V(kLogTwoRest));
  return mad(n, V(kLogTwo), f + rest);
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
