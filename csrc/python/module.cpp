// The extension module. Importing it registers the native ops.
#include <Python.h>

#include "cpu/loops.h"

namespace torch_polar {
namespace {

PyObject* cpu_capability(PyObject*, PyObject*) {
  constexpr const char* kNames[] = {"DEFAULT", "AVX2", "AVX512"};
  return PyUnicode_FromString(kNames[static_cast<int>(cpu::capability())]);
}

PyMethodDef functions[] = {
    {"cpu_capability", cpu_capability, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace
}  // namespace torch_polar

PyMODINIT_FUNC PyInit__C() {
  return PyModule_Create(&torch_polar::module);
}
