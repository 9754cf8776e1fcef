// The short path's functions by name, and the routes that torch_polar/autograd/short_path.py makes
// of them.
#pragma once

#include "short_path/moves.h"
#include "short_path/writes.h"

namespace torch_polar::python {

using Function = std::function<THPObjectPtr(const Call&)>;

// Of a function that takes no keywords.
inline Function positional(auto function) {
  return
      [=](const Call& call) { return call.has_keywords() ? THPObjectPtr() : function(call.args); };
}

// What to try for the functions, the method and the op of one name.
struct Route {
  PyObject* name;
  std::vector<Function> functions;

  // As for `z.size()`. Torch's own function then runs, and skips our __torch_function__.
  bool only_reads_metadata() const { return functions.empty(); }

  THPObjectPtr operator()(const Call& call) const {
    if (call.args.empty() || !is_unobserved()) return {};
    for (const Function& function : functions) {
      if (THPObjectPtr result = function(call)) return result;
    }
    return {};
  }

  static const Route& in(PyObject* capsule) {
    return *static_cast<const Route*>(PyCapsule_GetPointer(capsule, nullptr));
  }
};

// A dict of the capsule of each Route, by its name and by each of its functions.
inline PyObject* routes;

// Takes a key of `routes`, then a function, a tuple of its arguments and a dict of its keywords.
inline THPObjectPtr serve(Arguments given) {
  TORCH_CHECK_TYPE(given.size() == 4 && is_sequence(given[2]) && PyDict_Check(given[3]),
                   "expected a key and a call");
  PyObject* route = PyDict_GetItem(routes, given[0]);
  return route ? Route::in(route)({given[1], items_of(given[2]), given[3]}) : THPObjectPtr();
}

// The same within __torch_dispatch__, whose caller tracks views and writes.
inline THPObjectPtr serve_op(Arguments given) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  return serve(given);
}

// module.cpp adds one for each Operation that has none here.
inline std::map<std::string, Function> functions = {
    {"polar", positional(polar)},
    {"modrelu", positional(modrelu)},
    {"cart", positional(cart)},
    {"from_planes", positional(from_planes)},
    {"serve", positional(serve)},
    {"serve_op", positional(serve_op)},
    {"get_item", positional(get_item)},
    {"convert", convert<Saves::kOperands>},
    {"convert_linear", convert<Saves::kNothing>},
    {"convert_real_views", convert_real_views},
    {"add_to_plain", add_to_plain},
    {"write_back", write_back<false>},
    {"add_back", write_back<true>},
    {"write_in_place", in_place<write_back<false>>},
    {"add_in_place", in_place<write_back<true>>},
    {"add_step", in_place<add_step>},
    {"move_planes", move_planes},
    {"index_planes", index_planes},
};

}  // namespace torch_polar::python
