// Products, quotients, powers and their kin. In a name, `real` and `plain` give the kind of the
// operand on that side; an operand that is not named is polar.
#pragma once

#include "math/convert.h"

namespace torch_polar::math {

template <class V>
POLAR_INLINE Polar<V> mul(Polar<V> a, Polar<V> b) {
  return {a.magnitude * b.magnitude, wrap(a.phase + b.phase)};
}

template <class V>
POLAR_INLINE Polar<V> mul_real(Polar<V> a, V b) {
  return mul(a, from_real(b));
}

template <class V>
POLAR_INLINE Cart<V> textbook_product(Cart<V> a, Cart<V> b) {
  return {mad(a.real, b.real, -(a.imag * b.imag)), mad(a.real, b.imag, a.imag * b.real)};
}

template <class V>
POLAR_INLINE Cart<V> plain_mul_plain(Cart<V> a, Cart<V> b) {
  const Cart<V> out = textbook_product(a, b);
  if (C10_LIKELY(!any(is_nan(out)))) return out;
  // The textbook product makes NaN of most infinities.
  return select(is_nan(out), cart(mul(to_polar(a), to_polar(b))), out);
}

template <class V>
POLAR_INLINE Cart<V> mul_plain(Polar<V> a, Cart<V> b) {
  return plain_mul_plain(cart(a), b);
}

template <class V>
POLAR_INLINE Polar<V> div(Polar<V> a, Polar<V> b) {
  return {a.magnitude / b.magnitude, wrap(a.phase - b.phase)};
}

template <class V>
POLAR_INLINE Polar<V> div_real(Polar<V> a, V b) {
  return div(a, from_real(b));
}

template <class V>
POLAR_INLINE Polar<V> real_div(V a, Polar<V> b) {
  return div(from_real(a), b);
}

template <class V>
POLAR_INLINE Cart<V> cart_of_div(Polar<V> a, Polar<V> b) {
  return cart(div(a, b));
}

template <class V>
POLAR_INLINE Cart<V> div_plain(Polar<V> a, Cart<V> b) {
  return cart_of_div(a, to_polar(b));
}

template <class V>
POLAR_INLINE Cart<V> inverse_phasor(V phase) {
  return phasor(-phase);
}

// a / b, given b's magnitude and the inverse of its phasor.
template <class V>
POLAR_INLINE Cart<V> plain_div_unit(Cart<V> a, V magnitude, Cart<V> unit) {
  const Cart<V> turned = textbook_product(a, unit);
  const Cart<V> out{turned.real / magnitude, turned.imag / magnitude};
  if (C10_LIKELY(!any(is_nan(out)))) return out;
  return select(is_nan(out), cart(div(to_polar(a), Polar<V>{magnitude, -to_polar(unit).phase})),
                out);
}

template <class V>
POLAR_INLINE Cart<V> plain_div(Cart<V> a, Polar<V> b) {
  return plain_div_unit(a, b.magnitude, inverse_phasor(b.phase));
}

template <class V>
POLAR_INLINE Polar<V> reciprocal(Polar<V> z) {
  return {V(1) / z.magnitude, -z.phase};
}

template <class V>
POLAR_INLINE Polar<V> square_root(Polar<V> z) {
  return {sqrt(z.magnitude), z.phase * V(0.5)};
}

template <class V>
POLAR_INLINE Polar<V> rsqrt(Polar<V> z) {
  return reciprocal(square_root(z));
}

template <class V>
POLAR_INLINE Polar<V> neg(Polar<V> z) {
  return {z.magnitude, opposite(z.phase)};
}

template <class V>
POLAR_INLINE Polar<V> sgn(Polar<V> z) {
  const V unit = select(is_nan(z.magnitude) || is_nan(z.phase), V(kNaN), V(1));
  return select(z.magnitude == V(0), Polar<V>{V(0), V(0)}, Polar<V>{unit, z.phase});
}

template <class V>
POLAR_INLINE V modulus(V magnitude) {
  return magnitude;
}

// e^x with this phase. A NaN phase spoils the number, unless x alone makes it 0 or inf.
template <class V>
POLAR_INLINE Polar<V> from_logarithm(V x, V phase) {
  const V magnitude = exp(x);
  if (C10_LIKELY(!any(is_nan(phase)))) return {magnitude, phase};
  return {select(is_nan(phase) && is_finite(x), phase, magnitude), phase};
}

template <class V>
POLAR_INLINE Polar<V> exp_plain(Cart<V> z) {
  return from_logarithm(z.real, phase_of(z.imag));
}

template <class V>
POLAR_INLINE Polar<V> exponential(Polar<V> z) {
  return exp_plain(cart(z));
}

template <class V>
POLAR_INLINE Cart<V> logarithm(Polar<V> z) {
  return {log(z.magnitude), angle(z)};
}

// Exponents 0 to 3 are plain products: quick, correctly rounded, and right for any base.
template <class V>
POLAR_INLINE auto is_low_power(V w) {
  return w == nearest(w) && abs(w - V(1.5)) < V(2);
}

template <class V>
POLAR_INLINE Polar<V> low_power(Polar<V> z, V w) {
  const V m = z.magnitude, one(1);
  return {select(w > V(0), m, one) * select(w > V(1), m, one) * select(w > V(2), m, one),
          select(w == V(0), V(0), wrap(w * z.phase))};
}

template <class V>
POLAR_INLINE Polar<V> pow_real(Polar<V> z, V w) {
  const auto low = is_low_power(w);
  if (!any(!low)) return low_power(z, w);
  const Polar<V> out{exp(w * log(z.magnitude)), wrap(w * visible_phase(z))};
  return any(low) ? select(low, low_power(z, w), out) : out;
}

template <class V>
POLAR_INLINE Polar<V> pow_plain(Polar<V> z, Cart<V> w) {
  const V x = log(z.magnitude), phase = visible_phase(z);
  const auto is_real = w.imag == V(0);
  V shrink = w.imag * times_pi(phase), twist = w.imag * over_pi(x);
  if (C10_UNLIKELY(any(is_real))) {
    // A real exponent has no cross terms, even where x is infinite or the phase is lost.
    shrink = select(is_real, V(0), shrink);
    twist = select(is_real, V(-0.0), twist);
  }
  const Polar<V> out = from_logarithm(mad(w.real, x, -shrink), wrap(mad(w.real, phase, twist)));
  if (!any(is_real)) return out;
  return select(is_real && is_low_power(w.real), low_power(z, w.real), out);
}

template <class V>
POLAR_INLINE Polar<V> pow(Polar<V> z, Polar<V> w) {
  return pow_plain(z, cart(w));
}

template <class V>
POLAR_INLINE Cart<V> plain_pow(Cart<V> z, Polar<V> w) {
  return cart(pow(to_polar(z), w));
}

}  // namespace torch_polar::math
