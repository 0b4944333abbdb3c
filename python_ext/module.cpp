// torch_pinion._C: the bindings for everything that does not go through torch.ops.
#include <torch/csrc/Exceptions.h>

#include <cerrno>
#include <exception>
#include <functional>
#include <optional>

#include "backend/runtime/driver.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/errors.h"
#include "backend/torch/process_state.h"
#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

// Translates the exceptions of functions that are not wrapped in blocking().
void translate_errors(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) {
      std::rethrow_exception(thrown);
    }
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const DriverError& error) {
    py::set_error(error.status() == PINION_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError,
                  error.what());
  }
}

// Releases the GIL while waiting at a table's gate, as the thread that is forking needs it.
void wait_without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
    released.emplace();
  }
  wait();
}

}  // namespace

void run_blocking(c10::function_ref<void()> call) {
  announce_own_call();
  std::optional<SystemError> refused;
  torch::wrap_pybind_function_no_gil([&] {
    try {
      call();
    } catch (const FileError& error) {
      refused = error.cause;
    }
  })();
  if (refused) {
    errno = refused->number;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, refused->path.c_str());
    throw py::error_already_set();
  }
}

}  // namespace pinion::python

PYBIND11_MODULE(_C, module) {
  using namespace pinion::python;
  py::register_local_exception_translator(translate_errors);
  pinion::watch_forks();
  pinion::set_wait_wrapper(wait_without_gil);
  bind_tables(module);  // first, as the signatures of the others name its classes
  bind_arrow(module);
  bind_device(module);
  bind_embeddings(module);
  bind_graphs(module);
  bind_memory(module);
  bind_objects(module);
  bind_races(module);
  bind_serving(module);
  bind_stand_in(module);
}
