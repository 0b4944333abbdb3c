// Pooling, optimizer steps and quantised rows. Follows lanes.cl and halves.cl. Sums are in the
// CPU's order and use no atomics, so they are reproducible. The driver defines CHUNK and CPU_BLOCK.

#pragma OPENCL FP_CONTRACT OFF

// The scalar fields of a PinionEmbeddingPool.
typedef struct {
  ulong width;
  ulong row_count;
  ulong row_stride;
  ulong bags;
  long type;
} Pool;

// A work-item sums up to BLOCK adjacent columns: one on a GPU, and some vectors' worth on a CPU.
// A row has 2^shift work-items, which spares each of them a division.
#define BLOCK (IS_CPU ? CPU_BLOCK : 1)

typedef struct {
  ulong row;
  ulong column;
  uint count;  // 0 if this work-item has no columns
} Block;

static Block block_of(Pool pool, uint shift, ulong item) {
  const ulong column = (item & ((1UL << shift) - 1)) * BLOCK;
  const Block block = {item >> shift, column, min(sub_sat(pool.width, column), (ulong)BLOCK)};
  return block;
}

#define FOR_EACH_COLUMN(i, block) for (uint i = 0; i < (BLOCK == 1 ? 1 : (block).count); ++i)

// Sums the rows at the positions from `begin` up to `end`. `weights` may be NULL.
static void sum_rows(float* sums, Pool pool, Block block, const global uchar* table,
                     const global ulong* rows, const global float* weights, ulong begin,
                     ulong end) {
  FOR_EACH_COLUMN(i, block) {
    sums[i] = 0;
  }
  for (ulong position = begin; position < end; ++position) {
    if (rows[position] < pool.row_count) {
      const ulong start = (rows[position] * pool.row_stride) + block.column;
      const float weight = weights != 0 ? weights[position] : 1;
      FOR_EACH_COLUMN(i, block) {
        sums[i] += weight * load_float(table, pool.type, start + i);
      }
    }
  }
}

// The row of scratch for a long bag's chunk. At most two chunks start among CHUNK positions: the
// last of one long bag, and the first of the next.
static ulong scratch_row(ulong chunk_start, ulong bag_start) {
  return (2 * (chunk_start / CHUNK)) + (chunk_start == bag_start ? 1 : 0);
}

// The last bag that starts at or before `position`, or else the first.
static ulong bag_at(const global ulong* offsets, ulong bags, ulong position) {
  ulong bag = 0;
  for (ulong after = bags; after - bag > 1;) {
    const ulong middle = (bag + after) / 2;
    if (offsets[middle] <= position) {
      bag = middle;
    } else {
      after = middle;
    }
  }
  return bag;
}

// Sums each chunk of a long bag into its scratch row. Each window of CHUNK positions has two rows.
// The odd row is for a bag that starts in the window, and so contains its last position. The even
// row is for a bag that started earlier and contains its first position.
kernel void sum_chunks(Pool pool, uint shift, BUFFER(table), BUFFER(rows), BUFFER(offsets),
                       BUFFER(weights), BUFFER(scratch), ulong scratch_rows) {
  const global ulong* offsets = AT(ulong, offsets);
  FOR_EACH(item, scratch_rows << shift) {
    const Block block = block_of(pool, shift, item);
    const ulong window = block.row / 2 * CHUNK;
    const ulong bag = bag_at(offsets, pool.bags, window + (block.row % 2 * (CHUNK - 1)));
    const ulong first = offsets[bag];
    const ulong last = offsets[bag + 1];
    const ulong chunk = window + (first % CHUNK);
    if (block.count > 0 && last - first > CHUNK && chunk >= first && chunk < last &&
        scratch_row(chunk, first) == block.row) {
      float sums[BLOCK];
      sum_rows(sums, pool, block, AT(uchar, table), AT(ulong, rows),
               AT(float, weights), chunk, min(chunk + CHUNK, last));
      FOR_EACH_COLUMN(i, block) {
        AT(float, scratch)[(block.row * pool.width) + block.column + i] = sums[i];
      }
    }
  }
}

static float mean_divisor(Pool pool, const global ulong* rows, ulong begin, ulong end) {
  ulong count = 0;
  for (ulong position = begin; position < end; ++position) {
    count += rows[position] < pool.row_count ? 1 : 0;
  }
  return max(count, 1UL);
}

kernel void sum_bags(Pool pool, uint shift, BUFFER(table), BUFFER(rows), BUFFER(offsets),
                     BUFFER(weights), BUFFER(scratch), BUFFER(divisors), BUFFER(out)) {
  FOR_EACH(item, pool.bags << shift) {
    const Block block = block_of(pool, shift, item);
    if (block.count == 0) {
      continue;
    }
    const ulong first = AT(ulong, offsets)[block.row];
    const ulong last = AT(ulong, offsets)[block.row + 1];
    const float divisor = IS_NULL(divisors) ? 1 : mean_divisor(pool, AT(ulong, rows), first, last);
    if (!IS_NULL(divisors) && block.column == 0) {
      AT(float, divisors)[block.row] = divisor;
    }
    const bool is_long = last - first > CHUNK;
    float sums[BLOCK];
    sum_rows(sums, pool, block, AT(uchar, table), AT(ulong, rows),
             AT(float, weights), first, is_long ? first : last);
    for (ulong chunk = first; is_long && chunk < last; chunk += CHUNK) {
      const ulong start = (scratch_row(chunk, first) * pool.width) + block.column;
      FOR_EACH_COLUMN(i, block) {
        sums[i] += AT(float, scratch)[start + i];
      }
    }
    // Some devices do not divide exactly, even by 1.
    FOR_EACH_COLUMN(i, block) {
      store_float(AT(uchar, out), pool.type, (block.row * pool.width) + block.column + i,
                  divisor != 1 ? sums[i] / divisor : sums[i]);
    }
  }
}

