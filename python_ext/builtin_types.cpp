// Patches types that are implemented in C, such as torch.device, which Python code cannot modify.
#include <pybind11/pybind11.h>

#include <map>
#include <utility>

#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

struct Constructor {
  newfunc original;
  py::object rewrite;
};

// The GIL guards it. It is never destroyed, as objects may be made after static destructors run.
std::map<PyTypeObject*, Constructor>& constructors() {
  static auto* const known = new std::map<PyTypeObject*, Constructor>;
  return *known;
}

PyObject* construct(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyTypeObject* base = type;
  while (!constructors().contains(base)) {
    base = base->tp_base;
  }
  const auto& [original, rewrite] = constructors().at(base);
  const auto rewritten =
      py::reinterpret_steal<py::object>(PyObject_Call(rewrite.ptr(), args, keywords));
  PyObject* new_args = nullptr;
  PyObject* new_keywords = nullptr;
  if (!rewritten || PyArg_ParseTuple(rewritten.ptr(), "O!O!", &PyTuple_Type, &new_args,
                                     &PyDict_Type, &new_keywords) == 0) {
    return nullptr;
  }
  return original(type, new_args, new_keywords);
}

// rewrite(*args, **keywords) returns the (args, keywords) to pass to the original constructor.
void rewrite_arguments(const py::type& python_type, py::object rewrite) {
  auto* type = reinterpret_cast<PyTypeObject*>(python_type.ptr());
  if (type->tp_new != construct) {
    constructors()[type] = {.original = std::exchange(type->tp_new, construct),
                            .rewrite = std::move(rewrite)};
  }
}

void set_attribute(const py::type& python_type, const char* name, const py::object& value) {
  auto* type = reinterpret_cast<PyTypeObject*>(python_type.ptr());
  const auto immutable = type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE;
  type->tp_flags ^= immutable;
  const int status = PyObject_SetAttrString(python_type.ptr(), name, value.ptr());
  type->tp_flags |= immutable;
  if (status != 0) {
    throw py::error_already_set();
  }
}

}  // namespace

void bind_builtin_types(py::module_& module) {
  module.def("rewrite_constructor_arguments", &rewrite_arguments);
  module.def("set_type_attribute", &set_attribute);
}

}  // namespace pinion::python
