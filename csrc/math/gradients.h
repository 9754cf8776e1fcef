// Backward passes in one step. Gradients are plain, in torch's convention for complex numbers.
#pragma once

#include "math/arithmetic.h"

namespace torch_polar::math {

// For the gradients of products and quotients. Torch would first copy a real operand into a complex
// tensor, and its complex division is several times as slow as these.
template <class V>
POLAR_INLINE Cart<V> plain_mul_real(Cart<V> a, V b) {
  return {a.real * b, a.imag * b};
}

template <class V>
POLAR_INLINE Cart<V> plain_div_real(Cart<V> a, V b) {
  return {a.real / b, a.imag / b};
}

template <class V>
POLAR_INLINE Cart<V> plain_div_plain(Cart<V> a, Cart<V> b) {
  return plain_div(a, to_polar(b));
}

// The gradients of polar(radius, angle) in its two arguments.
template <class V>
POLAR_INLINE Pair<V> polar_backward(Cart<V> grad, V radius, V angle) {
  const Cart<V> turned = textbook_product(grad, phasor_of(-angle));
  return {turned.real, radius * turned.imag};
}

template <class V>
POLAR_INLINE Cart<V> abs_backward(V grad, Polar<V> z) {
  return mul_plain(sgn(z), Cart<V>{grad, V(0)});
}

// i grad / conj(z), and 0 at 0. The modulus is never squared.
template <class V>
POLAR_INLINE Cart<V> angle_backward(V grad, Polar<V> z) {
  const auto zero = z.magnitude == V(0);
  const Polar<V> divisor = select(zero, Polar<V>{V(1), V(0)}, conj(z));
  return select(zero, Cart<V>{V(0), V(0)}, plain_div(Cart<V>{V(0), grad}, divisor));
}

}  // namespace torch_polar::math
