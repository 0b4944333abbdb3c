// Fills, and copies of rows that are chosen by index. Follows lanes.cl.

// Fills `head` bytes, then aligned blocks of 16, then `tail` bytes. `pattern` is one aligned block.
kernel void fill(BUFFER(to), uint head, Lanes blocks, uint tail, uchar16 pattern) {
  global uchar* body = AT(uchar, to) + head;
  FOR_EACH(item, 1UL << blocks.shift) {
    const Share share = share_of(blocks, item);
    FOR_EACH_IN(i, share) {
      ((global uchar16*)body)[i] = pattern;
    }
  }
  if (get_global_id(0) == 0) {
    for (uint i = 0; i < head; ++i) {
      AT(uchar, to)[i] = pattern_from(pattern, 16 - head + i);
    }
    for (uint i = 0; i < tail; ++i) {
      body[(blocks.length * 16) + i] = pattern_from(pattern, i);
    }
  }
}

kernel void gather_rows(BUFFER(packed), BUFFER(table), ulong row_stride, BUFFER(indices),
                        ulong count, Lanes lanes, uint unit) {
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const long index = AT(long, indices)[share.row];
    if (index >= 0) {
      copy_share(AT(uchar, packed) + (share.row * lanes.length * unit),
                 AT(uchar, table) + (index * row_stride), share,
                 unit);
    }
  }
}

// Whether position `i` is the one that writes its row. Without this, a repeated index would get a
// mixture of rows. `claims` is a hash set of positions plus one, which is at most half full.
static bool wins_row(global uint* claims, uint claim_bits, const global long* indices, uint i) {
  const uint start = ((ulong)indices[i] * 0x9E3779B97F4A7C15UL) >> (64 - claim_bits);
  for (uint slot = start;; slot = (slot + 1) & ((1U << claim_bits) - 1)) {
    const uint held = atomic_cmpxchg(claims + slot, 0, i + 1);
    if (held == 0 || indices[held - 1] == indices[i]) {
      return held == 0 || held == i + 1;
    }
  }
}

kernel void scatter_rows(BUFFER(packed), BUFFER(table), ulong row_stride, BUFFER(indices),
                         ulong count, Lanes lanes, uint unit, BUFFER(claims), uint claim_bits) {
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const long index = AT(long, indices)[share.row];
    if (index >= 0 && wins_row(AT(uint, claims), claim_bits, AT(long, indices), share.row)) {
      copy_share(AT(uchar, table) + (index * row_stride),
                 AT(uchar, packed) + (share.row * lanes.length * unit), share,
                 unit);
    }
  }
}
