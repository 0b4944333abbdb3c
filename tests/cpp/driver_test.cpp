#include "backend/runtime/driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include "backend/runtime/runtime.h"
#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

PinionDriver host_table() {
  return Driver::load("host").api();
}

testing::AssertionResult is_rejected(const PinionDriver& table, const char* reason) {
  return fails_with<DriverError>(reason, [&] { return Driver(&table, "test"); });
}

TEST(Driver, AnUnknownNameListsTheBuiltInOnes) {
  EXPECT_TRUE(fails_with<DriverError>("'host'", [] { Driver::load("nonesuch"); }));
}

TEST(Driver, AMissingFileIsNamed) {
  EXPECT_TRUE(fails_with<DriverError>("/no/such.so", [] { Driver::load("/no/such.so"); }));
}

TEST(Driver, OnlyTheMajorVersionMustMatch) {
  PinionDriver table = host_table();
  table.abi_minor = 5;
  EXPECT_TRUE(Driver(&table, "test").asynchronous());
  table.abi_major = 2;
  EXPECT_TRUE(is_rejected(table, "version 2.5"));
}

TEST(Driver, MissingRequiredFunctionsAreNamed) {
  PinionDriver table = host_table();
  table.allocate = nullptr;
  table.copy = nullptr;
  EXPECT_TRUE(is_rejected(table, "lacks the required allocate, copy"));
}

TEST(Driver, AsynchronousFunctionsAreAllOrNone) {
  PinionDriver table = host_table();
  table.event_query = nullptr;
  EXPECT_TRUE(is_rejected(table, "all or none, and it lacks event_query"));
}

TEST(Driver, FieldsBeyondTheTablesSizeAreIgnored) {
  PinionDriver table = host_table();
  table.struct_size = offsetof(PinionDriver, stream_create);
  EXPECT_FALSE(Driver(&table, "test").asynchronous());
  table.struct_size = 0;
  EXPECT_TRUE(is_rejected(table, "struct_size"));
}

template <class Extension>
Driver with_extension(const char* name, const Extension& extension) {
  static const char* offered_name;
  static const Extension* offered;
  offered_name = name;
  offered = &extension;
  PinionDriver table = host_table();
  table.get_extension = [](const char* asked) -> const void* {
    return std::string_view(asked) == offered_name ? offered : nullptr;
  };
  Driver driver(&table, "test");
  driver.read_extensions();
  return driver;
}

PinionHashExtension sims_hash_extension() {
  return *Runtime(Driver::load("sim"), {}).hash_extension();
}

TEST(Driver, AHashExtensionForAnotherLayoutIsIgnored) {
  PinionHashExtension extension = sims_hash_extension();
  EXPECT_EQ(with_extension(PINION_HASH_EXTENSION, extension).hash_extension()->erase,
            extension.erase);
  ++extension.layout_version;
  EXPECT_EQ(with_extension(PINION_HASH_EXTENSION, extension).hash_extension(), nullptr);
}

TEST(Driver, WhatAShorterExtensionLacksIsZero) {
  PinionHashExtension hash = sims_hash_extension();
  hash.struct_size = offsetof(PinionHashExtension, erase);
  const Driver driver = with_extension(PINION_HASH_EXTENSION, hash);
  EXPECT_EQ(driver.hash_extension()->append, hash.append);
  EXPECT_EQ(driver.hash_extension()->erase, nullptr);

  const PinionCudaExtension cuda{
      .struct_size = offsetof(PinionCudaExtension, map_pinned),
      .borrow_stream = [](void*) -> PinionStream* { return nullptr; },
      .map_pinned = [](int32_t, const void*, size_t, const void**) -> PinionStatus { return 0; }};
  EXPECT_EQ(with_extension(PINION_CUDA_EXTENSION, cuda).cuda_extension()->map_pinned, nullptr);
}

TEST(Driver, OneBuiltAgainstTheReleasedHeadersKeepsItsExtension) {
  for (const char* path : {RELEASED_DRIVER_0, RELEASED_DRIVER_1}) {
    const Runtime runtime(Driver::load(path), {});
    ASSERT_NE(runtime.hash_extension(), nullptr);
    PinionHashExtension rest = *runtime.hash_extension();
    EXPECT_EQ(std::exchange(rest.lookup, nullptr)(0, nullptr, nullptr), PINION_UNSUPPORTED);
    const auto functions =
        std::as_bytes(std::span(&rest, 1)).subspan(offsetof(PinionHashExtension, build));
    EXPECT_EQ(std::ranges::count(functions, std::byte{0}), functions.size());
  }
}

}  // namespace
}  // namespace pinion
