// What the loops need from NEON and at::vec::Vectorized lacks, or does one lane at a time. The
// names are those of x86.h, which says what each does. No other file holds an Arm intrinsic.
//
// Every 64-bit Arm processor has NEON, so here, as in ATen, it is the baseline. ATen takes SVE
// registers only in files that define CPU_CAPABILITY_SVE256 or the like, which ours never do.
#pragma once

#include <ATen/cpu/vec/vec.h>
#include <arm_neon.h>
#include <c10/util/Half.h>

#include <tuple>
#include <utility>

#include "math/lanes.h"

namespace torch_polar::cpu::CPU_CAPABILITY::isa {

template <class T>
using Raw = at::vec::Vectorized<T>;
static_assert(sizeof(Raw<float>) == 16 && sizeof(Raw<double>) == 16, "Expected NEON registers");

template <class T>
using Two = std::pair<Raw<T>, Raw<T>>;

POLAR_INLINE uint8x16_t bytes_of(Raw<float> x) {
  return vreinterpretq_u8_f32(x);
}

POLAR_INLINE uint8x16_t bytes_of(Raw<double> x) {
  return vreinterpretq_u8_f64(x);
}

template <class T>
POLAR_INLINE Raw<T> from_bytes(uint8x16_t bytes) {
  if constexpr (sizeof(T) == 4)
    return vreinterpretq_f32_u8(bytes);
  else
    return vreinterpretq_f64_u8(bytes);
}

template <class T>
struct Mask {
  uint8x16_t bits;
  POLAR_INLINE Mask operator!() const { return {vmvnq_u8(bits)}; }
  friend POLAR_INLINE Mask operator&&(Mask a, Mask b) { return {vandq_u8(a.bits, b.bits)}; }
  friend POLAR_INLINE Mask operator||(Mask a, Mask b) { return {vorrq_u8(a.bits, b.bits)}; }
  friend POLAR_INLINE Mask operator!=(Mask a, Mask b) { return {veorq_u8(a.bits, b.bits)}; }
  friend POLAR_INLINE bool any(Mask mask) {
    return vmaxvq_u32(vreinterpretq_u32_u8(mask.bits)) != 0;
  }
};

enum Relation { kEqual, kUnequal, kUnordered, kLess, kGreater };

template <Relation kRelation, class T>
POLAR_INLINE Mask<T> compare(Raw<T> a, Raw<T> b) {
  if constexpr (kRelation == kEqual) return {bytes_of(a == b)};
  if constexpr (kRelation == kUnequal) return {bytes_of(a != b)};
  if constexpr (kRelation == kLess) return {bytes_of(a < b)};
  if constexpr (kRelation == kGreater) return {bytes_of(a > b)};
  return !Mask<T>{bytes_of((a == a) & (b == b))};
}

template <class T>
POLAR_INLINE Raw<T> blend(Mask<T> mask, Raw<T> yes, Raw<T> no) {
  return Raw<T>::blendv(no, yes, from_bytes<T>(mask.bits));
}

// NEON's own minimum and maximum treat their operands alike, so neither gives b for a NaN.
template <class T>
POLAR_INLINE Raw<T> min(Raw<T> a, Raw<T> b) {
  return Raw<T>::blendv(b, a, a < b);
}

template <class T>
POLAR_INLINE Raw<T> max(Raw<T> a, Raw<T> b) {
  return Raw<T>::blendv(b, a, a > b);
}

template <class T>
POLAR_INLINE Raw<T> nearest(Raw<T> x) {
  if constexpr (sizeof(T) == 4)
    return vrndnq_f32(x);
  else
    return vrndnq_f64(x);
}

inline bool should_prefetch_stores() {
  return false;
}

// No arithmetic instruction takes an operand from memory, so there is no folding to prevent.
template <class T>
POLAR_INLINE Raw<T> in_register(Raw<T> x) {
  return x;
}

template <class T, bool kInOrder>
inline constexpr bool kBeatsInterleave = true;

template <bool kInOrder>
POLAR_INLINE Two<float> load_parts(const float* from) {
  const float32x4x2_t parts = vld2q_f32(from);
  return {parts.val[0], parts.val[1]};
}

template <bool kInOrder>
POLAR_INLINE Two<double> load_parts(const double* from) {
  const float64x2x2_t parts = vld2q_f64(from);
  return {parts.val[0], parts.val[1]};
}

template <bool kInOrder>
POLAR_INLINE void store_parts(float* to, Raw<float> real, Raw<float> imag) {
  const float32x4x2_t parts{{real, imag}};
  vst2q_f32(to, parts);
}

template <bool kInOrder>
POLAR_INLINE void store_parts(double* to, Raw<double> real, Raw<double> imag) {
  const float64x2x2_t parts{{real, imag}};
  vst2q_f64(to, parts);
}

POLAR_INLINE Raw<float> load_halves(const c10::Half* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->x)));
}

