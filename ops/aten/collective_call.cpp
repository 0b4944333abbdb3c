#include "ops/aten/collective_call.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/guard.h"
#include "backend/torch/race_check.h"
#include "backend/torch/stand_in.h"
#include "ops/aten/boxed_tensors.h"

namespace pinion {
namespace {

using c10::ivalue::Future;
using Calls = std::vector<std::shared_ptr<CollectiveCall>>;

// The calls that nobody has seen finish. A backend may end them in any order, and a program may
// drop their works, so they are kept here.
struct Unfinished {
  std::mutex mutex;
  Calls calls;
};

Unfinished& unfinished() {
  static auto* const instance = new Unfinished;  // a backend's threads may outlive main()
  return *instance;
}

std::atomic<uint64_t> calls_made = 0;

// A future's callback runs on one of the backend's few threads, which must not wait for the others.
thread_local bool in_callback = false;

compat::SparseParts parts_of(const at::Tensor& tensor) {
  return compat::is_sparse(tensor) ? compat::sparse_parts(tensor) : compat::SparseParts{tensor};
}

auto group_of(const NamedArguments& call) {
  return call["process_group"].toCustomClass<c10d::ProcessGroup>();
}

bool has_two_ranks(const c10::FunctionSchema& schema) {
  return schema.name() == "c10d::send" || schema.name().starts_with("c10d::recv_");
}

}  // namespace

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  all_tensors({&value, 1}, [&](const at::Tensor& tensor) {
    tensors.push_back(tensor);
    return true;
  });
  return tensors;
}

CollectiveCall::CollectiveCall(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments)
    : device_(resolve_device()),
      number_(++calls_made),
      is_barrier_(schema.name() == "c10d::barrier") {
  const NamedArguments call{schema,
                            c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size())};
  bool only_reads = false;
  if (!call["process_group"].isNone()) {
    group_ = has_two_ranks(schema) ? nullptr : group_of(call).get();
    only_reads = schema.name() == "c10d::broadcast_" &&
                 call["root_rank"].toInt() == group_of(call)->getRank();
  }
  // Both passes take views of their own, as the caller may reshape a tensor before the call ends.
  const auto for_each_tensor = [&](const auto& replace) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool written = !only_reads && is_written(schema, schema.arguments()[i]);
      replace_tensors(arguments[i], [&](const at::Tensor& tensor) {
        return is_pinion(tensor) ? replace(tensor, written) : tensor;
      });
    }
  };
  for_each_tensor([&](const at::Tensor& tensor, bool written) {
    device_ = tensor.device();
    for (const at::Tensor& part : parts_of(tensor)) {
      lent_.push_back({compat::view_storage_like(part.storage(), part), written});
    }
    return tensor;
  });
  finish_if([&](CollectiveCall& other) {
    return other.group_ != nullptr &&
           (other.work_->isCompleted() || (other.group_ == group_ && conflicts_with(other)));
  });
  if (race_check::active() && !call["process_group"].isNone()) {
    report_start(call);
  }
  for_each_tensor([&](const at::Tensor& tensor, bool written) {
    const at::Tensor own = compat::is_sparse(tensor)
                               ? tensor
                               : at::Tensor(compat::view_storage_like(tensor.storage(), tensor));
    return aliases_.alias(own, written ? Access::kUpdate : Access::kRead);
  });
}

CollectiveCall::~CollectiveCall() {
  if (stream_ != kHostStream && race_check::active()) {
    // NCCL keeps a collective's tensors until a stream waits for it, or else until it ends.
    for (size_t i = 0; i < lent_.size() && (!is_awaited_ || group_ == nullptr); ++i) {
      race_check::stream_recorded(lent_[i].tensor.storage().data_ptr(), stream_);
    }
    race_check::event_destroyed(this);
  }
}

bool CollectiveCall::conflicts_with(const CollectiveCall& other) const {
  return std::ranges::any_of(lent_, [&](const Lent& own) {
    return std::ranges::any_of(other.lent_, [&](const Lent& theirs) {
      return (own.is_written || theirs.is_written) && own.tensor.is_alias_of(theirs.tensor) &&
             own.tensor.numel() > 0 && theirs.tensor.numel() > 0 &&
             race_check::region_of(own.tensor).overlaps(race_check::region_of(theirs.tensor));
    });
  });
}

void CollectiveCall::report_start(const NamedArguments& call) {
  std::optional<int> peer;
  if (group_ == nullptr) {
    const c10::IValue& named = call["dst"].isInt() ? call["dst"] : call["src"];
    peer = named.isInt() ? static_cast<int>(named.toInt()) : -1;
  }
  stream_ = race_check::collective_stream(group_of(call)->getGroupName(), device_, peer);
  race_check::stream_awaited(stream_, &current_stream(device_));
  race_check::Call accesses(race_check::kept_for_ever(call.schema.name()));
  for (const auto& [tensor, written] : lent_) {
    accesses.access(tensor, stream_, written);
  }
  race_check::event_recorded(this, stream_);
}

void CollectiveCall::set_results(std::vector<at::Tensor> aliases, Copies copies) {
  results_ = std::move(aliases);
  copies_ = std::move(copies);
}

