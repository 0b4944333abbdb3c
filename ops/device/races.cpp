// Operators are modelled as a GPU would run them: queued on the current stream, with the host
// waiting only for results that it reads.
#include "ops/device/races.h"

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
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/routing.h"

namespace pinion {
namespace {

using race_check::Call;

struct Operator {
  enum class Role : uint8_t {
    kNone,          // touches no data, or only through other operators
    kKernel,        // the operators that it calls are not observed
    kSparseKernel,  // kKernel for sparse tensors, and kNone for dense ones
    kCopy,
    kExport,  // the last operator that tolist() and numpy() call before they read memory
  };
  Role role = Role::kNone;
  std::string name{};
  std::vector<bool> written{};  // by argument
  bool waits = false;           // its result or its shape must reach the host
};

Operator classify(const c10::OperatorHandle& op) {
  using Role = Operator::Role;
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::copy_") {
    return {.role = Role::kCopy, .name = "a copy"};
  }
  if (name == "aten::resolve_neg") {
    return {.role = Role::kExport, .name = "tolist() or numpy()"};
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
    return {};
  }
  Operator result{.role = has_kernel ? Role::kKernel : Role::kSparseKernel,
                  .name = name == "aten::_local_scalar_dense" ? "item()" : name,
                  .waits = op.hasTag(at::Tag::data_dependent_output) ||
                           op.hasTag(at::Tag::dynamic_output_shape)};
  for (const c10::Argument& argument : schema.arguments()) {
    // Running statistics are only read in eval mode, and then streams may share them.
    result.written.push_back(is_written(schema, argument) &&
                             !argument.name().starts_with("running"));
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

void observe_copy(Call& call, const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const auto stream_of = [](const at::Tensor& tensor) {
    return is_pinion(tensor) ? &current_stream(tensor.device()) : nullptr;
  };
  const Stream* source = stream_of(from);
  const Stream* target = stream_of(to);
  const Stream* stream = source != nullptr ? source : target;
  const bool between_devices = source != nullptr && target != nullptr && source != target;
  if (between_devices) {
    race_check::stream_awaited(source, *target);
  }
  call.access(from, stream, false);
  call.access(to, stream, true);
  if (between_devices) {
    race_check::stream_awaited(target, *source);
  }
  const bool pageable_download = target == nullptr && !is_pinned_address(to.storage().data());
  if ((source == nullptr) != (target == nullptr) && (!non_blocking || pageable_download)) {
    race_check::stream_awaited(nullptr, *stream);
  }
}

thread_local bool in_kernel = false;

struct Running : at::ObserverContext {
  explicit Running(const Operator& op) : call(op.name.c_str()) {}

  Call call;
  const Stream* stream = nullptr;
  bool waits = false;
};

void observe_arguments(Running& running, const Operator& op,
                       c10::ArrayRef<const c10::IValue> inputs) {
  bool has_mask = false;
  for (const c10::IValue& input : inputs) {
    visit_tensors(input, [&](const at::Tensor& tensor) {
      has_mask |= input.isList() && tensor.scalar_type() == at::kBool;
      if (is_pinion(tensor) && running.stream == nullptr) {
        running.stream = &current_stream(tensor.device());
      }
    });
  }
  running.waits = op.waits && (has_mask || op.name != "aten::index");
  for (size_t i = 0; i < std::min(inputs.size(), op.written.size()); ++i) {
    visit_tensors(inputs[i], [&](const at::Tensor& tensor) {
      // A CPU input counts as a read by the host, and a CPU output as a blocking download.
      const bool written = op.written[i];
      running.waits |= tensor.is_cpu() && written;
      running.call.access(tensor, tensor.is_cpu() && !written ? nullptr : running.stream, written);
    });
  }
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function) {
  if (in_kernel || !race_check::active()) {
    return nullptr;
  }
  const Operator& op = operator_of(function);
  if (op.role == Operator::Role::kNone) {
    return nullptr;
  }
  const auto inputs = function.inputs();
  bool plain = true;  // wrappers and subclasses call the operator again on their inner tensors
  for (const c10::IValue& input : inputs) {
    visit_tensors(input, [&](const at::Tensor& tensor) { plain &= compat::is_plain(tensor); });
  }
  // A sparse copy is skipped, as the dense copies of its parts are observed.
  const bool sparse = std::ranges::any_of(inputs, holds_sparse);
  const bool direct =
      sparse ? op.role == Operator::Role::kKernel || op.role == Operator::Role::kSparseKernel
             : op.role != Operator::Role::kSparseKernel;
  if (!plain || !direct) {
    return nullptr;
  }
  auto running = std::make_unique<Running>(op);
  if (op.role == Operator::Role::kExport) {
    if (inputs[0].toTensor().is_cpu()) {
      running->call.access(inputs[0].toTensor(), nullptr, false);
    }
    return nullptr;
  }
  if (op.role == Operator::Role::kCopy) {
    observe_copy(running->call, inputs[0].toTensor(), inputs[1].toTensor(), inputs[2].toBool());
  } else {
    observe_arguments(*running, op, inputs);
  }
  in_kernel = true;
  return running;
}

void after(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  in_kernel = false;
  auto& running = *static_cast<Running*>(context);
  if (!race_check::active() || operator_of(function).role == Operator::Role::kCopy) {
    return;
  }
  for (const c10::IValue& output : function.outputs()) {
    visit_tensors(output, [&](const at::Tensor& tensor) {
      if (is_pinion(tensor) && compat::is_plain(tensor)) {
        running.call.access(tensor, &current_stream(tensor.device()), true);
      }
    });
  }
  if (running.waits && running.stream != nullptr) {
    race_check::stream_awaited(nullptr, *running.stream);
  }
}

std::mutex checks_mutex;  // guards the next two
int checks = 0;
at::CallbackHandle callback = 0;

}  // namespace

RaceCheck::RaceCheck(race_check::Locate locate) : started_(race_check::start(locate)) {
  const std::scoped_lock lock(checks_mutex);
  if (checks++ == 0) {
    callback = at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                                         .needsInputs(true)
                                         .needsOutputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
  }
}

RaceCheck::~RaceCheck() {
  finish();
}

std::vector<std::string> RaceCheck::finish() {
  if (std::exchange(finished_, true)) {
    return {};
  }
  {
    const std::scoped_lock lock(checks_mutex);
    if (--checks == 0) {
      at::removeCallback(callback);
    }
  }
  return race_check::stop(started_);
}

}  // namespace pinion
