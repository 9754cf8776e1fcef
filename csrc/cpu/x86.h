// What the loops need from AVX2 and AVX-512 and at::vec::Vectorized lacks, or does slowly.
// No other file holds an x86 intrinsic.
//
// arm.h defines the same names for NEON, and tools/check_arm.py tests those.
#pragma once

#include <ATen/cpu/vec/vec.h>
#include <c10/util/Half.h>
#include <cpuid.h>

#include <array>
#include <utility>

#include "math/lanes.h"

namespace torch_polar::cpu::CPU_CAPABILITY::isa {

template <class T>
using Raw = at::vec::Vectorized<T>;

// Whether a loop gains by asking early for the cache lines that it will write. Intel's processors
// prefetch for loads much better than for stores, and there it makes a loop that runs out of the L2
// cache up to 1.7 times as fast. On AMD's it costs up to a quarter.
inline bool should_prefetch_stores() {
  static const bool is_intel = [] {
    unsigned vendor = 0;
    __get_cpuid_max(0, &vendor);
    return vendor == signature_INTEL_ebx;
  }();
  return is_intel;
}

// As with scalars, only kUnequal and kUnordered hold when an operand is NaN.
inline constexpr int kEqual = _CMP_EQ_OQ, kUnequal = _CMP_NEQ_UQ, kUnordered = _CMP_UNORD_Q,
                     kLess = _CMP_LT_OQ, kGreater = _CMP_GT_OQ;

// Each instruction set defines these:
//
//   Mask<T>                 One truth value in each lane. It has !, &&, ||, != and any().
//   compare, blend          Make a Mask, and choose between two vectors by one.
//   min, max, nearest       As in math/lanes.h.
//   load_parts, store_parts A whole vector of interleaved complex numbers, as real and imaginary
//                           parts. Without kInOrder the lanes may be shuffled, alike by both. They
//                           exist where kBeatsInterleave says that ATen's functions are slower.
//   load_halves             Halves as floats, and store_halves the reverse.
//   load_widened            Floats as doubles, and store_narrowed the reverse.
//   load_every<kStep>       Every second or third float. Reads nothing beyond the last one taken.
//   earlier<kBack>          Of two consecutive vectors, the one that starts kBack lanes before the
//                           second. kBack is a power of two, less than the number of lanes.
//   shuffle                 Any 32-bit words of two vectors. See shuffle_index().
//   exchange<kBytes>        Cuts a and b into chunks: a0 a1 a2 a3... and b0 b1 b2 b3... become
//                           a0 b0 a2 b2... and a1 b1 a3 b3...
//   zip<kBytes>             As exchange, but gives a0 b0 a1 b1... over both. unzip undoes it.

// Returns x, from a register. GCC would otherwise fold the load of x into each instruction that
// uses it, and a complex product would then wait for six loads, not four.
template <class T>
POLAR_INLINE Raw<T> in_register(Raw<T> x) {
  using Register [[gnu::vector_size(sizeof(Raw<T>))]] = T;
  Register value = x;
  asm("" : "+v"(value));
  return value;
}

template <class T>
POLAR_INLINE Raw<T> min(Raw<T> a, Raw<T> b) {
  return at::vec::clamp_max(b, a);
}

template <class T>
POLAR_INLINE Raw<T> max(Raw<T> a, Raw<T> b) {
  return at::vec::clamp_min(b, a);
}

template <class T>
POLAR_INLINE Raw<T> nearest(Raw<T> x) {
  return x.round();
}

POLAR_INLINE Raw<float> load_halves(const c10::Half* from) {
  Raw<float> x;
  at::vec::load_fp32_from_fp16(from, x);
  return x;
}

// What makes shuffle() take this word of its first or its second vector.
constexpr int32_t shuffle_index(int32_t word, bool of_second) {
  return of_second ? word | 16 | INT32_MIN : word;  // AVX-512 reads bit 4, and AVX2 the sign.
}

#ifdef CPU_CAPABILITY_AVX512

// Vectorized turns each comparison into a vector and back; the mask registers need neither step.
template <class T>
struct Mask {
  std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8> bits;
  POLAR_INLINE Mask operator!() const { return {static_cast<decltype(bits)>(~bits)}; }
  friend POLAR_INLINE bool any(Mask mask) { return mask.bits != 0; }
};

template <int kRelation, class T>
POLAR_INLINE Mask<T> compare(Raw<T> a, Raw<T> b) {
  if constexpr (sizeof(T) == 4)
    return {_mm512_cmp_ps_mask(a, b, kRelation)};
  else
    return {_mm512_cmp_pd_mask(a, b, kRelation)};
}

template <class T>
POLAR_INLINE Raw<T> blend(Mask<T> mask, Raw<T> yes, Raw<T> no) {
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_blend_ps(mask.bits, no, yes);
  else
    return _mm512_mask_blend_pd(mask.bits, no, yes);
}

template <class T, bool kInOrder>
inline constexpr bool kBeatsInterleave = !kInOrder && sizeof(T) == 4;

template <bool kInOrder>
POLAR_INLINE std::pair<Raw<float>, Raw<float>> load_parts(const float* from) {
  const __m512 a = _mm512_loadu_ps(from), b = _mm512_loadu_ps(from + 16);
  return {_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd)};
}

