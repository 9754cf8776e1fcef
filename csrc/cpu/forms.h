// Vector loads and stores of floats that are not simply dense.
#pragma once

#include <c10/util/Half.h>

#include <array>

#include "cpu/vector.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

enum class Form { kDense, kHalves, kEverySecond, kEveryThird };

#ifdef POLAR_HAS_VECTORS

POLAR_INLINE Lanes<float> load_halves(const c10::Half* from) {
  at::vec::Vectorized<float> x;
  at::vec::load_fp32_from_fp16(from, x);
  return x;
}

POLAR_INLINE void store_halves(c10::Half* to, Lanes<float> x) {
#ifdef CPU_CAPABILITY_AVX512
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x.raw, _MM_FROUND_TO_NEAREST_INT));
#else
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(x.raw, _MM_FROUND_TO_NEAREST_INT));
#endif
}

// Reads nothing beyond the last number that it takes.
template <int kStep>
POLAR_INLINE Lanes<float> load_every(const float* from) {
  static_assert(kStep == 2 || kStep == 3);
  using Raw = Lanes<float>::Raw;
  const Raw first = load(from).raw, last = load(from + (kLanes<float> - 1) * (kStep - 1)).raw;
#ifdef CPU_CAPABILITY_AVX512
  constexpr auto kOffsets = [](int shift) {
    std::array<int32_t, 16> offsets{};
    for (int i = 0; i < 16; ++i) offsets[i] = i * kStep + (i < 8 ? 0 : shift);
    return offsets;
  };
  static constexpr auto kEarly = kOffsets(0), kLate = kOffsets(kStep - 1);
  const __m512i early = _mm512_loadu_si512(kEarly.data()), late = _mm512_loadu_si512(kLate.data());
  if constexpr (kStep == 2) return Raw(_mm512_permutex2var_ps(first, late, last));
  return Raw(_mm512_mask_permutexvar_ps(_mm512_permutex2var_ps(first, early, load(from + 16).raw),
                                        0xf800, late, last));
#else
  if constexpr (kStep == 2) {
    const __m256d pairs = _mm256_castps_pd(_mm256_shuffle_ps(first, last, 0xd8));
    return Raw(_mm256_castpd_ps(_mm256_permute4x64_pd(pairs, 0xd8)));
  }
  return Raw(from[0], from[3], from[6], from[9], from[12], from[15], from[18], from[21]);
#endif
}

#endif

POLAR_INLINE Lanes<double> load_widened(const float* from) {
#if defined(CPU_CAPABILITY_AVX512)
  return {_mm512_cvtps_pd(_mm256_loadu_ps(from))};
#elif defined(CPU_CAPABILITY_AVX2)
  return {_mm256_cvtps_pd(_mm_loadu_ps(from))};
#else
  return *from;
#endif
}

POLAR_INLINE void store_narrowed(float* to, Lanes<double> x) {
#if defined(CPU_CAPABILITY_AVX512)
  _mm256_storeu_ps(to, _mm512_cvtpd_ps(x.raw));
#elif defined(CPU_CAPABILITY_AVX2)
  _mm_storeu_ps(to, _mm256_cvtpd_ps(x.raw));
#else
  *to = static_cast<float>(x);
#endif
}

// `i` counts the numbers taken, from `start`. T is float, in a build that has vectors.
template <class T>
POLAR_INLINE Lanes<T> load_as([[maybe_unused]] Form form, const char* start, int64_t i) {
  const T* from = reinterpret_cast<const T*>(start);
#ifdef POLAR_HAS_VECTORS
  if (form == Form::kHalves) return load_halves(reinterpret_cast<const c10::Half*>(start) + i);
  if (form == Form::kEverySecond) return load_every<2>(from + 2 * i);
  if (form == Form::kEveryThird) return load_every<3>(from + 3 * i);
#endif
  return load(from + i);
}

template <class T>
POLAR_INLINE void store_as([[maybe_unused]] Form form, char* start, int64_t i, Lanes<T> x) {
#ifdef POLAR_HAS_VECTORS
  if (form == Form::kHalves) return store_halves(reinterpret_cast<c10::Half*>(start) + i, x);
#endif
  store<T>(reinterpret_cast<T*>(start) + i, x);
}

}  // namespace
}  // namespace torch_polar::cpu::CPU_CAPABILITY
