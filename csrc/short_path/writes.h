// The short path of dispatch/stand_ins.py: torch's own op writes to plain stand-ins.
//
// `kAdds` says that the op only adds something to its target. Its stand-in then starts at zero, and
// ends as the step to take, so the target is never converted.
#pragma once

#include "cpu/memory.h"
#include "short_path/converting.h"

namespace torch_polar::python {

// For a polar tensor, or for view_as_real of one.
template <bool kAdds>
struct StandIn {
  Value planes, values;
  at::Tensor tensor;  // The view of `values` that the op gets.
  at::IntArrayRef sizes;

  // Empty to step aside.
  static std::optional<StandIn> of(PyObject* target) {
    const std::optional<Conversion> conversion = Conversion::of(target);
    if (!conversion || conversion->op != Op::cart || has_kept_parts(target)) return std::nullopt;
    const Value& z = conversion->planes;
    if (z.conj || part_type(z) == at::kHalf || z.first.numel() == 0 ||
        !can_run_into(z.first, z.first) || at::has_internal_overlap(z.first) != at::MemOverlap::No)
      return std::nullopt;
    const Value values =
        without_gil_if_large(z, z, [&] { return kAdds ? zeros_like(z.first) : run(Op::cart, z); });
    const at::AutoDispatchBelowADInplaceOrView untracked;
    return StandIn{
        z, values,
        conversion->is_paired ? at::view_as_real(values.first.squeeze(-1)) : values.first,
        THPVariable_Unpack(target).sizes()};
  }

  bool was_resized() const { return tensor.sizes() != sizes; }

  void commit() const {
    without_gil_if_large(planes, planes, [&] {
      return run(kAdds ? Op::advance : Op::rewrite, part_type(planes),
                 {planes.first, planes.second}, {&planes, &values});
    });
  }

 private:
  // They are -0, which changes nothing that it is added to, not even the sign of a zero.
  static Value zeros_like(const at::Tensor& plane) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const at::Tensor zeros = at::empty_like(plane, c10::toComplexType(plane.scalar_type()));
    if (zeros.is_cpu()) cpu::advise_huge_pages(zeros.mutable_data_ptr(), zeros.nbytes());
    return plain_value(zeros.fill_(c10::complex<double>(-0.0, -0.0)));
  }
};

// The tensors that an in-place op writes: its first argument, which for a foreach op is a list.
inline Arguments targets_of(const Call& call) {
  return is_sequence(call.args[0]) ? items_of(call.args[0]) : call.args.slice(0, 1);
}

// For an op that writes its first argument alone. It leaves to Python any target that shares memory
// with another argument.
template <bool kAdds>
THPObjectPtr write_back(const Call& call) {
  if (!call.is_replaceable() || is_counting_conversions()) return {};
  if (is_ordinary_plain(call.args[0])) return convert<Saves::kNothing>(call);
  int64_t targets_left = targets_of(call).size();
  c10::SmallVector<StandIn<kAdds>, 1> stand_ins;
  THPObjectPtr result = call.with([&](PyObject* tensor) -> THPObjectPtr {
    const bool is_target = targets_left-- > 0;
    if (!is_planar(tensor)) return converted(tensor);
    const at::Tensor phase = planes_of(tensor).phase;
    const auto is_alias = [&](const auto& other) { return phase.is_alias_of(other.planes.second); };
    if (std::ranges::any_of(stand_ins, is_alias)) return {};
    if (!is_target) return converted(tensor);
    std::optional<StandIn<kAdds>> stand_in = StandIn<kAdds>::of(tensor);
    if (!stand_in) return {};
    return checked(THPVariable_Wrap(stand_ins.emplace_back(*std::move(stand_in)).tensor));
  });
  // A few ops resize their one target. Only a copy has been written, so Python can start afresh.
  if (!result || std::ranges::any_of(stand_ins, &StandIn<kAdds>::was_resized)) return {};
  for (const auto& stand_in : stand_ins) stand_in.commit();
  return THPObjectPtr(Py_NewRef(result.get() == Py_None ? Py_None : call.args[0]));
}

// For `z.add_(step)`, where `step` already holds what the stand-in would.
inline THPObjectPtr add_step(const Call& call) {
  if (call.args.size() != 2 || call.has_keywords() || !is_ordinary_polar(call.args[0]) ||
      !is_ordinary_plain(call.args[1]) || is_counting_conversions())
    return {};
  const at::Tensor& target = THPVariable_Unpack(call.args[0]);
  const Value z = polar_value(call.args[0]), step = plain_value(THPVariable_Unpack(call.args[1]));
  if (step.first.dtype() != target.dtype() || !can_write(target, z, step) ||
      has_kept_parts(call.args[0]))
    return {};
  const Profiled profiled("aten::", "add_", "",
                          [&] { return std::vector<c10::IValue>{target, step.first}; });
  without_gil_if_large(
      z, z, [&] { return run(Op::advance, part_type(z), {z.first, z.second}, {&z, &step}); });
  return THPObjectPtr(Py_NewRef(call.args[0]));
}

// Does autograd's part for one of those writes, when it is called from Python.
template <THPObjectPtr (*write)(const Call&)>
THPObjectPtr in_place(const Call& call) {
  const Arguments targets = targets_of(call);
  const auto is_locked = [](PyObject* x) {
    return THPVariable_Unpack(x).is_inference() && !c10::InferenceMode::is_enabled();
  };
  if (!any_tensor(targets, is_planar) || !call.is_replaceable() || records_gradient(call) ||
      any_tensor(targets, is_locked))
    return {};
  THPObjectPtr result = write(call);
  for (PyObject* target : targets) {
    if (result && is_planar(target)) torch::autograd::increment_version(THPVariable_Unpack(target));
  }
  return result;
}

}  // namespace torch_polar::python
