// Copies between a strided block of any real type and a dense buffer of the type computed in.
// This is how every layout and dtype comes to run the same vector code, with the same bits.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <utility>

#include "cpu/vector.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

// `rows` by `columns` numbers of `width` components each. Strides are in bytes.
struct Block {
  char* data;
  c10::ScalarType type;
  int64_t width, columns, column_stride, rows = 1, row_stride = 0;
};

template <class To, class From>
POLAR_INLINE void convert_run(To* __restrict to, const From* __restrict from, int64_t count) {
  int64_t i = 0;
#ifdef POLAR_HAS_VECTORS
  constexpr int64_t kStep = kLanes<float>;
  if constexpr (std::is_same_v<From, c10::Half> && std::is_same_v<To, float>) {
    for (; i + kStep <= count; i += kStep) {
      at::vec::Vectorized<float> x;
      at::vec::load_fp32_from_fp16(from + i, x);
      x.store(to + i);
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, c10::Half>) {
    for (; i + 2 * kStep <= count; i += 2 * kStep) {
      at::vec::convert_float_half(load(from + i).raw, load(from + i + kStep).raw).store(to + i);
    }
  }
#endif
#ifdef CPU_CAPABILITY_AVX2
  // The compiler would convert whole registers, and then have to move their halves about.
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, double>) {
    for (; i + 4 <= count; i += 4)
      _mm256_storeu_pd(to + i, _mm256_cvtps_pd(_mm_loadu_ps(from + i)));
  } else if constexpr (std::is_same_v<From, double> && std::is_same_v<To, float>) {
    for (; i + 4 <= count; i += 4)
      _mm_storeu_ps(to + i, _mm256_cvtpd_ps(_mm256_loadu_pd(from + i)));
  }
#endif
  for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// A constant step lets the compiler use vector loads and shuffles.
template <int kStep, class To, class From>
void gather_run(To* __restrict to, const From* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i * kStep]);
}

template <class To, class From>
void gather_run(To* __restrict to, const From* __restrict from, int64_t step, int64_t count) {
  if constexpr (std::is_floating_point_v<From>) {
    if (step == 2) return gather_run<2>(to, from, count);
    if (step == 3) return gather_run<3>(to, from, count);
  }
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i * step]);
}

// Of a block whose columns are dense. Returns how many whole rows and columns it has moved.
template <class Stored, class T>
std::pair<int64_t, int64_t> transpose_tiles([[maybe_unused]] const Block& block,
                                            [[maybe_unused]] T* buffer) {
#ifdef POLAR_HAS_VECTORS
  if constexpr (std::is_same_v<Stored, float> && std::is_same_v<T, float>) {
    constexpr int64_t kTile = kLanes<float>;
    const int64_t rows = block.rows / kTile * kTile, columns = block.columns / kTile * kTile;
    const int64_t step = block.column_stride / sizeof(float);
    const float* from = reinterpret_cast<const float*>(block.data);
    for (int64_t column = 0; column < columns; column += kTile) {
      for (int64_t row = 0; row < rows; row += kTile) {
        at::vec::transpose_mxn<float, kTile, kTile>(
            from + column * step + row, step, buffer + row * block.columns + column, block.columns);
      }
    }
    return {rows, columns};
  }
#endif
  return {0, 0};
}

// Gathering a block of several rows may overwrite this many numbers after it in the buffer.
constexpr int64_t kGatherSlack = 8;

// Copies block to buffer or, if kOut, buffer to block.
template <bool kOut, int kWidth, class Stored, class T>
void transfer(const Block block, T* __restrict buffer) {
  constexpr int64_t kSize = sizeof(Stored);
  const auto at = [&](int64_t row, int64_t column) {
    return reinterpret_cast<Stored*>(block.data + row * block.row_stride +
                                     column * block.column_stride);
  };
  const auto move = [&](int64_t row, int64_t column) {
    T* dense = buffer + (row * block.columns + column) * kWidth;
    for (int k = 0; k < kWidth; ++k) {
      if constexpr (kOut)
        at(row, column)[k] = static_cast<Stored>(dense[k]);
      else
        dense[k] = static_cast<T>(at(row, column)[k]);
    }
  };
  if (!kOut && block.column_stride == 0) {
    const bool overlap = block.rows > 1 && block.columns * kWidth <= kGatherSlack;
    for (int64_t row = 0; row < block.rows; ++row) {
      T* dense = buffer + row * block.columns * kWidth;
      const T parts[] = {static_cast<T>(at(row, 0)[0]), static_cast<T>(at(row, 0)[kWidth - 1])};
      if (overlap) {
        for (int i = 0; i < kGatherSlack; ++i) dense[i] = parts[i % kWidth];
      } else {
        for (int64_t i = 0; i < block.columns * kWidth; ++i) dense[i] = parts[i % kWidth];
      }
    }
    return;
  }
  const bool rows_are_nearer = block.row_stride != 0 && block.row_stride < block.column_stride;
  if (block.rows > 1 && (rows_are_nearer || block.columns < 8)) {
    std::pair<int64_t, int64_t> done{0, 0};
    if (!kOut && kWidth == 1 && block.row_stride == kSize)
      done = transpose_tiles<Stored>(block, buffer);
    for (int64_t column = 0; column < block.columns; ++column) {
      for (int64_t row = column < done.second ? done.first : 0; row < block.rows; ++row)
        move(row, column);
    }
    return;
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    T* dense = buffer + row * block.columns * kWidth;
    if (block.column_stride == kWidth * kSize) {
      if constexpr (kOut)
        convert_run(at(row, 0), dense, block.columns * kWidth);
      else
        convert_run(dense, at(row, 0), block.columns * kWidth);
    } else if (!kOut && kWidth == 1) {
      gather_run(dense, at(row, 0), block.column_stride / kSize, block.columns);
    } else {
      for (int64_t column = 0; column < block.columns; ++column) move(row, column);
    }
  }
}

template <bool kOut, class Stored, class T>
void transfer_floating(const Block& block, T* buffer) {
  if (block.width == 2) return transfer<kOut, 2, Stored>(block, buffer);
  transfer<kOut, 1, Stored>(block, buffer);
}

// The ops admit no other types than these.
template <class T>
void gather(const Block& block, T* buffer) {
  switch (block.type) {
    case c10::kFloat:
      return transfer_floating<false, float>(block, buffer);
    case c10::kDouble:
      return transfer_floating<false, double>(block, buffer);
    case c10::kHalf:
      return transfer_floating<false, c10::Half>(block, buffer);
    case c10::kBFloat16:
      return transfer<false, 1, c10::BFloat16>(block, buffer);
    case c10::kLong:
      return transfer<false, 1, int64_t>(block, buffer);
    case c10::kInt:
      return transfer<false, 1, int32_t>(block, buffer);
    default:
      return transfer<false, 1, uint8_t>(block, buffer);  // And bool.
  }
}

template <class T>
void scatter(const Block& block, T* buffer) {
  switch (block.type) {
    case c10::kFloat:
      return transfer_floating<true, float>(block, buffer);
    case c10::kDouble:
      return transfer_floating<true, double>(block, buffer);
    default:
      return transfer_floating<true, c10::Half>(block, buffer);
  }
}

}  // namespace
}  // namespace torch_polar::cpu::CPU_CAPABILITY