// A pool without offsets. Here `row_stride` is in bytes.
kernel void copy_rows(BUFFER(table), ulong row_count, ulong row_stride, BUFFER(rows), ulong count,
                      BUFFER(out), Lanes lanes, uint unit) {
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong row = AT(ulong, rows)[share.row];
    global uchar* to = AT(uchar, out) + (share.row * lanes.length * unit);
    if (row < row_count) {
      copy_share(to, AT(uchar, table) + (row * row_stride), share, unit);
    } else {
      fill_share(to, (uchar16)0, share, unit);
    }
  }
}

// The PinionStepRules of embedding_extension.h.
enum { SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM };

// The scalar fields of a PinionEmbeddingStep. share1 is 1 - beta1, and share2 is 1 - beta2.
typedef struct {
  int type;
  int rule;
  float rate;
  float decay;
  float eps;
  float share1;
  float share2;
  uint rounding_seed;
} Step;

// A float that `type` holds exactly, chosen as embedding_extension.h says.
static float round_stochastically(float number, int type, ulong element, uint seed) {
  uint noise = ((uint)(element ^ (element >> 32)) * 0x9E3779B9U) + (seed * 0x7F4A7C15U);
  noise = (noise ^ (noise >> 16)) * 0x85EBCA6BU;
  noise = (noise ^ (noise >> 13)) * 0xC2B2AE35U;
  const uint dropped = type == BFLOAT16 ? 16 : 13;
  // A subnormal float16 has the last place of the least normal one.
  const float lift = type == FLOAT16 && fabs(number) < 0x1p-14F ? 0x1p-14F : 0;
  const uint noisy = as_uint(fabs(number) + lift) + (noise >> (32 - dropped));
  return isnan(number) ? number : copysign(as_float(noisy >> dropped << dropped) - lift, number);
}

// Row-wise Adagrad's first pass. It keeps eight partial sums, as the CPU does.
kernel void add_mean_squares(int type, ulong width, BUFFER(gradient), BUFFER(rows), ulong count,
                             BUFFER(squares)) {
  FOR_EACH(i, count) {
    float parts[8] = {0, 0, 0, 0, 0, 0, 0, 0};
    ulong column = 0;
    for (; column + 8 <= width; column += 8) {
      for (uint part = 0; part < 8; ++part) {
        const float g = load_float(AT(uchar, gradient), type, (i * width) + column + part);
        parts[part] += g * g;
      }
    }
    float sum = 0;
    for (uint part = 0; part < 8; ++part) {
      sum += parts[part];
    }
    for (; column < width; ++column) {
      const float g = load_float(AT(uchar, gradient), type, (i * width) + column);
      sum += g * g;
    }
    AT(float, squares)[IS_NULL(rows) ? i : AT(ulong, rows)[i]] += sum / (float)width;
  }
}

kernel void step_rows(Step settings, Lanes lanes, BUFFER(gradient), BUFFER(rows), ulong count,
                      BUFFER(weight), BUFFER(squares), BUFFER(averages)) {
  global float* squares = AT(float, squares);
  global float* averages = AT(float, averages);
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong row = IS_NULL(rows) ? share.row : AT(ulong, rows)[share.row];
    const float scale =
        settings.rule == ROW_WISE_ADAGRAD ? 1 / (sqrt(squares[row]) + settings.eps) : 1;
    FOR_EACH_IN(column, share) {
      const ulong at = (row * lanes.length) + column;
      const float g = load_float(
          AT(uchar, gradient), settings.type, (share.row * lanes.length) + column);
      float direction = scale * g;
      if (settings.rule == ADAGRAD) {
        squares[at] += g * g;
        direction = g / (sqrt(squares[at]) + settings.eps);
      } else if (settings.rule == ADAM) {
        const float average = averages[at] += settings.share1 * (g - averages[at]);
        const float square = squares[at] += settings.share2 * ((g * g) - squares[at]);
        direction = average / (sqrt(square) + settings.eps);
      }
      const float old = load_float(AT(uchar, weight), settings.type, at);
      float result = (settings.decay * old) - (settings.rate * direction);
      if (settings.rounding_seed != 0 && settings.type != FLOAT32) {
        result = round_stochastically(result, settings.type, at, settings.rounding_seed);
      }
      store_float(AT(uchar, weight), settings.type, at, result);
    }
  }
}

kernel void expand_rows(int type, uint bits, Lanes lanes, BUFFER(table), ulong row_count,
                        ulong row_bytes, BUFFER(rows), ulong count, float fill, BUFFER(out)) {
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong row = IS_NULL(rows) ? share.row : AT(ulong, rows)[share.row];
    const ulong first = share.row * lanes.length;
    if (row >= row_count) {
      FOR_EACH_IN(i, share) {
        store_float(AT(uchar, out), type, first + i, fill);
      }
      continue;
    }
    const global uchar* codes = AT(uchar, table) + (row * row_bytes);
    const global float* scale = (const global float*)(codes + row_bytes) - 2;
    FOR_EACH_IN(i, share) {
      const uint code = bits == 8 ? codes[i] : (codes[i / 2] >> (i % 2 * 4)) & 15;
      store_float(AT(uchar, out), type, first + i, (code * scale[0]) + scale[1]);
    }
  }
}
