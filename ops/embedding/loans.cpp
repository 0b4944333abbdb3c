#include "ops/embedding/loans.h"

#include <algorithm>
#include <ranges>

#include "backend/torch/compat.h"

namespace pinion::embedding {

int64_t Loans::Loan::count_id_writes() const {
  int64_t writes = 0;
  for (const auto& [name, entry] : ids) {
    writes += compat::write_count(entry);
  }
  return writes;
}

bool Loans::Loan::is_dropped() const {
  return std::ranges::none_of(std::views::values(ids), compat::storage_has_other_users);
}

void Loans::lend(const at::Tensor& weight, const Entries& ids) {
  Loan& loan = loans_.emplace_back(ids, weight.const_data_ptr(), weight.size(0),
                                   compat::write_count(weight), 0);
  for (auto& [name, entry] : loan.ids) {
    entry = entry.detach();
  }
}

bool Loans::unsettled() const {
  return std::ranges::any_of(loans_, [](const Loan& loan) {
    return loan.count_id_writes() != loan.id_writes || loan.is_dropped();
  });
}

Entries Loans::settle(const at::Tensor& weight) {
  for (Loan& loan : std::views::reverse(loans_)) {
    if (loan.count_id_writes() != loan.id_writes && weight.defined() &&
        loan.rows == weight.const_data_ptr() &&
        (loan.weight_writes != compat::write_count(weight) || weight.is_meta())) {
      Entries entries = loan.ids;
      entries["weight"] = weight.detach().slice(0, 0, loan.row_count);
      return entries;
    }
    loan.id_writes = loan.count_id_writes();  // a change of the ids alone is an edit of a copy
  }
  std::erase_if(loans_, std::mem_fn(&Loan::is_dropped));
  return {};
}

void Loans::forget_writes(const at::Tensor& weight) noexcept {
  for (Loan& loan : loans_) {
    loan.weight_writes = compat::write_count(weight);
    loan.id_writes = loan.count_id_writes();
  }
}

}  // namespace pinion::embedding
