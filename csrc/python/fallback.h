// The short path of dispatch/fallback.py, for ops that only read ordinary polar tensors.
#pragma once

#include "python/operators.h"

namespace torch_polar::python {

// The values of `.real` or `.imag`, or null for any other real view.
inline THPObjectPtr part_of(PyObject* object) {
  const at::Tensor& view = THPVariable_Unpack(object);
  const auto [magnitude, phase] = planes_of(object);
  // Some kernels save what their backward pass needs only if an input requires grad.
  if (!is_ordinary(view, c10::python_ks) || view.requires_grad() ||
      view.scalar_type() == at::kHalf || !magnitude || !phase || !is_ordinary_plain(magnitude) ||
      !is_ordinary_plain(phase) ||
      std::any_of(view.strides().begin(), view.strides().end(), [](int64_t s) { return s % 2; }))
    return {};
  const Value z{Value::kPolar, THPVariable_Unpack(magnitude), THPVariable_Unpack(phase)};
  const Op op = view.storage_offset() % 2 ? Op::imag : Op::real;
  return object_of(without_gil_if_large(z, z, [&] { return run(op, z); }));
}

// A copy of nested arguments with each polar tensor converted, or null if any is unusual.
inline THPObjectPtr converted(PyObject* argument) {
  if (THPVariable_Check(argument)) {
    const at::ScalarType type = THPVariable_Unpack(argument).scalar_type();
    if (type == at::kComplexHalf) return {};
    if (Py_TYPE(argument) == package.real_view_type) return part_of(argument);
    if (is_polar(argument)) {
      const std::optional<Value> z = value_of(argument);
      return z ? object_of(without_gil_if_large(*z, *z, [&] { return run(Op::cart, *z); }))
               : THPObjectPtr();
    }
  }
  if (!PyTuple_CheckExact(argument) && !PyList_CheckExact(argument))
    return THPObjectPtr(Py_NewRef(argument));
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(argument);
  THPObjectPtr copy = checked(PyTuple_CheckExact(argument) ? PyTuple_New(size) : PyList_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) {
    THPObjectPtr item = converted(PySequence_Fast_GET_ITEM(argument, i));
    if (!item) return {};
    PySequence_Fast_ITEMS(copy.get())[i] = item.release();
  }
  return copy;
}

// Takes an op, its positional arguments, and keyword arguments that hold no tensor.
inline THPObjectPtr fall_back(Arguments call) {
  if (call.size() != 3 || !PyTuple_CheckExact(call[1]) || !PyDict_CheckExact(call[2])) return {};
  if (PyList_GET_SIZE(package.trackers) > 0) return {};
  using K = c10::DispatchKey;
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - c10::DispatchKeySet({K::Conjugate, K::Negative, K::ZeroTensor});
  const c10::impl::ForceDispatchKeyGuard lazy_bits_enabled(keys);
  const THPObjectPtr arguments = converted(call[1]);
  return arguments
             ? checked(PyObject_Call(call[0], const_cast<PyObject*>(arguments.get()), call[2]))
             : THPObjectPtr();
}

}  // namespace torch_polar::python
