// Lanes<T>: the widest V (see math/lanes.h) of the instruction set that this file is built for.
// In the baseline build that is T itself, so the baseline runs formulas just as CUDA does.
#pragma once

#include <cstdint>

#include "math/numbers.h"

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#define POLAR_HAS_VECTORS
#include <ATen/cpu/vec/vec.h>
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

#ifdef CPU_CAPABILITY_AVX512
  // Vectorized turns each comparison into a vector and back; the mask registers need neither step.
  struct Mask {
    std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8> bits;
    POLAR_INLINE Mask operator!() const { return {static_cast<decltype(bits)>(~bits)}; }
    friend POLAR_INLINE bool any(Mask mask) { return mask.bits != 0; }
  };
  template <int kPredicate>
  static POLAR_INLINE Mask compare(Vector a, Vector b) {
    if constexpr (sizeof(T) == 4)
      return {_mm512_cmp_ps_mask(a.raw, b.raw, kPredicate)};
    else
      return {_mm512_cmp_pd_mask(a.raw, b.raw, kPredicate)};
  }
  friend POLAR_INLINE Vector select(Mask mask, Vector yes, Vector no) {
    if constexpr (sizeof(T) == 4)
      return Raw(_mm512_mask_blend_ps(mask.bits, no.raw, yes.raw));
    else
      return Raw(_mm512_mask_blend_pd(mask.bits, no.raw, yes.raw));
  }
#else
  struct Mask {
    Raw bits;
    POLAR_INLINE Mask operator!() const { return {bits ^ (Raw(0) == Raw(0))}; }
    friend POLAR_INLINE bool any(Mask mask) {
      if constexpr (sizeof(T) == 4)
        return _mm256_movemask_ps(mask.bits) != 0;
      else
        return _mm256_movemask_pd(mask.bits) != 0;
    }
  };
  template <int kPredicate>
  static POLAR_INLINE Mask compare(Vector a, Vector b) {
    if constexpr (sizeof(T) == 4)
      return {_mm256_cmp_ps(a.raw, b.raw, kPredicate)};
    else
      return {_mm256_cmp_pd(a.raw, b.raw, kPredicate)};
  }
  friend POLAR_INLINE Vector select(Mask mask, Vector yes, Vector no) {
    return Raw::blendv(no.raw, yes.raw, mask.bits);
  }
#endif

  using V = Vector;
  using Bits = decltype(Mask::bits);
  friend POLAR_INLINE Mask operator&&(Mask a, Mask b) { return {Bits(a.bits & b.bits)}; }
  friend POLAR_INLINE Mask operator||(Mask a, Mask b) { return {Bits(a.bits | b.bits)}; }
  friend POLAR_INLINE Mask operator!=(Mask a, Mask b) { return {Bits(a.bits ^ b.bits)}; }
  friend POLAR_INLINE Mask operator==(V a, V b) { return compare<_CMP_EQ_OQ>(a, b); }
  friend POLAR_INLINE Mask operator!=(V a, V b) { return compare<_CMP_NEQ_UQ>(a, b); }
  friend POLAR_INLINE Mask either_is_nan(V a, V b) { return compare<_CMP_UNORD_Q>(a, b); }
  friend POLAR_INLINE Mask operator<(V a, V b) { return compare<_CMP_LT_OQ>(a, b); }
  friend POLAR_INLINE Mask operator>(V a, V b) { return compare<_CMP_GT_OQ>(a, b); }

  friend POLAR_INLINE V operator+(V a, V b) { return a.raw + b.raw; }
  friend POLAR_INLINE V operator-(V a, V b) { return a.raw - b.raw; }
  friend POLAR_INLINE V operator*(V a, V b) { return a.raw * b.raw; }
  friend POLAR_INLINE V operator/(V a, V b) { return a.raw / b.raw; }
  // Unlike Vectorized's exclusive or, this negation folds into a fused multiply-add.
  friend POLAR_INLINE V operator-(V x) { return Raw(-Register(x.raw)); }
  friend POLAR_INLINE V abs(V x) { return x.raw.abs(); }
  friend POLAR_INLINE V nearest(V x) { return x.raw.round(); }
  friend POLAR_INLINE V sqrt(V x) { return x.raw.sqrt(); }
  friend POLAR_INLINE V exp(V x) { return x.raw.exp(); }
  friend POLAR_INLINE V log(V x) { return x.raw.log(); }
  friend POLAR_INLINE V sin(V x) { return x.raw.sin(); }
  friend POLAR_INLINE V cos(V x) { return x.raw.cos(); }
  friend POLAR_INLINE V min(V a, V b) { return at::vec::clamp_max(b.raw, a.raw); }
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

