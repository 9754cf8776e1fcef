// A call of one of torch's functions, as it arrives from Python.
#pragma once

#include "short_path/eligibility.h"

namespace torch_polar::python {

// A function of the short path returns null, with no error set, to step aside.
using Arguments = c10::ArrayRef<PyObject*>;

inline bool is_sequence(PyObject* object) {
  return PyTuple_Check(object) || PyList_Check(object);
}

inline Arguments items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// Whether `holds` is true of any tensor among these objects, or in their lists and tuples.
template <class Predicate>
bool any_tensor(Arguments objects, const Predicate& holds) {
  return std::ranges::any_of(objects, [&](PyObject* x) {
    return is_sequence(x) ? any_tensor(items_of(x), holds) : is_tensor(x) && holds(x);
  });
}

// Whether an argument holds an unusual tensor, or another object that has a __torch_function__, as
// the proxies of torch.fx do.
inline bool is_foreign(PyObject* x) {
  static PyObject* const name = PyUnicode_InternFromString("__torch_function__");
  if (is_tensor(x)) return is_unusual(x);
  if (is_sequence(x)) return std::ranges::any_of(items_of(x), is_foreign);
  if (!PySlice_Check(x)) return PyObject_HasAttr(x, name);
  const auto* slice = reinterpret_cast<PySliceObject*>(x);
  return is_foreign(slice->start) || is_foreign(slice->stop) || is_foreign(slice->step);
}

using Replace = c10::function_ref<THPObjectPtr(PyObject*)>;

// A tuple or a list of these objects with each tensor replaced, or null if any replacement is.
inline THPObjectPtr map_tensors(Replace replace, Arguments objects, bool as_list = false) {
  THPObjectPtr copy = checked((as_list ? PyList_New : PyTuple_New)(objects.size()));
  PyObject** next = PySequence_Fast_ITEMS(copy.get());
  for (PyObject* x : objects) {
    THPObjectPtr item = is_sequence(x) ? map_tensors(replace, items_of(x), PyList_Check(x))
                        : is_tensor(x) ? replace(x)
                                       : THPObjectPtr(Py_NewRef(x));
    if (!item) return {};
    *next++ = item.release();
  }
  return copy;
}

struct Call {
  PyObject* function;
  Arguments args;
  PyObject* kwargs = nullptr;  // A dict.

  bool has_keywords() const { return kwargs && PyDict_GET_SIZE(kwargs) > 0; }

  // Whether `with` may be used: no tensor is passed by keyword, and no argument is foreign.
  bool is_replaceable() const {
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, nullptr, &value);) {
      if (is_foreign(value) || any_tensor(value, is_tensor)) return false;
    }
    return std::ranges::none_of(args, is_foreign);
  }

  // Makes the call with each tensor replaced. Inside __torch_dispatch__ torch ignores the conj and
  // neg bits of tensors, so they are switched back on.
  THPObjectPtr with(Replace replace) const {
    using K = c10::DispatchKey;
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ =
        keys.excluded_ - c10::DispatchKeySet({K::Conjugate, K::Negative, K::ZeroTensor});
    const c10::impl::ForceDispatchKeyGuard lazy_bits_enabled(keys);
    THPObjectPtr replaced = map_tensors(replace, args);
    return replaced ? checked(PyObject_Call(function, replaced.get(), kwargs)) : THPObjectPtr();
  }
};

}  // namespace torch_polar::python
