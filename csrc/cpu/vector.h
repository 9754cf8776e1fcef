// Lanes<T>: the widest V (see math/lanes.h) of the instruction set that this file is built for.
// Where there are no vectors, as in x86's baseline, that is T itself: formulas then run as on CUDA.
#pragma once

#include <cstdint>

#include "cpu/exponential.h"
#include "math/numbers.h"

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#define POLAR_HAS_VECTORS
#include "cpu/x86.h"
#elif defined(__aarch64__)
#define POLAR_HAS_VECTORS
#include "cpu/arm.h"
#endif

namespace torch_polar::cpu::CPU_CAPABILITY {

#ifdef POLAR_HAS_VECTORS

template <class T>
struct Vector {
  using Raw = at::vec::Vectorized<T>;
  using Register [[gnu::vector_size(sizeof(Raw))]] = T;
  Raw raw;

  Vector() = default;
  POLAR_INLINE Vector(Raw raw) : raw(raw) {}
  POLAR_INLINE explicit Vector(double x) : raw(static_cast<T>(x)) {}

  using V = Vector;
  using Mask = isa::Mask<T>;
  friend POLAR_INLINE Mask operator==(V a, V b) { return isa::compare<isa::kEqual>(a.raw, b.raw); }
  friend POLAR_INLINE Mask operator!=(V a, V b) {
    return isa::compare<isa::kUnequal>(a.raw, b.raw);
  }
  friend POLAR_INLINE Mask either_is_nan(V a, V b) {
    return isa::compare<isa::kUnordered>(a.raw, b.raw);
  }
  friend POLAR_INLINE Mask operator<(V a, V b) { return isa::compare<isa::kLess>(a.raw, b.raw); }
  friend POLAR_INLINE Mask operator>(V a, V b) { return isa::compare<isa::kGreater>(a.raw, b.raw); }
  friend POLAR_INLINE V select(Mask mask, V yes, V no) { return isa::blend(mask, yes.raw, no.raw); }

  friend POLAR_INLINE V operator+(V a, V b) { return a.raw + b.raw; }
  friend POLAR_INLINE V operator-(V a, V b) { return a.raw - b.raw; }
  friend POLAR_INLINE V operator*(V a, V b) { return a.raw * b.raw; }
  friend POLAR_INLINE V operator/(V a, V b) { return a.raw / b.raw; }
  // Unlike Vectorized's exclusive or, this negation folds into a fused multiply-add.
  friend POLAR_INLINE V operator-(V x) { return Raw(-Register(x.raw)); }
  friend POLAR_INLINE V abs(V x) { return x.raw.abs(); }
  friend POLAR_INLINE V nearest(V x) { return isa::nearest(x.raw); }
  friend POLAR_INLINE V sqrt(V x) { return x.raw.sqrt(); }
  friend POLAR_INLINE V exp(V x) { return exp_by_series<T>(x); }
  friend POLAR_INLINE V log(V x) {
    const Mask is_normal = x > V(std::numeric_limits<T>::min()) && x < V(math::kInfinity);
    const V usual = log_by_series<T>(x);
    return C10_LIKELY(!any(!is_normal)) ? usual : select(is_normal, usual, V(x.raw.log()));
  }
  friend POLAR_INLINE V sin(V x) { return x.raw.sin(); }
  friend POLAR_INLINE V cos(V x) { return x.raw.cos(); }
  friend POLAR_INLINE V min(V a, V b) { return isa::min(a.raw, b.raw); }
  friend POLAR_INLINE V max(V a, V b) { return isa::max(a.raw, b.raw); }
  friend POLAR_INLINE V flipsign(V x, V sign) { return x.raw ^ (sign.raw & Raw(T(-0.0))); }
  friend POLAR_INLINE V copysign(V x, V sign) { return flipsign(abs(x), sign); }
  friend POLAR_INLINE V fma(V a, V b, V c) { return at::vec::fmadd(a.raw, b.raw, c.raw); }
  friend POLAR_INLINE V mad(V a, V b, V c) { return fma(a, b, c); }
};

template <class T>
using Lanes = Vector<T>;

template <class T>
inline constexpr int64_t kLanes = at::vec::Vectorized<T>::size();

// The loads and stores touch `count` numbers, at most kLanes<T>; other lanes read as 0.
template <class T>
POLAR_INLINE Lanes<T> load(const T* from, int64_t count = kLanes<T>) {
  return at::vec::Vectorized<T>::loadu(from, count);
}

template <class T>
POLAR_INLINE void store(T* to, Lanes<T> x, int64_t count = kLanes<T>) {
  x.raw.store(to, count);
}

// Without kInOrder, `count` is kLanes<T> and the lanes may be shuffled, alike by both functions.
template <class T, bool kInOrder = true>
POLAR_INLINE math::Cart<Lanes<T>> load_complex(const T* from, int64_t count = kLanes<T>) {
  if constexpr (isa::kBeatsInterleave<T, kInOrder>) {
    if (count == kLanes<T>) {
      const auto [real, imag] = isa::load_parts<kInOrder>(from);
      return {real, imag};
    }
  }
  const int64_t beyond = 2 * count - kLanes<T>;
  const Lanes<T> low = load(from, beyond < 0 ? 2 * count : kLanes<T>);
  const Lanes<T> high = beyond > 0 ? load(from + kLanes<T>, beyond) : Lanes<T>(0);
  const auto [real, imag] = at::vec::deinterleave2(low.raw, high.raw);
  return {real, imag};
}

template <class T, bool kInOrder = true>
POLAR_INLINE void store_complex(T* to, math::Cart<Lanes<T>> z, int64_t count = kLanes<T>) {
  if constexpr (isa::kBeatsInterleave<T, kInOrder>) {
    if (count == kLanes<T>) return isa::store_parts<kInOrder>(to, z.real.raw, z.imag.raw);
  }
  const int64_t beyond = 2 * count - kLanes<T>;
  const auto [low, high] = at::vec::interleave2(z.real.raw, z.imag.raw);
  store<T>(to, low, beyond < 0 ? 2 * count : kLanes<T>);
  if (beyond > 0) store<T>(to + kLanes<T>, high, beyond);
}

#else

template <class T>
using Lanes = T;

template <class T>
inline constexpr int64_t kLanes = 1;

template <class T>
POLAR_INLINE T load(const T* from, int64_t = 1) {
  return *from;
}

template <class T>
POLAR_INLINE void store(T* to, T x, int64_t = 1) {
  *to = x;
}

template <class T, bool kInOrder = true>
POLAR_INLINE math::Cart<T> load_complex(const T* from, int64_t = 1) {
  return {from[0], from[1]};
}

template <class T, bool kInOrder = true>
POLAR_INLINE void store_complex(T* to, math::Cart<T> z, int64_t = 1) {
  to[0] = z.real;
  to[1] = z.imag;
}

#endif

}  // namespace torch_polar::cpu::CPU_CAPABILITY

#ifdef POLAR_HAS_VECTORS
template <>
inline constexpr bool
    torch_polar::math::kIsDouble<torch_polar::cpu::CPU_CAPABILITY::Lanes<double>> = true;
#endif
