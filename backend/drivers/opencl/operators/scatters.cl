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

// Only the work-items of a target's first term run, and they add all of that target's terms.
kernel void add_terms(BUFFER(to), ulong to_stride, BUFFER(from), ulong from_stride, BUFFER(terms),
                      ulong count, Lanes lanes) {
  const global Term* terms = AT(Term, terms);
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong target = terms[share.row].target;
    if (share.row > 0 && terms[share.row - 1].target == target) {
      continue;
    }
    for (ulong k = share.row; k < count && terms[k].target == target; ++k) {
      const global T* source = AT(T, from) + terms[k].source;
      FOR_EACH_IN(i, share) {
        AT(T, to)[target + (i * to_stride)] += source[i * from_stride];
      }
    }
  }
}
