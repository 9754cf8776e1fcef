// Stands in for csrc/cuda/launch.cuh, so that the CUDA kernels run on CPU tensors.
#pragma once

#include <cstdint>

#define POLAR_CUDA_KERNELS(library) TORCH_LIBRARY_IMPL(torch_polar, CPU, library)

namespace torch_polar::cuda {

// Odd threads go backwards and then even ones forwards, so that none can rely on a neighbour.
template <class Body>
void launch(int64_t count, const Body& body) {
  for (int64_t i = -(count / 2); i < count - count / 2; ++i) body(i < 0 ? -2 * i - 1 : 2 * i);
}

}  // namespace torch_polar::cuda
