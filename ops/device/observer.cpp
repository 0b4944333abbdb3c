// Operators are modelled as a GPU would run them: queued on the current stream, with the host
// waiting only where CUDA's kernels make it.
#include "ops/device/observer.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/guard.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/device/observed_operator.h"

namespace pinion {
namespace {

using race_check::Call;
using race_check::Unobserved;
using When = Wait::When;

bool is_plain_sparse(const c10::IValue& value) {
  return value.isTensor() && compat::is_sparse(value.toTensor()) &&
         !compat::is_wrapper(value.toTensor());
}

bool holds_sparse(const c10::IValue& value) {
  return is_plain_sparse(value) ||
         (is_tensor_list(value) && std::ranges::any_of(value.toListRef(), is_plain_sparse));
}

// For a sparse tensor, visits its indices and values instead.
template <class Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (is_plain_sparse(value)) {
    std::ranges::for_each(compat::sparse_parts(value.toTensor()), visit);
  } else if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (is_tensor_list(value)) {
    for (const c10::IValue& element : value.toListRef()) {
      visit_tensors(element, visit);
    }
  }
}

const Stream* stream_of(const at::Tensor& tensor) {
  return is_pinion(tensor) ? &current_stream(tensor.device()) : nullptr;
}

// One call of a kernel.
struct Running {
  const ObservedOperator& op;
  const Stream* stream;  // of the first tensor on the device, if there is one
  Wait wait{};
  std::optional<Call> call{};  // while races are checked
  int exceptions = std::uncaught_exceptions();
  // Autograd may run the program's hooks for saved tensors, just before and after the kernel.
  bool has_hooks = false;
};

// What this thread is in the middle of.
struct Inside {
  int kernels = 0;
  bool has_hooks = false;
  Call* writer = nullptr;
  std::exception_ptr refusal{};
};

thread_local bool in_kernel_with_hooks = false;

Inside exchange(const Inside& next) {
  return {.kernels = std::exchange(Unobserved::depth, next.kernels),
          .has_hooks = std::exchange(in_kernel_with_hooks, next.has_hooks),
          .writer = std::exchange(race_check::writer_of_new_memory, next.writer),
          .refusal = sync_check::exchange_refusal(next.refusal)};
}

// Puts the thread back where it was, also if the observer throws.
class Context : public at::ObserverContext {
 public:
  explicit Context(Inside outer) : outer_(std::move(outer)) {}
  ~Context() override { leave(); }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  void leave() {
    if (!std::exchange(has_left_, true)) {
      exchange(outer_);
      running.reset();
    }
  }

  std::optional<Running> running;  // missing for a hook's operator that is not a kernel

