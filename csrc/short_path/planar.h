// Reads and makes the Python objects of torch_polar/tensors/. All of it needs the GIL.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/object_ptr.h>

namespace torch_polar::python {

// What the package hands over when it installs the short path.
struct Package {
  PyTypeObject *polar_type, *real_view_type, *device_mode_type;
  Py_ssize_t magnitude_slot, phase_slot;  // Offsets within an object.
  PyObject* trackers;                     // The list of those that count conversions.
  PyObject* kept_parts;                   // The dict in tensors/written_parts.py.
  PyObject* trace_backward;               // The function for compiled autograd.
  PyObject* torch_function;               // The one that is written in Python.
};
inline Package package;

inline THPObjectPtr checked(PyObject* object) {
  if (object == nullptr) {
    python_error error;
    error.persist();
    throw error;
  }
  return THPObjectPtr(object);
}

inline bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

inline bool is_polar(PyObject* object) {
  return Py_TYPE(object) == package.polar_type;
}

inline bool is_planar(PyObject* object) {
  return is_polar(object) || Py_TYPE(object) == package.real_view_type;
}

inline PyObject*& slot(PyObject* object, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

inline bool is_laid_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset();
}

// The geometry of the complex elements that a wrapper touches, and so of its planes.
struct Cover {
  at::DimVector sizes, strides;
  int64_t offset;
  bool is_paired = false;

  // Empty for a real view, unless it has one part, or a last dimension that is a whole pair. See
  // Note [Kinds of real view] in tensors/real_view.py.
  static std::optional<Cover> of(const at::Tensor& z) {
    Cover cover{at::DimVector(z.sizes()), at::DimVector(z.strides()), z.storage_offset()};
    if (z.is_complex()) return cover;
    cover.is_paired = z.dim() > 0 && z.numel() > 0 && cover.sizes.back() == 2 &&
                      cover.strides.back() == 1 && cover.offset % 2 == 0;
    if (cover.is_paired) cover.sizes.back() = 1, cover.strides.back() = 2;
    if (std::ranges::any_of(cover.strides, [](int64_t s) { return s % 2; })) return std::nullopt;
    for (int64_t& stride : cover.strides) stride /= 2;
    cover.offset /= 2;
    return cover;
  }

  // The view of a plane's storage that has this geometry, made without the dispatcher.
  at::Tensor in(const at::Tensor& plane) const {
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(plane.storage()), plane.key_set(), plane.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return view;
  }
};

// Note [Pending planes]
// Python objects for two planes would be a third of the cost of a small op, and most are never
// looked at. So the slot of `_magnitude` starts as a capsule of both planes, and Python's first
// read of either unpacks it. A view shares the capsule of its base: the planes in it have the right
// storage, and take the wrapper's geometry when they are used.
struct Planes {
  at::Tensor magnitude, phase;
};

inline THPObjectPtr capsule_of(Planes planes) {
  return checked(PyCapsule_New(new Planes(std::move(planes)), nullptr, [](PyObject* capsule) {
    delete static_cast<Planes*>(PyCapsule_GetPointer(capsule, nullptr));
  }));
}

inline bool is_pending(PyObject* planar) {
  PyObject* magnitude = slot(planar, package.magnitude_slot);
  return magnitude && PyCapsule_CheckExact(magnitude);
}

inline Planes planes_of(PyObject* planar) {
  PyObject*& first = slot(planar, package.magnitude_slot);
  if (!is_pending(planar))
    return {THPVariable_Unpack(first), THPVariable_Unpack(slot(planar, package.phase_slot))};
  const Planes& shared = *static_cast<Planes*>(PyCapsule_GetPointer(first, nullptr));
  const at::Tensor& z = THPVariable_Unpack(planar);
  if (z.is_complex() && is_laid_alike(z, shared.phase)) return shared;
  const Cover cover = Cover::of(z).value();
  const Planes own{cover.in(shared.magnitude), cover.in(shared.phase)};
  Py_SETREF(first, capsule_of(own).release());
  return own;
}

// The getter and the setter of `_magnitude` and `_phase`. `offset` points to that of the slot.
inline PyObject* get_plane(PyObject* planar, void* offset) {
  HANDLE_TH_ERRORS
  if (is_pending(planar)) {
    const auto [magnitude, phase] = planes_of(planar);
    Py_XSETREF(slot(planar, package.phase_slot), checked(THPVariable_Wrap(phase)).release());
    Py_SETREF(slot(planar, package.magnitude_slot), checked(THPVariable_Wrap(magnitude)).release());
  }
  PyObject* plane = slot(planar, *static_cast<Py_ssize_t*>(offset));
  return plane ? Py_NewRef(plane) : PyErr_Format(PyExc_AttributeError, "the tensor has no planes");
  END_HANDLE_TH_ERRORS
}

inline int set_plane(PyObject* planar, PyObject* plane, void* offset) {
  if (is_pending(planar)) Py_CLEAR(slot(planar, package.magnitude_slot));
  Py_XSETREF(slot(planar, *static_cast<Py_ssize_t*>(offset)), Py_XNewRef(plane));
  return 0;
}

// Whether exact parts are kept beside its planes, which only the dispatched route can use. See
// Note [Written parts] in tensors/written_parts.py.
inline bool has_kept_parts(PyObject* planar) {
  if (PyDict_GET_SIZE(package.kept_parts) == 0) return false;
  void* storage = planes_of(planar).phase.storage().unsafeGetStorageImpl();
  return PyDict_Contains(package.kept_parts, checked(PyLong_FromVoidPtr(storage)).get()) != 0;
}

// Gives a tensor that Python has not seen yet its type, and a capsule of planes.
inline THPObjectPtr adopt(const at::Tensor& wrapper, THPObjectPtr capsule) {
  THPObjectPtr object = checked(THPVariable_Wrap(
      wrapper, wrapper.is_complex() ? package.polar_type : package.real_view_type));
  wrapper.unsafeGetTensorImpl()->set_python_dispatch(true);
  slot(object.get(), package.magnitude_slot) = capsule.release();
  return object;
}

// As PolarTensor._from_planes, for new planes.
inline THPObjectPtr new_polar_tensor(at::Tensor magnitude, at::Tensor phase) {
  static bool has_patched = false;  // The first polar tensor installs the patches of torch.
  if (C10_UNLIKELY(!has_patched)) {
    THPObjectPtr patches = checked(PyImport_ImportModule("torch_polar._compat.patches"));
    checked(PyObject_CallMethod(patches.get(), "install", nullptr));
    has_patched = true;
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), 2 * phase.storage().nbytes(),
                       c10::DataPtr(nullptr, phase.device()), c10::GetAllocator(c10::kMeta),
                       /*resizable=*/true);
  storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
  const at::Tensor wrapper = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(phase.options().computeDispatchKey()),
      c10::scalarTypeToTypeMeta(c10::toComplexType(phase.scalar_type())));
  wrapper.unsafeGetTensorImpl()->set_sizes_and_strides(phase.sizes(), phase.strides(),
                                                       phase.storage_offset());
  return adopt(wrapper, capsule_of({std::move(magnitude), std::move(phase)}));
}

}  // namespace torch_polar::python
