// Operators are modelled as a GPU would run them: queued on the current stream, with the host
// waiting only where CUDA's kernels make it.
#include "ops/device/observer.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/guard.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/routing.h"
#include "ops/device/indexed.h"
#include "ops/device/waits.h"

namespace pinion {
namespace {

using race_check::Call;
using race_check::Unobserved;
using When = Wait::When;

struct Operator {
  enum class Role : uint8_t {
    kNone,          // touches no data, or only through other operators
    kKernel,        // the operators that it calls are not observed
    kSparseKernel,  // kKernel for sparse tensors, and kNone for dense ones
    kCopy,
    kCollective,  // its kernel reports the accesses on the device
    kExport,      // the last operator that tolist() and numpy() call
  };
  Role role = Role::kNone;
  std::string_view name{};
  c10::FunctionSchema schema{"", "", {}, {}};
  std::vector<bool> written{};  // by argument
  WaitRule wait = nullptr;
  const Indexed* indexed = nullptr;
};
using Role = Operator::Role;

Role role_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::copy_" || name == "aten::resolve_neg") {
    return name == "aten::copy_" ? Role::kCopy : Role::kExport;
  }
  if (name.starts_with("c10d::")) {
    return Role::kCollective;
  }
  const bool has_sparse_kernel = (op.hasKernelForDispatchKey(c10::DispatchKey::SparseCPU) ||
                                  op.hasKernelForDispatchKey(c10::DispatchKey::SparseCsrCPU)) &&
                                 !is_sparse_bookkeeping(op.operator_name());
  const bool has_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
                          op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
                          (name.starts_with("pinion::") && name != "pinion::hash_copy");
  const bool is_view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  if (!(has_kernel || has_sparse_kernel) || is_view || op.hasTag(at::Tag::inplace_view) ||
      name.starts_with("aten::empty") || name == "aten::record_stream" ||
      name == "aten::is_set_to" || name == "aten::_copy_from" ||
      name == "aten::_has_compatible_shallow_copy_type") {
    return Role::kNone;
  }
  return has_kernel ? Role::kKernel : Role::kSparseKernel;
}

Operator classify(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const Role role = role_of(op);
  Operator result{.role = role,
                  .name = role == Role::kCopy     ? "a copy"
                          : role == Role::kExport ? "tolist()"
                          : schema.name() == "aten::_local_scalar_dense"
                              ? "item()"
                              : race_check::kept_for_ever(schema.name()),
                  .schema = schema,
                  .wait = wait_rule(op),
                  .indexed = indexed_by(schema)};
  // Batch norm's schemas do not say that it updates its statistics.
  const bool may_update =
      schema.argumentIndexWithName("momentum") && schema.name().find("_no_") == std::string::npos;
  for (const c10::Argument& argument : schema.arguments()) {
    const bool is_declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    result.written.push_back(argument.name().starts_with("running_")
                                 ? is_declared || may_update
                                 : is_written(schema, argument));
  }
  return result;
}

// The reference lasts as long as the thread.
const Operator& operator_of(const at::RecordFunction& function) {
  thread_local std::unordered_map<std::string, Operator> known;
  thread_local std::string key;
  key.assign(function.name()).append(".").append(function.overload_name());
  auto found = known.find(key);
  if (found == known.end()) {
    const auto name = function.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    found = known.emplace(key, op ? classify(*op) : Operator()).first;
  }
  return found->second;
}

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
struct Running : at::ObserverContext {
  Running(const Operator& observed, const Stream* first) : op(observed), stream(first) {}

