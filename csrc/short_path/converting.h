// The short path of the ops that have no rule: torch computes them on converted operands.
#pragma once

#include "short_path/operators.h"
#include "short_path/saved.h"

namespace torch_polar::python {

inline bool records_gradient(const Call& call) {
  return any_tensor(call.args, [](PyObject* x) { return records_gradient(THPVariable_Unpack(x)); });
}

// Gives a new tensor the place of `other` in autograd's graph.
inline const at::Tensor& linked(const at::Tensor& tensor, const at::Tensor& other) {
  if (!other.requires_grad()) return tensor;
  const torch::autograd::Edge edge = torch::autograd::impl::gradient_edge(other);
  // A view that was taken under no_grad requires grad, but has no place.
  if (!edge.is_valid()) return tensor.set_requires_grad(true);
  torch::autograd::impl::set_gradient_edge(tensor, edge);
  return tensor;
}

// Any ordinary tensor as a plain one, or null to step aside. If `links` is given, autograd takes
// the copy for the tensor itself, and `links` gains the two.
inline THPObjectPtr converted(PyObject* tensor, Links* links = nullptr) {
  const at::Tensor& z = THPVariable_Unpack(tensor);
  if (z.scalar_type() == at::kComplexHalf) return {};
  if (!is_planar(tensor)) return THPObjectPtr(Py_NewRef(tensor));
  std::optional<Conversion> conversion = Conversion::of(tensor);
  if (!conversion) return {};
  const at::Tensor copy =
      without_gil_if_large(conversion->planes, conversion->planes, std::cref(*conversion));
  if (links) links->push_back({tensor, *std::move(conversion), linked(copy, z)});
  // Below autograd, some kernels prepare for a backward pass only if they see this flag.
  if (!links && at::GradMode::is_enabled() && z.requires_grad()) copy.set_requires_grad(true);
  return checked(THPVariable_Wrap(copy));
}

// What the derivative of a function may need.
enum class Saves { kNothing, kOperands };

// Calls a function that writes no planar tensor on plain copies of those. See Note [Converting
// above autograd] in saved.h.
template <Saves kSaves>
THPObjectPtr convert(const Call& call) {
  if (is_counting_conversions() || !call.is_replaceable()) return {};
  const bool records = records_gradient(call);
  if (!records) return call.with([](PyObject* x) { return converted(x); });
  // A user's hook would get the copy, and might keep it.
  if (kSaves == Saves::kOperands && !at::SavedTensorDefaultHooks::get_tls_state().stack.empty())
    return {};
  Links links;
  const uint64_t first_node = at::sequence_number::peek();
  THPObjectPtr result = call.with([&](PyObject* x) { return converted(x, &links); });
  if (kSaves == Saves::kOperands && result) drop_saved_copies(result.get(), links, first_node);
  return result;
}

// For a function that has a rule, which real views alone do not reach.
inline THPObjectPtr convert_real_views(const Call& call) {
  return any_tensor(call.args, is_polar) ? THPObjectPtr() : convert<Saves::kOperands>(call);
}

// For a method that adds to its first argument, when that is plain.
inline THPObjectPtr add_to_plain(const Call& call) {
  return is_ordinary_plain(call.args[0]) ? convert<Saves::kNothing>(call) : THPObjectPtr();
}

}  // namespace torch_polar::python
