// The short path of the ops that only move elements about, and so run on each plane.
#pragma once

#include "short_path/converting.h"

namespace torch_polar::python {

// Below this many elements, a second or third call of an op costs less than a Python dispatch.
inline constexpr int64_t kFewElements = 16384;

// For a function that only moves the elements of its first argument, a tensor or a list. It mirrors
// dispatch/movement.py.
inline THPObjectPtr move_planes(const Call& call) {
  const at::Tensor* first = nullptr;
  int64_t elements = 0;
  const auto differs = [&](PyObject* x) {
    if (!first) first = &THPVariable_Unpack(x);
    elements += THPVariable_Unpack(x).numel();
    return !is_polar(x) || THPVariable_Unpack(x).dtype() != first->dtype();
  };
  if (any_tensor(call.args[0], differs) || !first || any_tensor(call.args.slice(1), is_planar) ||
      !call.is_replaceable())
    return {};
  const bool records = records_gradient(call);
  if (records && elements > kFewElements) return {};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto moved = [&](auto stand_in) -> at::Tensor {
    THPObjectPtr result = call.with([&](PyObject* x) {
      return checked(is_polar(x) ? THPVariable_Wrap(stand_in(x)) : Py_NewRef(x));
    });
    return THPVariable_Unpack(result.get());
  };
  at::Tensor source;
  const at::Tensor magnitude = moved([&](PyObject* z) { return source = planes_of(z).magnitude; });
  if (magnitude.is_alias_of(source)) return {};  // As for z[torch.tensor(1)].
  // A lone conjugate is resolved afterwards, since indexing may pick just a few of its elements.
  const bool is_list = is_sequence(call.args[0]);
  const at::Tensor phase = moved([&](PyObject* z) {
    return is_list && THPVariable_Unpack(z).is_conj() ? -planes_of(z).phase : planes_of(z).phase;
  });
  THPObjectPtr result =
      new_polar_tensor(magnitude, !is_list && first->is_conj() ? phase.neg_() : phase);
  if (!records) return result;
  // The derivative of a move reads no values, so torch can record it for blank tensors. Some ops
  // save theirs, which therefore has one element.
  const at::Tensor history = moved([](PyObject* polar) {
    const at::Tensor& z = THPVariable_Unpack(polar);
    return linked(at::empty_strided(z.sizes(), at::DimVector(z.dim(), 0), z.options()), z);
  });
  linked(THPVariable_Unpack(result.get()), history);
  return result;
}

// Indexing by tensors. Python has a faster way for many elements, but would first resolve all of a
// conjugate.
inline THPObjectPtr index_planes(const Call& call) {
  double most = 1;  // The result has no more elements than this.
  const auto is_large = [&](PyObject* x) {
    return (most *= THPVariable_Unpack(x).numel()) > kFewElements;
  };
  const bool is_conj = is_polar(call.args[0]) && THPVariable_Unpack(call.args[0]).is_conj();
  return is_conj || !any_tensor(call.args, is_large) ? move_planes(call) : THPObjectPtr();
}

}  // namespace torch_polar::python