POLAR_INLINE void store_halves(c10::Half* to, Raw<float> x) {
  vst1_u16(&to->x, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

POLAR_INLINE Raw<double> load_widened(const float* from) {
  return vcvt_f64_f32(vld1_f32(from));
}

POLAR_INLINE void store_narrowed(float* to, Raw<double> x) {
  vst1_f32(to, vcvt_f32_f64(x));
}

// NEON's loads with a step would read one or two numbers beyond the last.
template <int kStep>
POLAR_INLINE Raw<float> load_every(const float* from) {
  if constexpr (kStep == 2) return vuzp1q_f32(vld1q_f32(from), vrev64q_f32(vld1q_f32(from + 3)));
  return {from[0], from[3], from[6], from[9]};
}

template <int kBack>
POLAR_INLINE Raw<double> earlier(Raw<double> previous, Raw<double> current) {
  static_assert(kBack == 1);
  return vextq_f64(previous, current, 1);
}

// The positions of a word's four bytes, among the 32 of both vectors.
constexpr int32_t shuffle_index(int32_t word, bool of_second) {
  return 0x03020100 + 0x04040404 * (of_second ? word + 4 : word);
}

template <class T>
POLAR_INLINE Raw<T> shuffle(Raw<T> a, Raw<T> b, const int32_t* indices) {
  const uint8x16x2_t both{{bytes_of(a), bytes_of(b)}};
  return from_bytes<T>(vqtbl2q_u8(both, vreinterpretq_u8_s32(vld1q_s32(indices))));
}

template <int kBytes, class T>
POLAR_INLINE Two<T> exchange(Raw<T> a, Raw<T> b) {
  if constexpr (kBytes == 4) {
    return {vtrn1q_f32(a, b), vtrn2q_f32(a, b)};
  } else if constexpr (kBytes == 8) {
    const float64x2_t x = from_bytes<double>(bytes_of(a)), y = from_bytes<double>(bytes_of(b));
    return {from_bytes<T>(vreinterpretq_u8_f64(vtrn1q_f64(x, y))),
            from_bytes<T>(vreinterpretq_u8_f64(vtrn2q_f64(x, y)))};
  } else {
    return {a, b};  // Each is one chunk.
  }
}

// With at most two chunks in a vector, zip, unzip and exchange are the same.
template <int kBytes, class T>
POLAR_INLINE Two<T> zip(Raw<T> a, Raw<T> b) {
  if constexpr (kBytes == 4)
    return {vzip1q_f32(a, b), vzip2q_f32(a, b)};
  else
    return exchange<kBytes>(a, b);
}

template <int kBytes, class T>
POLAR_INLINE Two<T> unzip(Raw<T> a, Raw<T> b) {
  if constexpr (kBytes == 4)
    return {vuzp1q_f32(a, b), vuzp2q_f32(a, b)};
  else
    return exchange<kBytes>(a, b);
}

// The tile is two squares of a vector's width, side by side.
template <class T>
POLAR_INLINE void transpose_tile(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  constexpr int kSide = Raw<T>::size();
  for (int square = 0; square < 2; ++square, from += kSide * from_pitch, to += kSide) {
    Raw<T> x[kSide];
    for (int k = 0; k < kSide; ++k) x[k] = Raw<T>::loadu(from + k * from_pitch);
    if constexpr (kSide == 4) {
      std::tie(x[0], x[1]) = exchange<4>(x[0], x[1]);
      std::tie(x[2], x[3]) = exchange<4>(x[2], x[3]);
    }
    for (int k = 0; k < kSide / 2; ++k) {
      const auto [upper, lower] = exchange<8>(x[k], x[k + kSide / 2]);
      upper.store(to + k * to_pitch), lower.store(to + (k + kSide / 2) * to_pitch);
    }
  }
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY::isa
