// Checks the arguments of each op, allocates its results, and hands the work to the best loops.
#include "cpu/kernels.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include "cpu/memory.h"
#include "cpu/schedule.h"

namespace torch_polar::cpu {

Capability capability() {
  static const Capability best = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Capability::AVX512
           : name == "AVX2" ? Capability::AVX2
                            : Capability::DEFAULT;
  }();
  return best;
}

namespace {

Pointwise describe(Op op, at::TensorList inputs, at::ScalarType dtype, unsigned negated) {
  const Signature& signature = signature_of(op);
  Pointwise job{op, signature.wide || dtype == at::kDouble, {dtype, dtype}, {}};
  for (size_t k = 0; k < inputs.size(); ++k) {
    job.types[signature.outputs + k] = c10::toRealValueType(inputs[k].scalar_type());
    job.negated[signature.outputs + k] =
        (inputs[k].is_conj() || inputs[k].is_neg()) != (negated >> k & 1);
  }
  return job;
}

// Whether strides never grow from one dimension to the next, so that torch's result is contiguous.
bool is_row_major(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  int64_t inner = 0;
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    if (tensor.size(d) == 1 || tensor.stride(d) == 0) continue;
    if (tensor.stride(d) < inner) return false;
    inner = tensor.stride(d);
  }
  return true;
}

at::DimVector broadcast_sizes(at::TensorList inputs) {
  at::DimVector sizes(inputs[0].sizes());
  for (const at::Tensor& input : inputs.slice(1)) {
    if (input.dim() > 0 && input.sizes() != sizes)
      sizes = at::infer_size_dimvector(sizes, input.sizes());
  }
  return sizes;
}

template <bool kCumulative>
std::tuple<at::Tensor, at::Tensor> product(const at::Tensor& magnitude, const at::Tensor& phase,
                                           int64_t dim, at::ScalarType dtype) {
  Lines lines = product_lines(magnitude, phase, dim, dtype, kCumulative, allocate_planes);
  if (lines.length == 0 || lines.starts.numel() == 0) return {lines.magnitude, lines.phase};
  const bool across =
      lines.starts.ndim() > 0 && lines.starts.shape()[0] >= 4 &&
      (lines.starts.strides(2)[0] < lines.steps[2] || (!kCumulative && lines.length < 32));
  const Products job{kCumulative,  across,     dtype, magnitude.scalar_type(),
                     lines.length, lines.steps};
  const auto loop = POLAR_BEST_LOOP(product_loop);
  lines.starts.for_each(
      [&](char** data, const int64_t* strides, int64_t count) { loop(job, data, strides, count); },
      std::max<int64_t>(kGrain / lines.length, across ? 16 : 1));
  return {lines.magnitude, lines.phase};
}

}  // namespace

Outputs pointwise(Op op, at::TensorList inputs, at::ScalarType dtype, unsigned negated,
                  const Outputs& into) {
  check_pointwise(op, inputs, dtype);
  const int count = signature_of(op).outputs;
  for (size_t k = 0; k < inputs.size(); ++k) {
    TORCH_CHECK(inputs[k].is_cpu(), "Expected all tensors to be on the same device, but found ",
                inputs[k].device(), " and cpu");
    if (C10_UNLIKELY(inputs[k].is_neg() && inputs[k].is_complex())) {
      // The loops can negate only the imaginary part of a complex input.
      c10::SmallVector<at::Tensor, kMaxTensors> resolved(inputs.begin(), inputs.end());
      resolved[k] = inputs[k].resolve_neg();
      return pointwise(op, resolved, dtype, negated, into);
    }
  }

  const Pointwise job = describe(op, inputs, dtype, negated);
  Outputs outputs = into;
  if (!into[0].defined()) {
    // Allocate here if torch's result would be contiguous: torch follows the first input's layout
    // if it has the full size, and the others' if not. Otherwise the iterator picks the strides.
    const at::DimVector sizes = broadcast_sizes(inputs);
    if ((inputs[0].is_contiguous() && inputs[0].sizes() == sizes) ||
        std::all_of(inputs.begin(), inputs.end(), is_row_major))
      outputs = allocate(op, sizes, dtype);
  }
  const at::TensorList results(outputs.data(), count);
  if (outputs[0].defined() && outputs[0].is_contiguous() && results.back().is_contiguous()) {
    run_pointwise(job, Layout(results, inputs));
    return outputs;
  }

  const at::TensorIterator iterator = pointwise_iterator(op, inputs, dtype, outputs);
  for (int k = 0; k < count; ++k) {
    if (outputs[k].defined()) continue;
    outputs[k] = iterator.output(k);
    advise_huge_pages(outputs[k].mutable_data_ptr(), outputs[k].nbytes());
  }
  run_pointwise(job, Layout(iterator));
  return outputs;
}

TORCH_LIBRARY_IMPL(torch_polar, CPU, library) {
  register_pointwise(library, [](Op op, at::TensorList inputs, at::ScalarType dtype) {
    return pointwise(op, inputs, dtype);
  });
  library.impl("prod", TORCH_FN(product<false>));
  library.impl("cumprod", TORCH_FN(product<true>));
}

}  // namespace torch_polar::cpu
