#include "backend/serving/shard.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <utility>

#include "backend/files/errors.h"
#include "backend/hash/cpu_kernels.h"
#include "backend/hash/text.h"

namespace pinion::serving {
namespace {

constexpr std::byte kRemoved{};  // its address stands for the row of a removed id

void look_up(const void* table, uint64_t bucket_count, uint64_t rows, const PinionHashText& keys,
             const Query& query, int64_t* found, const PinionThreads& threads) {
  PinionHashLookup lookup{};
  lookup.table = table;
  lookup.bucket_count = bucket_count;
  lookup.row_count = rows;
  lookup.queries = query.words;
  lookup.valid = query.valid;
  lookup.count = query.count;
  lookup.rows = found;
  lookup.key_text = keys;
  lookup.query_text = query.texts;
  hash::cpu_lookup(lookup, threads);
}

}  // namespace

void Selection::add(const Query& from, uint64_t position) {
  type_ = from.type;
  if (from.words != nullptr) {
    words_.push_back(from.words[position]);
  }
  if (from.texts.ends != nullptr) {
    const hash::Text text = hash::text_at(from.texts, position);
    bytes_.insert(bytes_.end(), text.bytes, text.bytes + text.size);
    ends_.push_back(std::ssize(bytes_));
  }
  ++count_;
}

Query Selection::query() const {
  return {count_,
          type_,
          words_.empty() ? nullptr : words_.data(),
          {ends_.empty() ? nullptr : ends_.data(), bytes_.data(), bytes_.size()}};
}

Shard::Shard(safetensors::StoredTable base)
    : base_(std::move(base)),
      header_(*base_.lines.as<hash::Header>()),
      type_(hash::WordType::of(base_.kind, base_.key_dtype)),
      size_(header_.size) {
  // The file may have been overwritten since it was checked.
  require(header_.rows <= base_.keys.items.rows(), "its counts exceed its capacity");
  if (base_.rows && base_.rows->stored) {
    const safetensors::Array& stored = *base_.rows->stored;
    require(header_.rows == stored.rows(), "its values do not fit its keys");
    row_bytes_ = stored.element_bytes;
    std::for_each(stored.shape.begin() + 1, stored.shape.end(),
                  [&](int64_t size) { row_bytes_ *= size; });
  }
}

bool Shard::is_open() const {
  return header_.rows == 0 && overlay_ == nullptr && base_.kind == hash::kNumberKind &&
         base_.key_dtype == "int64";
}

Query Shard::keys_in(const safetensors::Contents& file, const std::string& items,
                     const std::string& text) const {
  if (!file.has(items)) {
    return {};
  }
  const safetensors::StoredKeys keys = read_keys(file, items, text, base_.kind, base_.key_dtype);
  require(keys.items.element_bytes == sizeof(uint64_t), "its tensor '", items, "' is not of words");
  return {keys.items.rows(), type_, keys.text ? nullptr : keys.items.as<uint64_t>(), keys.texts()};
}

Delta Shard::delta_in(const safetensors::Contents& file, const std::string& prefix) const {
  Delta delta{.changed = keys_in(file, prefix + "keys", prefix + "key_text"),
              .removed = keys_in(file, prefix + "removed", prefix + "removed_text")};
  if (delta.changed.count > 0) {
    // NOLINTBEGIN(bugprone-unchecked-optional-access): a published base has stored rows.
    const safetensors::StoredRows& like = base_.rows.value();
    const safetensors::Array rows =
        file.array(prefix + "values", like.bits != 0 ? "uint8" : like.dtype, 2);
    require(rows.rows() == delta.changed.count && rows.bytes / rows.rows() == row_bytes_ &&
                rows.element_bytes == like.stored.value().element_bytes &&
                (like.bits == 0 || reinterpret_cast<uintptr_t>(rows.data) % 4 == 0),
            "its rows do not fit its keys and its base");
    // NOLINTEND(bugprone-unchecked-optional-access)
    delta.rows = rows.data;
  }
  return delta;
}

Shard::Words Shard::words_of(const Query& query, const PinionThreads& threads) const {
  Words own{query, {}, {}};
  if (query.texts.ends != nullptr) {
    own.words.resize(query.count);
    hash::cpu_hash_texts(query.texts, own.words, header_.seed, threads);
  } else if (query.type != type_) {
    own.words.resize(query.count);
    own.valid.resize(query.count);
    for (uint64_t i = 0; i < query.count; ++i) {
      const std::optional word = hash::convert(query.words[i], query.type, type_);
      own.words[i] = word.value_or(0);
      own.valid[i] = word && (query.valid == nullptr || query.valid[i] != 0) ? 1 : 0;
    }
    own.query.valid = own.valid.data();
  }
  own.query.words = own.words.empty() ? query.words : own.words.data();
  return own;
}

void Shard::number(const Query& query, const Overlay* overlay, int64_t* numbers,
                   const PinionThreads& threads) const {
  look_up(base_.lines.data, base_.lines.rows() - 1, header_.rows, base_.keys.texts(), query,
          numbers, threads);
  if (overlay == nullptr || overlay->added_count == 0) {
    return;
  }
  Selection missed;
  std::vector<uint64_t> positions;
  for (uint64_t i = 0; i < query.count; ++i) {
    if (numbers[i] < 0 && (query.valid == nullptr || query.valid[i] != 0)) {
      missed.add(query, positions.emplace_back(i));
    }
  }
  std::vector<int64_t> found(positions.size());
  look_up(overlay->added.data(), overlay->added.size() - 1, overlay->added_count,
          overlay->added_text.query().texts, missed.query(), found.data(), threads);
  for (size_t i = 0; i < positions.size(); ++i) {
    numbers[positions[i]] = found[i] < 0 ? -1 : found[i] + static_cast<int64_t>(header_.rows);
  }
}

// Gives the ids the next numbers, as removed ones.
void Shard::add(const Query& query, Overlay& overlay, const PinionThreads& threads) const {
  const uint64_t count = overlay.added_count + query.count;
  require(count <= hash::kMaxKeys, "its deltas add more than ", hash::kMaxKeys, " ids to a table");
  if (count > overlay.added_capacity) {
    overlay.added_capacity = std::min(count + (count / 2), hash::kMaxKeys);
    HugeVector<Line> larger(1 + hash::bucket_count_for(overlay.added_capacity));
    if (overlay.added.empty()) {
      hash::cpu_build({0, larger.data(), larger.size() - 1, header_.seed, nullptr, 0}, threads);
    } else {
      hash::cpu_rehash(
          {0, larger.data(), larger.size() - 1, overlay.added.data(), overlay.added.size() - 1},
          threads);
    }
    overlay.added = std::move(larger);
  }
  hash::cpu_append(
      {0, overlay.added.data(), overlay.added.size() - 1, query.words, nullptr, query.count, count},
      threads);
  for (uint64_t i = 0; query.texts.ends != nullptr && i < query.count; ++i) {
    overlay.added_text.add({.texts = query.texts}, i);
  }
  overlay.added_count = count;
  overlay.rows.resize(header_.rows + count, &kRemoved);
}

void Shard::apply(std::span<const Delta> deltas, const PinionThreads& threads) {
  uint64_t changed = 0;
  uint64_t removed = 0;
  for (const Delta& delta : deltas) {
    changed += delta.changed.count;
    removed += delta.removed.count;
  }
  if (changed + removed == 0) {
    return;
  }
  const auto overlay = std::make_shared<Overlay>();
  overlay->rows.reserve(header_.rows + (overlay_ != nullptr ? overlay_->added_count : 0) + changed);
  overlay_ != nullptr ? void(*overlay = *overlay_) : overlay->rows.resize(header_.rows);
  uint64_t size = size_;
  const auto set = [&](int64_t number, Row row) {
    size += std::exchange(overlay->rows[number], row) == &kRemoved ? 1 : 0;
    size -= row == &kRemoved ? 1 : 0;
  };
  for (const Delta& delta : deltas) {
    std::vector<int64_t> numbers(delta.removed.count);
    number(words_of(delta.removed, threads).query, overlay.get(), numbers.data(), threads);
    std::ranges::for_each(numbers,
                          [&](int64_t each) { each >= 0 ? set(each, &kRemoved) : void(); });
    const Words own = words_of(delta.changed, threads);
    numbers.resize(delta.changed.count);
    number(own.query, overlay.get(), numbers.data(), threads);
    Selection fresh;
    for (uint64_t i = 0, next = overlay->rows.size(); i < numbers.size(); ++i) {
      if (numbers[i] < 0) {
        fresh.add(own.query, i);
        numbers[i] = static_cast<int64_t>(next++);
      }
    }
    fresh.query().count > 0 ? add(fresh.query(), *overlay, threads) : void();
    for (uint64_t i = 0; i < numbers.size(); ++i) {
      set(numbers[i], delta.rows + (i * row_bytes_));
    }
  }
  overlay_ = overlay;
  size_ = size;
}

void Shard::find(const Query& query, Row* rows, int64_t* numbers,
                 const PinionThreads& threads) const {
  number(words_of(query, threads).query, overlay_.get(), numbers, threads);
  const Row first = base_.rows && base_.rows->stored ? base_.rows->stored->data : base_.lines.data;
  const Row* changed = overlay_ != nullptr ? overlay_->rows.data() : nullptr;
  constexpr uint64_t kIdsPerThread = 4096;
  constexpr uint64_t kAhead = 48;
  Partition(threads, query.count, kIdsPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      if (changed != nullptr) {
        const int64_t later = std::max<int64_t>(numbers[std::min(i + kAhead, end - 1)], 0);
        __builtin_prefetch(static_cast<const void*>(changed + later));
      }
      const int64_t own = numbers[i];
      const Row row = own < 0 ? &kRemoved : changed != nullptr ? changed[own] : nullptr;
      rows[i] = row == &kRemoved ? nullptr : row != nullptr ? row : first + (own * row_bytes_);
      numbers[i] = row == &kRemoved ? -1 : own;
    }
  });
}

}  // namespace pinion::serving
