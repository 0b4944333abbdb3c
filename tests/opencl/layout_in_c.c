/* What a vendor's kernel in C would do. FIND names each build of it. */
#include <pinion/embedding_initializer.h>
#include <pinion/hash_layout.h>

/* NOLINTNEXTLINE(misc-use-internal-linkage): layout_test.cpp declares it. */
int64_t FIND(const void* table, uint64_t capacity, uint64_t row_count, uint64_t word) {
  return pinion_hash_find(table, PINION_HASH_BUCKETS_FOR(capacity), row_count, word);
}
