// Where the elements of a pointwise op lie in each of its tensors, and how to cut that into parts.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "cpu/loops.h"

namespace torch_polar::cpu {

// Tensors are numbered as in the op's Signature. Those that it does not have are null.
struct Layout {
  std::array<char*, kMaxTensors> data{};
  c10::SmallVector<Dimension, 5> dimensions;  // Innermost first.

  Layout() = default;

  explicit Layout(const at::TensorIteratorBase& iterator) : dimensions(iterator.ndim()) {
    for (int k = 0; k < iterator.ntensors(); ++k) {
      data[k] = static_cast<char*>(iterator.data_ptr(k));
      for (int d = 0; d < iterator.ndim(); ++d) {
        dimensions[d].size = iterator.shape()[d];
        dimensions[d].strides[k] = iterator.strides(k)[d];
      }
    }
    coalesce();
  }

  // For contiguous outputs, whose dimensions need no sorting. Building an iterator would cost more
  // than the whole of a small op.
  Layout(at::TensorList outputs, at::TensorList inputs) : dimensions(outputs[0].dim()) {
    const at::IntArrayRef sizes = outputs[0].sizes();
    for (size_t d = 0; d < sizes.size(); ++d) dimensions[d].size = sizes.rbegin()[d];
    int k = 0;
    for (const at::Tensor& output : outputs) describe(k++, output, output.mutable_data_ptr());
    for (const at::Tensor& input : inputs) describe(k++, input, input.const_data_ptr());
    coalesce();
  }

  int64_t count() const {
    int64_t product = 1;
    for (const Dimension& dimension : dimensions) product *= dimension.size;
    return product;
  }

  // Drops dimensions of size 1, and joins neighbours that every tensor runs through evenly.
  void coalesce() {
    size_t kept = 0;
    for (const Dimension& outer : dimensions) {
      if (outer.size == 1) continue;
      bool joins = kept > 0;
      for (int k = 0; k < kMaxTensors && joins; ++k)
        joins = outer.strides[k] == dimensions[kept - 1].strides[k] * dimensions[kept - 1].size;
      if (joins) {
        dimensions[kept - 1].size *= outer.size;
      } else {
        dimensions[kept++] = outer;
      }
    }
    dimensions.resize(kept);
  }

  void advance(const Dimension& dimension, int64_t steps) {
    for (int k = 0; k < kMaxTensors; ++k) data[k] += steps * dimension.strides[k];
  }

  // Calls `use` on a few layouts that together hold the elements from `begin` to `end`. Only the
  // dimensions for which `is_cut` holds count in numbering them; the others stay whole.
  template <class IsCut, class Use>
  void for_each_part(int64_t begin, int64_t end, IsCut is_cut, Use use) const {
    while (begin < end) {
      Layout part = *this;
      int64_t index = begin, covered = 1;
      bool is_whole_so_far = true;
      for (Dimension& dimension : part.dimensions) {
        if (!is_cut(dimension)) continue;
        const int64_t size = dimension.size, start = index % size;
        index /= size;
        part.advance(dimension, start);
        dimension.size = is_whole_so_far ? std::min(size - start, (end - begin) / covered) : 1;
        covered *= dimension.size;
        is_whole_so_far &= dimension.size == size;
      }
      part.coalesce();
      use(part);
      begin += covered;
    }
  }

 private:
  void describe(int k, const at::Tensor& tensor, const void* start) {
    data[k] = static_cast<char*>(const_cast<void*>(start));
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t bytes = tensor.element_size();
    for (size_t d = 0; d < sizes.size(); ++d) {
      const int64_t size = sizes.rbegin()[d];
      TORCH_INTERNAL_ASSERT(d < dimensions.size() && (size == 1 || size == dimensions[d].size));
      dimensions[d].strides[k] = size == 1 ? 0 : strides.rbegin()[d] * bytes;
    }
  }
};

}  // namespace torch_polar::cpu
