// The state_dicts that a table has handed out, and that still share its rows.
//
// A loader or a moving average may write such a dict in place. Its `weight` is then the table's
// rows, so the table must take its ids too, or refuse to go on.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "ops/embedding/saved.h"

namespace pinion::embedding {

class Loans {
 public:
  // `ids` are the entries other than the weight.
  void lend(const at::Tensor& weight, const Entries& ids);

  // Whether settle() has work.
  [[nodiscard]] bool unsettled() const;
  // Forgets the dicts that are gone. Returns the entries of the last one whose rows and ids have
  // both been written, if any, and does so again until forget_writes(). A meta weight counts
  // as written, as its rows are in a stand-in.
  [[nodiscard]] Entries settle(const at::Tensor& weight);
  void forget_writes(const at::Tensor& weight) noexcept;
  // For a weight that has left their memory.
  void clear() noexcept { loans_.clear(); }

 private:
  struct Loan {
    Entries ids;
    const void* rows;
    int64_t row_count;
    int64_t weight_writes;
    int64_t id_writes;

    [[nodiscard]] int64_t count_id_writes() const;
    [[nodiscard]] bool is_dropped() const;
  };

  std::vector<Loan> loans_;
};

}  // namespace pinion::embedding
