// torch.distributed on device tensors: the group's CPU backend gets aliases or staged copies.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/guard.h"
#include "ops/aten/aliases.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/kernels.h"

namespace pinion {
namespace {

using c10::ivalue::Future;

// One collective's tensors. The first thread to see it finish writes the results to the device.
class Transfer {
 public:
  at::Tensor lend(const at::Tensor& tensor, Access access) {
    if (!is_pinion(tensor)) {
      return tensor;
    }
    device_ = tensor.device();
    if (compat::is_sparse(tensor)) {
      return aliases_.alias(tensor, access);
    }
    // A view of our own, as the caller may reshape its tensor before the call ends.
    return aliases_.alias(compat::view_storage_like(tensor.storage(), tensor), access);
  }

  void finish() {
    const std::scoped_lock lock(mutex_);
    if (!finished_) {
      aliases_.write_back();
      finished_ = true;
    }
  }

  c10::IValue on_device(c10::IValue value) {
    const std::scoped_lock lock(mutex_);
    replace_tensors(value, [&](const at::Tensor& alias) { return aliases_.adopt(alias, device_); });
    return value;
  }

 private:
  std::mutex mutex_;  // guards all below, once the call has started
  Aliases aliases_;
  c10::Device device_ = resolve_device();
  bool finished_ = false;
};

class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(c10::intrusive_ptr<c10d::Work> inner, std::shared_ptr<Transfer> transfer)
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        transfer_(std::move(transfer)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = inner_->wait(timeout);
    if (done) {
      transfer_->finish();
    }
    Work::synchronize();
    return done;
  }

  bool isCompleted() override {
    const bool done = inner_->isCompleted();
    if (done && !inner_->exception()) {
      transfer_->finish();
    }
    return done;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    const auto future = inner_->getFuture();
    return future->then(
        [transfer = transfer_](Future& done) {
          c10::IValue value = done.value();  // throws if the call failed
          transfer->finish();
          return transfer->on_device(std::move(value));
        },
        future->elementType());
  }

  std::vector<at::Tensor> result() override {
    return transfer_->on_device(inner_->result()).toTensorVector();
  }

  [[nodiscard]] bool isSuccess() const override { return !inner_->exception(); }
  [[nodiscard]] std::exception_ptr exception() const override { return inner_->exception(); }
  [[nodiscard]] int sourceRank() const override { return inner_->sourceRank(); }
  [[nodiscard]] uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
  void abort() override { inner_->abort(); }

 private:
  c10::intrusive_ptr<c10d::Work> inner_;
  std::shared_ptr<Transfer> transfer_;
};

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const size_t first = stack->size() - arguments.size();
  const auto transfer = std::make_shared<Transfer>();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Access access = is_written(op.schema(), arguments[i]) ? Access::kUpdate : Access::kRead;
    replace_tensors((*stack)[first + i],
                    [&](const at::Tensor& tensor) { return transfer->lend(tensor, access); });
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  bool pending = false;
  for (c10::IValue& result : std::span(*stack).subspan(first)) {
    if (!result.isCustomClass()) {
      result = transfer->on_device(std::move(result));
    } else if (auto work = result.toCustomClass<c10d::Work>()) {
      result = c10::intrusive_ptr<c10d::Work>(
          c10::make_intrusive<DeviceWork>(std::move(work), transfer));
      pending = true;
    }
  }
  if (!pending) {
    transfer->finish();
  }
}

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void register_collectives(torch::Library& c10d) {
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
