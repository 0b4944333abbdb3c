#include "tests/conformance/tables.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <bit>
#include <random>
#include <span>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/probe.h"

namespace pinion::conformance {
namespace {

PinionHashUpdate update_of(Table& table, const Words& keys, const Rows& rows) {
  return {.struct_size = sizeof(PinionHashUpdate),
          .table = table.lines.data(),
          .bucket_count = table.bucket_count(),
          .keys = keys.data(),
          .rows = rows.data(),
          .count = keys.size(),
          .row_end = static_cast<uint64_t>(rows.back()) + 1};
}

}  // namespace

Words awkward_keys() {
  Words keys{0, UINT64_MAX, uint64_t{1} << 63U, k32Bits, k32Bits - 1, 1, k32Bits + 1};
  std::mt19937_64 random(1);
  while (keys.size() < 20) {
    if (const uint64_t key = random();
        hash::home_bucket(hash::hash_key(key, kTableSeed), kKeyCount) == kKeyCount - 1) {
      keys.push_back(key);
    }
  }
  std::generate_n(std::back_inserter(keys), kKeyCount - keys.size(), random);
  return keys;
}

Table::Table(uint64_t capacity, const Words& keys)
    : capacity(capacity), lines((1 + bucket_count()) * hash::kLineBytes) {
  hash::cpu_build({.struct_size = sizeof(PinionHashBuild),
                   .table = lines.data(),
                   .bucket_count = bucket_count(),
                   .seed = kTableSeed,
                   .keys = keys.data(),
                   .count = keys.size()},
                  kCallingThread);
}

const hash::Header& Table::header() const {
  return *reinterpret_cast<const hash::Header*>(lines.data());
}

const char* Table::audit() const {
  return hash::cpu_audit(lines.data(), bucket_count(), capacity);
}

uint64_t Table::taken_slots() const {
  uint64_t taken = 0;
  for (const hash::Bucket& bucket : std::span(hash::buckets_of(lines.data()), bucket_count())) {
    taken += std::popcount(hash::taken_slots(bucket.state));
  }
  return taken;
}

Rows Table::rows_of(uint64_t word) const {
  Rows rows;
  hash::probe([&](uint64_t index) { return hash::buckets_of(lines.data())[index]; }, bucket_count(),
              header().seed, word,
              [&](const hash::Bucket& bucket, uint32_t slot) {
                rows.push_back(bucket.rows[slot]);
                return false;
              });
  std::ranges::sort(rows);
  return rows;
}

Rows Table::find(const Words& words) const {
  Rows found;
  for (const uint64_t word : words) {
    const Rows rows = rows_of(word);
    found.push_back(rows.size() == 1 ? rows[0] : (rows.empty() ? -1 : -2));
  }
  return found;
}

void Table::append(const Words& keys, const Rows& rows) {
  hash::cpu_append(update_of(*this, keys, rows), kCallingThread);
}

void Table::erase(const Words& keys, const Rows& rows) {
  hash::cpu_erase(update_of(*this, keys, rows), kCallingThread);
}

}  // namespace pinion::conformance
