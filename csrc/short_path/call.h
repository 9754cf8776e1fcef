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

  // Whether all of its tensors are ordinary, and none is passed by keyword.
  bool is_ordinary() const {
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, nullptr, &value);) {
      if (any_tensor(value, is_tensor)) return false;
    }
    return !any_tensor(args, is_unusual);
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
