// A stable merge sort of a scatter's terms, and their sums. Follows lanes.cl and tensors.cl.

// The terms that one work-item lists or merges.
#define PIECE 16

// The offsets of a term's first element.
typedef struct {
  ulong target;
  ulong source;
} Term;

// Leaves each piece sorted. `walk` covers the target, the source and `index`, and a term is
// `length` of its positions.
kernel void list_terms(BUFFER(terms), ulong count, ulong length, Walk walk, BUFFER(index),
                       ulong stride) {
  global Term* terms = AT(Term, terms);
  FOR_EACH(piece, (count + PIECE - 1) / PIECE) {
    const ulong begin = piece * PIECE;
    for (ulong k = begin; k < min(begin + PIECE, count); ++k) {
      const ulong4 at = offsets_at(&walk, k * length);
      const Term term = {at.x + (AT(long, index)[at.z] * stride), at.y};
      ulong place = k;
      for (; place > begin && terms[place - 1].target > term.target; --place) {
        terms[place] = terms[place - 1];
      }
      terms[place] = term;
    }
  }
}

// Merges each pair of sorted runs, whose length is a power of two. A binary search tells a
// work-item how many terms of either run come before its piece.
kernel void merge_terms(BUFFER(to), BUFFER(from), ulong count, ulong run) {
  const global Term* from = AT(Term, from);
  FOR_EACH(piece, (count + PIECE - 1) / PIECE) {
    const ulong begin = piece * PIECE;
    const ulong start = begin & ~((2 * run) - 1);
    const ulong middle = min(start + run, count);
    const ulong end = min(middle + run, count);
    ulong left = start + sub_sat(begin - start, end - middle);
    for (ulong high = min(begin, middle); left < high;) {
      const ulong probe = (left + high) / 2;
      if (from[probe].target <= from[middle + (begin - probe) - 1].target) {
        left = probe + 1;
      } else {
        high = probe;
      }
    }
    ulong right = middle + (begin - left);
    for (ulong k = begin; k < min(begin + PIECE, count); ++k) {
      const bool takes_left =
          right == end || (left < middle && from[left].target <= from[right].target);
      AT(Term, to)[k] = from[takes_left ? left : right];
      left += takes_left;
      right += !takes_left;
    }
  }
}

// One work-item must not add millions of terms, or a GPU's watchdog would end the kernel. So where
// an aligned block of BLOCK terms has one target, its sum is made first, and then the sums of BLOCK
// such blocks.
#define BLOCK 1024UL

typedef struct {
  ulong count;  // of terms
  ulong from_stride;
  ulong to_stride;
  int type;
  int levels;  // how many sizes of block have been summed
} Sums;

// Where the sum of the block that starts at term `k` is. The larger blocks follow the smaller.
static ulong place_of_block(Sums sums, int level, ulong k) {
  return level == 1 ? k / BLOCK : (sums.count / BLOCK) + (k / (BLOCK * BLOCK));
}

// Adds element `i` of the terms from `k` to `end`, in order.
static T add_run(T total, ulong k, ulong end, ulong i, ulong length, const global Term* terms,
                 const global uchar* from, const global T* blocks, Sums sums) {
  while (k < end) {
    if (sums.levels > 1 && k % (BLOCK * BLOCK) == 0 && k + (BLOCK * BLOCK) <= end) {
      total += blocks[(place_of_block(sums, 2, k) * length) + i];
      k += BLOCK * BLOCK;
    } else if (sums.levels > 0 && k % BLOCK == 0 && k + BLOCK <= end) {
      total += blocks[(place_of_block(sums, 1, k) * length) + i];
      k += BLOCK;
    } else {
      total += load_element(from, sums.type, terms[k++].source + (i * sums.from_stride));
    }
  }
  return total;
}

kernel void add_blocks(BUFFER(blocks), BUFFER(from), BUFFER(terms), Sums sums, Lanes lanes) {
  const global Term* terms = AT(Term, terms);
  const ulong size = sums.levels == 0 ? BLOCK : BLOCK * BLOCK;
  FOR_EACH(item, (sums.count / size) << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong k = share.row * size;
    if (terms[k].target == terms[k + size - 1].target) {
      FOR_EACH_IN(i, share) {
        AT(T, blocks)[(place_of_block(sums, sums.levels + 1, k) * lanes.length) + i] =
            add_run(0, k, k + size, i, lanes.length, terms, AT(uchar, from), AT(T, blocks), sums);
      }
    }
  }
}

// Only the work-items of a target's first term run. They add all of that target's terms, or with
// `replaces` store the last.
kernel void add_terms(BUFFER(to), BUFFER(blocks), BUFFER(from), BUFFER(terms), Sums sums,
                      Lanes lanes, int replaces) {
  const global Term* terms = AT(Term, terms);
  FOR_EACH(item, sums.count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong target = terms[share.row].target;
    if (share.row > 0 && terms[share.row - 1].target == target) {
      continue;
    }
    ulong last = share.row;
    for (ulong step = 1; step > 0;) {
      const bool inside = last + step < sums.count && terms[last + step].target == target;
      last += inside ? step : 0;
      step = inside ? step * 2 : step / 2;
    }
    FOR_EACH_IN(i, share) {
      const ulong at = target + (i * sums.to_stride);
      const T total =
          replaces ? load_element(AT(uchar, from), sums.type,
                                  terms[last].source + (i * sums.from_stride))
                   : add_run(load_element(AT(uchar, to), sums.type, at), share.row, last + 1, i,
                             lanes.length, terms, AT(uchar, from), AT(T, blocks), sums);
      store_element(AT(uchar, to), sums.type, at, total);
    }
  }
}
