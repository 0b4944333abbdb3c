// Lookups. Follows lanes.cl and pinion/hash_layout.h. No kernel changes the table meanwhile.

typedef struct {
  const global PinionHashBucket* buckets;
  ulong bucket_count;
  ulong row_count;
  ulong seed;
} Table;

#define TABLE_AT(header, bucket_count, row_count) \
  {(const global PinionHashBucket*)((header) + 1), bucket_count, row_count, (header)->seed}

// One bit for each live slot that holds `word`.
static uint live_slots_with(const global PinionHashBucket* bucket, ulong word) {
  uint slots = 0;
  for (uint slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
    slots |= (uint)(bucket->keys[slot] == word) << slot;
  }
  return slots & bucket->state;
}

static uint first_slot(uint slots) {
  return 31 - clz(slots & -slots);
}

// Concatenated strings, as in PinionHashText.
typedef struct {
  const global long* ends;
  const global uchar* bytes;
  ulong byte_count;
} Texts;

// The start of a string, as x, and its length, as y. A string whose ends are damaged is empty.
static ulong2 text_at(Texts texts, ulong index) {
  const ulong begin = index == 0 ? 0 : texts.ends[index - 1];
  const ulong end = texts.ends[index];
  return begin <= end && end <= texts.byte_count ? (ulong2)(begin, end - begin) : (ulong2)(0, 0);
}

static bool same_text(Texts keys, ulong row, Texts queries, ulong i) {
  const ulong2 key = text_at(keys, row);
  const ulong2 query = text_at(queries, i);
  bool same = key.y == query.y;
  for (ulong byte = 0; same && byte < key.y; ++byte) {
    same = keys.bytes[key.x + byte] == queries.bytes[query.x + byte];
  }
  return same;
}

// As pinion_hash_find(), but the row's string must equal query i's too.
static long find_text(Table table, ulong word, Texts keys, Texts queries, ulong i) {
  const ulong hash = pinion_hash_key(word, table.seed);
  ulong index = pinion_hash_home_bucket(hash, table.bucket_count);
  for (ulong visited = 0; visited < PINION_HASH_MAX_PROBES(table.bucket_count); ++visited) {
    const global PinionHashBucket* bucket = table.buckets + index;
    for (uint slots = live_slots_with(bucket, word); slots != 0; slots &= slots - 1) {
      const uint row = bucket->rows[first_slot(slots)];
      if (row < table.row_count && same_text(keys, row, queries, i)) {
        return row;
      }
    }
    if ((bucket->state & pinion_hash_overflow_bit(hash)) == 0) {
      break;
    }
    index = pinion_hash_next_bucket(index, table.bucket_count);
  }
  return -1;
}

// A GPU hides memory latency behind other work-items. A CPU runs work-items in sequence, so each
// prefetches a later query's bucket. OpenCL's own prefetch() may do nothing.
static void prefetch_bucket(Table table, const global ulong* queries, ulong i, ulong count) {
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__)) && IS_CPU
  const ulong hash = pinion_hash_key(queries[min(i + 16, count - 1)], table.seed);
  __builtin_prefetch(
      (const void*)(size_t)(table.buckets + pinion_hash_home_bucket(hash, table.bucket_count)));
#endif
}

// Most searches end in the home bucket. Those are handled without branching on hit or miss.
static long find_number(Table table, ulong word) {
  const ulong hash = pinion_hash_key(word, table.seed);
  const global PinionHashBucket* home =
      table.buckets + pinion_hash_home_bucket(hash, table.bucket_count);
  const uint slots = live_slots_with(home, word);
  const uint row = home->rows[first_slot(slots | (1U << (PINION_HASH_SLOTS - 1)))];
  const long hit = -(long)((slots != 0) & (row < table.row_count));
  if ((~hit & (slots | (home->state & pinion_hash_overflow_bit(hash)))) != 0) {
    return pinion_hash_find(table.buckets - 1, table.bucket_count, table.row_count, word);
  }
  return row | ~hit;
}

// The commonest lookup: numbers, and only their rows.
kernel void find_numbers(BUFFER(table), ulong bucket_count, ulong row_count, BUFFER(queries),
                         BUFFER(valid), ulong count, BUFFER(rows)) {
  const Table table = TABLE_AT(AT(PinionHashHeader, table), bucket_count, row_count);
  FOR_EACH(i, count) {
    prefetch_bucket(table, AT(ulong, queries), i, count);
    const bool is_valid = IS_NULL(valid) || AT(uchar, valid)[i] != 0;
    AT(long, rows)[i] = is_valid ? find_number(table, AT(ulong, queries)[i]) : -1;
  }
}

// The general lookup. Every lane of a row repeats the probe, which a GPU merges into one read.
kernel void find_and_gather(BUFFER(table), ulong bucket_count, ulong row_count, BUFFER(queries),
                            BUFFER(valid), ulong count, BUFFER(rows), BUFFER(key_ends),
                            BUFFER(key_bytes), ulong key_byte_count, BUFFER(query_ends),
                            BUFFER(query_bytes), ulong query_byte_count, BUFFER(out),
                            BUFFER(values), ulong row_stride, Lanes lanes, uint unit,
                            uchar16 fill) {
  const Table table = TABLE_AT(AT(PinionHashHeader, table), bucket_count, row_count);
  const Texts keys = {AT(long, key_ends), AT(uchar, key_bytes), key_byte_count};
  const Texts queries = {AT(long, query_ends), AT(uchar, query_bytes), query_byte_count};
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong i = share.row;
    prefetch_bucket(table, AT(ulong, queries), i, count);
    long row = -1;
    if (IS_NULL(valid) || AT(uchar, valid)[i] != 0) {
      const ulong word = AT(ulong, queries)[i];
      row = IS_NULL(key_ends) ? find_number(table, word) : find_text(table, word, keys, queries, i);
    }
    if (!IS_NULL(rows) && share.begin == 0) {
      AT(long, rows)[i] = row;
    }
    global uchar* to = AT(uchar, out) + (i * lanes.length * unit);
    if (row >= 0) {
      copy_share(to, AT(uchar, values) + (row * row_stride), share, unit);
    } else {
      fill_share(to, fill, share, unit);
    }
  }
}
