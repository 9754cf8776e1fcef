// Vector loads and stores of floats that are not simply dense: halves, and every second or third
// number, as in z[::2] or one channel of three.
//
// Products and quotients read these forms in place, where other ops go through a buffer. For
// a[:, ::2] * b[:, ::2] on 65,536 elements that is 1.2 times as fast with AVX-512 and 1.5 times
// with AVX2. With a step of 3 it is 1.15 times as fast with AVX-512, and no faster with AVX2.
#pragma once

#include <c10/util/Half.h>

#include "cpu/vector.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

enum class Form { kDense, kHalves, kEverySecond, kEveryThird };

#ifdef POLAR_HAS_VECTORS

POLAR_INLINE Lanes<float> load_halves(const c10::Half* from) {
  return isa::load_halves(from);
}

POLAR_INLINE void store_halves(c10::Half* to, Lanes<float> x) {
  isa::store_halves(to, x.raw);
}

POLAR_INLINE Lanes<double> load_widened(const float* from) {
  return isa::load_widened(from);
}

POLAR_INLINE void store_narrowed(float* to, Lanes<double> x) {
  isa::store_narrowed(to, x.raw);
}

#else

POLAR_INLINE double load_widened(const float* from) {
  return *from;
}

POLAR_INLINE void store_narrowed(float* to, double x) {
  *to = static_cast<float>(x);
}

#endif

// The vector that begins at element i of the array at `start`. Any form but kDense needs T to be
// float, and a build that has vectors.
template <class T>
POLAR_INLINE Lanes<T> load_as([[maybe_unused]] Form form, const char* start, int64_t i) {
  const T* from = reinterpret_cast<const T*>(start);
#ifdef POLAR_HAS_VECTORS
  if constexpr (std::is_same_v<T, float>) {
    if (form == Form::kHalves) return load_halves(reinterpret_cast<const c10::Half*>(start) + i);
    if (form == Form::kEverySecond) return isa::load_every<2>(from + 2 * i);
    if (form == Form::kEveryThird) return isa::load_every<3>(from + 3 * i);
  }
#endif
  return load(from + i);
}

template <class T>
POLAR_INLINE void store_as([[maybe_unused]] Form form, char* start, int64_t i, Lanes<T> x) {
#ifdef POLAR_HAS_VECTORS
  if constexpr (std::is_same_v<T, float>) {
    if (form == Form::kHalves) return store_halves(reinterpret_cast<c10::Half*>(start) + i, x);
  }
#endif
  store<T>(reinterpret_cast<T*>(start) + i, x);
}

}  // namespace
}  // namespace torch_polar::cpu::CPU_CAPABILITY
