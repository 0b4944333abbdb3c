#include "tests/conformance/subject.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <thread>

namespace pinion::conformance {
namespace {

Options the_options;
std::unique_ptr<Runtime> the_runtime;

}  // namespace

void open_subject(const Options& options) {
  the_options = options;
  the_runtime = std::make_unique<Runtime>(Driver::load(options.driver), options);
}

void close_subject() {
  the_runtime.reset();
}

const Options& options() {
  return the_options;
}
Runtime& runtime() {
  return *the_runtime;
}
const Driver& driver() {
  return runtime().driver();
}
const PinionDriver& api() {
  return driver().api();
}
int32_t device() {
  return runtime().device_count() - 1;
}

std::string rule(const std::string& text) {
  return "Broken rule: " + text + ".";
}

Bytes random_bytes(size_t count, uint64_t seed) {
  std::vector<uint64_t> words((count + 7) / 8);
  std::ranges::generate(words, std::mt19937_64(seed));
  Bytes bytes = as_bytes(words);
  bytes.resize(count);
  return bytes;
}

testing::AssertionResult same(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "they first differ at byte "
                                     << std::ranges::mismatch(actual, expected).in1 - actual.begin()
                                     << " of " << expected.size();
}

void write_to(PinionMemoryKind kind, void* to, const void* from, size_t bytes, int32_t on) {
  if (kind == PINION_MEMORY_PINNED) {
    std::memcpy(to, from, bytes);
  } else {
    driver().check(api().copy(on, nullptr, PINION_COPY_TO_DEVICE, to, from, bytes), "copy");
  }
}

Bytes read_from(PinionMemoryKind kind, const void* from, size_t bytes, int32_t on) {
  Bytes host(bytes);
  if (kind == PINION_MEMORY_PINNED) {
    std::memcpy(host.data(), from, bytes);
  } else {
    driver().check(api().copy(on, nullptr, PINION_COPY_TO_HOST, host.data(), from, bytes), "copy");
  }
  return host;
}

Buffer::Buffer(PinionMemoryKind kind, size_t size, int32_t on)
    : kind_(kind), device_(on), size_(size) {
  uint32_t flags = 0;
  driver().check(api().allocate(device_, kind_, size_, &address_, &flags), "allocate");
}

Buffer::~Buffer() {
  EXPECT_EQ(api().deallocate(device_, kind_, size_, address_), PINION_OK)
      << rule("deallocate accepts what allocate gave, on any thread");
}

void Ballast::load(const Stream& stream) const {
#ifdef __SANITIZE_THREAD__
  constexpr int kCopies = 3;  // which take longer there than the others do anywhere else
#else
  constexpr int kCopies = 40;
#endif
  for (int copy = 0; copy < kCopies; ++copy) {
    stream.copy(PINION_COPY_ON_DEVICE, to_.at(), from_.at(), from_.size());
  }
}

void finish(const Stream& stream) {
  stream.synchronize();
  while (!stream.idle()) {
    std::this_thread::yield();
  }
}

}  // namespace pinion::conformance
