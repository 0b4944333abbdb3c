// register_host and unregister_host.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

// Two adjacent ranges of the application's pages, both registered.
class Registration : public testing::Test {
 protected:
  void SetUp() override {
    skip_unless(api().register_host != nullptr, "the driver has no register_host");
    void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    skip_unless(mapping != MAP_FAILED, "no pages could be mapped");
    pages = static_cast<uint8_t*>(mapping);
    std::ranges::copy(contents, pages);
    add(0);
    add(1);
  }

  void TearDown() override {
    if (pages != nullptr) {
      remove(1);
      remove(0);
      munmap(pages, size);
    }
  }

  void add(size_t half) const {
    uint32_t flags = 0;
    EXPECT_EQ(api().register_host(0, pages + (half * size / 2), size / 2, &flags), PINION_OK)
        << rule("register_host takes whole pages that are not registered now");
    EXPECT_TRUE(api().abi_minor > PINION_ABI_MINOR || flags <= PINION_ALLOCATION_UNLOCKED)
        << rule("register_host reports only known flags");
  }

  void remove(size_t half) const {
    EXPECT_EQ(api().unregister_host(0, pages + (half * size / 2), size / 2), PINION_OK)
        << rule("unregister_host accepts what register_host was given");
  }

  // Whether a stream of the device uploads the range, and downloads it again.
  [[nodiscard]] bool travels(size_t begin, size_t end, int32_t on = device()) const {
    const Bytes expected(contents.begin() + begin, contents.begin() + end);
    const Buffer buffer(PINION_MEMORY_DEVICE, expected.size(), on);
    const Stream stream(driver(), on);
    const auto copy = [&](PinionCopyKind kind, void* to, const void* from) {
      const PinionStatus status = api().copy(on, stream.handle(), kind, to, from, buffer.size());
      finish(stream);
      return status == PINION_OK;
    };
    if (!copy(PINION_COPY_TO_DEVICE, buffer.at(), pages + begin) || buffer.read() != expected) {
      return false;
    }
    std::fill(pages + begin, pages + end, 0);
    return copy(PINION_COPY_TO_HOST, pages + begin, buffer.at()) && unchanged();
  }

  [[nodiscard]] bool unchanged() const {
    return std::equal(contents.begin(), contents.end(), pages);
  }

  const size_t size = 6 * sysconf(_SC_PAGESIZE);
  const Bytes contents = random_bytes(size, 1);
  uint8_t* pages = nullptr;
};

TEST_F(Registration, ServesEveryDevice) {
  ASSERT_TRUE(unchanged()) << rule("register_host leaves the memory as it was");
  for (int32_t on = 0; on < runtime().device_count(); ++on) {
    ASSERT_TRUE(travels(0, size / 2, on) && travels((size / 2) + 7, size - 1, on))
        << rule("registered memory can be copied on a stream of any device");
    ASSERT_TRUE(travels(5, size - 3, on)) << rule("a copy may span adjacent registered ranges");
  }
}

TEST_F(Registration, EndsForOneRangeOnly) {
  remove(0);
  EXPECT_TRUE(unchanged()) << rule("unregister_host leaves the memory as it was");
  EXPECT_TRUE(travels(size / 2, size)) << rule("unregister_host leaves other ranges registered");
  add(0);
  EXPECT_TRUE(travels(0, size)) << rule("a range can be registered again");
}

}  // namespace
}  // namespace pinion::conformance
