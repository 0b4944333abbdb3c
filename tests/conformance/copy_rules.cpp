// Copies in each direction, at awkward sizes and offsets.
#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <tuple>

#include "tests/conformance/sparse.h"
#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

enum class Way : uint8_t { kBlocking, kPageable, kOnAStream };

class Copies : public testing::TestWithParam<std::tuple<PinionCopyKind, Way>> {};

TEST_P(Copies, MoveExactlyTheirRange) {
  const auto [kind, way] = GetParam();
  if (way == Way::kOnAStream && !driver().asynchronous()) {
    GTEST_SKIP() << "the driver has no streams";
  }
  constexpr size_t kSize = (2 * kMiB) + 8192;
  const Bytes source = random_bytes(kSize, 1);
  const Bytes before = random_bytes(kSize, 2);
  const PinionMemoryKind to_kind =
      kind == PINION_COPY_TO_HOST ? PINION_MEMORY_PINNED : PINION_MEMORY_DEVICE;
  const Buffer from(kind == PINION_COPY_TO_DEVICE ? PINION_MEMORY_PINNED : PINION_MEMORY_DEVICE,
                    source);
  const Buffer to(to_kind, kSize);
  const Stream stream(driver(), device());
  const bool pageable_source = way == Way::kPageable && kind == PINION_COPY_TO_DEVICE;
  const bool pageable_target = way == Way::kPageable && kind == PINION_COPY_TO_HOST;

  for (const size_t bytes : {1UL, 3UL, 64UL, 255UL, 4096UL, 65537UL, (2 * kMiB) + 5}) {
    for (const auto& [from_offset, to_offset] : {std::pair{0, 0}, {1, 256}, {4095, 7}}) {
      SCOPED_TRACE(testing::Message()
                   << bytes << " bytes from offset " << from_offset << " to " << to_offset);
      Bytes actual = before;
      write_to(to_kind, to.at(), before.data(), kSize);
      ASSERT_EQ(api().copy(device(), way == Way::kOnAStream ? stream.handle() : nullptr, kind,
                           pageable_target ? &actual[to_offset] : to.at(to_offset),
                           pageable_source ? &source[from_offset] : from.at(from_offset), bytes),
                PINION_OK)
          << api().last_error() << "\n"
          << rule("a copy takes any range, on any device");
      finish(stream);
      if (!pageable_target) {
        actual = to.read();
      }
      const auto written = actual.begin() + to_offset;
      ASSERT_TRUE(std::equal(written, written + bytes, source.begin() + from_offset))
          << rule("a copy moves every byte of its range");
      std::copy_n(before.begin() + to_offset, bytes, written);
      ASSERT_TRUE(same(actual, before)) << rule("a copy writes nothing outside its range");
    }
  }
}

std::string shape_name(const testing::TestParamInfo<Copies::ParamType>& info) {
  constexpr std::array kKinds{"to_device", "to_host", "on_device"};
  constexpr std::array kWays{"_blocking", "_pageable", "_on_a_stream"};
  return std::string(kKinds.at(std::get<0>(info.param))) +
         kWays.at(static_cast<size_t>(std::get<1>(info.param)));
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, Copies,
    testing::Combine(testing::Values(PINION_COPY_TO_DEVICE, PINION_COPY_TO_HOST,
                                     PINION_COPY_ON_DEVICE),
                     testing::Values(Way::kBlocking, Way::kPageable, Way::kOnAStream)),
    shape_name);

// An offset that is cut to 32 bits lands on the near element of the same number.
TEST(Large, CopiesAtFarOffsets) {
  for (const uint64_t far : kFarDistances) {
    Sparse<uint8_t> memory(far + 3);
    for (uint8_t i = 0; i < 3; ++i) {
      memory.await(i, i == 1 ? 11 : i, i);
      memory.await(far + i, i == 2 ? 2 : 10 + i, 10 + i);
    }
    default_stream().copy(PINION_COPY_ON_DEVICE, memory.at(1), memory.at(far + 1), 1);
    default_stream().copy(PINION_COPY_ON_DEVICE, memory.at(far + 2), memory.at(2), 1);
    finish(default_stream());
    EXPECT_TRUE(memory.as_awaited())
        << rule("a copy takes addresses more than 4 GiB into an allocation");
  }
}

TEST(Large, CopiesOfManyBytesOnTheDevice) {
  const uint64_t bytes = scaled(kPastThreads, kPast32Bits);
  Sparse<uint8_t> from(bytes);
  Sparse<uint8_t> to(bytes);
  for (const uint64_t i : landmarks(bytes)) {
    from.set(i, mark(i));
    to.await(i, mark(i));
  }
  default_stream().copy(PINION_COPY_ON_DEVICE, to.at(), from.at(), bytes);
  finish(default_stream());
  EXPECT_TRUE(to.as_awaited()) << rule("a copy takes any number of bytes");
}

TEST(Large, CopiesOfManyBytesWithTheHost) {
  const uint64_t bytes = scaled(kPastSmallBlocks, kPast32Bits);
  Sparse<uint8_t> on_device(bytes);
  const std::unique_ptr<uint8_t[]> host(new (std::nothrow) uint8_t[bytes]);
  skip_unless(host != nullptr, "the host has no room for the other side");
  const std::vector<uint64_t> places = landmarks(bytes);
  for (const uint64_t i : places) {
    on_device.await(i, host[i] = mark(i));
  }
  write_to(PINION_MEMORY_DEVICE, on_device.at(), host.get(), bytes);
  ASSERT_TRUE(on_device.as_awaited()) << rule("a copy takes any number of bytes");
  for (const uint64_t i : places) {
    host[i] = 0;
  }
  default_stream().copy_now(PINION_COPY_TO_HOST, host.get(), on_device.at(), bytes);
  EXPECT_TRUE(std::ranges::all_of(places, [&](uint64_t i) { return host[i] == mark(i); }))
      << rule("a copy takes any number of bytes");
}

}  // namespace
}  // namespace pinion::conformance
