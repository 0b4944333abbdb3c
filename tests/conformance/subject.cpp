#include "tests/conformance/subject.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <thread>

namespace pinion::conformance {
namespace {

Options the_options;
bool is_exhaustive = false;
std::unique_ptr<Runtime> the_runtime;
std::unique_ptr<Stream> the_null_stream;

}  // namespace

void open_subject(const Options& options, bool exhaustive) {
  the_options = options;
  is_exhaustive = exhaustive;
  the_runtime = std::make_unique<Runtime>(Driver::load(options.driver), options);
  the_null_stream = std::make_unique<Stream>(driver(), device(), nullptr);
}

void close_subject() {
  the_runtime.reset();
  the_null_stream.reset();
}

const Options& options() {
  return the_options;
}
bool exhaustive() {
  return is_exhaustive;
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
const Stream& default_stream() {
  return runtime().device(device()).stream(Device::kDefaultStream);
}
const Stream& no_stream() {
  return *the_null_stream;
}

std::string rule(const std::string& text) {
  return "Broken rule: " + text + ".";
}

void skip_unless(bool condition, const std::string& reason) {
  if (!condition) {
    [&] { GTEST_SKIP() << reason; }();
    // GoogleTest takes this exception as reported already.
    throw testing::AssertionException({testing::TestPartResult::kSkip, __FILE__, __LINE__, ""});
  }
}

void reject(const DriverError& error, const std::string& function) {
  throw std::runtime_error(error.what() +
                           ("\n" + rule(function + " does a valid call, or declines it")));
}

bool takes(PinionStatus status, const std::string& function) {
  try {
    return driver().handled(status, function.c_str());
  } catch (const DriverError& error) {
    reject(error, function);
  }
}

Bytes random_bytes(size_t count, uint64_t seed) {
  std::vector<uint64_t> words((count + 7) / 8);
  for (uint64_t& word : words) {  // SplitMix64, which is quick to seed
    word = seed += 0x9E3779B97F4A7C15;
    word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27U)) * 0x94D049BB133111EB;
    word ^= word >> 31U;
  }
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

Buffer::Buffer(WhereMemoryAllows /*tag*/, size_t size)
    : kind_(PINION_MEMORY_DEVICE), device_(device()), size_(size) {
  const std::string wanted = std::to_string(size / kMiB) + " MiB";
  const uint64_t total = driver().describe(device_).total_bytes;
  skip_unless(total == 0 || size <= total, "the device is too small for a buffer of " + wanted);
  uint32_t flags = 0;
  const PinionStatus status = api().allocate(device_, kind_, size_, &address_, &flags);
  skip_unless(status != PINION_OUT_OF_MEMORY, "the driver has no room for a buffer of " + wanted);
  driver().check(status, "allocate");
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