  const Operator& op;
  const Stream* stream;  // of the first tensor on the device, if there is one
  Wait wait;
  std::optional<Call> call;  // while races are checked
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

void report_arguments(Call& call, const Operator& op, const Stream* stream,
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

Wait wait_of(const Operator& op, const NamedArguments& arguments) {
  const auto& inputs = arguments.values;
  if (op.role == Role::kCopy) {
    const at::Tensor& to = inputs[0].toTensor();
    const at::Tensor& from = inputs[1].toTensor();
    return to.is_cpu() || from.is_cpu() ? wait_of_copy(to, from, inputs[2].toBool()) : Wait();
  }
  for (size_t i = 0; i < std::min(inputs.size(), op.written.size()); ++i) {
    if (op.written[i] && inputs[i].isTensor() && inputs[i].toTensor().defined() &&
        inputs[i].toTensor().is_cpu()) {  // which counts as a blocking download
      return {.when = When::kLast};
    }
  }
  const Wait wait = op.wait != nullptr ? op.wait(arguments) : Wait();
  return wait.when == When::kNever || cuda_takes_another_path() ? Wait() : wait;
}

// tolist() reads the memory right after two operators. numpy(), which only makes a view, has a
// third before them.
void observe_export(const Operator& op, const at::RecordFunction& function) {
  thread_local int since_move = 0;
  since_move = op.name == "aten::to" ? 0 : std::min(since_move + 1, 3);
  if (op.role == Role::kExport && since_move > 2 && race_check::active()) {
    if (const at::Tensor& tensor = function.inputs()[0].toTensor();
        tensor.is_cpu() && compat::is_plain(tensor)) {
      Call(op.name).access(tensor, kHostStream, false);
    }
  }
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function) {
  if (Unobserved::depth > 0 || in_forked_child()) {
    return nullptr;
  }
  const Operator& op = operator_of(function);
  observe_export(op, function);
  if (op.role == Role::kNone || op.role == Role::kExport) {
    return nullptr;
  }
  const NamedArguments arguments{op.schema, function.inputs()};
  bool plain = true;  // wrappers and subclasses call the operator again on their inner tensors
  const Stream* stream = nullptr;
  for (const c10::IValue& input : arguments.values) {
    visit_tensors(input, [&](const at::Tensor& tensor) {
      plain &= compat::is_plain(tensor);
      stream = stream == nullptr && plain ? stream_of(tensor) : stream;
    });
  }
  // A sparse copy is skipped, as the dense copies of its parts are observed.
  const bool sparse = std::ranges::any_of(arguments.values, holds_sparse);
  if (!plain || op.role == (sparse ? Role::kCopy : Role::kSparseKernel)) {
    return nullptr;
  }
  auto running = std::make_unique<Running>(op, stream);
  const bool reports_itself = op.role == Role::kCollective && stream != nullptr;
  if (stream != nullptr && !reports_itself) {
    running->wait = wait_of(op, arguments);
  }
  if (race_check::active() && !reports_itself) {
    if (running->wait.when == When::kFirst) {
      race_check::stream_awaited(kHostStream, stream);
    }
    Call& call = running->call.emplace(op.name);
    op.role == Role::kCopy
        ? report_copy(call, arguments.values[0].toTensor(), arguments.values[1].toTensor())
        : report_arguments(call, op, stream, arguments);
  }
  just_filled = op.name == "aten::fill_" && !sparse
                    ? arguments.values[0].toTensor().storage().unsafeGetStorageImpl()
                    : nullptr;
  if (running->wait.when != When::kNever) {
    sync_check::defer(running->wait.cause.empty() ? op.name : running->wait.cause);
  }
  ++Unobserved::depth;
  return running;
}

void after(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  --Unobserved::depth;
  sync_check::defer({});
  auto& running = static_cast<Running&>(*context);
  if (!running.call || !race_check::active()) {
    return;
  }
  const Operator& op = running.op;
  // An indexed write returns its argument, of which it has written only the rows.
  const bool has_new_results =
      op.role != Role::kCopy && !(op.indexed != nullptr && op.name.ends_with('_'));
  for (size_t i = 0; has_new_results && i < function.outputs().size(); ++i) {
    visit_tensors(function.outputs()[i], [&](const at::Tensor& tensor) {
      if (is_pinion(tensor) && compat::is_plain(tensor)) {
        running.call->access(tensor, stream_of(tensor), true);
      }
    });
  }
  if (running.wait.when == When::kLast) {
    race_check::stream_awaited(kHostStream, running.stream);
  }
  running.call.reset();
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
  if ((users += count) == 0) {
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
