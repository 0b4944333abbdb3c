// The race checker, which reports each access by its Python file and line.
#include "ops/device/races.h"

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

// Folders that locate() skips. The GIL guards it. Never destroyed, as threads may outlive main().
std::vector<std::string>& libraries() {
  static auto* const folders = new std::vector<std::string>;
  return *folders;
}

// The file and line of the innermost frame outside libraries(), or else of the innermost frame.
std::string locate() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) {
    return "a thread outside Python";
  }
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_error;  // tensors are freed while exceptions unwind
  const auto steal = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  std::string site;
  for (py::object held = steal(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object code = steal(PyFrame_GetCode(frame));
    const char* path = PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    const std::string_view file = path != nullptr ? path : "?";
    const bool own = std::ranges::none_of(
        libraries(), [&](const std::string& folder) { return file.starts_with(folder); });
    if (own || site.empty()) {
      site = std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(frame));
    }
    held = own ? py::object() : steal(PyFrame_GetBack(frame));
  }
  return site.empty() ? "autograd's thread" : site;
}

}  // namespace

void bind_races(py::module_& module) {
  py::class_<RaceCheck>(module, "RaceCheck")
      .def(py::init([](const std::vector<std::string>& folders) {
             libraries() = folders;
             return std::make_unique<RaceCheck>(locate);
           }),
           "library_folders"_a)
      .def("finish", &RaceCheck::finish);
}

}  // namespace pinion::python
