// What as_cuda() needs from C++.
#include "backend/torch/stand_in.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <memory>
#include <string>
#include <vector>

#include "backend/races/imports.h"
#include "backend/torch/compat.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/memory_history.h"
#include "ops/aten/on_cpu.h"
#include "ops/aten/routing.h"
#include "python_ext/bindings.h"
#include "python_ext/boxed.h"

namespace pinion::python {
namespace {

// The GIL guards them. They are kept for as long as operators may run.
py::handle on_stream_call;
py::handle reword;
bool is_listening = false;

// `apply(name, position, args, kwargs)` returns the results, or NotImplemented.
void use_rules(const Triggers& triggers, const py::function& apply) {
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

// It replaces PyErr_SetString().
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

// It replaces the constructor of c10::Device from a name.
void parse_device(c10::Device* place, const std::string& name) {
  const c10::Device parsed(name);
  std::construct_at(place, parsed.is_cuda() ? c10::Device(kDeviceType, parsed.index()) : parsed);
}

// PyTorch's Python functions all parse a device's name with that constructor. Wrapping each of them
// would change their identities, by which TorchScript and tensor subclasses know them.
void read_cuda_as_the_device() {
  races::redirect_import(reinterpret_cast<const void*>(&torch::translate_exception_to_python),
                         "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
                         reinterpret_cast<void*>(&parse_device));
}

// For torch.device and its like, which are written in C and so cannot be changed from Python.
void set_type_attribute(const py::type& python_type, const char* name, const py::object& value) {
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

void announce_own_call() {
  if (is_listening && compat::has_dispatch_mode()) {
    on_stream_call("pinion", py::none(), 0);
  }
}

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
      .def("read_cuda_as_the_device", &read_cuda_as_the_device)
      .def("set_type_attribute", &set_type_attribute)
      .def("reword_errors", &reword_errors, "function"_a)
      .def("run_as_kernel", blocking(&run_as_kernel), "name"_a, "tensors"_a, "writes"_a,
           "function"_a)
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
            is_listening = listener.has_value();
            stand_in::listen_to_streams(listener ? tell_of_stream : nullptr);
          },
          "listener"_a);
}

}  // namespace pinion::python
