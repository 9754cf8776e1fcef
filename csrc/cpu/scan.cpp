// Splits the lines of a scan among threads.
#include "scan.h"

#include <ATen/Parallel.h>

#include "cpu/memory.h"
#include "cpu/recurrent.h"

namespace torch_polar::cpu {
namespace {

void run_scan(ScanLines& lines, bool backward) {
  for (const at::Tensor& output : lines.outputs) {
    advise_huge_pages(output.mutable_data_ptr(), output.nbytes());
  }
  const Scan job{backward, lines.starts.dtype() == at::kComplexDouble, lines.length, lines.steps};
  const auto loop = POLAR_BEST_LOOP(scan_loop);
  lines.starts.for_each([&](char** data, const int64_t* strides, int64_t columns,
                            int64_t rows) { loop(job, data, strides, columns, rows); },
                        std::max<int64_t>(at::internal::GRAIN_SIZE / lines.length, 16));
}

at::Tensor scan(const at::Tensor& a, const at::Tensor& b, const at::Tensor& initial, int64_t dim) {
  ScanLines lines = scan_forward_lines(a, b, initial, dim);
  run_scan(lines, /*backward=*/false);
  return lines.outputs[0];
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> scan_backward(const at::Tensor& grad,
                                                             const at::Tensor& a,
                                                             const at::Tensor& states,
                                                             const at::Tensor& initial,
                                                             int64_t dim) {
  ScanLines lines = scan_backward_lines(grad, a, states, initial, dim);
  run_scan(lines, /*backward=*/true);
  return {lines.outputs[0], lines.outputs[1], lines.outputs[2]};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_polar, CPU, library) {
  library.impl("scan", scan);
  library.impl("scan_backward", scan_backward);
}

}  // namespace torch_polar::cpu