template <bool kInOrder>
POLAR_INLINE void store_parts(float* to, Raw<float> real, Raw<float> imag) {
  _mm512_storeu_ps(to, _mm512_unpacklo_ps(real, imag));
  _mm512_storeu_ps(to + 16, _mm512_unpackhi_ps(real, imag));
}

POLAR_INLINE void store_halves(c10::Half* to, Raw<float> x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

POLAR_INLINE Raw<double> load_widened(const float* from) {
  return _mm512_cvtps_pd(_mm256_loadu_ps(from));
}

POLAR_INLINE void store_narrowed(float* to, Raw<double> x) {
  _mm256_storeu_ps(to, _mm512_cvtpd_ps(x));
}

template <int kStep>
POLAR_INLINE Raw<float> load_every(const float* from) {
  const __m512 first = _mm512_loadu_ps(from), last = _mm512_loadu_ps(from + 15 * (kStep - 1));
  // `last` starts kStep - 1 numbers before a multiple of 16, so that it ends on the last one taken.
  constexpr auto kOffsets = [](int shift) {
    std::array<int32_t, 16> offsets{};
    for (int i = 0; i < 16; ++i) offsets[i] = i * kStep + (i < 8 ? 0 : shift);
    return offsets;
  };
  static constexpr auto kEarly = kOffsets(0), kLate = kOffsets(kStep - 1);
  const __m512i early = _mm512_loadu_si512(kEarly.data()), late = _mm512_loadu_si512(kLate.data());
  if constexpr (kStep == 2) return _mm512_permutex2var_ps(first, late, last);
  return _mm512_mask_permutexvar_ps(
      _mm512_permutex2var_ps(first, early, _mm512_loadu_ps(from + 16)), 0xf800, late, last);
}

template <int kBack>
POLAR_INLINE Raw<double> earlier(Raw<double> previous, Raw<double> current) {
  return _mm512_castsi512_pd(
      _mm512_alignr_epi64(_mm512_castpd_si512(current), _mm512_castpd_si512(previous), 8 - kBack));
}

template <class T>
POLAR_INLINE Raw<T> shuffle(Raw<T> a, Raw<T> b, const int32_t* indices) {
  const __m512i words = _mm512_loadu_si512(indices);
  if constexpr (sizeof(T) == 4)
    return _mm512_permutex2var_ps(a, words, b);
  else
    return _mm512_castps_pd(
        _mm512_permutex2var_ps(_mm512_castpd_ps(a), words, _mm512_castpd_ps(b)));
}

template <int kBytes>
POLAR_INLINE std::pair<Raw<double>, Raw<double>> exchange(Raw<double> a, Raw<double> b) {
  if constexpr (kBytes == 8) return {_mm512_unpacklo_pd(a, b), _mm512_unpackhi_pd(a, b)};
  if constexpr (kBytes == 16) {
    return {_mm512_mask_shuffle_f64x2(a, 0xcc, b, b, 0x80),
            _mm512_mask_shuffle_f64x2(b, 0x33, a, a, 0x31)};
  }
  return {_mm512_shuffle_f64x2(a, b, 0x44), _mm512_shuffle_f64x2(a, b, 0xee)};
}

template <int kBytes>
POLAR_INLINE std::pair<Raw<float>, Raw<float>> exchange(Raw<float> a, Raw<float> b) {
  if constexpr (kBytes == 4) {
    return {_mm512_mask_moveldup_ps(a, 0xaaaa, b), _mm512_mask_movehdup_ps(b, 0x5555, a)};
  }
  const auto [x, y] = exchange<kBytes>(_mm512_castps_pd(a), _mm512_castps_pd(b));
  return {_mm512_castpd_ps(x), _mm512_castpd_ps(y)};
}

// The indices that make shuffle() give the first or the second result of zip or unzip.
template <int kBytes, bool kUnzips, int kResult>
alignas(64) inline constexpr std::array<int32_t, 16> kZipIndices = [] {
  constexpr int kWords = kBytes / 4, kChunks = 16 / kWords;
  std::array<int32_t, 16> indices{};
  for (int i = 0; i < 16; ++i) {
    const int to = i / kWords;
    const int from = kUnzips ? 2 * to + kResult : to % 2 * kChunks + (to + kResult * kChunks) / 2;
    indices[i] = from * kWords + i % kWords;
  }
  return indices;
}();

template <int kBytes, class T>
POLAR_INLINE std::pair<Raw<T>, Raw<T>> zip(Raw<T> a, Raw<T> b) {
  return {shuffle(a, b, kZipIndices<kBytes, false, 0>.data()),
          shuffle(a, b, kZipIndices<kBytes, false, 1>.data())};
}

template <int kBytes, class T>
POLAR_INLINE std::pair<Raw<T>, Raw<T>> unzip(Raw<T> a, Raw<T> b) {
  return {shuffle(a, b, kZipIndices<kBytes, true, 0>.data()),
          shuffle(a, b, kZipIndices<kBytes, true, 1>.data())};
}

#else  // AVX2

template <class T>
struct Mask {
  Raw<T> bits;
  POLAR_INLINE Mask operator!() const { return {bits ^ (Raw<T>(0) == Raw<T>(0))}; }
  friend POLAR_INLINE bool any(Mask mask) {
    if constexpr (sizeof(T) == 4)
      return _mm256_movemask_ps(mask.bits) != 0;
    else
      return _mm256_movemask_pd(mask.bits) != 0;
  }
};

template <int kRelation, class T>
POLAR_INLINE Mask<T> compare(Raw<T> a, Raw<T> b) {
  if constexpr (sizeof(T) == 4)
    return {_mm256_cmp_ps(a, b, kRelation)};
  else
    return {_mm256_cmp_pd(a, b, kRelation)};
}

template <class T>
POLAR_INLINE Raw<T> blend(Mask<T> mask, Raw<T> yes, Raw<T> no) {
  // For the intrinsic, GCC 12 first compares the mask with 0 if it is used twice.
  using Register [[gnu::vector_size(32)]] = T;
  Register out, a = no, b = yes, bits = mask.bits;
  asm("vblendvps %3, %2, %1, %0" : "=x"(out) : "x"(a), "x"(b), "x"(bits));
  return out;
}

// ATen's interleaving permutes across the halves of a register, which costs more than a complex
// product. These avoid most of that, and all of it where the order of the lanes does not matter.
template <class T, bool kInOrder>
inline constexpr bool kBeatsInterleave = true;

template <bool kInOrder>
POLAR_INLINE std::pair<Raw<float>, Raw<float>> load_parts(const float* from) {
  const __m256 a = kInOrder ? _mm256_loadu2_m128(from + 8, from) : _mm256_loadu_ps(from);
  const __m256 b = kInOrder ? _mm256_loadu2_m128(from + 12, from + 4) : _mm256_loadu_ps(from + 8);
  return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
}

template <bool kInOrder>
POLAR_INLINE std::pair<Raw<double>, Raw<double>> load_parts(const double* from) {
  const __m256d a = kInOrder ? _mm256_loadu2_m128d(from + 4, from) : _mm256_loadu_pd(from);
  const __m256d b = kInOrder ? _mm256_loadu2_m128d(from + 6, from + 2) : _mm256_loadu_pd(from + 4);
  return {_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b)};
}

