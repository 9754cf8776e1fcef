// When the short path may run: nothing that it would bypass has an interest in the call.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "short_path/planar.h"

namespace torch_polar::python {

inline bool short_path_enabled = true;

// The mode behind torch.set_default_device does not count, since it acts only on factories.
inline bool has_function_mode() {
  using TLS = at::impl::PythonTorchFunctionTLS;
  if (!at::impl::torch_function_mode_enabled()) return false;
  const c10::SafePyObject& mode = *TLS::get_stack_at(0);
  return TLS::stack_len() > 1 ||
         Py_TYPE(mode.ptr(&mode.pyinterpreter())) != package.device_mode_type;
}

// Whether nothing is watching the ops go by. Dispatch modes, torch.func, the JIT tracer and the
// compilers each add a dispatch key to those that the thread includes by default.
inline bool is_unobserved() {
  return short_path_enabled && !has_function_mode() &&
         c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// Whether `track_conversions` is active. Only Python counts, so a call that converts steps aside.
inline bool is_counting_conversions() {
  return PyList_GET_SIZE(package.trackers) > 0;
}

// Whether it is a dense tensor on a device that has kernels (on meta, the twins serve), with no neg
// bit, no tangent, and no subclass or transform around it. `also` allows further dispatch keys.
inline bool is_ordinary(const at::Tensor& tensor, c10::DispatchKeySet also = {}) {
  using K = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary({K::CPU, K::CUDA, K::Meta, K::AutogradCPU,
                                           K::ADInplaceOrView, K::AutocastCPU, K::AutocastCUDA,
                                           K::Conjugate});
  return (kOrdinary | also).isSupersetOf(tensor.key_set()) &&
         !tensor._fw_grad(/*level=*/0).defined();
}

inline bool is_ordinary_plain(PyObject* object) {
  return THPVariable_CheckExact(object) && is_ordinary(THPVariable_Unpack(object));
}

inline bool is_ordinary_planar(PyObject* object) {
  if (!is_planar(object) || !is_ordinary(THPVariable_Unpack(object), c10::python_ks)) return false;
  if (is_pending(object)) return true;
  PyObject *magnitude = slot(object, package.magnitude_slot),
           *phase = slot(object, package.phase_slot);
  return magnitude && phase && is_ordinary_plain(magnitude) && is_ordinary_plain(phase);
}

inline bool is_unusual(PyObject* object) {
  return !is_ordinary_plain(object) && !is_ordinary_planar(object);
}

inline bool is_ordinary_polar(PyObject* object) {
  return is_polar(object) && is_ordinary_planar(object);
}

}  // namespace torch_polar::python
