// The linear recurrence h[t] = a[t] h[t - 1] + b[t], and its gradients.
//
// A pass is a state that start(), step() at each time, and finish() carry along a line. They reach
// the pass's tensors through `at`, which stands at one time: at.read(k) and at.write(k, value).
#pragma once

#include <cstdint>

#include "math/numbers.h"

namespace torch_polar::math {

// a * b + c.
template <class V>
POLAR_INLINE Cart<V> mad(Cart<V> a, Cart<V> b, Cart<V> c) {
  return {mad(a.real, b.real, mad(-a.imag, b.imag, c.real)),
          mad(a.real, b.imag, mad(a.imag, b.real, c.imag))};
}

template <class V>
POLAR_INLINE Cart<V> conj(Cart<V> z) {
  return {z.real, -z.imag};
}

template <class V>
struct ScanForward {
  enum { kStates, kA, kB, kInitial, kTensors };
  static constexpr int kStepOutputs = 1;  // step() writes to this many, from the first on.
  static constexpr bool kReversed = false;
  Cart<V> state;

  template <class At>
  POLAR_INLINE void start(const At& at) {
    state = at.read(kInitial);
  }
  template <class At>
  POLAR_INLINE void step(const At& at, bool /*is_time_zero*/) {
    state = mad(at.read(kA), state, at.read(kB));
    at.write(kStates, state);
  }
  template <class At>
  POLAR_INLINE void finish(const At&) {}
};

// Where `a` is the same at all times, its gradient is summed on the way.
template <class V>
struct ScanBackward {
  enum { kGradA, kGradB, kGradInitial, kGrad, kA, kStates, kInitial, kTensors };
  static constexpr int kStepOutputs = 2;
  static constexpr bool kReversed = true;
  Cart<V> carry, grad_a;

  template <class At>
  POLAR_INLINE void start(const At&) {
    carry = grad_a = {V(0), V(0)};
  }
  template <class At>
  POLAR_INLINE void step(const At& at, bool is_time_zero) {
    const Cart<V> zero{V(0), V(0)}, given = at.read(kGrad);
    const Cart<V> grad{given.real + carry.real, given.imag + carry.imag};
    const Cart<V> before = is_time_zero ? at.read(kInitial) : at.read(kStates, /*ago=*/1);
    at.write(kGradB, grad);
    carry = mad(conj(at.read(kA)), grad, zero);
    grad_a = mad(conj(before), grad, at.is_constant(kGradA) ? grad_a : zero);
    if (!at.is_constant(kGradA) || is_time_zero) at.write(kGradA, grad_a);
  }
  template <class At>
  POLAR_INLINE void finish(const At& at) {
    at.write(kGradInitial, carry);
  }
};

inline constexpr int kMaxScanTensors = ScanBackward<float>::kTensors;

// One element of each tensor.
template <class T>
struct ScanCursor {
  char* const* starts;
  const int64_t* steps;  // From one time to the next, in bytes.
  int64_t time;

  POLAR_INLINE T* address(int k, int64_t ago) const {
    return reinterpret_cast<T*>(starts[k] + (time - ago) * steps[k]);
  }
  POLAR_INLINE bool is_constant(int k) const { return steps[k] == 0; }
  POLAR_INLINE Cart<T> read(int k, int64_t ago = 0) const {
    return {address(k, ago)[0], address(k, ago)[1]};
  }
  POLAR_INLINE void write(int k, Cart<T> z) const {
    address(k, 0)[0] = z.real;
    address(k, 0)[1] = z.imag;
  }
};

}  // namespace torch_polar::math