 private:
  Inside outer_;
  bool has_left_ = false;
};

void report_copy(Call& call, const at::Tensor& to, const at::Tensor& from) {
  const Stream* source = stream_of(from);
  const Stream* target = stream_of(to);
  const Stream* stream = source != nullptr ? source : target;
  const bool between_devices = source != nullptr && target != nullptr && source != target;
  if (between_devices) {
    race_check::stream_awaited(source, target);
  }
  call.access(from, stream, false);
  call.access(to, stream, true);
  if (between_devices) {
    race_check::stream_awaited(target, source);
  }
}

void report_arguments(Call& call, const ObservedOperator& op, const Stream* stream,
                      const NamedArguments& arguments) {
  const auto& declared = op.schema.arguments();
  for (size_t i = 0; i < std::min(arguments.values.size(), declared.size()); ++i) {
    // In eval mode, streams may share the running statistics.
    const bool written =
        op.written[i] && !(declared[i].name().starts_with("running_") &&
                           arguments["training"].isBool() && !arguments.is_true("training"));
    const bool is_indexed = op.indexed != nullptr && declared[i].name() == op.indexed->argument &&
                            arguments.values[i].isTensor();
    visit_tensors(arguments.values[i], [&](const at::Tensor& tensor) {
      Rows rows;
      if (is_indexed && (is_pinion(tensor) || is_pinned_address(tensor.storage().data()))) {
        rows = rows_of(*op.indexed, arguments, arguments.values[i].toTensor());
      }
      if (!rows.none) {  // a CPU input counts as a read by the host
        call.access(tensor, tensor.is_cpu() && !written ? nullptr : stream, written,
                    std::move(rows.footprint));
      }
    });
  }
}

Wait wait_of(const ObservedOperator& op, const NamedArguments& arguments) {
  const auto& inputs = arguments.values;
  if (op.role == OperatorRole::kCopy) {
    const at::Tensor& to = inputs[0].toTensor();
    const at::Tensor& from = inputs[1].toTensor();
    return to.is_cpu() || from.is_cpu() ? wait_of_copy(to, from, inputs[2].toBool()) : Wait();
  }
  for (size_t i = 0; i < std::min(inputs.size(), op.written.size()); ++i) {
    const at::Tensor out = op.written[i] ? tensor_in(inputs[i]) : at::Tensor();
    if (out.defined() && out.is_cpu()) {  // which counts as a blocking download
      return {.when = When::kLast};
    }
  }
  const Wait wait = op.wait != nullptr ? op.wait(arguments) : Wait();
  return wait.when == When::kNever || cuda_takes_another_path() ? Wait() : wait;
}

// tolist() reads the memory right after two operators. numpy(), which only makes a view, has a
// third before them.
void observe_export(const ObservedOperator& op, const at::RecordFunction& function) {
  thread_local int since_move = 0;
  since_move = op.name == "aten::to" ? 0 : std::min(since_move + 1, 3);
  if (op.role == OperatorRole::kExport && since_move > 2 && race_check::active()) {
    if (const at::Tensor& tensor = function.inputs()[0].toTensor();
        tensor.is_cpu() && compat::is_plain(tensor)) {
      Call(op.name).access(tensor, kHostStream, false);
    }
  }
}

// Nothing unless the call is a kernel's.
std::optional<Running> kernel_of(const at::RecordFunction& function) {
  const ObservedOperator& op = operator_of(function);
  observe_export(op, function);
  if (op.role == OperatorRole::kNone || op.role == OperatorRole::kExport) {
    return std::nullopt;
  }
  // Modes, wrappers and subclasses call the operator again, on the inner tensors.
  bool plain = !compat::has_dispatch_mode();
  bool has_gradient = false;
  const Stream* stream = nullptr;
  for (const c10::IValue& input : function.inputs()) {
    visit_tensors(input, [&](const at::Tensor& tensor) {
      plain &= compat::is_plain(tensor);
      has_gradient |= tensor.requires_grad();
      stream = stream == nullptr && plain ? stream_of(tensor) : stream;
    });
  }
  // A sparse copy is skipped, as the dense copies of its parts are observed.
  const bool sparse = std::ranges::any_of(function.inputs(), holds_sparse);
  if (!plain || op.role == (sparse ? OperatorRole::kCopy : OperatorRole::kSparseKernel)) {
    return std::nullopt;
  }
  return Running{
      .op = op, .stream = stream, .has_hooks = has_gradient && compat::may_pack_saved_tensors()};
}

// Returns what the check of hidden waits has thrown. Then nothing is reported of the call.
std::exception_ptr report_start(Running& running, const NamedArguments& arguments) {
  const ObservedOperator& op = running.op;
  const Stream* stream = running.stream;
  if (op.role == OperatorRole::kCollective && stream != nullptr) {
    return nullptr;
  }
  running.wait = stream != nullptr ? wait_of(op, arguments) : Wait();
  const bool fills = op.name == "aten::fill_" && !holds_sparse(arguments.values[0]);
  just_filled = fills ? arguments.values[0].toTensor().storage().unsafeGetStorageImpl() : nullptr;
  try {
    if (running.wait.when != When::kNever) {
      sync_check::tell(running.wait.cause.empty() ? op.name : running.wait.cause);
    }
  } catch (...) {
    return std::current_exception();
  }
  if (race_check::active()) {
    if (running.wait.when == When::kFirst) {
      race_check::stream_awaited(kHostStream, stream);
    }
    Call& call = running.call.emplace(op.name);
    op.role == OperatorRole::kCopy
        ? report_copy(call, arguments.values[0].toTensor(), arguments.values[1].toTensor())
        : report_arguments(call, op, stream, arguments);
  }
  return nullptr;
}

void report_end(Running& running, Call& call, const at::RecordFunction& function) {
  const ObservedOperator& op = running.op;
  // An indexed write returns its argument, of which it has written only the rows.
  const bool has_new_results = op.role != OperatorRole::kCopy && !running.has_hooks &&
                               !(op.indexed != nullptr && op.name.ends_with('_'));
  for (size_t i = 0; has_new_results && i < function.outputs().size(); ++i) {
    visit_tensors(function.outputs()[i], [&](const at::Tensor& tensor) {
      if (is_pinion(tensor) && compat::is_plain(tensor)) {
        call.access(tensor, stream_of(tensor), true);
      }
    });
  }
  if (running.wait.when == When::kLast) {
    race_check::stream_awaited(kHostStream, running.stream);
  }
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function) {
  const bool in_hook = in_kernel_with_hooks && compat::is_above_autograd();
  if ((Unobserved::depth > 0 && !in_hook) || in_forked_child()) {
    return nullptr;
  }
  std::optional<Running> kernel = kernel_of(function);
  if (!kernel) {
    return in_hook ? std::make_unique<Context>(exchange({})) : nullptr;
  }
  auto context = std::make_unique<Context>(exchange({.kernels = 1}));
  Running& running = context->running.emplace(std::move(*kernel));
  const std::exception_ptr refusal = report_start(running, {running.op.schema, function.inputs()});
  // A hook gets the results before this observer does, so they count as written when allocated.
  exchange({.kernels = 1,
            .has_hooks = running.has_hooks,
            .writer = running.has_hooks && running.call ? &*running.call : nullptr,
            .refusal = refusal});
  return context;
}

void after(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  auto& own = static_cast<Context&>(*context);
  if (own.running && own.running->call && race_check::active() &&
      own.running->exceptions == std::uncaught_exceptions()) {
    report_end(*own.running, *own.running->call, function);
  }
  own.leave();
}

// Adds a user of the observer, or with -1 removes one.
void add_users(int count) {
  static std::mutex mutex;  // guards the next two
  static int users = 0;
  static at::CallbackHandle callback = 0;
  const std::scoped_lock lock(mutex);
  if (users == 0) {
    callback = at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                                         .needsInputs(true)
                                         .needsOutputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
  }
  users += count;
  if (users == 0) {
    at::removeCallback(callback);
  }
}

}  // namespace

RaceCheck::RaceCheck() : progress_(race_check::start()) {
  add_users(1);
}

RaceCheck::~RaceCheck() {
  stop();
}

std::vector<std::string> RaceCheck::take(bool is_end) {
  return stopped_ ? std::vector<std::string>() : race_check::take(progress_, is_end);
}

void RaceCheck::stop() {
  if (!std::exchange(stopped_, true)) {
    add_users(-1);
    race_check::stop();
  }
}

void listen_for_waits(sync_check::Listener listener) {
  if (listener != nullptr) {
    runtime();
  }
  if ((sync_check::listener.exchange(listener) == nullptr) != (listener == nullptr)) {
    add_users(listener != nullptr ? 1 : -1);
  }
}

}  // namespace pinion