template <bool kInOrder>
POLAR_INLINE void store_parts(float* to, Raw<float> real, Raw<float> imag) {
  const __m256 a = _mm256_unpacklo_ps(real, imag), b = _mm256_unpackhi_ps(real, imag);
  _mm256_storeu_ps(to, kInOrder ? _mm256_insertf128_ps(a, _mm256_castps256_ps128(b), 1) : a);
  _mm256_storeu_ps(to + 8, kInOrder ? _mm256_permute2f128_ps(a, b, 0x31) : b);
}

template <bool kInOrder>
POLAR_INLINE void store_parts(double* to, Raw<double> real, Raw<double> imag) {
  const __m256d a = _mm256_unpacklo_pd(real, imag), b = _mm256_unpackhi_pd(real, imag);
  _mm256_storeu_pd(to, kInOrder ? _mm256_insertf128_pd(a, _mm256_castpd256_pd128(b), 1) : a);
  _mm256_storeu_pd(to + 4, kInOrder ? _mm256_permute2f128_pd(a, b, 0x31) : b);
}

POLAR_INLINE void store_halves(c10::Half* to, Raw<float> x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

POLAR_INLINE Raw<double> load_widened(const float* from) {
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
}

POLAR_INLINE void store_narrowed(float* to, Raw<double> x) {
  _mm_storeu_ps(to, _mm256_cvtpd_ps(x));
}

template <int kStep>
POLAR_INLINE Raw<float> load_every(const float* from) {
  if constexpr (kStep == 2) {
    const __m256 pairs = _mm256_shuffle_ps(_mm256_loadu_ps(from), _mm256_loadu_ps(from + 7), 0xd8);
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(pairs), 0xd8));
  }
  return {from[0], from[3], from[6], from[9], from[12], from[15], from[18], from[21]};
}

