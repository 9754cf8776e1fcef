// The unitary Fourier transform of one state, by a block, in Stockham's form: each pass goes from
// one array to another, and the last leaves the frequencies in order.
//
// Between passes the array holds short transforms side by side. FourierPass says how they are
// joined.
#pragma once

#include "cuda/recurrent/executors.h"

namespace torch_polar::cuda {

template <class T>
struct Fourier {
  Units<T> units;
  const FourierPasses& passes;
  Array<T> roots;  // exp(-2 pi i k / N) for each k below N, and then the two parts of the scale.

  // Fills `roots`. Other threads see the scale after the caller's next barrier.
  POLAR_INLINE void prepare() const {
    const int n = units.count;
    units.for_each([&](int k) { roots.set(k, root_of_unity(k, n)); });
    units.block.barrier();
    // The scale is 1 / sqrt(N gain), where gain = 1 + excess. Rounded roots would otherwise change
    // the norm in the same direction at every step. See Note [The gain of a transform] in
    // cpu/recurrent/fourier.h.
    T excess = 0;
    for (int pass = 0; pass < passes.size; ++pass) {
      const FourierPass& p = passes.items[pass];
      const int radix = p.radix, gap = p.gap;
      // Those that have roots of their own.
      const int outputs = radix == 4 || radix == 2 ? p.done.divisor : p.length.divisor;
      const Cart<T> total = units.first(outputs * radix).sum([&](int term) {
        return Cart<T>{excess_of(roots[term % radix * (term / radix) * gap % n]), 0};
      });
      excess += total.real / T(outputs * radix);
    }
    // To that comes the error of the rounded scale. The inner fma gives what `square` rounded off.
    const T scale = T(1) / math::sqrt(T(n)), square = scale * scale, high = kOvershoot * scale;
    excess += math::fma(square, T(n), T(-1)) + math::fma(scale, scale, -square) * T(n);
    if (units.block.thread == 0) roots.set(n, {high, (scale - high) - T(0.5) * scale * excess});
  }

  // The three arrays are distinct. `from` is left as it is.
  POLAR_INLINE void run(bool inverse, Array<T> from, Array<T> to, Array<T> spare) const {
    const Cart<T> scale = roots[units.count];
    units.block.barrier();
    for (int pass = 0; pass < passes.size; ++pass) {
      const int left = passes.size - 1 - pass;
      const Pass p{passes.items[pass],     from,  left % 2 == 0 ? to : spare,
                   inverse ? T(-1) : T(1), scale, left == 0};
      p.radix == 4 ? join_few<4>(p) : p.radix == 2 ? join_few<2>(p) : join_any(p);
      units.block.barrier();
      from = p.to;
    }
  }

 private:
  // The scale is held as two parts, since x (1 + 1e-8) would always round to x. The first is a
  // little too large, and has many digits. Its product is rounded, with an error that is spread
  // evenly over a whole last digit, so the mean of the sum follows the second part exactly.
  static constexpr T kOvershoot = 1.0040906154343617;
  static constexpr int kTermsInPart = 16;

  struct Pass : FourierPass {
    Array<T> from, to;
    T sign;  // Of the exponent, relative to that of `roots`.
    Cart<T> scale;
    bool is_last;
  };

  // Whole quarter-turns are split off as integers, so only a small remainder is rounded.
  static POLAR_INLINE Cart<T> root_of_unity(int k, int n) {
    const int quarters = (8 * k + n) / (2 * n);
    const Cart<T> z = math::phasor(T(quarters * n - 4 * k) / T(2 * n));
    const Cart<T> turned = quarters % 2 == 1 ? Cart<T>{z.imag, -z.real} : z;
    return quarters % 4 >= 2 ? -turned : turned;
  }

  // |z|^2 - 1, for a z of modulus near 1, with an error far below eps.
  static POLAR_INLINE T excess_of(Cart<T> z) {
    const T a = z.real * z.real, b = z.imag * z.imag;
    // 1 is taken from the two in such shares that each subtraction is exact.
    const T share = a > T(0.625) ? T(1) : b > T(0.625) ? T(0) : T(0.5);
    const T rounded = (a - share) + (b - (T(1) - share));
    return rounded + (math::fma(z.real, z.real, -a) + math::fma(z.imag, z.imag, -b));
  }

  POLAR_INLINE Cart<T> root(const Pass& p, int k) const {
    const Cart<T> z = roots[k];
    return {z.real, p.sign * z.imag};
  }

  static POLAR_INLINE void store(const Pass& p, int i, Cart<T> z) {
    p.to.set(i, p.is_last ? mad(p.scale.imag, z, p.scale.real * z) : z);
  }

  // A thread makes two or four outputs. These passes come first, so `done` is a power of two.
  template <int kRadix>
  POLAR_INLINE void join_few(const Pass& p) const {
    const int done = p.done.divisor;
    units.first(p.apart).for_each([&](int j) {
      const int k = j & (done - 1), first = kRadix * (j - k) + k;
      const auto term = [&](int r) { return root(p, r * k * p.gap) * p.from[j + r * p.apart]; };
      const Cart<T> a = p.from[j], b = term(1);
      if constexpr (kRadix == 2) {
        store(p, first, a + b);
        store(p, first + done, a - b);
      } else {
        const Cart<T> c = term(2), d = term(3), odd = b - d;
        const Cart<T> turned{p.sign * odd.imag, -p.sign * odd.real};
        store(p, first, (a + c) + (b + d));
        store(p, first + done, (a - c) + turned);
        store(p, first + 2 * done, (a + c) - (b + d));
        store(p, first + 3 * done, (a - c) - turned);
      }
    });
  }

  // A thread makes one output, as a sum of `radix` terms. It adds them in parts, for accuracy.
  POLAR_INLINE void join_any(const Pass& p) const {
    const int n = units.count;
    units.for_each([&](int i) {
      const auto [transform, frequency] = p.length.divmod(i);
      const int first = transform * p.done.divisor + p.done.mod(i), advance = frequency * p.gap;
      Cart<T> total{0, 0}, part = p.from[first];
      for (int r = 1, k = 0; r < p.radix; ++r) {
        if (r % kTermsInPart == 0) total = total + part, part = {0, 0};
        k += k + advance < n ? advance : advance - n;
        part = mad(root(p, k), p.from[first + r * p.apart], part);
      }
      store(p, i, total + part);
    });
  }
};

}  // namespace torch_polar::cuda
