// One collective on device tensors, which a CPU backend runs on aliases or staged copies.
//
// It is ordered as NCCL's are. It follows the current stream's work, runs on a stream that its
// group has to itself, and is followed by the streams that wait for it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "backend/torch/race_check.h"
#include "ops/aten/aliases.h"
#include "ops/aten/named_arguments.h"

namespace pinion {

// The tensors of an argument, which may be a list of lists.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);

// While one lives, this thread may change any alias, and neither a check nor a mode sees that.
struct OwnOperators {
  race_check::Unobserved unobserved;
  c10::InferenceMode inference;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

class CollectiveCall : public std::enable_shared_from_this<CollectiveCall> {
 public:
  // A result that the backend writes to a buffer, and that belongs in an alias.
  struct Copy {
    at::Tensor tensor;
    at::Tensor buffer;
    int64_t divisor = 1;  // for the average of integers
  };
  using Copies = std::vector<Copy>;

  // Replaces the device tensors among the arguments by what the CPU backend is to get.
  CollectiveCall(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments);
  ~CollectiveCall();
  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;

  // For a backend that has been given other tensors than the aliases. Call it before start().
  void set_results(std::vector<at::Tensor> aliases, Copies copies);

  // Takes the backend's work, which is null if the call has finished.
  void start(c10::intrusive_ptr<c10d::Work> work);
  [[nodiscard]] c10d::Work& work() const { return *work_; }

  // As those of c10d::Work. The first thread to see the call end writes the results to the device.
  bool wait(std::chrono::milliseconds timeout);
  bool is_completed();
  c10::intrusive_ptr<c10::ivalue::Future> future();
  std::vector<at::Tensor> result();

  // The backend's result, with device tensors in place of their aliases.
  c10::IValue on_device(c10::IValue value);

  // Waits for the device's calls that are still running.
  static void finish_all(c10::Device device);

 private:
  struct Lent {
    at::Tensor tensor;
    bool is_written;
  };

  [[nodiscard]] bool comes_after(const CollectiveCall& other) const;
  [[nodiscard]] bool conflicts_with(const CollectiveCall& other) const;
  bool wait_for_backend(std::chrono::milliseconds timeout);
  template <class Test>
  static void finish_if(const Test& test);
  void finish();
  void unlist();
  void complete(c10::ivalue::Future& future, c10::IValue value);
  void report_start(const NamedArguments& call);
  void report_wait(bool by_host);

  c10::Device device_;
  std::vector<Lent> lent_;
  const void* group_ =
      nullptr;       // null for a send or a receive, which is not ordered with the others
  uint64_t number_;  // rises with each call
  bool is_barrier_;
  StreamId stream_ = kHostStream;  // the race checker's, if that was active at the start
  c10::intrusive_ptr<c10d::Work> work_;
  std::optional<std::vector<at::Tensor>> results_;  // unless they are those of work_
  std::atomic<bool> is_awaited_ = false;

  std::mutex wait_mutex_;  // held to wait for a send or a receive, which only one wait may do
  std::mutex mutex_;       // guards aliases_, copies_, and changes to is_finished_
  Aliases aliases_;
  Copies copies_;
  std::atomic<bool> is_finished_ = false;
};

}  // namespace pinion
