#include "ops/embedding/index.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"
#include "ops/hash/build.h"
#include "ops/hash/contents.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"
#include "ops/hash/owners.h"
#include "ops/hash/relabel.h"
#include "ops/hash/texts.h"
#include "ops/hash/updates.h"
#include "ops/memory/huge_pages.h"

namespace pinion::embedding {
namespace {

// The table is on the weight's device only if that has kernels to search it.
at::Device table_device(at::Device device) {
  const bool searches = device.is_cuda() || (device.type() == kDeviceType && is_opaque(device) &&
                                             runtime().hash_extension() != nullptr);
  return searches ? device : at::kCPU;
}

hash::Table moved(const hash::Table& table, at::Device device) {
  if (table.device() == device) {
    return table;
  }
  return table.transformed(
      [&](const at::Tensor& part) { return copy_to_huge_pages(part, device, false); });
}

int64_t text_bytes(const Keys& keys) {
  return keys.text ? keys.text->numel() : 0;
}

}  // namespace

std::span<int64_t> span_of(const at::Tensor& vector) {
  return {vector.mutable_data_ptr<int64_t>(), static_cast<size_t>(vector.numel())};
}

at::Tensor borrowed(std::vector<int64_t>& numbers) {
  return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong);
}

Index::Index(const Keys& keys, const std::string& kind, Roster roster, at::Device device)
    : table_{.table = moved(hash::build(keys, 0, hash::fresh_seed()), table_device(device)),
             .kind = kind},
      roster_(std::move(roster)) {}

int64_t Index::nbytes() const {
  uint64_t bytes = roster_.nbytes();
  for (const at::Tensor& part : table_.table.parts()) {
    bytes += part.nbytes();
  }
  return static_cast<int64_t>(bytes);
}

at::Tensor Index::entries_of(const hash::Query& query) const {
  const Keys keys = table_.table.device().is_cpu() ? query.keys.to(at::kCPU) : query.keys;
  const auto valid = query.valid.defined() ? std::optional(query.valid) : std::nullopt;
  return hash::Lookup(table_.table, keys, valid).find().view(-1);
}

at::Tensor Index::find(const hash::Query& query) const {
  if (roster_.is_direct()) {
    return entries_of(query);
  }
  at::Tensor rows = entries_of(query).cpu();
  roster_.translate(span_of(rows), torch_threads());
  return rows;
}

at::Tensor Index::live_entries() const {
  at::Tensor entries = empty_on_huge_pages({roster_.rows() + roster_.waiting()}, at::kLong);
  roster_.live_entries(entries.mutable_data_ptr<int64_t>());
  return entries;
}

std::pair<Keys, Keys> Index::keys() const {
  const at::Tensor entries = live_entries();
  return {hash::keys_at(table_.table, entries.slice(0, 0, roster_.rows())),
          hash::keys_at(table_.table, entries.slice(0, roster_.rows()))};
}

void Index::move_to(at::Device device) {
  table_.table = moved(table_.table, table_device(device));
}

// Rebuilding drops the dead entries. A third more than is live keeps both its cost for each new id
// and the memory for each row small.
bool Index::make_room(const Keys& added) {
  const hash::Table& table = table_.table;
  if (roster_.is_direct()) {
    return false;
  }
  const int64_t live = roster_.rows() + roster_.waiting();
  TORCH_CHECK_VALUE(roster_.waiting() + added.count() <= kMaxRows / 2, "at most ", kMaxRows / 2,
                    " ids can wait for admission; set max_rows");
  const bool text_fits =
      !table.keys().text || !added.text ||
      text_bytes(table.keys(roster_.entries())) + text_bytes(added) <= table.text_capacity();
  if (roster_.entries() + added.count() <= table.capacity() && text_fits) {
    return false;
  }
  const Keys keys = hash::keys_at(table, live_entries());
  const int64_t spare = std::max(added.count(), live / 3);
  const int64_t spare_text = std::max(text_bytes(added), text_bytes(keys) / 3);
  hash::Table rebuilt = hash::build_like(table, keys, live + spare, (spare_text / spare) + 1);
  roster_.renumber(rebuilt.capacity());
  table_.table = std::move(rebuilt);
  return true;
}

