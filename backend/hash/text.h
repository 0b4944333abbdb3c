// Strings as keys: reading them within bounds, comparing them, and the hash that is their word.
#pragma once

#include <cstdint>
#include <cstring>

#include "backend/hash/layout.h"

namespace pinion::hash {

struct Text {
  const uint8_t* bytes;
  uint64_t size;
};

PINION_HOST_DEVICE inline bool operator==(Text a, Text b) {
  if (a.size != b.size) {
    return false;
  }
#ifdef __CUDA_ARCH__
  for (uint64_t i = 0; i < a.size; ++i) {
    if (a.bytes[i] != b.bytes[i]) {
      return false;
    }
  }
  return true;
#else
  return a.size == 0 || std::memcmp(a.bytes, b.bytes, a.size) == 0;
#endif
}

// A string whose ends are damaged is empty.
PINION_HOST_DEVICE inline Text text_at(const PinionHashText& texts, uint64_t index) {
  const auto begin = static_cast<uint64_t>(index == 0 ? 0 : texts.ends[index - 1]);
  const auto end = static_cast<uint64_t>(texts.ends[index]);
  return begin <= end && end <= texts.byte_count ? Text{texts.bytes + begin, end - begin}
                                                 : Text{texts.bytes, 0};
}

template <class Word>
uint64_t read_unaligned(const uint8_t* bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

// Part of the saved format. A collision costs time only, as strings are compared in full. Both
// factors of each product depend on the seed, so no input makes a factor zero for all seeds.
inline uint64_t hash_text(Text text, uint64_t seed) {
  const uint64_t secret = hash_key(0x243F6A8885A308D3, seed);
  uint64_t state = hash_key(text.size, secret);
  const auto absorb = [&](uint64_t a, uint64_t b) {
    state = multiply_and_fold(a ^ secret, b ^ state);
  };
  const uint8_t* at = text.bytes;
  const uint8_t* end = text.bytes + text.size;
  for (; end - at > 16; at += 16) {
    absorb(read_unaligned<uint64_t>(at), read_unaligned<uint64_t>(at + 8));
  }
  // The last reads overlap earlier ones, rather than pass the end.
  if (text.size >= 8) {
    absorb(read_unaligned<uint64_t>(text.size >= 16 ? end - 16 : at),
           read_unaligned<uint64_t>(end - 8));
  } else if (text.size >= 4) {
    absorb(read_unaligned<uint32_t>(at), read_unaligned<uint32_t>(end - 4));
  } else if (text.size > 0) {
    absorb(at[0] | (uint64_t{at[text.size / 2]} << 8U), end[-1]);
  }
  return state;
}

}  // namespace pinion::hash
