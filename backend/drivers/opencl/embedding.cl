// The embedding extension. Follows lanes.cl, halves.cl, batch.cl, pinion/hash_layout.h and
// pinion/embedding_initializer.h. Sums are in the CPU's order and use no atomics, so they are
// reproducible. The driver defines CHUNK and CPU_BLOCK.

// A PinionEmbeddingPool.
typedef struct {
  ulong width;
  ulong row_count;
  ulong row_stride;
  ulong out_stride;
  ulong bags;
  long type;
  ulong shift;
  Place table;
  Place rows;
  Place offsets;
  Place weights;
  Place scratch;
  Place divisors;
  Place out;
} Pool;

// A work-item sums up to BLOCK adjacent columns: one on a GPU, and some vectors' worth on a CPU.
// A row has 2^shift work-items, which spares each of them a division.
#define BLOCK (IS_CPU ? CPU_BLOCK : 1)

typedef struct {
  ulong row;
  ulong column;
  uint count;  // 0 if this work-item has no columns
} Block;

static Block block_of(Pool pool, ulong item) {
  const ulong column = (item & ((1UL << pool.shift) - 1)) * BLOCK;
  const Block block = {item >> pool.shift, column, min(sub_sat(pool.width, column), (ulong)BLOCK)};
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

// Sums each chunk of a long bag into its scratch row. Each window of CHUNK positions has two rows.
// The odd row is for a bag that starts in the window, and so contains its last position. The even
// row is for a bag that started earlier and contains its first position.
kernel void sum_chunks(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Pool, pool, item, any);
    const global ulong* offsets = PLACED(ulong, pool.offsets);
    const Block block = block_of(pool, item);
    const ulong window = block.row / 2 * CHUNK;
    const ulong bag = owner_of(offsets, pool.bags, window + (block.row % 2 * (CHUNK - 1)));
    const ulong first = offsets[bag];
    const ulong last = offsets[bag + 1];
    const ulong chunk = window + (first % CHUNK);
    if (block.count > 0 && last - first > CHUNK && chunk >= first && chunk < last &&
        scratch_row(chunk, first) == block.row) {
      float sums[BLOCK];
      sum_rows(sums, pool, block, PLACED(uchar, pool.table), PLACED(ulong, pool.rows),
               PLACED(float, pool.weights), chunk, min(chunk + CHUNK, last));
      global float* scratch = PLACED(float, pool.scratch);
      FOR_EACH_COLUMN(i, block) {
        scratch[(block.row * pool.width) + block.column + i] = sums[i];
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

kernel void sum_bags(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Pool, pool, item, any);
    const Block block = block_of(pool, item);
    if (block.count == 0) {
      continue;
    }
    const global ulong* rows = PLACED(ulong, pool.rows);
    const global ulong* bounds = PLACED(ulong, pool.offsets) + block.row;
    const ulong first = bounds[0];
    const ulong last = bounds[1];
    global float* divisors = PLACED(float, pool.divisors);
    const float divisor = divisors == 0 ? 1 : mean_divisor(pool, rows, first, last);
    if (divisors != 0 && block.column == 0) {
      divisors[block.row] = divisor;
    }
    const bool is_long = last - first > CHUNK;
    float sums[BLOCK];
    sum_rows(sums, pool, block, PLACED(uchar, pool.table), rows, PLACED(float, pool.weights), first,
             is_long ? first : last);
    for (ulong chunk = first; is_long && chunk < last; chunk += CHUNK) {
      const global float* part = PLACED(float, pool.scratch) + (scratch_row(chunk, first) * pool.width);
      FOR_EACH_COLUMN(i, block) {
        sums[i] += part[block.column + i];
      }
    }
    global uchar* out = PLACED(uchar, pool.out);
    // Some devices do not divide exactly, even by 1.
    FOR_EACH_COLUMN(i, block) {
      store_float(out, pool.type, (block.row * pool.out_stride) + block.column + i,
                  divisor != 1 ? sums[i] / divisor : sums[i]);
    }
  }
}

// A pool without offsets. Here the strides are in bytes.
typedef struct {
  ulong row_count;
  ulong row_stride;
  ulong out_stride;
  Lanes lanes;
  ulong unit;
  Place table;
  Place rows;
  Place out;
} Copy;

kernel void copy_rows(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Copy, copy, item, any);
    const Share share = share_of(copy.lanes, item);
    const ulong row = PLACED(ulong, copy.rows)[share.row];
    global uchar* to = PLACED(uchar, copy.out) + (share.row * copy.out_stride);
    if (row < copy.row_count) {
      copy_share(to, PLACED(uchar, copy.table) + (row * copy.row_stride), share, copy.unit);
    } else {
      fill_share(to, (uchar16)0, share, copy.unit);
    }
  }
}

