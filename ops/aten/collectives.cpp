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

  std::vector<at::Tensor> result() override {
    return call_->on_device(inner().result()).toTensorVector();
  }

  [[nodiscard]] bool isSuccess() const override { return !inner().exception(); }
  [[nodiscard]] std::exception_ptr exception() const override { return inner().exception(); }
  [[nodiscard]] int sourceRank() const override { return inner().sourceRank(); }
  [[nodiscard]] uint64_t getSequencenumber() const override { return inner().getSequencenumber(); }
  void abort() override { inner().abort(); }

 private:
  [[nodiscard]] c10d::Work& inner() const { return call_->work(); }

  std::shared_ptr<CollectiveCall> call_;
};

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  const auto call = std::make_shared<CollectiveCall>(op.schema(), std::span(*stack).subspan(first));
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  bool pending = false;
  for (c10::IValue& result : std::span(*stack).subspan(first)) {
    if (!result.isCustomClass()) {
      result = call->on_device(std::move(result));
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
