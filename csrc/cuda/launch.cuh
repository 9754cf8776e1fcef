// All that the kernels know of CUDA.
//
// A kernel is a struct whose `POLAR_INLINE void operator()(int64_t thread) const` is the work of
// one thread. Threads share nothing, so the tests can swap this header for a loop on the CPU and
// run everything else in this directory without a GPU.
//
//   const c10::DeviceGuard guard(input.device());
//   launch(threads, Body{...});
//   ...
//   POLAR_CUDA_KERNELS(library) { library.impl("name", ...); }
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <array>

#include "math/gradients.h"

// nvcc hands decltype(f<V>) to the host compiler in parentheses, which make a reference of it.
#define decltype(...) std::remove_reference_t<decltype(__VA_ARGS__)>
#include "math/table.h"
#undef decltype

#define POLAR_CUDA_KERNELS(library) TORCH_LIBRARY_IMPL(torch_polar, CUDA, library)

namespace torch_polar::cuda {

inline constexpr int kBlockSize = 256;

// Told of no least number of blocks, the compiler spills registers in order to fit more.
template <class Body>
__global__ void __launch_bounds__(kBlockSize, 2) run_threads(const int64_t count, const Body body) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  if (thread < count) body(thread);
}

// Queues body(0) to body(count - 1) on the current stream of the current device.
template <class Body>
void launch(int64_t count, const Body& body) {
  if (count == 0) return;
  const int64_t blocks = (count + kBlockSize - 1) / kBlockSize;
  TORCH_CHECK(blocks <= INT32_MAX, "torch_polar: ", count, " threads are too many for one grid");
  run_threads<<<blocks, kBlockSize, 0, c10::cuda::getCurrentCUDAStream()>>>(count, body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace torch_polar::cuda
