// Lists the coordinates of a mask's ones. Each work-item has a piece of `length` elements.

typedef struct {
  ulong of[8];
} Sizes;

kernel void count_nonzero(BUFFER(counts), BUFFER(mask), ulong count, ulong pieces, ulong length) {
  FOR_EACH(piece, pieces) {
    ulong ones = 0;
    for (ulong i = piece * length; i < min((piece + 1) * length, count); ++i) {
      ones += AT(uchar, mask)[i] != 0;
    }
    AT(ulong, counts)[piece] = ones;
  }
}

kernel void list_nonzero(BUFFER(to), BUFFER(counts), BUFFER(mask), ulong count, ulong pieces,
                         ulong length, uint rank, Sizes sizes) {
  FOR_EACH(piece, pieces) {
    global long* row = AT(long, to);
    for (ulong earlier = 0; earlier < piece; ++earlier) {
      row += AT(ulong, counts)[earlier] * rank;
    }
    for (ulong i = piece * length; i < min((piece + 1) * length, count); ++i) {
      if (AT(uchar, mask)[i] != 0) {
        ulong rest = i;
#pragma unroll
        for (uint d = 7; d > 0; --d) {
          if (d < rank) {
            row[d] = rest % sizes.of[d];
            rest /= sizes.of[d];
          }
        }
        row[0] = rest;
        row += rank;
      }
    }
  }
}