Index::Admission::Admission(Index& index, const hash::Column& ids, bool growing,
                            const std::optional<at::Tensor>& counts)
    : index_(index),
      rows_(index.find(hash::encode_query(ids, index.table_))),
      host_rows_(rows_.cpu()),
      misses_(std::ranges::count(span_of(host_rows_), -1)),
      table_(index.table_),
      call_(index.roster_, span_of(host_rows_), torch_threads()) {
  const std::span rows = span_of(host_rows_);
  const at::Tensor missed = growing && misses_ > 0 ? missed_positions(ids) : at::Tensor();
  if (!missed.defined() || missed.numel() == 0) {
    return;
  }
  at::Tensor occurrences;
  do {  // NOLINT(cppcoreguidelines-avoid-do-while): a rebuilt table may take another type
    table_ = index.table_;
    const hash::Relabelled found =
        hash::relabel(hash::widen_for(ids, table_).take(missed).to(at::kCPU));
    distinct_ = found.distinct;
    occurrences = found.rows;
  } while (index.make_room(distinct_));

  entries_ = index.roster_.is_direct() ? at::full({distinct_.count()}, -1, at::kLong)
                                       : hash::Lookup(table_.table, distinct_).find().cpu();
  const std::optional<int64_t> max_rows = index.roster_.limits().max_rows;
  const at::Tensor counted =
      counts ? occurrences.repeat_interleave(counts->take(missed)) : occurrences;
  TORCH_CHECK_VALUE(call_.admit(span_of(entries_), span_of(counted)),
                    "the ids of this call need more than ", max_rows ? "max_rows=" : "",
                    max_rows.value_or(kMaxRows), " rows. Raise max_rows, or use smaller batches");
  const std::vector<int64_t>& new_rows = call_.new_rows();
  for (const int64_t* id = occurrences.const_data_ptr<int64_t>();
       const int64_t position : span_of(missed)) {
    rows[position] = new_rows[*id++];
    misses_ -= rows[position] >= 0 ? 1 : 0;
  }
  rows_ = host_rows_;
  // The table grows now, so that commit() needs little memory.
  const int64_t needed = index.roster_.entries() + distinct_.count();
  if (const int64_t capacity = table_.table.capacity();
      !table_.table.device().is_cpu() && needed > capacity) {
    hash::reserve(table_.table, hash::grown(capacity, needed, hash::kMaxKeys));
  }
}

at::Tensor Index::Admission::missed_positions(const hash::Column& ids) const {
  // A query of another category is refused, unless all of it is nulls or the table takes any
  // category.
  if (ids.category != table_.type().category() &&
      (ids.category.empty() || index_.roster_.entries() > 0 || table_.type() != hash::KeyType())) {
    return {};
  }
  const at::Tensor null = ids.null.defined() ? ids.null.contiguous() : at::Tensor();
  const bool* is_null = null.defined() ? null.const_data_ptr<bool>() : nullptr;
  const at::Tensor missed = empty_on_huge_pages({misses_ + 1}, at::kLong);
  auto* positions = missed.mutable_data_ptr<int64_t>();
  int64_t count = 0;
  for (int64_t position = 0; const int64_t row : span_of(host_rows_)) {
    positions[count] = position;
    count += row < 0 && (is_null == nullptr || !is_null[position]) ? 1 : 0;
    ++position;
  }
  return missed.narrow(0, 0, count);
}

at::Tensor Index::Admission::admitted_words() {
  constexpr uint64_t kTextSeed = 0x243F6A8885A308D3;
  const at::Tensor words = distinct_.text ? hash::text_words(distinct_, kTextSeed)
                                          : hash::value_words(distinct_.items, table_.kind);
  return index_.roster_.limits().min_count == 1
             ? words
             : words.masked_select(borrowed(call_.new_rows()).ge(0));
}

void Index::Admission::commit() {
  if (!distinct_.items.defined()) {
    call_.commit({});
    return;
  }
  const std::span entries = span_of(entries_);
  // Dead and waiting ids keep their entries. The table gives new ones the next, in order.
  for (int64_t next = index_.roster_.entries(); int64_t& entry : entries) {
    entry = entry < 0 ? next++ : entry;
  }
  hash::insert(table_.table, distinct_, hash::Growth::kAllowed);
  index_.table_ = std::move(table_);
  call_.commit(entries);
}

Index::Erasure::Erasure(Index& index, const hash::Column& ids) : index_(index) {
  entries_ = index.entries_of(hash::encode_query(ids, index.table_)).cpu();
  const at::Tensor rows = entries_.clone();
  index.roster_.translate(span_of(rows), torch_threads());
  present_ = rows.ge(0).view(ids.shape);
  plan_ = index.roster_.plan_erasure(span_of(entries_));
}

}  // namespace pinion::embedding
