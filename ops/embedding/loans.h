// The state_dicts that an embedding has handed out.
//
// Such a dict has the weight's own memory, but a copy of the keys. The two must not part company:
// neither when a loader fills the dict in place, nor when rows pass to other ids while it is kept.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "backend/torch/compat.h"
#include "ops/embedding/saved.h"

namespace pinion::embedding {

class Loans {
 public:
  struct Loan {
    compat::WeakTensor owner;  // the parameter
    Entries entries;           // aliases, which outlive the dict
    std::vector<int64_t> write_counts;
    compat::WeakTensor weight;  // these two are the dict's own
    compat::WeakTensor keys;
    bool current = true;  // no id has come or gone since

    [[nodiscard]] bool is_overwritten() const;
  };

  void lend(const at::Tensor& weight, const Entries& entries);

  [[nodiscard]] bool empty() const { return loans_.empty(); }
  // Whether overwritten() has a loan, or forget_dropped() has work.
  [[nodiscard]] bool unsettled() const;
  // The last one whose every entry has been written, or null.
  [[nodiscard]] const Loan* overwritten() const;
  void forget_dropped();

  // Gives each dict that has the weight's memory a copy of it.
  void detach_from(const at::Tensor& weight);
  void ids_changed() noexcept;
  // What was written so far no longer counts.
  void loaded() noexcept;

 private:
  std::vector<Loan> loans_;
};

bool same_memory(const at::Tensor& tensor, const at::Tensor& other);

}  // namespace pinion::embedding