// A PinionHashLookup that only finds numbers.
typedef struct {
  ulong bucket_count;
  ulong row_count;
  Place table;
  Place queries;
  Place valid;
  Place rows;
} Find;

kernel void find_rows(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Find, find, i, any);
    const global uchar* valid = PLACED(uchar, find.valid);
    PLACED(long, find.rows)[i] = valid != 0 && valid[i] == 0 ? -1 : pinion_hash_find(
        PLACED(uchar, find.table), find.bucket_count, find.row_count, PLACED(ulong, find.queries)[i]);
  }
}

kernel void initialize_rows(int type, uint uniform, ulong seed, float scale, float shift, Lanes lanes,
                            BUFFER(keys), ulong count, BUFFER(out)) {
  FOR_EACH(item, count << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong stream = pinion_row_stream(AT(ulong, keys)[share.row], seed);
    FOR_EACH_IN(column, share) {
      store_float(AT(uchar, out), type, (share.row * lanes.length) + column,
                  (scale * pinion_initial_number(stream, column, uniform)) + shift);
    }
  }
}

// The PinionStepRules of embedding_extension.h.
enum { SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM };

// A PinionEmbeddingStep. share1 is 1 - beta1, and share2 is 1 - beta2.
typedef struct {
  int type;
  int rule;
  float rate;
  float decay;
  float eps;
  float share1;
  float share2;
  uint rounding_seed;
  Lanes lanes;
  Place gradient;
  Place rows;
  Place weight;
  Place squares;
  Place averages;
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
kernel void add_mean_squares(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Step, step, i, any);
    const global uchar* gradient = PLACED(uchar, step.gradient);
    const ulong width = step.lanes.length;
    float parts[8] = {0, 0, 0, 0, 0, 0, 0, 0};
    ulong column = 0;
    for (; column + 8 <= width; column += 8) {
      for (uint part = 0; part < 8; ++part) {
        const float g = load_float(gradient, step.type, (i * width) + column + part);
        parts[part] += g * g;
      }
    }
    float sum = 0;
    for (uint part = 0; part < 8; ++part) {
      sum += parts[part];
    }
    for (; column < width; ++column) {
      const float g = load_float(gradient, step.type, (i * width) + column);
      sum += g * g;
    }
    const global ulong* rows = PLACED(ulong, step.rows);
    PLACED(float, step.squares)[rows == 0 ? i : rows[i]] += sum / (float)width;
  }
}

kernel void step_rows(BATCH) {
  FOR_EACH(any, starts[job_count]) {
    TAKE_JOB(Step, step, item, any);
    const global uchar* gradient = PLACED(uchar, step.gradient);
    const global ulong* rows = PLACED(ulong, step.rows);
    global uchar* weight = PLACED(uchar, step.weight);
    global float* squares = PLACED(float, step.squares);
    global float* averages = PLACED(float, step.averages);
    const Share share = share_of(step.lanes, item);
    const ulong row = rows == 0 ? share.row : rows[share.row];
    const float scale = step.rule == ROW_WISE_ADAGRAD ? 1 / (sqrt(squares[row]) + step.eps) : 1;
    FOR_EACH_IN(column, share) {
      const ulong at = (row * step.lanes.length) + column;
      const float g = load_float(gradient, step.type, (share.row * step.lanes.length) + column);
      float direction = scale * g;
      if (step.rule == ADAGRAD) {
        squares[at] += g * g;
        direction = g / (sqrt(squares[at]) + step.eps);
      } else if (step.rule == ADAM) {
        const float average = averages[at] += step.share1 * (g - averages[at]);
        const float square = squares[at] += step.share2 * ((g * g) - squares[at]);
        direction = average / (sqrt(square) + step.eps);
      }
      float result = (step.decay * load_float(weight, step.type, at)) - (step.rate * direction);
      if (step.rounding_seed != 0 && step.type != FLOAT32) {
        result = round_stochastically(result, step.type, at, step.rounding_seed);
      }
      store_float(weight, step.type, at, result);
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
