#include <pinion/threads.hpp>

#include <atomic>
#include <string_view>
#include <unordered_map>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/text.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kTextsPerThread = 4096;

}  // namespace

void cpu_hash_texts(const PinionHashText& texts, std::span<uint64_t> words, uint64_t seed,
                    const PinionThreads& threads) {
  Partition(threads, words.size(), kTextsPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
    const PinionHashText own = texts;  // a copy, which stores to `words` cannot alias
    for (uint64_t i = begin; i < end; ++i) {
      words[i] = hash_text(text_at(own, i), seed);
    }
  });
}

uint64_t cpu_separate_texts(const PinionHashText& texts, std::span<int64_t> rows, int64_t* firsts,
                            uint64_t count, const PinionThreads& threads) {
  if (count == rows.size()) {
    return count;
  }
  std::atomic<bool> collided = false;
  Partition(threads, rows.size(), kTextsPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      if (text_at(texts, firsts[rows[i]]) != text_at(texts, i)) {
        collided = true;
      }
    }
  });
  if (!collided) {
    return count;
  }
  std::unordered_map<std::string_view, int64_t> numbers;
  for (uint64_t i = 0; i < rows.size(); ++i) {
    const Text text = text_at(texts, i);
    const auto [entry, is_new] = numbers.try_emplace(
        std::string_view(reinterpret_cast<const char*>(text.bytes), text.size), numbers.size());
    rows[i] = entry->second;
    if (is_new) {
      firsts[entry->second] = static_cast<int64_t>(i);
    }
  }
  return numbers.size();
}

}  // namespace pinion::hash
