// Copies between a strided block of any real type and a dense buffer of the type computed in.
// This is how every layout and dtype comes to run the same vector code, with the same bits.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <utility>

#include "cpu/forms.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

// `layers` by `rows` by `columns` numbers of `width` components each. Strides are in bytes.
struct Block {
  char* data;
  c10::ScalarType type;
  int64_t width, columns, column_stride, rows = 1, row_stride = 0, layers = 1, layer_stride = 0;
  int64_t gap = 0;  // In the buffer, the numbers that are skipped after each row.
};

template <class To, class From>
POLAR_INLINE void convert_run(To* __restrict to, const From* __restrict from, int64_t count) {
  int64_t i = 0;
#ifdef POLAR_HAS_VECTORS
  constexpr int64_t kStep = kLanes<float>;
  if constexpr (std::is_same_v<From, c10::Half> && std::is_same_v<To, float>) {
    for (; i + kStep <= count; i += kStep) store<float>(to + i, load_halves(from + i));
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, c10::Half>) {
    for (; i + kStep <= count; i += kStep) store_halves(to + i, load(from + i));
  }
#endif
  // Left to itself, the compiler converts between float and double with needless shuffles.
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, double>) {
    for (; i + kLanes<To> <= count; i += kLanes<To>) store<To>(to + i, load_widened(from + i));
  } else if constexpr (std::is_same_v<From, double> && std::is_same_v<To, float>) {
    for (; i + kLanes<From> <= count; i += kLanes<From>) store_narrowed(to + i, load(from + i));
  }
  for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// A constant step lets the compiler use vector loads and shuffles. With a step of 2 or 3, that
// makes cart(z[:, ::2]) or polar(x[:, 0], x[:, 1]) 1.5 to 2 times as fast.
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

// Gathers one layer whose columns are dense, in small tiles. Returns false if no tile fits it.
// Inlined, its loop would lose the registers that it needs for addresses.
template <int kWidth, class Stored, class T>
C10_NOINLINE bool try_transposing([[maybe_unused]] const Block& block, [[maybe_unused]] T* buffer) {
#ifdef POLAR_HAS_VECTORS
  if constexpr (std::is_same_v<Stored, T> && kWidth * sizeof(T) <= sizeof(double)) {
    using Element = std::conditional_t<kWidth == 1, T, double>;  // A complex float moves as one.
    constexpr int64_t kRows = 16 / sizeof(Element), kColumns = 2 * kRows;
    const int64_t last_row = block.rows - kRows, last_column = block.columns - kColumns;
    if (last_row < 0 || last_column < 0) return false;
    const int64_t from_pitch = block.column_stride / sizeof(Element),
                  to_pitch = block.columns + block.gap;
    // The last tiles each way overlap their neighbours.
    for (int64_t next = 0; next < last_column + kColumns; next += kColumns) {
      const int64_t column = std::min(next, last_column);
      const Element* from = reinterpret_cast<const Element*>(block.data) + column * from_pitch;
      Element* to = reinterpret_cast<Element*>(buffer) + column;
      for (int64_t row = 0; row < last_row; row += kRows)
        isa::transpose_tile(from + row, from_pitch, to + row * to_pitch, to_pitch);
      isa::transpose_tile(from + last_row, from_pitch, to + last_row * to_pitch, to_pitch);
    }
    return true;
  }
#endif
  return false;
}

// Gathering a block of several rows may overwrite this many numbers after it in the buffer.
constexpr int64_t kGatherSlack = 8;

// Calls `use` for each row in turn, with its first number in the block and in the buffer.
template <int kWidth, class T, class Use>
POLAR_INLINE void for_each_row(const Block& block, T* buffer, Use use) {
  for (int64_t layer = 0; layer < block.layers; ++layer) {
    char* start = block.data + layer * block.layer_stride;
    for (int64_t row = 0; row < block.rows; ++row, buffer += (block.columns + block.gap) * kWidth)
      use(start + row * block.row_stride, buffer);
  }
}

