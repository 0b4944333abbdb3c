#include "ops/embedding/loans.h"

#include <algorithm>

namespace pinion::embedding {

bool same_memory(const at::Tensor& tensor, const at::Tensor& other) {
  return compat::is_plain(tensor) && compat::is_plain(other) && tensor.device() == other.device() &&
         tensor.numel() > 0 && tensor.const_data_ptr() == other.const_data_ptr();
}

// A change to only some entries is an edit of a copy, as for a checkpoint with other ids.
bool Loans::Loan::is_overwritten() const {
  for (size_t i = 0; i < entries.size(); ++i) {
    const at::Tensor& entry = entries[i].second;
    if (entry.numel() > 0 && compat::write_count(entry) == write_counts[i]) {
      return false;
    }
  }
  const at::Tensor parameter = owner.lock();
  return parameter.defined() && (current || same_memory(parameter, entries.front().second));
}

void Loans::lend(const at::Tensor& weight, const Entries& entries) {
  const auto is_watchable = [](const auto& entry) {
    return compat::is_plain(entry.second) && !entry.second.is_inference();
  };
  if (!std::ranges::all_of(entries, is_watchable)) {
    return;
  }
  Loan loan{.owner = compat::WeakTensor(weight),
            .entries = entries,
            .write_counts = {},
            .weight = compat::WeakTensor(entries.front().second),
            .keys = compat::WeakTensor(entries.at(1).second)};
  for (auto& [name, entry] : loan.entries) {
    entry = entry.detach();
    loan.write_counts.push_back(compat::write_count(entry));
  }
  loans_.push_back(std::move(loan));
}

bool Loans::unsettled() const {
  return std::ranges::any_of(
      loans_, [](const Loan& loan) { return loan.keys.expired() || loan.is_overwritten(); });
}

const Loans::Loan* Loans::overwritten() const {
  const auto found = std::ranges::find_if(loans_.rbegin(), loans_.rend(), &Loan::is_overwritten);
  return found != loans_.rend() ? &*found : nullptr;
}

void Loans::forget_dropped() {
  std::erase_if(loans_, [](const Loan& loan) { return loan.keys.expired(); });
}

void Loans::detach_from(const at::Tensor& weight) {
  for (const Loan& loan : loans_) {
    if (const at::Tensor lent = loan.weight.lock(); lent.defined() && same_memory(lent, weight)) {
      compat::point_at(lent, lent.clone());
    }
  }
  loans_.clear();
}

void Loans::ids_changed() noexcept {
  for (Loan& loan : loans_) {
    loan.current = false;
  }
}

void Loans::loaded() noexcept {
  for (Loan& loan : loans_) {
    std::ranges::transform(loan.entries, loan.write_counts.begin(),
                           [](const auto& entry) { return compat::write_count(entry.second); });
  }
}

}  // namespace pinion::embedding
