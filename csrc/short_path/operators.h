// The short path of an Operation: read the arguments, run a kernel, and record a node.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "short_path/node.h"
#include "short_path/views.h"

namespace torch_polar::python {

// The tensor that autograd knows an argument by.
inline const at::Tensor& variable_of(PyObject* argument, const Value& value) {
  return value.is_polar() ? THPVariable_Unpack(argument) : value.first;
}

inline THPObjectPtr compute(const Operation& operation, Arguments arguments, Operands x) {
  const Kernel* kernel = operation.kernels.find(x);
  if (!kernel) return {};
  const at::Tensor none;
  const at::Tensor& a = variable_of(arguments[0], *x[0]);
  const at::Tensor& b = x.size() > 1 ? variable_of(arguments[1], *x[1]) : none;
  const bool records = records_gradient(a, b);
  if (records && operation.gradients.empty()) return {};

  // For the package's own functions, the profiler shows just the kernel, which has the same name.
  std::optional<Profiled> profiled;
  if (operation.is_method) {
    profiled.emplace("aten::", operation.name.c_str(), "", [&] {
      return b.defined() ? std::vector<c10::IValue>{a, b} : std::vector<c10::IValue>{a};
    });
  }
  THPObjectPtr result = object_of((*kernel)(x));
  if (!records) return result;
  const auto node = make_node(operation, a, b);
  node->save_operands(a, b);
  const at::Tensor& output = THPVariable_Unpack(result.get());
  torch::autograd::set_history(output, node);
  if (node->saves(kResult)) {
    const auto detach = [](const at::Tensor& z) { return z.detach(); };
    THPObjectPtr alias = is_polar(result.get()) ? view_of(result.get(), detach) : THPObjectPtr();
    node->saved[kResult] = {alias ? THPVariable_Unpack(alias.get()) : output.detach(), false};
  }
  return result;
}

inline THPObjectPtr call(const Operation& operation, Arguments arguments) {
  if (arguments.size() > 2) return {};
  const std::optional<Value> a = value_of(arguments[0]);
  if (arguments.size() == 1) return a ? compute(operation, arguments, {&*a}) : THPObjectPtr();
  const std::optional<Value> b = value_of(arguments[1]);
  return a && b ? compute(operation, arguments, {&*a, &*b}) : THPObjectPtr();
}

// Whether the kernel can write `a` as it reads `a` and `b`, and torch would raise no error.
inline bool can_write(const at::Tensor& target, const Value& a, const Value& b) {
  if (a.kind == Value::kReal || target.is_conj() || !can_run_into(a.first, b.first)) return false;
  if (target.is_inference() && !c10::InferenceMode::is_enabled()) return false;
  if (result_type({&a, &b}) != part_type(a) ||
      !at::is_expandable_to(b.first.sizes(), target.sizes()))
    return false;
  return at::has_internal_overlap(a.first) == at::MemOverlap::No &&
         (!a.first.is_alias_of(b.first) || (a.first.is_same(b.first) && !b.conj));
}

inline THPObjectPtr call_in_place(const Operation& operation, Arguments arguments) {
  if (arguments.size() != 2 || !THPVariable_Check(arguments[0])) return {};
  const at::Tensor& target = THPVariable_Unpack(arguments[0]);
  std::optional<Value> a = value_of(arguments[0]), b = value_of(arguments[1]);
  const Kernel* kernel = a && b ? operation.kernels.find({&*a, &*b}) : nullptr;
  if (!kernel || !can_write(target, *a, *b) || (a->is_polar() && has_kept_parts(arguments[0])))
    return {};
  const at::Tensor other = variable_of(arguments[1], *b);

  decltype(make_node(operation, target, other)) node;
  if (records_gradient(target, other)) {
    if (operation.gradients.empty() || a->first.is_alias_of(b->first)) return {};
    torch::autograd::check_inplace(target, true);
    node = make_node(operation, target, other);
    if (node->saves(kResult)) return {};
    at::Tensor before;  // The target as it is now, with its history.
    if (node->saves(kFirst)) {
      const at::AutoGradMode no_grad(false);
      const Value copy{a->kind, a->first.clone(), a->is_polar() ? a->second.clone() : at::Tensor()};
      before = THPVariable_Unpack(object_of(copy).get());
      if (target.requires_grad())
        torch::autograd::impl::set_gradient_edge(before, node->next_edge(0));
    }
    node->save_operands(before, other);
  }
  const Profiled profiled("aten::", operation.name.c_str(), "_",
                          [&] { return std::vector<c10::IValue>{target, other}; });
  if (a->is_polar() && !signature_of(kernel->op).returns_planes) {
    // A plain operand would make the result plain, but the target has to stay polar.
    b = run(Op::to_polar, *b);
    kernel = operation.kernels.find({&*a, &*b});
  }
  (*kernel)({&*a, &*b}, {a->first, a->second});
  torch::autograd::increment_version(target);
  if (node) torch::autograd::rebase_history(target, std::move(node));
  return THPObjectPtr(Py_NewRef(arguments[0]));
}

// Three of the package's own functions step aside for more than the kinds of their arguments.

// Python counts conversions, while anyone is tracking them.
inline THPObjectPtr cart(Arguments arguments) {
  static const Operation& operation = operations.at("cart");
  return is_counting_conversions() ? THPObjectPtr() : call(operation, arguments);
}

// Python casts or moves arguments that do not already agree, and sees to autocast.
inline THPObjectPtr polar(Arguments arguments) {
  static const Operation& operation = operations.at("polar");
  if (arguments.size() != 2) return {};
  std::optional<Value> radius = value_of(arguments[0]), angle = value_of(arguments[1]);
  if (!radius || !angle || radius->kind != Value::kReal || angle->is_number()) return {};
  const at::ScalarType dtype = part_type(*angle);
  if (dtype != at::kFloat && dtype != at::kDouble) return {};
  if (radius->is_number()) {
    radius = plain_value(
        at::detail::scalar_tensor_static(number_in(radius->first).real(), dtype, at::kCPU));
  } else if (part_type(*radius) != dtype || radius->first.device() != angle->first.device()) {
    return {};
  }
  return compute(operation, arguments, {&*radius, &*angle});
}

// Python raises the error for a bias that is not a floating-point tensor.
inline THPObjectPtr modrelu(Arguments arguments) {
  static const Operation& operation = operations.at("modrelu");
  const bool is_valid = arguments.size() == 2 && THPVariable_Check(arguments[0]) &&
                        THPVariable_Check(arguments[1]) &&
                        THPVariable_Unpack(arguments[1]).is_floating_point();
  return is_valid ? call(operation, arguments) : THPObjectPtr();
}

// PolarTensor._from_planes.
inline THPObjectPtr from_planes(Arguments planes) {
  if (planes.size() != 2 || !is_ordinary_plain(planes[0]) || !is_ordinary_plain(planes[1]))
    return {};
  return new_polar_tensor(THPVariable_Unpack(planes[0]), THPVariable_Unpack(planes[1]));
}

}  // namespace torch_polar::python
