// Where the lines of some tensors lie in memory. lines.h runs recurrences along them.
#pragma once

#include <ATen/TensorIterator.h>

#include <ATen/cuda/detail/OffsetCalculator.cuh>

#include "cuda/elements.h"

namespace torch_polar::cuda {

// A line is the elements that differ only in their index along one dimension: their position.
template <int kTensors>
struct LineSet {
  static constexpr bool kMaySum = false;

  // The positions from `begin` to `end` on one line.
  struct Span {
    char* starts[kTensors];  // Position 0 of the line, in each tensor.
    int64_t begin, end;
  };

  OffsetCalculator<kTensors, int64_t> offsets;
  char* data[kTensors];
  int64_t steps[kTensors];  // From one position to the next, in bytes.
  bool along[kTensors];     // Whether the next position is nearer in memory than the next line.
  int64_t count, length;

  // `starts` iterates over position 0 of the lines. `backwards` numbers positions from the end.
  LineSet(const at::TensorIteratorBase& starts, const int64_t* forward_steps, int64_t length,
          bool backwards = false)
      : offsets(starts.ndim(), starts.shape().data(), strides_of(starts).data()),
        count(starts.numel()),
        length(length) {
    for (int k = 0; k < kTensors; ++k) {
      const int64_t step = forward_steps[k], apart = count > 1 ? starts.strides(k)[0] : 0;
      data[k] = static_cast<char*>(starts.data_ptr(k)) + (backwards ? (length - 1) * step : 0);
      steps[k] = backwards ? -step : step;
      along[k] = step != 0 && (apart == 0 || std::abs(step) < apart);
    }
  }

  POLAR_INLINE Span span_of(int64_t line, int64_t begin, int64_t end) const {
    const auto offset = offsets.get(line);
    Span span{{}, begin, end};
    for_constants<0, kTensors>([&](auto k) { span.starts[k] = data[k] + offset[k]; });
    return span;
  }

  POLAR_INLINE char* address(const Span& span, int k, int64_t position) const {
    return span.starts[k] + position * steps[k];
  }

  // For a tensor that holds Z. A complex number moves in one instruction.
  template <class Z>
  POLAR_INLINE Z load(const Span& span, int k, int64_t position) const {
    const Aligned<Z> element = *reinterpret_cast<const Aligned<Z>*>(address(span, k, position));
    return element.value;
  }
  template <class Z>
  POLAR_INLINE void write(const Span& span, int k, int64_t position, Z z) const {
    *reinterpret_cast<Aligned<Z>*>(address(span, k, position)) = {z};
  }

 private:
  static std::array<const int64_t*, kTensors> strides_of(const at::TensorIteratorBase& starts) {
    std::array<const int64_t*, kTensors> strides;
    for (int k = 0; k < kTensors; ++k) strides[k] = starts.strides(k).data();
    return strides;
  }
};

}  // namespace torch_polar::cuda
