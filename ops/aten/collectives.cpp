// torch.distributed on device tensors: the group's CPU backend gets aliases or staged copies.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>
#include <span>
#include <utility>

#include "backend/torch/guard.h"
#include "ops/aten/collective_call.h"
#include "ops/aten/kernels.h"
#include "ops/aten/nccl.h"

namespace pinion {
namespace {

class DeviceWork final : public c10d::Work {
 public:
  explicit DeviceWork(std::shared_ptr<CollectiveCall> call)
      : Work(-1, call->work().retrieveOpType()), call_(std::move(call)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = call_->wait(timeout);
    Work::synchronize();
    return done;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool isCompleted() override { return call_->is_completed(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return call_->future(); }
  std::vector<at::Tensor> result() override { return call_->result(); }

  [[nodiscard]] bool isSuccess() const override { return !inner().exception(); }
  [[nodiscard]] std::exception_ptr exception() const override { return inner().exception(); }
  [[nodiscard]] int sourceRank() const override { return inner().sourceRank(); }
  [[nodiscard]] uint64_t getSequencenumber() const override { return inner().getSequencenumber(); }
  void abort() override { inner().abort(); }

 private:
  [[nodiscard]] c10d::Work& inner() const { return call_->work(); }

  std::shared_ptr<CollectiveCall> call_;
};

// Gloo would take a tensor's first elements in memory, whatever its strides are.
void make_contiguous(CollectiveCall& call, const c10::FunctionSchema& schema,
                     std::span<c10::IValue> arguments) {
  std::vector<at::Tensor> outputs = tensors_in(arguments[0]);
  CollectiveCall::Copies copies;
  for (size_t i = 0; i < arguments.size(); ++i) {
    replace_tensors(arguments[i], [&](const at::Tensor& alias) {
      if (alias.layout() != at::kStrided || alias.is_contiguous()) {
        return alias;
      }
      const OwnOperators own;
      at::Tensor buffer = alias.contiguous();
      if (is_written(schema, schema.arguments()[i])) {
        copies.push_back({alias, buffer});
      }
      return buffer;
    });
  }
  if (!copies.empty()) {
    call.set_results(std::move(outputs), std::move(copies));
  }
}

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  const std::span arguments = std::span(*stack).subspan(first);
  const NamedArguments named{op.schema(),
                             c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size())};
  const bool is_nccl = nccl::runs(named);
  if (is_nccl) {
    nccl::check(named);
  }
  const auto call = std::make_shared<CollectiveCall>(op.schema(), arguments);
  // An operator returns its work, and some their first argument before that.
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the stack is overwritten
  const c10::IValue outputs = arguments[0];
  if (is_nccl) {
    const OwnOperators own;
    CollectiveCall::Copies copies;
    const auto work = nccl::start(named, copies);
    call->set_results(tensors_in(outputs), std::move(copies));
    stack->resize(first + op.schema().returns().size());
    stack->back() = work;
  } else {
    make_contiguous(*call, op.schema(), arguments);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  bool pending = false;
  for (c10::IValue& result : std::span(*stack).subspan(first)) {
    if (!result.isCustomClass()) {
      result = call->on_device(outputs);
    } else if (auto work = result.toCustomClass<c10d::Work>()) {
      call->start(std::move(work));
      result = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<DeviceWork>(call));
      pending = true;
    }
  }
  if (!pending) {
    call->start(nullptr);
  }
}

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void register_collectives(torch::Library& c10d) {
  on_device_synchronize(CollectiveCall::finish_all);
  // These replace kernels that need a device backend in the group. Silence the override warning.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() == "c10d") {
      c10d.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
}

}  // namespace pinion