// Gathers a block in which each row repeats one number. A short row is filled by one store of a
// fixed width, whose excess the next row overwrites.
template <int kWidth, class Stored, class T>
void fill_rows(const Block block, T* __restrict buffer) {
  const auto fill = [&](auto count) {
    for_each_row<kWidth>(block, buffer, [&](const char* start, T* dense) {
      const Stored* number = reinterpret_cast<const Stored*>(start);
      const T parts[] = {static_cast<T>(number[0]), static_cast<T>(number[kWidth - 1])};
      for (int64_t i = 0; i < count; i += kWidth) std::copy_n(parts, kWidth, dense + i);
    });
  };
  const int64_t length = block.columns * kWidth;
  if (block.columns == kLanes<T>)
    return fill(std::integral_constant<int64_t, kLanes<T> * kWidth>());
  if (block.rows * block.layers == 1 || length > kGatherSlack) return fill(length);
  if (length > 4) return fill(std::integral_constant<int64_t, kGatherSlack>());
  fill(std::integral_constant<int64_t, 4>());
}

// Copies block to buffer or, if kOut, buffer to block.
template <bool kOut, int kWidth, class Stored, class T>
void transfer(const Block block, T* __restrict buffer) {
  constexpr int64_t kSize = sizeof(Stored);
  // Takes a row of the block and the same row of the buffer.
  const auto move = [&](char* start, T* dense, int64_t column) {
    Stored* number = reinterpret_cast<Stored*>(start + column * block.column_stride);
    for (int k = 0; k < kWidth; ++k) {
      if constexpr (kOut)
        number[k] = static_cast<Stored>(dense[column * kWidth + k]);
      else
        dense[column * kWidth + k] = static_cast<T>(number[k]);
    }
  };
  if constexpr (!kOut) {
    if (block.column_stride == 0) return fill_rows<kWidth, Stored>(block, buffer);
  }
  // A transposed or narrow block is walked column by column.
  const bool rows_are_nearer =
      block.rows > 1 && block.row_stride != 0 && block.row_stride < block.column_stride;
  if (rows_are_nearer || (block.rows * block.layers > 1 && block.columns < 8)) {
    const bool columns_are_dense = block.row_stride == kWidth * kSize && block.layers == 1;
    if (!kOut && columns_are_dense && try_transposing<kWidth, Stored>(block, buffer)) return;
    // Of rows and layers, those that are more make the inner loop.
    struct Walk {
      int64_t count, stride, pitch;
    };
    Walk inner{block.rows, block.row_stride, (block.columns + block.gap) * kWidth};
    Walk outer{block.layers, block.layer_stride, block.rows * inner.pitch};
    if (inner.count < outer.count) std::swap(inner, outer);
    for (int64_t column = 0; column < block.columns; ++column) {
      for (int64_t j = 0; j < outer.count; ++j) {
        char* start = block.data + j * outer.stride;
        T* dense = buffer + j * outer.pitch;
        for (int64_t i = 0; i < inner.count; ++i)
          move(start + i * inner.stride, dense + i * inner.pitch, column);
      }
    }
    return;
  }
  for_each_row<kWidth>(block, buffer, [&](char* start, T* dense) {
    Stored* numbers = reinterpret_cast<Stored*>(start);
    if (block.column_stride == kWidth * kSize) {
      if constexpr (kOut)
        convert_run(numbers, dense, block.columns * kWidth);
      else
        convert_run(dense, numbers, block.columns * kWidth);
    } else if (!kOut && kWidth == 1) {
      gather_run(dense, numbers, block.column_stride / kSize, block.columns);
    } else {
      for (int64_t column = 0; column < block.columns; ++column) move(start, dense, column);
    }
  });
}

template <bool kOut, class Stored, class T>
void transfer_floating(const Block& block, T* buffer) {
  if (block.width == 2) return transfer<kOut, 2, Stored>(block, buffer);
  transfer<kOut, 1, Stored>(block, buffer);
}

// Copies block to buffer. The ops admit no other types than these.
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

// Copies buffer to block.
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