template <int kBack>
POLAR_INLINE Raw<double> earlier(Raw<double> previous, Raw<double> current) {
  const __m256d by_two = _mm256_permute2f128_pd(previous, current, 0x21);
  return kBack == 2 ? by_two : _mm256_shuffle_pd(by_two, current, 0x5);
}

template <class T>
POLAR_INLINE Raw<T> shuffle(Raw<T> a, Raw<T> b, const int32_t* indices) {
  if constexpr (sizeof(T) == 4) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(indices));
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(a, words), _mm256_permutevar8x32_ps(b, words),
                            _mm256_castsi256_ps(words));
  } else {
    return _mm256_castps_pd(shuffle<float>(_mm256_castpd_ps(a), _mm256_castpd_ps(b), indices));
  }
}

template <int kBytes>
POLAR_INLINE std::pair<Raw<double>, Raw<double>> exchange(Raw<double> a, Raw<double> b) {
  if constexpr (kBytes == 8) return {_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b)};
  return {_mm256_permute2f128_pd(a, b, 0x20), _mm256_permute2f128_pd(a, b, 0x31)};
}

template <int kBytes>
POLAR_INLINE std::pair<Raw<float>, Raw<float>> exchange(Raw<float> a, Raw<float> b) {
  if constexpr (kBytes == 4) {
    const __m256 crossed = _mm256_permute_ps(_mm256_blend_ps(b, a, 0xaa), 0xb1);
    return {_mm256_blend_ps(a, crossed, 0xaa), _mm256_blend_ps(crossed, b, 0xaa)};
  }
  const auto [x, y] = exchange<kBytes>(_mm256_castps_pd(a), _mm256_castps_pd(b));
  return {_mm256_castpd_ps(x), _mm256_castpd_ps(y)};
}

template <int kBytes, class T>
POLAR_INLINE std::pair<Raw<T>, Raw<T>> zip(Raw<T> a, Raw<T> b) {
  if constexpr (kBytes == 4) {
    return exchange<16>(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  }
  const auto [x, y] = exchange<kBytes>(a, b);
  return kBytes == 16 ? std::pair(x, y) : exchange<16>(x, y);
}

template <int kBytes, class T>
POLAR_INLINE std::pair<Raw<T>, Raw<T>> unzip(Raw<T> a, Raw<T> b) {
  const auto [x, y] = exchange<16>(a, b);
  if constexpr (kBytes == 4) return {_mm256_shuffle_ps(x, y, 0x88), _mm256_shuffle_ps(x, y, 0xdd)};
  return kBytes == 16 ? std::pair(x, y) : exchange<8>(x, y);
}

#endif

template <class T>
POLAR_INLINE Mask<T> operator&&(Mask<T> a, Mask<T> b) {
  return {decltype(a.bits)(a.bits & b.bits)};
}

template <class T>
POLAR_INLINE Mask<T> operator||(Mask<T> a, Mask<T> b) {
  return {decltype(a.bits)(a.bits | b.bits)};
}

template <class T>
POLAR_INLINE Mask<T> operator!=(Mask<T> a, Mask<T> b) {
  return {decltype(a.bits)(a.bits ^ b.bits)};
}

// Each transposes a tile whose columns are 16 bytes and whose rows are 32. The loads do the work
// that would take shuffles across the halves of a register. Pitches are in elements.
POLAR_INLINE void transpose_tile(const float* from, int64_t from_pitch, float* to,
                                 int64_t to_pitch) {
  __m256 x[4];
  for (int k = 0; k < 4; ++k)
    x[k] = _mm256_loadu2_m128(from + (k + 4) * from_pitch, from + k * from_pitch);
  const __m256 a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
  const __m256 c = _mm256_unpackhi_ps(x[0], x[1]), d = _mm256_unpackhi_ps(x[2], x[3]);
  _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, 0x44));
  _mm256_storeu_ps(to + to_pitch, _mm256_shuffle_ps(a, b, 0xee));
  _mm256_storeu_ps(to + 2 * to_pitch, _mm256_shuffle_ps(c, d, 0x44));
  _mm256_storeu_ps(to + 3 * to_pitch, _mm256_shuffle_ps(c, d, 0xee));
}

POLAR_INLINE void transpose_tile(const double* from, int64_t from_pitch, double* to,
                                 int64_t to_pitch) {
  const __m256d even = _mm256_loadu2_m128d(from + 2 * from_pitch, from);
  const __m256d odd = _mm256_loadu2_m128d(from + 3 * from_pitch, from + from_pitch);
  _mm256_storeu_pd(to, _mm256_unpacklo_pd(even, odd));
  _mm256_storeu_pd(to + to_pitch, _mm256_unpackhi_pd(even, odd));
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY::isa
