// Matrix products that read their operands where they lie.
//
// The products of one step are small, and BLAS spends much of each on packing W again. With these,
// training a dense W of 128 units is 1.25 times as fast as with MKL's on AVX2, and 2 times on
// AVX-512, which MKL does not use on AMD's processors. multiply() leaves large products to ATen.
#include <algorithm>

#include "cpu/recurrent/loops.h"
#include "cpu/vector.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

using math::mad;

// Takes rows from `row` on, kRows at a time, until `end`. The sums of those rows and of kVectors
// vectors stay in registers. Unless kWhole, the last vector has only `count` lanes.
template <class T, int kRows, int kVectors, bool kWhole>
C10_NOINLINE void multiply_patches(const MatrixProduct& job, int64_t row, int64_t end,
                                   int64_t column, int64_t count) {
  const auto [a_row, a_column] = job.a_strides;
  const int64_t inner = job.inner, b_row = job.b_stride, out_row = job.out_stride;
  const T* first_a = static_cast<const T*>(job.a) + row * a_row;
  const T* first_b = static_cast<const T*>(job.b) + column;
  T* out = static_cast<T*>(job.out) + row * out_row + column;
  const bool adds = job.adds;
  const auto lanes = [count](int v) { return kWhole || v < kVectors - 1 ? kLanes<T> : count; };
  for (; row < end; row += kRows, first_a += kRows * a_row) {
    Lanes<T> sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Lanes<T>(0);
    const T *a = first_a, *b = first_b;
    for (int64_t left = inner; left > 0; --left, a += a_column, b += b_row) {
      Lanes<T> factors[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) factors[v] = load(b + v * kLanes<T>, lanes(v));
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const Lanes<T> x(a[r * a_row]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = mad(x, factors[v], sums[r][v]);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r, out += out_row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        T* to = out + v * kLanes<T>;
        store<T>(to, adds ? sums[r][v] + load(to, lanes(v)) : sums[r][v], lanes(v));
      }
    }
  }
}

template <class T, int kVectors, bool kWhole>
void multiply_strip(const MatrixProduct& job, int64_t column, int64_t count) {
  // Patches of 6 rows are the fastest, but 4 and 4 beat 6 and 2.
  const int64_t even = job.rows / 2 * 2, fours = even < 4 ? 0 : even % 6 == 4 ? 4 : even % 6 * 4;
  const int64_t sixes = (even - fours) / 6 * 6;
  if (sixes > 0) multiply_patches<T, 6, kVectors, kWhole>(job, 0, sixes, column, count);
  if (fours > 0) multiply_patches<T, 4, kVectors, kWhole>(job, sixes, even, column, count);
  if (even == 2) multiply_patches<T, 2, kVectors, kWhole>(job, 0, 2, column, count);
  if (even < job.rows) multiply_patches<T, 1, kVectors, kWhole>(job, even, job.rows, column, count);
}

template <class T>
void multiply_as(const MatrixProduct& job) {
  // Sums fill 3/4 of the registers. AVX-512 and NEON have 32 of them, and the others 16.
  constexpr int kVectors = sizeof(Lanes<T>) == 64 || sizeof(Lanes<T>) == 16 ? 4 : 2;
  for (int64_t column = 0; column < job.columns;) {
    const int64_t left = job.columns - column;
    if (left >= kVectors * kLanes<T>) {
      multiply_strip<T, kVectors, true>(job, column, kLanes<T>), column += kVectors * kLanes<T>;
    } else if (left > kLanes<T>) {
      multiply_strip<T, 2, false>(job, column, std::min(left - kLanes<T>, int64_t{kLanes<T>}));
      column += 2 * kLanes<T>;
    } else {
      multiply_strip<T, 1, false>(job, column, left), column += left;
    }
  }
}

}  // namespace

void multiply_unpacked(const MatrixProduct& product) {
  (product.in_double ? multiply_as<double> : multiply_as<float>)(product);
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
