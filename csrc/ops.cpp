#include "ops.h"

#include <ATen/EmptyTensor.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty.h>

namespace torch_polar {
namespace {

void check_dtype(const char* name, at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf,
              "torch_polar::", name, ": dtype must be float16, float32 or float64, but got ",
              dtype);
}

class BoxedPointwise final : public c10::OperatorKernel {
 public:
  BoxedPointwise(Op op, PointwiseKernel kernel) : op_(op), kernel_(kernel) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, c10::Stack* stack) {
    const size_t arguments = handle.schema().arguments().size();
    c10::SmallVector<at::Tensor, kMaxTensors> inputs;
    for (auto it = stack->end() - arguments; it != stack->end() - 1; ++it) {
      inputs.push_back(it->toTensor());
    }
    Outputs outputs = kernel_(op_, inputs, stack->back().toScalarType());
    stack->resize(stack->size() - arguments);
    for (int k = 0; k < signature_of(op_).outputs; ++k) stack->emplace_back(std::move(outputs[k]));
  }

 private:
  Op op_;
  PointwiseKernel kernel_;
};

}  // namespace

void check_tensor(const char* name, const at::Tensor& tensor, bool is_complex) {
  TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided, "torch_polar::", name,
              ": expected dense tensors");
  const at::ScalarType type = tensor.scalar_type();
  const at::ScalarType part = c10::toRealValueType(type);
  const bool is_known = part == at::kFloat || part == at::kDouble || part == at::kHalf ||
                        type == at::kBFloat16 || type == at::kLong || type == at::kInt ||
                        type == at::kByte || type == at::kBool;
  TORCH_CHECK(is_known && tensor.is_complex() == is_complex, "torch_polar::", name, ": expected a ",
              is_complex ? "complex" : "real floating-point", " tensor, but got ", type);
  // Sharded training frees a parameter by resizing its storage, and leaves its sizes alone.
  TORCH_CHECK(tensor.numel() == 0 || at::detail::computeStorageNbytes(
                                         tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                         tensor.storage_offset()) <= tensor.storage().nbytes(),
              "torch_polar::", name, ": a tensor of size ", tensor.sizes(),
              " does not fit its storage of ", tensor.storage().nbytes(), " bytes");
}

void register_pointwise(torch::Library& library, PointwiseKernel kernel) {
  for (int i = 0; i < static_cast<int>(Op::kCount); ++i) {
    const Op op = static_cast<Op>(i);
    library.impl(signature_of(op).name, torch::CppFunction::makeFromBoxedFunctor(
                                            std::make_unique<BoxedPointwise>(op, kernel)));
  }
}

void check_pointwise(Op op, at::TensorList inputs, at::ScalarType dtype) {
  const Signature& signature = signature_of(op);
  check_dtype(signature.name, dtype);
  TORCH_INTERNAL_ASSERT(signature.outputs + static_cast<int>(inputs.size()) == signature.tensors);
  for (size_t k = 0; k < inputs.size(); ++k) {
    check_tensor(signature.name, inputs[k], signature.is_complex[signature.outputs + k]);
  }
}

at::TensorIterator pointwise_iterator(Op op, at::TensorList inputs, at::ScalarType dtype,
                                      const Outputs& into) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).allow_cpu_scalars(true).resize_outputs(!into[0].defined());
  config.declare_static_dtype(output_type(op, dtype));
  for (int k = 0; k < signature_of(op).outputs; ++k) config.add_owned_output(into[k]);
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  return config.build();
}

Lines product_lines(const at::Tensor& magnitude, const at::Tensor& phase, int64_t dim,
                    at::ScalarType dtype, bool cumulative,
                    Outputs (*allocate)(at::IntArrayRef, at::ScalarType)) {
  const char* name = cumulative ? "cumprod" : "prod";
  check_dtype(name, dtype);
  check_tensor(name, magnitude, false);
  check_tensor(name, phase, false);
  TORCH_CHECK(magnitude.dim() > 0 && magnitude.sizes() == phase.sizes() &&
                  magnitude.dtype() == phase.dtype() && magnitude.device() == phase.device(),
              "torch_polar::", name,
              ": expected two planes of one size, dtype and device, with at "
              "least one dimension, but got ",
              magnitude.toString(), magnitude.sizes(), " and ", phase.toString(), phase.sizes());
  dim = at::maybe_wrap_dim(dim, magnitude.dim());

  at::DimVector sizes(magnitude.sizes());
  if (!cumulative) sizes[dim] = 1;
  const at::TensorOptions options = magnitude.options().dtype(dtype);
  const Outputs out = allocate ? allocate(sizes, dtype)
                               : Outputs{at::empty(sizes, options), at::empty(sizes, options)};
  Lines lines{out[0], out[1], {}, magnitude.size(dim), {}};
  if (lines.length == 0) {
    lines.magnitude.fill_(1);
    lines.phase.zero_();
    return lines;
  }
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).resize_outputs(false);
  const at::Tensor* planes[] = {&lines.magnitude, &lines.phase, &magnitude, &phase};
  for (int k = 0; k < 4; ++k) {
    lines.steps[k] = planes[k]->stride(dim) * planes[k]->element_size();
    const at::Tensor starts = planes[k]->select(dim, 0);
    k < 2 ? config.add_owned_output(starts) : config.add_owned_const_input(starts);
  }
  lines.starts = config.build();
  return lines;
}

}  // namespace torch_polar
