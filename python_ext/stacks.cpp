#include "python_ext/stacks.h"

#include <Python.h>
#include <c10/util/SmallVector.h>
#include <frameobject.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/torch/compat_autograd.h"
#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

constexpr size_t kMostStacks = 8192;

struct Frame {
  py::object code;
  intptr_t instruction;

  [[nodiscard]] PyCodeObject* get() const { return reinterpret_cast<PyCodeObject*>(code.ptr()); }
  [[nodiscard]] std::string_view file() const { return text_of(get()->co_filename); }
  [[nodiscard]] std::string_view function() const { return text_of(get()->co_name); }
  [[nodiscard]] std::string line() const {
    return std::string(file()) + ":" +
           std::to_string(PyCode_Addr2Line(get(), static_cast<int>(instruction)));
  }

  static std::string_view text_of(PyObject* name) {
    const char* text = PyUnicode_AsUTF8(name);
    return text != nullptr ? text : "?";
  }
};
using Frames = c10::SmallVector<Frame, 48>;  // innermost first

// The GIL guards it. Never destroyed, as threads may outlive main().
struct Known {
  std::string own;
  std::string torch;
  std::string standard;
  py::object calls_hooks;  // the code by which pytest calls a test, beyond which nothing matters
  std::string key;         // only to spare an allocation
  // By the bytes of the frames, which are kept so that no other code gets their addresses.
  std::unordered_map<std::string, std::pair<races::Site, std::vector<Frame>>> stacks;
};

Known& known() {
  static auto* const instance = new Known;
  return *instance;
}

// Takes the GIL. A collection of garbage could run any code, and an exception may be unwinding.
class Quiet {
 public:
  ~Quiet() { collects_ ? void(PyGC_Enable()) : void(); }

 private:
  py::gil_scoped_acquire gil_;
  py::error_scope keep_error_;
  bool collects_ = PyGC_Disable() != 0;
};

bool is_python_thread() {
  return Py_IsInitialized() != 0 && PyGILState_GetThisThreadState() != nullptr;
}

py::object steal(void* object) {
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

Frame frame_at(py::handle object) {
  auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
#if PY_VERSION_HEX < 0x030B0000
  const int instruction = frame->f_lasti * static_cast<int>(sizeof(_Py_CODEUNIT));
#else
  const int instruction = PyFrame_GetLasti(frame);
#endif
  return {steal(PyFrame_GetCode(frame)), instruction};
}

py::object caller_of(py::handle frame) {
  return steal(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr())));
}

void add_frames(Frames& frames, py::object frame) {
  for (; frame; frame = caller_of(frame)) {
    if (frames.emplace_back(frame_at(frame)).code.is(known().calls_hooks)) {
      return;
    }
  }
}

bool starts_backward(const Frame& frame) {
  return frame.function() == "_engine_run_backward";
}

// Autograd's own threads work for the thread that has called backward(), if only one has.
void add_caller_of_backward(Frames& frames) {
  const py::object all = steal(PyObject_CallNoArgs(PySys_GetObject("_current_frames")));
  std::vector<py::handle> callers;
  for (const auto& [thread, frame] : all ? py::dict(all) : py::dict()) {
    starts_backward(frame_at(frame)) ? callers.push_back(frame) : void();
  }
  if (callers.size() == 1) {
    add_frames(frames, py::reinterpret_borrow<py::object>(callers[0]));
  }
}

bool is_in(const Frame& frame, std::string_view part) {
  return frame.file().find(part) != std::string_view::npos;
}

bool is_pytests(const Frame& frame) {
  return is_in(frame, "/_pytest/") || is_in(frame, "/pluggy/");
}

// Whether pytest is printing a value, or the compiler is tracing. Importing a test module passes
// through the assertions' folder too.
bool is_tools(const Frame& frame) {
  return is_in(frame, "/_pytest/_io/") || is_in(frame, "/_pytest/_code/") ||
         (is_in(frame, "/_pytest/assertion/") && frame.function() != "exec_module") ||
         is_in(frame, "/torch/_dynamo/convert_frame.py") || frame.function() == "compile_fx_inner";
}

// What only starts the program or passes calls on.
bool is_plumbing(const Frame& frame) {
  return frame.file().starts_with("<frozen") || frame.file().starts_with("<eval_with_key") ||
         is_in(frame, "/torchinductor_") || frame.file().ends_with("/contextlib.py") ||
         frame.file().ends_with("/_contextlib.py") ||
         (frame.file().starts_with(known().torch) && frame.function().ends_with("_call_impl")) ||
         frame.file().starts_with(known().own);
}

bool is_programs(const Frame& frame) {
  const bool is_standard =
      frame.file().starts_with(known().standard) && !is_in(frame, "-packages/");
  return !is_plumbing(frame) && !is_standard && !frame.file().starts_with(known().torch);
}

races::Site describe(const Frames& frames, const std::string& node) {
  const auto own = std::ranges::find_if(frames, is_programs);
  races::Place place{.line = own != frames.end() ? own->line()
                             : frames.empty()    ? "a thread without Python code"
                                                 : frames[0].line(),
                     .is_tools = std::ranges::any_of(frames, is_tools)};
  const auto outermost = std::find_if(own, frames.end(), is_pytests);
  for (auto frame = std::reverse_iterator(outermost); frame != frames.rend(); ++frame) {
    if (!is_plumbing(*frame)) {
      place.stack.append("\n      ").append(frame->line()).append(" in ").append(frame->function());
    }
  }
  if (!node.empty()) {
    place.stack += "\n      autograd's " + node;
  }
  return std::make_shared<const races::Place>(std::move(place));
}

}  // namespace

void set_folders(std::string own, std::string torch, std::string standard) {
  known().own = std::move(own);
  known().torch = std::move(torch);
  known().standard = std::move(standard);
}

races::Site current_stack() {
  if (!is_python_thread()) {
    return std::make_shared<const races::Place>("a thread outside Python");
  }
  const std::string node = compat::backward_node();
  const Quiet quiet;
  Frames frames;
  add_frames(frames, steal(PyThreadState_GetFrame(PyThreadState_Get())));
  if (compat::in_backward() && std::ranges::none_of(frames, starts_backward)) {
    add_caller_of_backward(frames);
  }
  std::string& key = known().key;
  key.assign(reinterpret_cast<const char*>(frames.data()), frames.size() * sizeof(Frame));
  auto& stacks = known().stacks;
  if (const auto found = stacks.find(key += node); found != stacks.end()) {
    return found->second.first;
  }
  for (const Frame& frame : frames) {
    if (is_in(frame, "/pluggy/") && frame.function() == "_multicall") {
      known().calls_hooks = frame.code;
    }
  }
  races::Site site = describe(frames, node);
  stacks.try_emplace(key, site, std::vector(frames.begin(), frames.end()));
  if (stacks.size() > kMostStacks) {
    (void)std::exchange(stacks, {});
  }
  return site;
}

std::string current_caller() {
  if (!is_python_thread()) {
    return {};
  }
  const Quiet quiet;
  py::object frame = steal(PyThreadState_GetFrame(PyThreadState_Get()));
  while (frame && is_plumbing(frame_at(frame))) {
    frame = caller_of(frame);
  }
  return frame ? frame_at(frame).line() : std::string();
}

}  // namespace pinion::python
