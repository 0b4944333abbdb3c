// What as_cuda() needs from C++.
#include "backend/torch/stand_in.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <map>
#include <string>
#include <vector>

#include "backend/races/imports.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/memory_history.h"
#include "ops/aten/cuda_rules.h"
#include "ops/aten/on_cpu.h"
#include "python_ext/bindings.h"
#include "python_ext/boxed.h"

namespace pinion::python {
namespace {

// The GIL guards them. They are kept for as long as operators may run.
py::handle on_stream_call;
py::handle reword;

// `apply(name, position, args, kwargs)` returns the results, or NotImplemented.
void use_rules(const std::map<std::string, std::vector<Trigger>>& triggers,
               const py::function& apply) {
  stand_in_for_cuda(triggers, [kept = apply.inc_ref()](const c10::OperatorHandle& op,
                                                       size_t position, torch::jit::Stack& stack) {
    if (Py_IsInitialized() == 0) {
      return false;
    }
    const py::gil_scoped_acquire gil;
    const c10::FunctionSchema& schema = op.schema();
    const auto [args, kwargs] = to_python(schema, std::span(stack).last(schema.arguments().size()));
    const py::object result = kept(c10::toString(op.operator_name()), position, args, kwargs);
    if (result.is(py::handle(Py_NotImplemented))) {
      return false;
    }
    torch::jit::drop(stack, schema.arguments().size());
    for (size_t i = 0; i < schema.returns().size(); ++i) {
      stack.push_back(torch::jit::toIValue(
          schema.returns().size() == 1 ? result : py::object(result[py::int_(i)]),
          schema.returns()[i].real_type()));
    }
    return true;
  });
}

void tell_of_stream(std::string_view call, std::optional<c10::Stream> stream, const void* event) {
  const py::gil_scoped_acquire gil;
  on_stream_call(call, stream, reinterpret_cast<uintptr_t>(event));
}

// The interpreter's own function may not be called by name here, as that name is redirected.
void raise_reworded(PyObject* type, const char* message) {
  PyErr_Clear();
  const auto text = py::reinterpret_steal<py::object>(PyUnicode_FromString(message));
  const auto reworded = py::reinterpret_steal<py::object>(
      text ? PyObject_CallOneArg(reword.ptr(), text.ptr()) : nullptr);
  if (text) {
    PyErr_SetObject(type, reworded ? reworded.ptr() : text.ptr());
  }
}

// LibTorch writes the device's name into its messages, and has no hook on their way to Python.
void reword_errors(const py::function& function) {
  reword = function.inc_ref();
  for (const void* inside : {reinterpret_cast<const void*>(&torch::translate_exception_to_python),
                             reinterpret_cast<const void*>(&raise_reworded)}) {
    races::redirect_import(inside, "PyErr_SetString", reinterpret_cast<void*>(&raise_reworded));
  }
}

}  // namespace

void bind_stand_in(py::module_& module) {
  using memory_history::Entry;
  bind_argument(module, "Trigger", field("dtypes", &Trigger::dtypes),
                field("deterministic", &Trigger::deterministic),
                field("cpu_scalar", &Trigger::cpu_scalar));
  bind_result(module, "MemoryEntry", field("kind", &Entry::kind), field("address", &Entry::address),
              field("size", &Entry::size), field("requested", &Entry::requested),
              field("stream", &Entry::stream), field("time_us", &Entry::time_us),
              field("stack", &Entry::stack));
  module.def("stand_in_for_cuda", &use_rules, "triggers"_a, "apply"_a)
      .def("reword_errors", &reword_errors, "function"_a)
      .def("run_as_kernel", blocking(&run_as_kernel), "name"_a, "tensors"_a, "function"_a)
      .def("record_memory_history", &memory_history::configure, "is_on"_a, "stacks"_a,
           "most_events"_a, "clear"_a)
      .def("memory_events", &memory_history::events, "device"_a)
      .def("memory_layout", &memory_history::layout, "device"_a)
      .def("set_memory_limit", blocking(&set_memory_limit), "device"_a, "bytes"_a)
      .def(
          "listen_to_streams",
          [](const std::optional<py::function>& listener) {
            if (listener && !listener->is(on_stream_call)) {
              on_stream_call = listener->inc_ref();
            }
            stand_in::listen_to_streams(listener ? tell_of_stream : nullptr);
          },
          "listener"_a);
}

}  // namespace pinion::python