#ifdef CPU_CAPABILITY_AVX2
// ATen's interleaving permutes across the halves of a register, which costs more than a complex
// product. These avoid most of that, and all of it where the order of the lanes does not matter.
template <bool kInOrder, class T>
POLAR_INLINE math::Cart<Lanes<T>> load_whole_complex(const T* from) {
  using Raw = typename Lanes<T>::Raw;
  const Raw a = load(from).raw, b = load(from + kLanes<T>).raw;
  if constexpr (sizeof(T) == 4) {
    const __m256 x = kInOrder ? _mm256_loadu2_m128(from + 8, from) : __m256(a);
    const __m256 y = kInOrder ? _mm256_loadu2_m128(from + 12, from + 4) : __m256(b);
    return {Raw(_mm256_shuffle_ps(x, y, 0x88)), Raw(_mm256_shuffle_ps(x, y, 0xdd))};
  } else {
    const __m256d x = kInOrder ? _mm256_loadu2_m128d(from + 4, from) : __m256d(a);
    const __m256d y = kInOrder ? _mm256_loadu2_m128d(from + 6, from + 2) : __m256d(b);
    return {Raw(_mm256_unpacklo_pd(x, y)), Raw(_mm256_unpackhi_pd(x, y))};
  }
}

template <bool kInOrder, class T>
POLAR_INLINE void store_whole_complex(T* to, math::Cart<Lanes<T>> z) {
  if constexpr (sizeof(T) == 4) {
    const __m256 a = _mm256_unpacklo_ps(z.real.raw, z.imag.raw),
                 b = _mm256_unpackhi_ps(z.real.raw, z.imag.raw);
    _mm256_storeu_ps(to, kInOrder ? _mm256_insertf128_ps(a, _mm256_castps256_ps128(b), 1) : a);
    _mm256_storeu_ps(to + 8, kInOrder ? _mm256_permute2f128_ps(a, b, 0x31) : b);
  } else {
    const __m256d a = _mm256_unpacklo_pd(z.real.raw, z.imag.raw),
                  b = _mm256_unpackhi_pd(z.real.raw, z.imag.raw);
    _mm256_storeu_pd(to, kInOrder ? _mm256_insertf128_pd(a, _mm256_castpd256_pd128(b), 1) : a);
    _mm256_storeu_pd(to + 4, kInOrder ? _mm256_permute2f128_pd(a, b, 0x31) : b);
  }
}
#endif

// Without kInOrder, `count` is kLanes<T> and the lanes may be shuffled, alike by both functions.
template <class T, bool kInOrder = true>
POLAR_INLINE math::Cart<Lanes<T>> load_complex(const T* from, int64_t count = kLanes<T>) {
#ifdef CPU_CAPABILITY_AVX2
  if (count == kLanes<T>) return load_whole_complex<kInOrder>(from);
#else
  if constexpr (!kInOrder && sizeof(T) == 4) {
    using Raw = typename Lanes<T>::Raw;
    const Raw a = load(from).raw, b = load(from + kLanes<T>).raw;
    return {Raw(_mm512_shuffle_ps(a, b, 0x88)), Raw(_mm512_shuffle_ps(a, b, 0xdd))};
  }
#endif
  const int64_t beyond = 2 * count - kLanes<T>;
  const Lanes<T> low = load(from, beyond < 0 ? 2 * count : kLanes<T>);
  const Lanes<T> high = beyond > 0 ? load(from + kLanes<T>, beyond) : Lanes<T>(0);
  const auto [real, imag] = at::vec::deinterleave2(low.raw, high.raw);
  return {real, imag};
}

template <class T, bool kInOrder = true>
POLAR_INLINE void store_complex(T* to, math::Cart<Lanes<T>> z, int64_t count = kLanes<T>) {
#ifdef CPU_CAPABILITY_AVX2
  if (count == kLanes<T>) return store_whole_complex<kInOrder, T>(to, z);
#else
  if constexpr (!kInOrder && sizeof(T) == 4) {
    _mm512_storeu_ps(to, _mm512_unpacklo_ps(z.real.raw, z.imag.raw));
    return _mm512_storeu_ps(to + kLanes<T>, _mm512_unpackhi_ps(z.real.raw, z.imag.raw));
  }
#endif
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
