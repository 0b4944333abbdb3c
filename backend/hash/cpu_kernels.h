// The hash extension's operations and their helpers, for memory that the CPU can address.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>
#include <functional>
#include <span>

#include "backend/hash/vector_path.h"

namespace pinion::hash {

// Returns the position of the first duplicate key, or -1.
int64_t cpu_build(const PinionHashBuild& build, const PinionThreads& threads,
                  VectorPath path = best_vector_path());

void cpu_lookup(const PinionHashLookup& lookup, const PinionThreads& threads,
                VectorPath path = best_vector_path());

// Shares all their queries among the threads.
void cpu_lookup_many(std::span<const PinionHashLookup> lookups, const PinionThreads& threads);

// Calls `use` with the rows of each batch of queries, which starts at `first`, while they are still
// cached. Each thread gets at least `grain` queries.
using BatchUser = std::function<void(uint64_t first, std::span<const int64_t> rows)>;
void cpu_lookup_in_batches(const PinionHashLookup& lookup, const PinionThreads& threads,
                           uint64_t grain, const BatchUser& use);

void cpu_append(const PinionHashUpdate& update, const PinionThreads& threads,
                VectorPath path = best_vector_path());

void cpu_erase(const PinionHashUpdate& update, const PinionThreads& threads);

void cpu_rehash(const PinionHashRehash& rehash, const PinionThreads& threads);

struct Insert {
  void* table;  // has no tombstones, and capacity for `count` more rows
  uint64_t bucket_count;
  const uint64_t* keys;
  uint64_t count;
  int64_t* rows;  // receives each key's row

  // For each new key in turn, the item at its first position is copied to `added`.
  const void* items;
  void* added;
  uint64_t item_bytes;
};

// A lookup and an append in one: words that are new get the next rows, in order of first
// occurrence. Returns how many there were. A concurrent lookup must have a `row_count` no greater
// than the header's `rows`, as later rows are not final.
uint64_t cpu_insert(const Insert& insert, const PinionThreads& threads,
                    VectorPath path = best_vector_path());

struct Unique {
  const uint64_t* keys;
  uint64_t count;  // at most kMaxKeys
  uint64_t seed;
  int64_t* rows;      // receives each key's number
  uint32_t* scratch;  // `count` elements

  // For each distinct key in turn, the item at its first position is copied to `distinct`.
  const void* items;
  void* distinct;
  uint64_t item_bytes;
};

// The same as cpu_insert() into an empty table, but faster if that table would not fit the cache.
uint64_t cpu_unique(const Unique& unique, const PinionThreads& threads);
// The same on one thread, which is faster while its table fits the cache. It needs no
// `scratch`.
uint64_t cpu_unique_few(const Unique& unique);

void cpu_hash_texts(const PinionHashText& texts, std::span<uint64_t> words, uint64_t seed,
                    const PinionThreads& threads);

// On entry, `rows` numbers the strings by hash from 0, and `firsts` has each number's first
// position, plus spare capacity. Corrects both if different strings share a hash, and returns the
// number of distinct strings.
uint64_t cpu_separate_texts(const PinionHashText& texts, std::span<int64_t> rows, int64_t* firsts,
                            uint64_t count, const PinionThreads& threads);

// Checks a table of unknown origin that is sized for `capacity` rows, apart from its keys. Returns
// what is wrong with it, or null.
const char* cpu_audit(const void* table, uint64_t bucket_count, uint64_t capacity);
// The checks of cpu_audit() that read only the header.
const char* cpu_audit_header(const void* table, uint64_t bucket_count, uint64_t capacity);

}  // namespace pinion::hash
