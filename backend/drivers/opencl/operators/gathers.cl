// Reads elements of `unit` bytes that are chosen by index. Follows lanes.cl and tensors.cl.

// `walk` has the strides of `to`, `from` and `index`.
kernel void gather(BUFFER(to), BUFFER(from), BUFFER(index), ulong stride, Walk walk, ulong rows,
                   Lanes lanes, uint unit) {
  FOR_EACH(item, rows << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong4 start = offsets_at(&walk, share.row * lanes.length);
    const ulong4 step = strides_of(&walk, 0);
    FOR_EACH_IN(i, share) {
      const ulong target = start.x + (i * step.x);
      const ulong source =
          start.y + (i * step.y) + (AT(long, index)[start.z + (i * step.z)] * stride);
      if (unit == 4) {
        AT(uint, to)[target] = AT(uint, from)[source];
      } else if (unit == 8) {
        AT(ulong, to)[target] = AT(ulong, from)[source];
      } else if (unit == 2) {
        AT(ushort, to)[target] = AT(ushort, from)[source];
      } else {
        AT(uchar, to)[target] = AT(uchar, from)[source];
      }
    }
  }
}
