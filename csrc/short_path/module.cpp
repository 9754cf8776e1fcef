// The extension module. Importing it registers the native ops.
//
// It also holds the short path, which takes the commonest calls from Python straight to the
// kernels: through __torch_dispatch__, a small op costs ten times what it does on a plain tensor.
// Its parts are headers of this one file, since each further file would parse all of torch's Python
// headers.
#include <Python.h>
#include <structmember.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <list>

#include "cpu/loops.h"
#include "interrupt.h"
#include "short_path/slots.h"

namespace torch_polar::python {
namespace {

// A built-in function that passes a route on to `call`. It has the name of the route, since Dynamo
// tells a tensor's methods apart by name. Python needs the definition to outlive it.
py::object make_function(PyCFunction call, int flags, py::handle route) {
  static std::list<PyMethodDef> definitions;
  definitions.push_back({PyUnicode_AsUTF8(Route::in(route.ptr()).name), call, flags, nullptr});
  return py::reinterpret_steal<py::object>(
      checked(PyCFunction_New(&definitions.back(), route.ptr())).release());
}

// Each of `names` is a key of `functions`, or names a view op, as "aten::select.int" does.
py::capsule make_route(const py::str& name, const std::vector<std::string>& names) {
  static std::list<Route> all;
  Route& route = all.emplace_back(Route{py::object(name).release().ptr(), {}});
  for (const std::string& each : names) {
    if (!each.starts_with("aten::")) {
      route.functions.push_back(functions.at(each));
    } else if (const auto op =
                   c10::Dispatcher::singleton().findSchema(torch::jit::parseName(each))) {
      route.functions.push_back([op](const Call& call) { return take_view(*op, call); });
    }
  }
  return py::capsule(&route);
}

// Puts the short path in front of the tensor types, and returns the functions that Python calls.
py::dict install(const py::kwargs& given) {
  const auto keep = [&](const char* name) { return py::object(given[name]).release().ptr(); };
  const auto slot_of = [&](const char* name) {
    return reinterpret_cast<PyMemberDescrObject*>(given["polar_type"].attr(name).ptr())
        ->d_member->offset;
  };
  package = {reinterpret_cast<PyTypeObject*>(keep("polar_type")),
             reinterpret_cast<PyTypeObject*>(keep("real_view_type")),
             reinterpret_cast<PyTypeObject*>(keep("device_mode_type")),
             slot_of("_magnitude"),
             slot_of("_phase"),
             keep("trackers"),
             keep("kept_parts"),
             keep("trace_backward"),
             keep("torch_function")};

  const py::dict all = given["operations"];
  for (const auto [key, original] : all) {
    const std::string name = py::str(key);
    const Operation& op =
        operations.try_emplace(name, original, all, given["symbols"]).first->second;
    functions.emplace(name, positional([&op](Arguments x) { return call(op, x); }));
    functions.emplace(name + "_", positional([&op](Arguments x) { return call_in_place(op, x); }));
  }

  py::dict by_key, by_attribute, shortcuts;
  using Given = std::tuple<py::str, std::vector<std::string>, py::list>;
  for (const auto& [name, names, keys] : given["routes"].cast<std::vector<Given>>()) {
    const py::object route = make_route(name, names);
    for (const py::handle key : keys) by_key[key] = route;
    if (!py::hasattr(THPVariableClass, name)) continue;
    by_attribute[name] =
        PyCallable_Check(py::getattr(THPVariableClass, name).ptr())
            ? make_function(as_c_function(call_method), METH_VARARGS | METH_KEYWORDS, route)
            : route;
  }
  for (const std::string& name : given["shortcuts"].cast<std::vector<std::string>>())
    shortcuts[name.c_str()] =
        make_function(as_c_function(call_function), METH_FASTCALL, make_route(name, {name}));
  routes = by_key.release().ptr(), attributes = by_attribute.release().ptr();
  fill_slots(package.polar_type);
  fill_slots(package.real_view_type);
  return shortcuts;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  check_for_interrupt = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  module.def("cpu_capability", [] {
    constexpr const char* kNames[] = {"DEFAULT", "AVX2", "AVX512"};
    return kNames[static_cast<int>(cpu::capability())];
  });
  module.def("replay_by_geometry", replay_by_geometry);
  module.def("replay_write_by_geometry", replay_write_by_geometry);
  module.def("install", install);
  module.def("enable_short_path", [](bool enabled) { short_path_enabled = enabled; });
}

}  // namespace torch_polar::python
