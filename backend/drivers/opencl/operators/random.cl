// Random numbers. Follows tensors.cl.

// Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
static uint4 philox(ulong seed, ulong counter) {
  const uint2 factors = (uint2)(0xD2511F53U, 0xCD9E8D57U);
  uint2 key = as_uint2(seed);
  uint4 words = (uint4)(as_uint2(counter), 0, 0);
  for (uint round = 0; round < 10; ++round) {
    const uint2 high = mul_hi(words.xz, factors).yx ^ words.yw ^ key;
    const uint2 low = (words.xz * factors).yx;
    words = (uint4)(high.x, low.x, high.y, low.y);
    key += (uint2)(0x9E3779B9U, 0xBB67AE85U);
  }
  return words;
}

// An element is 1 if its word is below `limit`. One counter serves four elements.
kernel void bernoulli(BUFFER(to), int type, ulong count, ulong limit, ulong seed, ulong offset) {
  FOR_EACH(item, (count + 3) / 4) {
    uint4 words = philox(seed, offset + item);
    for (ulong i = item * 4; i < min((item * 4) + 4, count); ++i) {
      store_element(AT(uchar, to), type, i, words.x < limit);
      words = words.yzwx;
    }
  }
}
