// One pass of every reduction. Follows tensors.cl.

enum { SUM, SUM_OF_SQUARES, MAX, MIN };

// A work-item folds every `step`th element of a row, within `span` positions of its first.
typedef struct {
  ulong step;
  ulong span;
  int fold;
  int type;
} Pass;

// As on the CPU, NaN beats any number, and the lower index wins a tie.
static bool beats(int fold, T value, long place, T best, long best_place) {
  if (value == best || (value != value && best != best)) {
    return place < best_place;
  }
  return value != value || (fold == MAX ? value > best : value < best);
}

// `outer` gives a work-item its offsets in `to`, `to_places` and `from`, and its first position in
// `row`. `from_places` is an earlier pass's `to_places`, and is laid out as `from` is.
kernel void reduce(BUFFER(to), BUFFER(to_places), BUFFER(from), BUFFER(from_places), Walk outer,
                   Walk row, Pass pass) {
  FOR_EACH(item, outer.count) {
    const ulong4 at = offsets_at(&outer, item);
    const ulong end = min(at.w + pass.span, row.count);
    T result = 0;
    long result_place = 0;
    for (ulong position = at.w; position < end;) {
      // Up to the end of the row's innermost dimension, an offset needs no division.
      const ulong length = row.dimensions[0].size;
      const ulong stop = min(end, position - (position % length) + length);
      const ulong stride = pass.step * row.dimensions[0].strides[0];
      ulong offset = at.z + offsets_at(&row, position).x;
#if IS_CPU && IS_REAL
      if (pass.fold == SUM && stride == 1) {
        float8 sums = 0;
        for (; position + 8 <= stop; position += 8, offset += 8) {
          sums += vload8(0, AT(float, from) + offset);
        }
        result += dot(sums.lo + sums.hi, (float4)1);
      }
#endif
      for (; position < stop; position += pass.step, offset += stride) {
        const T value = load_element(AT(uchar, from), pass.type, offset);
        if (pass.fold <= SUM_OF_SQUARES) {
          result += pass.fold == SUM ? value : value * value;
          continue;
        }
        const long place = IS_NULL(from_places) ? position : AT(long, from_places)[offset];
        if (position == at.w || beats(pass.fold, value, place, result, result_place)) {
          result = value;
          result_place = place;
        }
      }
    }
    if (!IS_NULL(to)) {
      store_element(AT(uchar, to), pass.type, at.x, result);
    }
    if (!IS_NULL(to_places)) {
      AT(long, to_places)[at.y] = result_place;
    }
  }
}
