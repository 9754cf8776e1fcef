#include "cpu/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torch_polar::cpu {
namespace {

// Two planes have a storage each, but share one allocation. glibc hands memory back to the system
// when two neighbouring blocks are freed, and would then fault it in again at every call.
struct SharedBlock : c10::intrusive_ptr_target {
  c10::DataPtr memory;
  explicit SharedBlock(c10::DataPtr memory) : memory(std::move(memory)) {}
  static void release(void* block) {
    c10::raw::intrusive_ptr::decref(static_cast<SharedBlock*>(block));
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

Outputs allocate(Op op, at::IntArrayRef sizes, at::ScalarType dtype) {
  Outputs outputs;
  if (!signature_of(op).returns_planes) {
    for (int k = 0; k < signature_of(op).outputs; ++k) {
      outputs[k] = at::detail::empty_cpu(sizes, output_type(op, dtype));
      advise_huge_pages(outputs[k].mutable_data_ptr(), outputs[k].nbytes());
    }
    return outputs;
  }
  constexpr size_t kLine = 64;
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  const size_t pitch = (bytes + kLine - 1) / kLine * kLine;
  TORCH_CHECK(pitch <= SIZE_MAX / 4, "Storage size calculation overflowed with sizes=", sizes);
  c10::Allocator* allocator = c10::GetCPUAllocator();
  const auto block = c10::make_intrusive<SharedBlock>(allocator->allocate(2 * pitch));
  advise_huge_pages(block->memory.get(), 2 * pitch);
  for (int k = 0; k < 2; ++k) {
    c10::DataPtr data(static_cast<char*>(block->memory.get()) + k * pitch,
                      c10::intrusive_ptr<SharedBlock>(block).release(), SharedBlock::release,
                      at::kCPU);
    outputs[k] = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator,
                     /*resizable=*/true),
        c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
    outputs[k].unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return outputs;
}

}  // namespace torch_polar::cpu
