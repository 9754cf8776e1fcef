// Puts the short path in front of the operators, methods and __torch_function__ of the tensor
// types.
//
// It goes into the types' C slots, and the classes' own attributes stay as they are: Dynamo reads
// those, and refuses to trace a method that a subclass overrides.
#pragma once

#include <c10/util/ScopeExit.h>

#include "short_path/functions.h"

namespace torch_polar::python {

// Tries a route, and returns `otherwise()` if that steps aside. As in Python's C API, the result is
// a new reference, or null with an error set.
template <class Otherwise>
PyObject* attempt(const Route& route, const Call& call, Otherwise otherwise) {
  HANDLE_TH_ERRORS
  if (THPObjectPtr result = route(call)) return result.release();
  using TLS = at::impl::PythonTorchFunctionTLS;
  if (!route.only_reads_metadata() || TLS::get_disabled_state() != at::impl::ENABLED)
    return otherwise();
  TLS::set_disabled_state(at::impl::SUBCLASSES_DISABLED);
  const auto restore = c10::make_scope_exit([] { TLS::set_disabled_state(at::impl::ENABLED); });
  return otherwise();
  END_HANDLE_TH_ERRORS
}

inline PyCFunction as_c_function(auto* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

// What `shortcut` calls in Python. It returns NotImplemented to step aside.
inline PyObject* call_function(PyObject* route, PyObject* const* arguments, Py_ssize_t count) {
  return attempt(Route::in(route), {nullptr, Arguments(arguments, count)},
                 [] { return Py_NewRef(Py_NotImplemented); });
}

// A method of the tensor types. It steps aside by calling torch.Tensor's method of the same name.
inline PyObject* call_method(PyObject* route, PyObject* args, PyObject* kwargs) {
  THPObjectPtr method(PyObject_GetAttr(THPVariableClass, Route::in(route).name));
  if (!method) return nullptr;
  return attempt(Route::in(route), {method.get(), items_of(args), kwargs},
                 [&] { return PyObject_Call(method.get(), args, kwargs); });
}

// __torch_function__, for torch's C++ callers. It takes a function, types, args and maybe kwargs.
inline PyObject* torch_function(PyObject*, PyObject* const* given, Py_ssize_t count) {
  const auto in_python = [&] {
    return PyObject_Vectorcall(package.torch_function, given, count, nullptr);
  };
  PyObject* route = count >= 3 ? PyDict_GetItemWithError(routes, given[0]) : nullptr;
  if (!route) return PyErr_Occurred() ? nullptr : in_python();
  PyObject* kwargs = count > 3 && PyDict_Check(given[3]) ? given[3] : nullptr;
  return attempt(Route::in(route), {given[0], items_of(given[2]), kwargs}, [&] {
    return Route::in(route).only_reads_metadata() ? PyObject_Call(given[0], given[2], kwargs)
                                                  : in_python();
  });
}

// The slot for names that are C strings, as torch's are. Python code never comes here.
inline PyObject* get_attribute_for_c(PyObject* self, char* name) {
  static PyMethodDef definition{"__torch_function__", as_c_function(torch_function), METH_FASTCALL,
                                nullptr};
  static PyObject* const function = PyCFunction_New(&definition, nullptr);
  if (is_planar(self) && std::strcmp(name, definition.ml_name) == 0) return Py_XNewRef(function);
  THPObjectPtr text(PyUnicode_FromString(name));
  return text ? PyObject_GetAttr(self, text.get()) : nullptr;
}

// A dict of the attribute names that get_attribute serves itself. The value is a function, to be
// bound as a method, or the capsule of a Route that gives the attribute, as for `z.real`.
inline PyObject* attributes;

inline PyObject* get_attribute(PyObject* self, PyObject* name) {
  // Python clears this slot whenever __getattribute__ is assigned, as torch.export does.
  Py_TYPE(self)->tp_getattr = get_attribute_for_c;
  const auto by_torch = [&] { return PyObject_GenericGetAttr(self, name); };
  PyObject* found = PyDict_GetItemWithError(attributes, name);
  if (!found) return PyErr_Occurred() ? nullptr : by_torch();
  return PyCapsule_CheckExact(found) ? attempt(Route::in(found), {nullptr, self}, by_torch)
                                     : PyMethod_New(found, self);
}

// An operator's route, its function in Python's module `operator`, and its methods' names.
struct Operator {
  const Route& route;
  PyObject* function;
  std::string method, reflected;

  Operator(const char* route, const std::string& name)
      : route(Route::in(py::handle(routes)[route].ptr())),
        function(py::object(py::module::import("operator").attr(name.c_str())).release().ptr()),
        method("__" + name + "__"),
        reflected("__r" + name + "__") {}

  PyObject* operator()(PyObject* z) const {
    return attempt(route, {function, z},
                   [&] { return PyObject_CallMethod(z, method.c_str(), nullptr); });
  }

  // Python calls our slot whichever side our tensor is on, and ahead of a plain tensor's slot. To
  // step aside, this calls the method that Python would have called without it.
  PyObject* operator()(PyObject* a, PyObject* b) const {
    const auto by_torch = [&] {
      if (PyObject_TypeCheck(a, package.polar_type->tp_base))
        return PyObject_CallMethod(a, method.c_str(), "(O)", b);
      return is_tensor(a) ? Py_NewRef(Py_NotImplemented)
                          : PyObject_CallMethod(b, reflected.c_str(), "(O)", a);
    };
    const auto is_operand = [](PyObject* x) {
      return is_tensor(x) || PyFloat_Check(x) || PyLong_Check(x) || PyComplex_Check(x);
    };
    if (!(is_operand(a) && is_operand(b)) && method != "__getitem__") return by_torch();
    return attempt(route, {function, {a, b}}, by_torch);
  }
};

#define POLAR_SLOT(route, name)               \
  [](auto... operands) {                      \
    static const Operator serve(route, name); \
    return serve(operands...);                \
  }

// Torch computes `number / z` as `z.reciprocal() * number`, and the bits must be the same.
inline PyObject* divide(PyObject* a, PyObject* b) {
  if (is_tensor(a) || !is_polar(b) || !is_unobserved() || !value_of(a))
    return POLAR_SLOT("div", "truediv")(a, b);
  THPObjectPtr inverse(PyObject_CallMethod(b, "reciprocal", nullptr));
  return inverse ? PyNumber_Multiply(inverse.get(), a) : nullptr;
}

inline void fill_slots(PyTypeObject* type) {
  PyNumberMethods& number = *type->tp_as_number;
  number.nb_multiply = POLAR_SLOT("mul", "mul");
  number.nb_true_divide = divide;
  number.nb_add = POLAR_SLOT("add", "add");
  number.nb_subtract = POLAR_SLOT("sub", "sub");
  number.nb_matrix_multiply = POLAR_SLOT("matmul", "matmul");
  number.nb_inplace_add = POLAR_SLOT("add_", "iadd");
  number.nb_inplace_subtract = POLAR_SLOT("sub_", "isub");
  number.nb_inplace_multiply = POLAR_SLOT("mul_", "imul");
  number.nb_inplace_true_divide = POLAR_SLOT("div_", "itruediv");
  number.nb_inplace_power = [](PyObject* a, PyObject* b, PyObject*) {
    return POLAR_SLOT("pow_", "ipow")(a, b);
  };
  number.nb_power = [](PyObject* a, PyObject* b, PyObject* modulus) {
    return modulus == Py_None ? POLAR_SLOT("pow", "pow")(a, b) : Py_NewRef(Py_NotImplemented);
  };
  number.nb_negative = POLAR_SLOT("neg", "neg");
  number.nb_absolute = POLAR_SLOT("abs", "abs");
  type->tp_as_mapping->mp_subscript = POLAR_SLOT("__getitem__", "getitem");

  const py::handle cls(reinterpret_cast<PyObject*>(type));
  static PyGetSetDef planes[] = {
      {"_magnitude", get_plane, set_plane, nullptr, &package.magnitude_slot},
      {"_phase", get_plane, set_plane, nullptr, &package.phase_slot}};
  for (PyGetSetDef& plane : planes)
    py::setattr(cls, plane.name, checked(PyDescr_NewGetSet(type, &plane)).get());
  // tp_getattro is set by assigning __getattribute__. torch.export replaces that attribute and then
  // restores it, which would undo a write straight to the slot.
  const py::object inherited = cls.attr("__getattribute__");
  wrapperbase* kind = reinterpret_cast<PyWrapperDescrObject*>(inherited.ptr())->d_base;
  py::setattr(
      cls, "__getattribute__",
      checked(PyDescr_NewWrapper(type, kind, reinterpret_cast<void*>(get_attribute))).get());
  type->tp_getattr = get_attribute_for_c;
}

#undef POLAR_SLOT

}  // namespace torch_polar::python
