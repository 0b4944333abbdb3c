// Building and changing tables. Follows pinion/hash_layout.h. No lookup runs meanwhile.
//
// Between work-groups, OpenCL 1.2 orders only atomics on the same location. So a field that several
// work-items may write is always accessed atomically, and no work-item reads another's plain
// stores. All such fields have 32 bits, so the atomics need no extension.

typedef global PinionHashHeader Header;
typedef global PinionHashBucket Bucket;

// Visits the buckets from a hash's home on. The bound matters only to a damaged table.
#define FOR_EACH_BUCKET(index, hash, bucket_count)                                               \
  for (ulong index = pinion_hash_home_bucket(hash, bucket_count), left = bucket_count; left > 0; \
       index = pinion_hash_next_bucket(index, bucket_count), --left)

static Bucket* bucket_at(Header* table, ulong index) {
  return (Bucket*)(table + 1) + index;
}

static uint state_of(Bucket* bucket) {
  return atomic_or(&bucket->state, 0);
}

// Returns whether the bucket has a slot for the key at `position`. `duplicate` collects the
// position of the first duplicate key.
static bool claim_in(Bucket* bucket, const global ulong* keys, uint position,
                     global uint* duplicate) {
  for (uint slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
    const uint held = atomic_cmpxchg(&bucket->rows[slot], 0, position + 1);
    if (held == 0) {
      return true;
    }
    if (keys[held - 1] == keys[position]) {
      const uint other = atomic_min(&bucket->rows[slot], position + 1) - 1;
      atomic_min(duplicate, max(other, position));
      return true;
    }
  }
  return false;
}

// A build's first pass, on zeroed buckets. A slot stores only its key's position plus one, so one
// atomic claims it, and equal keys end up in the same slot in any order.
kernel void claim_slots(BUFFER(table), ulong bucket_count, ulong seed, BUFFER(keys), ulong count,
                        BUFFER(duplicate)) {
  FOR_EACH(position, count) {
    const ulong hash = pinion_hash_key(AT(ulong, keys)[position], seed);
    FOR_EACH_BUCKET(index, hash, bucket_count) {
      Bucket* bucket = bucket_at(AT(PinionHashHeader, table), index);
      if (claim_in(bucket, AT(ulong, keys), position, AT(uint, duplicate))) {
        break;
      }
      atomic_or(&bucket->state, pinion_hash_overflow_bit(hash));
    }
  }
}

kernel void finish_build(BUFFER(table), ulong bucket_count, ulong seed, BUFFER(keys), ulong count) {
  Header* table = AT(PinionHashHeader, table);
  FOR_EACH(index, bucket_count) {
    Bucket* bucket = bucket_at(table, index);
    for (uint slot = 0; slot < PINION_HASH_SLOTS && bucket->rows[slot] != 0; ++slot) {
      bucket->keys[slot] = AT(ulong, keys)[--bucket->rows[slot]];
      bucket->state |= pinion_hash_slot_bits(slot);
    }
  }
  if (get_global_id(0) == 0) {
    table->magic = PINION_HASH_MAGIC;
    table->version = PINION_HASH_LAYOUT_VERSION;
    table->seed = seed;
    table->rows = count;
    table->size = count;
  }
}

// Returns whether the word got a slot of this bucket. A new slot becomes taken and live at once, so
// a slot that looks erased was erased before this kernel, and its word can be read.
static bool add_to(Bucket* bucket, ulong word, uint row) {
  uint state = state_of(bucket);
  const uint erased = pinion_hash_taken_slots(state) & ~state;
  for (uint slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
    const uint live = 1U << slot;
    if ((erased & live) != 0 && bucket->keys[slot] == word &&
        (atomic_or(&bucket->state, live) & live) == 0) {
      bucket->rows[slot] = row;
      return true;
    }
  }
  // Lock-free: a compare-exchange fails only because another work-item's succeeded.
  while (pinion_hash_taken_slots(state) != PINION_HASH_LIVE_BITS) {
    const uint slot = popcount(pinion_hash_taken_slots(state));
    const uint seen = atomic_cmpxchg(&bucket->state, state, state | pinion_hash_slot_bits(slot));
    if (seen == state) {
      bucket->keys[slot] = word;
      bucket->rows[slot] = row;
      return true;
    }
    state = seen;
  }
  return false;
}

static void add(Header* table, ulong bucket_count, ulong seed, ulong word, uint row) {
  const ulong hash = pinion_hash_key(word, seed);
  FOR_EACH_BUCKET(index, hash, bucket_count) {
    Bucket* bucket = bucket_at(table, index);
    if (add_to(bucket, word, row)) {
      break;
    }
    atomic_or(&bucket->state, pinion_hash_overflow_bit(hash));
  }
}

kernel void append(BUFFER(table), ulong bucket_count, BUFFER(keys), BUFFER(rows), ulong count,
                   ulong row_end) {
  Header* table = AT(PinionHashHeader, table);
  FOR_EACH(i, count) {
    const uint row = IS_NULL(rows) ? row_end - count + i : AT(ulong, rows)[i];
    add(table, bucket_count, table->seed, AT(ulong, keys)[i], row);
  }
  if (get_global_id(0) == 0) {
    table->rows = row_end;
    table->size += count;
  }
}

// Returns whether this work-item erased the pair. If several have the same pair, only one does.
static bool erase_pair(Header* table, ulong bucket_count, ulong word, long row) {
  const ulong hash = pinion_hash_key(word, table->seed);
  FOR_EACH_BUCKET(index, hash, bucket_count) {
    Bucket* bucket = bucket_at(table, index);
    const uint state = state_of(bucket);
    for (uint slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
      const uint live = 1U << slot;
      if ((state & live) != 0 && bucket->keys[slot] == word && bucket->rows[slot] == row &&
          (atomic_and(&bucket->state, ~live) & live) != 0) {
        return true;
      }
    }
    if ((state & pinion_hash_overflow_bit(hash)) == 0) {
      break;
    }
  }
  return false;
}

kernel void erase(BUFFER(table), ulong bucket_count, BUFFER(keys), BUFFER(rows), ulong count) {
  Header* table = AT(PinionHashHeader, table);
  FOR_EACH(i, count) {
    const long row = AT(long, rows)[i];
    if (row >= 0 && erase_pair(table, bucket_count, AT(ulong, keys)[i], row)) {
      atomic_dec((global uint*)&table->size);  // its high half is zero
    }
  }
}

// The destination table must be zeroed.
kernel void rehash(BUFFER(table), ulong bucket_count, BUFFER(from), ulong from_bucket_count) {
  Header* table = AT(PinionHashHeader, table);
  Header* from = AT(PinionHashHeader, from);
  FOR_EACH(index, from_bucket_count) {
    const Bucket* bucket = bucket_at(from, index);
    for (uint slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
      if (((bucket->state >> slot) & 1) != 0) {
        add(table, bucket_count, from->seed, bucket->keys[slot], bucket->rows[slot]);
      }
    }
  }
  if (get_global_id(0) == 0) {
    *table = *from;
  }
}
