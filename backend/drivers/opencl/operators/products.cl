// Matrix products on a CPU, where one work-item keeps a tile of the result in vector registers.

#define ROWS 8
#define COLUMNS 32
#define ONE_ITEM __attribute__((reqd_work_group_size(1, 1, 1)))

// A batch of matrices whose lines, rows or columns, each have `depth` terms. Strides count floats.
typedef struct {
  ulong lines;
  ulong batch_stride;
  ulong panel_stride;  // from the lines of one tile to those of the next
  ulong line_stride;
  ulong term_stride;
} Factor;

// Copies each `width` lines to a panel in which they are adjacent. The last is padded with zeros.
kernel ONE_ITEM void pack(BUFFER(to), BUFFER(from), Factor factor, ulong count, ulong depth,
                          uint width) {
  const ulong panels = (factor.lines + width - 1) / width;
  FOR_EACH(item, count) {
    const ulong first = item % panels * width;
    const uint used = min(factor.lines - first, (ulong)width);
    const global float* from =
        AT(float, from) + (item / panels * factor.batch_stride) + (first * factor.line_stride);
    global float* to = AT(float, to) + (item * depth * width);
    for (ulong k = 0; k < depth; ++k, from += factor.term_stride, to += width) {
      uint line = 0;
      for (; factor.line_stride == 1 && line + 8 <= used; line += 8) {
        vstore8(vload8(0, from + line), 0, to + line);
      }
      for (; line < width; ++line) {
        to[line] = line < used ? from[line * factor.line_stride] : 0;
      }
    }
  }
}

typedef struct {
  Factor a;
  Factor b;  // packed
  ulong count;  // of tiles
  ulong depth;
  ulong strides[3];  // of the result
  float alpha;
  float beta;
} Tiling;

static void store_sums(global float* to, ulong stride, long used, float16 sums, float beta) {
  if (stride == 1 && used >= 16) {
    vstore16(beta != 0 ? sums + (beta * vload16(0, to)) : sums, 0, to);
    return;
  }
  for (long i = 0; i < min(used, 16L); ++i, to += stride) {
    *to = beta != 0 ? sums.s0 + (beta * *to) : sums.s0;
    sums = sums.s123456789abcdef0;
  }
}

// Adjacent work-items share a panel of `b`, which so stays in the cache.
kernel ONE_ITEM void multiply(BUFFER(to), BUFFER(a), BUFFER(b), Tiling job) {
  const ulong down = (job.a.lines + ROWS - 1) / ROWS;
  const ulong across = (job.b.lines + COLUMNS - 1) / COLUMNS;
  FOR_EACH(item, job.count) {
    const ulong row = item % down * ROWS;
    const ulong column = item / down % across * COLUMNS;
    const ulong matrix = item / down / across;
    const ulong last = min(job.a.lines - row, (ulong)ROWS) - 1;
    const global float* a =
        AT(float, a) + (matrix * job.a.batch_stride) + (row / ROWS * job.a.panel_stride);
    const global float* b =
        AT(float, b) + (matrix * job.b.batch_stride) + (column / COLUMNS * job.b.panel_stride);
    float16 left[ROWS] = {0};
    float16 right[ROWS] = {0};
    for (ulong k = 0; k < job.depth; ++k, a += job.a.term_stride, b += COLUMNS) {
      const float16 low = vload16(0, b);
      const float16 high = vload16(1, b);
#pragma unroll
      for (ulong i = 0; i < ROWS; ++i) {
        const float factor = a[min(i, last) * job.a.line_stride];
        left[i] += factor * low;
        right[i] += factor * high;
      }
    }
    global float* to = AT(float, to) + (matrix * job.strides[0]) + (column * job.strides[2]);
    const long used = job.b.lines - column;
#pragma unroll
    for (ulong i = 0; i < ROWS; ++i) {
      if (i <= last) {
        global float* start = to + ((row + i) * job.strides[1]);
        store_sums(start, job.strides[2], used, job.alpha * left[i], job.beta);
        store_sums(start + (16 * job.strides[2]), job.strides[2], used - 16, job.alpha * right[i],
                   job.beta);
      }
    }
  }
}
