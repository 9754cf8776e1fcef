// Note [Converting above autograd]
// If `z @ x` is converted in __torch_dispatch__, autograd saves z, and each op that its derivative
// runs on z is one more Python dispatch. So the short path hands torch a plain copy that has z's
// place in the graph, and both passes stay in C++. But a table that is applied a thousand times
// must not leave a thousand copies in the graph. So wherever a new node has saved the copy, a hook
// takes its place, which holds z and converts it again.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include "short_path/node.h"
#include "short_path/views.h"

namespace torch_polar::python {

// Makes a plain copy of a planar tensor. That needs no GIL, and the layout is the same each time.
struct Conversion {
  Value planes;
  Op op;
  bool is_paired = false;

  static std::optional<Conversion> of(PyObject* planar) {
    if (is_polar(planar)) return Conversion{polar_value(planar), Op::cart};
    const at::Tensor& view = THPVariable_Unpack(planar);
    const std::optional<Cover> cover = Cover::of(view);
    if (!cover || view.scalar_type() == at::kHalf || has_kept_parts(planar)) return std::nullopt;
    const Op part = view.storage_offset() % 2 ? Op::imag : Op::real;
    return Conversion{polar_value(planar), cover->is_paired ? Op::cart : part, cover->is_paired};
  }

  at::Tensor operator()() const {
    if (!is_paired) return run(op, planes).first;
    const at::AutoDispatchBelowADInplaceOrView untracked;
    return at::view_as_real(run(op, planes).first.squeeze(-1));
  }
};

struct Link {
  PyObject* original;
  Conversion conversion;
  at::Tensor copy;

  // The view of the original that has the elements of this view of the copy. Empty if there is
  // none, as when a slice has been flattened: a plain tensor would then have been copied too.
  std::optional<Cover> in_original(const at::Tensor& view) const {
    const at::Tensor& z = THPVariable_Unpack(original);
    const auto place = [&](int64_t in_copy) {
      int64_t offset = z.storage_offset();
      for (int64_t d = 0; d < z.dim(); ++d) {
        if (z.size(d) > 1) offset += in_copy / copy.stride(d) % z.size(d) * z.stride(d);
      }
      return offset;
    };
    if (view.numel() == 0 || view.dtype() != copy.dtype() || view.is_neg()) return std::nullopt;
    const int64_t start = view.storage_offset();
    Cover found{at::DimVector(view.sizes()), {}, place(start)};
    for (int64_t d = 0; d < view.dim(); ++d) {
      const int64_t steps = view.size(d) - 1;
      const int64_t stride = steps ? place(start + view.stride(d)) - found.offset : 0;
      if (place(start + steps * view.stride(d)) != found.offset + steps * stride)
        return std::nullopt;
      found.strides.push_back(stride);
    }
    return found;
  }
};
using Links = c10::SmallVector<Link, 2>;

// Stands for a saved view of `link.copy`.
class Reconvert final : public torch::autograd::SavedVariableHooks {
 public:
  Reconvert(const Link& link, const at::Tensor& view, Cover in_original)
      : conversion_(link.conversion),
        view_{at::DimVector(view.sizes()), at::DimVector(view.strides()), view.storage_offset()},
        in_original_(std::move(in_original)),
        conj_(view.is_conj()) {
    // An alias shares the version, and is not affected by detach_() or by new `.data`.
    THPObjectPtr alias = view_of(link.original, [](const at::Tensor& z) { return z.detach(); });
    original_ = {THPVariable_Unpack(alias.get()), /*is_output=*/false};
  }

  void call_pack_hook(const at::Tensor&) override {}

  at::Tensor call_unpack_hook() override {
    const at::Tensor z = original_.unpack();  // It raises if z has been written to since.
    if (at::GradMode::is_enabled()) {         // The graph of this backward pass would keep a copy.
      const at::Tensor view =
          z.as_strided(in_original_.sizes, in_original_.strides, in_original_.offset);
      return conj_ ? view.conj() : view;
    }
    // Derivatives take the conjugate of what they saved. If that clears a conj bit, and does not
    // set one, their kernels need not resolve it.
    Conversion conversion = conversion_;
    conversion.planes.conj ^= z.is_complex() && !conj_;
    const at::Tensor copy = conversion();
    copy.unsafeGetTensorImpl()->set_sizes_and_strides(view_.sizes, view_.strides, view_.offset);
    copy._set_conj(z.is_complex());
    return copy;
  }

  // Has compiled autograd call `call_unpack_hook` ahead of its graph.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    return std::nullopt;
  }

 private:
  torch::autograd::SavedVariable original_;
  Conversion conversion_;
  Cover view_, in_original_;
  bool conj_;
};

// Where a node of this one's type has its saved tensors, in bytes from its start. Only torch's
// Python bindings can list them, which is slow, so that is done once for each type.
template <class NodePointer>
const std::vector<ptrdiff_t>& saved_offsets(const NodePointer& pointer) {
  static std::unordered_map<const std::type_info*, std::vector<ptrdiff_t>> known;
  torch::autograd::Node& node = *pointer;
  if (const auto found = known.find(&typeid(node)); found != known.end()) return found->second;
  const auto object = py::reinterpret_steal<py::object>(
      checked(torch::autograd::functionToPyObject(pointer)).release());
  std::vector<ptrdiff_t> offsets;
  for (const py::handle name : py::type::of(object).attr("__dict__")) {
    if (!name.cast<std::string>().starts_with("_raw_saved_")) continue;
    const py::object saved = object.attr(name);
    if (!py::isinstance<torch::autograd::SavedVariable>(saved)) continue;
    offsets.push_back(reinterpret_cast<char*>(saved.cast<torch::autograd::SavedVariable*>()) -
                      reinterpret_cast<char*>(&node));
  }
  return known.try_emplace(&typeid(node), std::move(offsets)).first->second;
}

// Visits the nodes behind `result` that were made since `first_node`, a sequence number.
inline void drop_saved_copies(PyObject* result, const Links& links, uint64_t first_node) {
  const uint64_t end = at::sequence_number::peek();
  c10::SmallVector<decltype(torch::autograd::Edge::function), 8> nodes;
  const auto add = [&](const auto& node) {
    const bool is_new = node && first_node <= node->sequence_nr() && node->sequence_nr() < end;
    if (is_new && std::ranges::find(nodes, node) == nodes.end()) nodes.push_back(node);
    return false;
  };
  any_tensor(result, [&](PyObject* x) { return add(THPVariable_Unpack(x).grad_fn()); });
  for (size_t k = 0; k < nodes.size(); ++k) {
    for (const auto& edge : nodes[k]->next_edges()) add(edge.function);
    for (const ptrdiff_t offset : saved_offsets(nodes[k])) {
      auto& saved = *reinterpret_cast<torch::autograd::SavedVariable*>(
          reinterpret_cast<char*>(nodes[k].get()) + offset);
      const at::Tensor view = saved.get_raw_data().value_or(at::Tensor());
      for (const Link& link : links) {
        if (!view.defined() || !view.is_alias_of(link.copy)) continue;
        if (std::optional<Cover> place = link.in_original(view))
          saved.register_hooks(std::make_unique<Reconvert>(link, view, *std::move(place)));
      }
    }
  }
}

}  // namespace torch_polar::python
