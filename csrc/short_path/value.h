// The operands and results of the short path, and how a kernel is run on them.
#pragma once

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <ATen/SequenceNumber.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/record_function.h>

#include "cpu/kernels.h"
#include "short_path/eligibility.h"

namespace torch_polar::python {

// A tensor or a number. A polar one is just its planes, which saves making a Python object.
struct Value {
  enum Kind { kReal, kPlain, kPolar } kind;
  at::Tensor first, second = {};  // The tensor, or the two planes.
  bool conj = false;              // Whether it stands for the conjugate of what those hold.

  bool is_polar() const { return kind == kPolar; }
  bool is_number() const { return first.unsafeGetTensorImpl()->is_wrapped_number(); }
};
using Operands = c10::ArrayRef<const Value*>;

inline Value plain_value(at::Tensor tensor) {
  return {tensor.is_complex() ? Value::kPlain : Value::kReal, std::move(tensor)};
}

// As in torch, a number is held in a 0-d tensor of double precision that is marked as a number.
inline at::Tensor number_tensor(const at::Scalar& number) {
  at::Tensor tensor = at::detail::scalar_tensor_static(
      number, number.isComplex() ? at::kComplexDouble : at::kDouble, at::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

inline c10::complex<double> number_in(const at::Tensor& tensor) {
  if (tensor.is_complex()) return *tensor.const_data_ptr<c10::complex<double>>();
  return *tensor.const_data_ptr<double>();
}

// Of an ordinary planar tensor. For a real view, these are the complex elements that it touches.
inline Value polar_value(PyObject* planar) {
  auto [magnitude, phase] = planes_of(planar);
  return {Value::kPolar, std::move(magnitude), std::move(phase),
          THPVariable_Unpack(planar).is_conj()};
}

// Empty for anything that the short path leaves to the dispatched route.
inline std::optional<Value> value_of(PyObject* object) {
  if (is_ordinary_polar(object)) return polar_value(object);
  if (PyFloat_Check(object)) return plain_value(number_tensor(PyFloat_AS_DOUBLE(object)));
  if (PyComplex_CheckExact(object)) {
    const Py_complex z = PyComplex_AsCComplex(object);
    return plain_value(number_tensor(c10::complex<double>(z.real, z.imag)));
  }
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const auto n = static_cast<double>(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow ? std::nullopt : std::optional(plain_value(number_tensor(n)));
  }
  if (!is_ordinary_plain(object)) return std::nullopt;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
  const bool readable = type == at::kFloat || type == at::kDouble || type == at::kHalf ||
                        type == at::kLong || type == at::kBool;
  return readable ? std::optional(plain_value(tensor)) : std::nullopt;
}

// Of a value that is not polar.
inline at::Tensor tensor_of(const Value& x) {
  if (!x.conj) return x.first;
  return x.is_number() ? number_tensor(std::conj(number_in(x.first))) : x.first.conj();
}

inline THPObjectPtr object_of(Value x) {
  if (x.is_number()) {
    const c10::complex<double> z = number_in(tensor_of(x));
    return checked(x.kind == Value::kReal ? PyFloat_FromDouble(z.real())
                                          : PyComplex_FromDoubles(z.real(), z.imag()));
  }
  if (!x.is_polar()) return checked(THPVariable_Wrap(x.conj ? tensor_of(x) : std::move(x.first)));
  THPObjectPtr z = new_polar_tensor(std::move(x.first), std::move(x.second));
  if (x.conj) THPVariable_Unpack(z.get())._set_conj(true);
  return z;
}

// The dtype of the planes, or of the real part.
inline at::ScalarType part_type(const Value& x) {
  return c10::toRealValueType(x.first.scalar_type());
}

// The part_type of a result, by torch's own promotion. A plane can stand in for its tensor here.
inline at::ScalarType result_type(Operands operands) {
  at::native::ResultTypeState state{};
  for (const Value* x : operands) state = at::native::update_result_type_state(x->first, state);
  return c10::toRealValueType(at::native::result_type(state));
}

// While one of these lives, the profiler shows an op named `prefix + name + suffix`. With no
// profiler, it costs only the check that torch's dispatcher makes for every op.
class Profiled {
  std::optional<at::RecordFunction> record_;

 public:
  Profiled(const char* prefix, const char* name, const char* suffix,
           c10::function_ref<std::vector<c10::IValue>()> inputs) {
    auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (C10_LIKELY(!callbacks)) return;
    const std::vector<c10::IValue> values = inputs();
    record_.emplace(*std::move(callbacks))
        .before(c10::str(prefix, name, suffix), &values, at::sequence_number::peek());
  }
};

inline const c10::OperatorHandle& pointwise_into() {
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_polar::pointwise_into", "");
  return handle;
}

// Whether `run` can put a result into `target`, given an operand on the device of `other`.
inline bool can_run_into(const at::Tensor& target, const at::Tensor& other) {
  if (other.device() != target.device() && !(other.is_cpu() && other.dim() == 0)) return false;
  return target.is_cpu() ||
         pointwise_into().hasKernelForDispatchKey(target.options().computeDispatchKey());
}

// Runs a primitive on any device. The arguments are those of cpu::pointwise.
inline Outputs run_by_dispatcher(Op op, at::TensorList inputs, at::ScalarType dtype,
                                 unsigned negated, const Outputs& into) {
  static const auto handles = [] {
    std::vector<c10::OperatorHandle> all;
    for (const Signature& signature : kSignatures) {
      all.push_back(c10::Dispatcher::singleton().findSchemaOrThrow(
          c10::str("torch_polar::", signature.name).c_str(), ""));
    }
    return all;
  }();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::Stack stack;
  for (const at::Tensor& input : inputs) {
    stack.emplace_back(!(negated & 1)       ? input
                       : input.is_complex() ? input.conj()
                                            : input._neg_view());
    negated >>= 1;
  }
  if (into[0].defined()) {
    const Signature& signature = signature_of(op);
    std::vector<at::Tensor> operands;
    for (const c10::IValue& input : stack) operands.push_back(input.toTensor());
    stack = {signature.name, at::TensorList(into.data(), signature.outputs), operands, dtype};
    pointwise_into().callBoxed(stack);
    return into;
  }
  stack.emplace_back(dtype);
  handles[static_cast<int>(op)].callBoxed(stack);
  return {stack[0].toTensor(), stack.size() > 1 ? stack[1].toTensor() : at::Tensor()};
}

// Runs a primitive. Where that takes planes, a number is split into them; where it takes one
// tensor, a polar operand gives its magnitude. `into`, if not empty, takes the result.
inline Value run(Op op, at::ScalarType dtype, const Outputs& into, Operands operands) {
  const Signature& signature = signature_of(op);
  c10::SmallVector<at::Tensor, kMaxTensors> inputs;
  unsigned negated = 0;
  bool on_cpu = true;
  for (int k = 0; k < signature.operands; ++k) {
    const Value& x = *operands[k];
    const int end = k + 1 < signature.operands ? signature.starts[k + 1] : signature.tensors;
    const bool takes_planes = end - signature.starts[k] == 2;
    if (takes_planes && x.is_number()) {
      const c10::complex<double> z = number_in(x.first);
      inputs.push_back(number_tensor(std::hypot(z.real(), z.imag())));
      inputs.push_back(number_tensor(std::atan2(z.imag(), z.real()) / math::kPi));
    } else {
      inputs.push_back(x.first);
      if (takes_planes) inputs.push_back(x.second);
    }
    if (x.conj && (takes_planes || !x.is_polar())) negated |= 1u << (inputs.size() - 1);
    on_cpu &= x.first.is_cpu();
  }
  auto [first, second] = [&] {
    if (!on_cpu) return run_by_dispatcher(op, inputs, dtype, negated, into);
    const Profiled profiled("torch_polar::", signature.name, "",
                            [&] { return std::vector<c10::IValue>(inputs.begin(), inputs.end()); });
    return cpu::pointwise(op, inputs, dtype, negated, into);
  }();
  if (!second.defined()) return plain_value(std::move(first));
  return {Value::kPolar, std::move(first), std::move(second)};
}

inline Value run(Op op, const Value& x) {
  return run(op, part_type(x), {}, {&x});
}

// Letting go of the GIL costs as much as a small op, so small ops keep it.
template <class Compute>
auto without_gil_if_large(const Value& a, const Value& b, Compute compute) {
  constexpr int64_t kLarge = 4096;
  const int64_t n = a.first.numel(), m = b.first.numel();
  if (a.first.is_cpu() && (n == m && a.first.sizes() == b.first.sizes() ? n : n * m) < kLarge)
    return compute();
  const pybind11::gil_scoped_release no_gil;
  return compute();
}

}  // namespace torch_polar::python
