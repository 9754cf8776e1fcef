#include "cpu/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstdlib>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torch_polar::cpu {
namespace {

// Two planes have a storage each, but share one allocation, which is aligned by hand. glibc cannot
// reuse an aligned block for a request of the same size, and hands memory back to the system when
// two neighbouring blocks are freed: either way it would fault the pages in again at every call.
struct SharedBlock {
  std::atomic<int> owners = 2;

  static void release(void* block) {
    if (--static_cast<SharedBlock*>(block)->owners > 0) return;
    c10::profiledCPUMemoryReporter().Delete(block);
    std::free(block);
  }
};

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 4096, kLarge = 4 << 20;
  if (bytes < kLarge) return;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t aligned = (start + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(aligned), bytes - (aligned - start), MADV_HUGEPAGE);
#endif
}

Outputs allocate_planes(at::IntArrayRef sizes, at::ScalarType dtype) {
  Outputs outputs;
  constexpr size_t kLine = 64;
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  const size_t pitch = (bytes + kLine - 1) / kLine * kLine;
  TORCH_CHECK(pitch <= SIZE_MAX / 4, "Storage size calculation overflowed with sizes=", sizes);
  void* memory = std::malloc(2 * pitch + kLine + sizeof(SharedBlock));
  TORCH_CHECK_WITH(OutOfMemoryError, memory != nullptr,
                   "torch_polar: not enough memory: you tried to allocate ", 2 * pitch, " bytes");
  c10::profiledCPUMemoryReporter().New(memory, 2 * pitch);
  char* start = reinterpret_cast<char*>(new (memory) SharedBlock + 1);
  start += -reinterpret_cast<uintptr_t>(start) % kLine;
  advise_huge_pages(start, 2 * pitch);
  for (int k = 0; k < 2; ++k) {
    c10::DataPtr data(start + k * pitch, memory, SharedBlock::release, at::kCPU);
    outputs[k] = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data),
                     c10::GetCPUAllocator(),
                     /*resizable=*/true),
        c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
    outputs[k].unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return outputs;
}

Outputs allocate(Op op, at::IntArrayRef sizes, at::ScalarType dtype) {
  if (signature_of(op).returns_planes) return allocate_planes(sizes, dtype);
  Outputs outputs;
  for (int k = 0; k < signature_of(op).outputs; ++k) {
    outputs[k] = at::detail::empty_cpu(sizes, output_type(op, dtype));
    advise_huge_pages(outputs[k].mutable_data_ptr(), outputs[k].nbytes());
  }
  return outputs;
}

}  // namespace torch_polar::cpu
