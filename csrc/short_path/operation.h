// The pointwise operations, copied from Python's at import: see Note [One statement of an op]
// in torch_polar/dispatch/operations.py.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <pybind11/stl.h>

#include "short_path/value.h"

namespace torch_polar::python {

namespace py = pybind11;

// The primitive for operands of certain kinds.
struct Kernel {
  Op op;
  bool swaps;        // Whether it takes the two operands the other way round.
  bool is_backward;  // If so, its result has the precision of the gradient, and at least single.

  Value operator()(Operands x, const Outputs& into = {}) const {
    const at::ScalarType dtype =
        is_backward ? c10::promoteTypes(part_type(*x[0]), at::kFloat) : result_type(x);
    return without_gil_if_large(*x.front(), *x.back(), [&] {
      return swaps ? run(op, dtype, into, {x[1], x[0]}) : run(op, dtype, into, x);
    });
  }
};

class Kernels {
  // The key has a digit for each operand: its kind in operations.py, plus 1. Those kinds are the
  // three of Value::Kind, then a real number (kReal + 3) and a complex one (kPlain + 3).
  ska::flat_hash_map<int, Kernel> by_kinds_;

 public:
  // `operation` is a Python Operation, or None.
  explicit Kernels(py::handle operation) {
    if (operation.is_none()) return;
    for (const auto [kinds, choice] : py::dict(operation.attr("kernels"))) {
      const auto [primitive, swaps] = choice.cast<std::pair<py::object, bool>>();
      const std::string name = py::str(primitive.attr("name"));
      int key = 0, op = 0;
      for (const py::handle kind : kinds) key = 10 * key + kind.cast<int>() + 1;
      while (op < std::ssize(kSignatures) && name != kSignatures[op].name) ++op;
      TORCH_CHECK(op < std::ssize(kSignatures), name, " is not in csrc/math/table.h");
      by_kinds_[key] = {static_cast<Op>(op), swaps, operation.attr("is_backward").cast<bool>()};
    }
  }

  const Kernel* find(Operands operands) const {
    int key = 0;
    for (const Value* x : operands) key = 10 * key + x->kind + 3 * x->is_number() + 1;
    const auto found = by_kinds_.find(key);
    return found == by_kinds_.end() ? nullptr : &found->second;
  }
};

// A part of a derivative's formula: see torch_polar/dispatch/terms.py.
struct Term {
  py::object original, function;
  std::string name;
  Kernels kernels;
  std::vector<int> operands = {};  // Indices in Operation::terms.
  unsigned reads = 0;              // A bit for each Symbol that it depends on.

  // What `function` gives. The common cases skip Python, which would add a microsecond to each.
  Value operator()(Operands x) const {
    const std::string_view op = name;
    if (op == "conj") {  // The next kernel conjugates as it reads.
      return {x[0]->kind, x[0]->first, x[0]->second, x[0]->kind != Value::kReal && !x[0]->conj};
    }
    if (std::ranges::none_of(x, &Value::is_polar)) {
      if (op == "cart") return *x[0];
      if (op == "neg" || op == "mul" || op == "div") {
        return without_gil_if_large(*x.front(), *x.back(), [&] {
          const at::Tensor a = tensor_of(*x[0]);
          return plain_value(op == "neg"   ? -a
                             : op == "mul" ? a * tensor_of(*x[1])
                                           : a / tensor_of(*x[1]));
        });
      }
    }
    if (const Kernel* kernel = kernels.find(x)) return (*kernel)(x);
    py::tuple arguments(x.size());
    for (size_t k = 0; k < x.size(); ++k)
      PyTuple_SET_ITEM(arguments.ptr(), k, object_of(*x[k]).release());
    return value_of(checked(PyObject_CallObject(function.ptr(), arguments.ptr())).get()).value();
  }
};

// Every operation's terms begin with these.
enum Symbol { kGrad, kFirst, kSecond, kResult, kSymbols };

struct Operation {
  std::string name;
  Kernels kernels;
  py::object backward;
  bool is_method;  // Whether torch.Tensor has a method of this name.
  std::vector<Term> terms;
  std::vector<int> gradients, saved;  // Indices in `terms`.

  // The arguments are a Python Operation, OPERATIONS and SYMBOLS.
  Operation(py::handle given, py::handle all, py::handle symbols)
      : name(py::str(given.attr("name"))),
        kernels(given),
        backward(given.attr("backward")),
        is_method(py::hasattr(THPVariableClass, name.c_str())) {
    for (const py::handle symbol : symbols) {
      const int index = index_of(symbol, all);
      terms[index].reads = 1 << index;
    }
    for (const py::handle x : given.attr("gradients")) gradients.push_back(index_of(x, all));
    for (const py::handle x : given.attr("saved")) saved.push_back(index_of(x, all));
  }

  // The values of the terms that are known so far in a backward pass.
  using Known = c10::SmallVector<std::optional<Value>, 12>;

  const Value& evaluate(int index, Known& known) const {
    if (!known[index]) {
      c10::SmallVector<const Value*, 3> x;
      for (const int operand : terms[index].operands) x.push_back(&evaluate(operand, known));
      known[index] = terms[index](x);
    }
    return *known[index];
  }

 private:
  // Adds a Python Term to `terms`, after its operands, unless it is there already.
  int index_of(py::handle given, py::handle all) {
    for (size_t k = 0; k < terms.size(); ++k) {
      if (terms[k].original.is(given)) return k;
    }
    Term term{py::reinterpret_borrow<py::object>(given), given.attr("function"),
              py::str(given.attr("name")), Kernels(all.attr("get")(given.attr("name")))};
    for (const py::handle operand : given.attr("operands")) {
      term.operands.push_back(index_of(operand, all));
      term.reads |= terms[term.operands.back()].reads;
    }
    terms.push_back(std::move(term));
    return terms.size() - 1;
  }
};

// By name. Autograd nodes point into it, and may outlive the interpreter, so it is never destroyed.
inline auto& operations = *new std::map<std::string, Operation>;

}  // namespace torch_polar::python
