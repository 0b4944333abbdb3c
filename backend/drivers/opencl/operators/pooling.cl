// Two-dimensional pooling of contiguous planes. In a pair, x is along the width and y the height.
// Places in a plane have 32 bits, as a GPU divides those much faster.

typedef struct {
  int2 image;
  int2 pooled;
  int2 extent;
  int2 stride;
  int2 padding;
  int2 dilation;
  int divisor;        // of an average. 0 means the number of elements
  int counts_padding;  // whether that number includes the padding
} Pooling;

static int2 place_in(int2 sizes, ulong item) {
  const uint place = item % (sizes.x * sizes.y);
  return (int2)(place % sizes.x, place / sizes.x);
}

static ulong plane_start(int2 sizes, ulong item, int2 other) {
  return item / (sizes.x * sizes.y) * (other.x * other.y);
}

static float divisor_of(Pooling pool, int2 window) {
  const int2 start = (window * pool.stride) - pool.padding;
  const int2 end = min(start + pool.extent, pool.image + pool.padding);
  const int2 sizes = pool.counts_padding ? end - start : min(end, pool.image) - max(start, (int2)0);
  return pool.divisor != 0 ? pool.divisor : sizes.x * sizes.y;
}

// Takes the maximum if there are `places` for its position, and else the average. As on the CPU,
// the first of equal numbers wins, and the last NaN.
kernel void pool(BUFFER(to), BUFFER(places), BUFFER(from), ulong count, Pooling pool) {
  FOR_EACH(item, count) {
    const global float* plane = AT(float, from) + plane_start(pool.pooled, item, pool.image);
    const int2 window = place_in(pool.pooled, item);
    const int2 start = (window * pool.stride) - pool.padding;
    const int2 end = min(start + pool.extent, pool.image);
    const int2 first = start + ((max(-start, (int2)0) + pool.dilation - 1) / pool.dilation * pool.dilation);
    float sum = 0;
    float best = -INFINITY;
    int place = (first.y * pool.image.x) + first.x;
    for (int y = first.y; y < end.y; y += pool.dilation.y) {
      for (int x = first.x; x < end.x; x += pool.dilation.x) {
        const float value = plane[(y * pool.image.x) + x];
        sum += value;
        if (value > best || value != value) {
          best = value;
          place = (y * pool.image.x) + x;
        }
      }
    }
    if (IS_NULL(places)) {
      AT(float, to)[item] = sum / divisor_of(pool, window);
    } else {
      AT(float, to)[item] = best;
      AT(long, places)[item] = place;
    }
  }
}

// Each element of the image sums over the windows that cover it, so no two work-items collide.
kernel void pool_gradient(BUFFER(to), BUFFER(places), BUFFER(from), ulong count, Pooling pool) {
  FOR_EACH(item, count) {
    const ulong plane = plane_start(pool.image, item, pool.pooled);
    const int2 own = place_in(pool.image, item);
    const int2 first = max(own + pool.padding - pool.extent + pool.stride, (int2)0) / pool.stride;
    const int2 end = min(((own + pool.padding) / pool.stride) + 1, pool.pooled);
    float sum = 0;
    for (int y = first.y; y < end.y; ++y) {
      for (int x = first.x; x < end.x; ++x) {
        const ulong window = plane + (y * pool.pooled.x) + x;
        if (IS_NULL(places)) {
          sum += AT(float, from)[window] / divisor_of(pool, (int2)(x, y));
        } else if (AT(long, places)[window] == (own.y * pool.image.x) + own.x) {
          sum += AT(float, from)[window];
        }
      }
    }
    AT(float, to)[item] = sum;
  }
}