void CollectiveCall::start(c10::intrusive_ptr<c10d::Work> work) {
  work_ = std::move(work);
  if (!work_) {
    finish();
    report_wait(false);
  } else if (group_ != nullptr || stream_ != kHostStream) {
    // Outside a check, synchronize() leaves a receive alone, as its sender may be waiting for us.
    const std::scoped_lock lock(unfinished().mutex);
    unfinished().calls.push_back(shared_from_this());
  }
}

template <class Test>
void CollectiveCall::finish_if(const Test& test) {
  Calls calls;
  if (!in_callback) {
    const std::scoped_lock lock(unfinished().mutex);
    calls = unfinished().calls;
  }
  for (const auto& call : calls) {
    try {
      if (test(*call)) {
        call->wait_for_backend(kNoTimeout);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its own wait() throws it.
    }
  }
}

void CollectiveCall::finish_all(c10::Device device) {
  finish_if([&](const CollectiveCall& call) { return call.device_ == device; });
}

bool CollectiveCall::comes_after(const CollectiveCall& other) const {
  return group_ != nullptr && other.group_ == group_ && other.number_ < number_;
}

void CollectiveCall::unlist() {
  const std::scoped_lock lock(unfinished().mutex);
  std::erase_if(unfinished().calls, [&](const auto& call) { return call.get() == this; });
}

// It stays listed until the results are on the device, so that no other thread goes on before that.
void CollectiveCall::finish() {
  const auto at_the_end = c10::make_scope_exit([&] { unlist(); });
  const race_check::Unobserved unobserved;
  const std::scoped_lock lock(mutex_);
  if (!is_finished_) {
    for (const auto& [tensor, buffer, divisor] : std::exchange(copies_, {})) {
      const OwnOperators own;
      tensor.copy_(divisor == 1 ? buffer : buffer.div_(divisor, "trunc"));
    }
    aliases_.write_back();
    is_finished_ = true;
  }
}

bool CollectiveCall::wait_for_backend(std::chrono::milliseconds timeout) {
  std::unique_lock lock(wait_mutex_, std::defer_lock);
  group_ == nullptr ? lock.lock() : void();
  try {
    if (!(group_ == nullptr && is_finished_) && !work_->wait(timeout)) {
      return false;
    }
  } catch (...) {
    unlist();
    throw;
  }
  finish();
  return true;
}

void CollectiveCall::report_wait(bool by_host) {
  if (stream_ != kHostStream && race_check::active()) {
    is_awaited_ = true;
    race_check::event_awaited(&current_stream(device_), this);
    if (by_host) {
      race_check::stream_awaited(kHostStream, &current_stream(device_));
    }
  }
}

bool CollectiveCall::wait(std::chrono::milliseconds timeout) {
  if (!wait_for_backend(timeout)) {
    return false;
  }
  finish_if([&](const CollectiveCall& other) { return comes_after(other); });
  report_wait(is_barrier_ || timeout != kNoTimeout);
  return true;
}

// It must not block, as the caller may hold the GIL that another call's callback needs.
bool CollectiveCall::is_completed() {
  bool done = is_finished_ || work_->isCompleted();
  if (done && !work_->exception()) {
    finish();
    finish_if([&](const CollectiveCall& other) {
      done &= !comes_after(other) || other.work_->isCompleted();
      return done && comes_after(other);
    });
  }
  return stream_ != kHostStream && race_check::active() ? race_check::answer_event_query(this, done)
                                                        : done;
}

// A future that names the device makes those who wait for it, and its callbacks, wait for the
// stream that has completed it. Only the race checker needs that. A capture has already waited for
// the call, and must see the callbacks on its own stream.
c10::intrusive_ptr<Future> CollectiveCall::future() {
  const auto inner = work_->getFuture();
  const bool is_checked = stream_ != kHostStream && !stand_in::is_capturing();
  auto outer =
      c10::make_intrusive<Future>(results_ ? c10::ListType::ofTensors() : inner->elementType(),
                                  is_checked ? std::vector{device_} : std::vector<c10::Device>());
  inner->addCallback([call = shared_from_this(), outer](Future& done) {
    const bool was_in_callback = std::exchange(in_callback, true);
    try {
      c10::IValue value = done.value();  // throws if the call failed
      call->finish();
      call->complete(*outer, call->on_device(call->results_ ? c10::IValue(*call->results_)
                                                            : std::move(value)));
    } catch (const std::exception&) {
      call->unlist();
      outer->setErrorIfNeeded(std::current_exception());
    }
    in_callback = was_in_callback;
  });
  return outer;
}

std::vector<at::Tensor> CollectiveCall::result() {
  return on_device(results_ ? *results_ : work_->result()).toTensorVector();
}

void CollectiveCall::complete(Future& future, c10::IValue value) {
  std::vector<Future::WeakStorage> storages;
  c10::OptionalStreamGuard guard;
  if (!future.devices().empty() && race_check::active()) {
    guard.reset_stream(c10::impl::VirtualGuardImpl(kDeviceType).getStreamFromGlobalPool(device_));
    race_check::event_awaited(&current_stream(device_), this);
    for (const Lent& lent : lent_) {
      storages.push_back(lent.tensor.storage().getWeakStorageImpl());
    }
  }
  future.markCompleted(std::move(value), std::move(storages));
}

c10::IValue CollectiveCall::on_device(c10::IValue value) {
  const race_check::Unobserved unobserved;
  const std::scoped_lock lock(mutex_);
  replace_tensors(value, [&](const at::Tensor& alias) { return aliases_.adopt(alias, device_); });
  return value;
}

}  // namespace pinion
