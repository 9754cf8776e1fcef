// The short path of the common views.
//
// A view reads no data, so torch's own op can run on the wrapper itself, autograd and all, with
// __torch_dispatch__ switched off. The result shares its base's planes: see Note [Pending planes].
#pragma once

#include <ATen/InferSize.h>
#include <ATen/TensorIndexing.h>
#include <ATen/TensorUtils.h>

#include "short_path/call.h"
#include "short_path/replay.h"

namespace torch_polar::python {

// Takes a view that torch has made of the wrapper `base`, and gives it its type and its planes.
inline THPObjectPtr finish_view(PyObject* base, const at::Tensor& view) {
  if (view.is_same(THPVariable_Unpack(base))) return THPObjectPtr(Py_NewRef(base));
  if (!view.is_complex() && !Cover::of(view)) return {};
  replay_by_geometry(view);
  return adopt(view, is_pending(base) ? THPObjectPtr(Py_NewRef(slot(base, package.magnitude_slot)))
                                      : capsule_of(planes_of(base)));
}

inline THPObjectPtr finish_view(PyObject* base, const c10::IValue& result) {
  if (result.isTensor()) return finish_view(base, result.toTensor());
  const c10::ArrayRef<c10::IValue> views = result.toListRef();
  THPObjectPtr tuple = checked(PyTuple_New(views.size()));
  for (size_t i = 0; i < views.size(); ++i) {
    THPObjectPtr view = finish_view(base, views[i].toTensor());
    if (!view) return {};
    PyTuple_SET_ITEM(tuple.get(), i, view.release());
  }
  return tuple;
}

// `base` is ordinary. `make` takes the wrapper, and must do nothing but take views of it.
template <class Make>
THPObjectPtr view_of(PyObject* base, Make make) {
  const auto views = [&] {
    const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
    return make(THPVariable_Unpack(base));
  }();
  return finish_view(base, views);
}

// Null for a bool, a tensor or an extreme number, which torch's own parser must see.
inline std::optional<int64_t> integer_of(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow || value < -(int64_t{1} << 61) ? std::nullopt : std::optional(value);
}

// An argument of a view op, if it is of a kind that needs none of torch's conversions.
inline std::optional<c10::IValue> argument_of(const c10::Argument& formal, Arguments given) {
  switch (formal.real_type()->kind()) {
    case c10::TypeKind::OptionalType:
      if (given[0] == Py_None) return c10::IValue();
      [[fallthrough]];
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      if (const std::optional<int64_t> integer = integer_of(given[0])) return *integer;
      return std::nullopt;
    case c10::TypeKind::ListType: {
      c10::List<int64_t> list;
      for (PyObject* item :
           given.size() == 1 && is_sequence(given[0]) ? items_of(given[0]) : given) {
        const std::optional<int64_t> integer = integer_of(item);
        if (!integer) return std::nullopt;
        list.push_back(*integer);
      }
      return list;
    }
    default:  // Only the sizes of `other` are read, as in expand_as.
      if (formal.name() != "other" || is_unusual(given[0])) return std::nullopt;
      return THPVariable_Unpack(given[0]);
  }
}

// Whether reshape or flatten would have to copy. `stack` has the arguments.
inline bool would_copy(std::string_view name, const c10::Stack& stack) {
  const at::Tensor& z = stack[0].toTensor();
  if (name != "aten::reshape") return name == "aten::flatten" && !z.is_contiguous();
  const at::DimVector sizes = at::infer_size_dv(stack[1].toDimVector(), z.numel());
  return !at::detail::computeStride(z.sizes(), z.strides(), sizes);
}

// Runs a view op, if the arguments suit its schema.
inline THPObjectPtr take_view(const c10::OperatorHandle& op, const Call& call) {
  if (!is_ordinary_planar(call.args[0])) return {};
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  c10::Stack stack;
  stack.reserve(formals.size());
  stack.emplace_back(THPVariable_Unpack(call.args[0]));
  Arguments rest = call.args.slice(1);
  Py_ssize_t keywords = call.kwargs ? PyDict_GET_SIZE(call.kwargs) : 0;
  for (const c10::Argument& formal : c10::ArrayRef(formals).slice(1)) {
    // A list that is the only argument may be spread out, as in z.view(2, 3).
    const bool is_list = formal.real_type()->kind() == c10::TypeKind::ListType;
    const bool may_spread = is_list && stack.size() == 1 && !rest.empty() &&
                            (formals.size() == 2 || formals[2].kwarg_only());
    PyObject* keyword = keywords && rest.empty()
                            ? PyDict_GetItemString(call.kwargs, formal.name().c_str())
                            : nullptr;
    const size_t count = may_spread ? rest.size() : !rest.empty();
    const Arguments given = keyword ? Arguments(keyword) : rest.slice(0, count);
    if (is_list && !may_spread && !given.empty() && !is_sequence(given[0])) return {};
    auto value = given.empty() ? formal.default_value() : argument_of(formal, given);
    if (!value) return {};
    stack.push_back(*std::move(value));
    rest = rest.slice(count);
    keywords -= keyword != nullptr;
  }
  if (keywords || !rest.empty() || would_copy(op.schema().name(), stack)) return {};
  return view_of(call.args[0], [&](const at::Tensor&) {
    op.callBoxed(stack);
    return std::move(stack[0]);
  });
}

// Null unless it is an integer, a slice, None or an ellipsis: the indices that give a view.
inline std::optional<at::indexing::TensorIndex> basic_index_of(PyObject* item) {
  using at::indexing::TensorIndex;
  if (item == Py_None) return TensorIndex(at::indexing::None);
  if (item == Py_Ellipsis) return TensorIndex(at::indexing::Ellipsis);
  if (const auto integer = integer_of(item)) return TensorIndex(*integer);
  if (!PySlice_Check(item)) return std::nullopt;
  const auto* slice = reinterpret_cast<PySliceObject*>(item);
  std::optional<c10::SymInt> fields[3];
  int k = 0;
  for (PyObject* field : {slice->start, slice->stop, slice->step}) {
    const auto integer = integer_of(field);
    if (field != Py_None && (!integer || (k == 2 && *integer <= 0))) return std::nullopt;
    fields[k++] = integer;
  }
  return TensorIndex(at::indexing::Slice(fields[0], fields[1], fields[2]));
}

inline THPObjectPtr get_item(Arguments arguments) {
  if (arguments.size() != 2 || !is_ordinary_planar(arguments[0])) return {};
  const Arguments items =
      PyTuple_CheckExact(arguments[1]) ? items_of(arguments[1]) : arguments.slice(1);
  if (items.empty() || THPVariable_Unpack(arguments[0]).dim() == 0) return {};
  c10::SmallVector<at::indexing::TensorIndex, 4> indices;
  for (PyObject* item : items) {
    auto index = basic_index_of(item);
    if (!index) return {};
    indices.push_back(*std::move(index));
  }
  return view_of(arguments[0],
                 [&](const at::Tensor& z) { return at::indexing::get_item(z, indices); });
}

}  // namespace torch_polar::python
