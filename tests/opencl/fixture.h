// The opencl driver, called straight through its table.
#pragma once

#include <gtest/gtest.h>
#include <pinion/threads.hpp>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "backend/runtime/driver.h"
#include "tests/opencl/disguise.h"

namespace pinion::opencl_test {

using Bytes = std::vector<uint8_t>;
using Words = std::vector<uint64_t>;
using Rows = std::vector<int64_t>;

template <class T>
std::vector<T> random_values(size_t count, uint64_t seed) {
  std::vector<T> values(count);
  std::ranges::generate(values, std::mt19937_64(seed));
  return values;
}

// A table with room for `capacity` rows, as the CPU builds it.
inline Bytes cpu_table(const Words& keys, uint64_t capacity) {
  const uint64_t buckets = hash::bucket_count_for(capacity);
  Bytes table((1 + buckets) * hash::kLineBytes);
  hash::cpu_build({sizeof(PinionHashBuild), table.data(), buckets, 5, keys.data(), keys.size()},
                  kCallingThread);
  return table;
}

// A driver remembers what it learnt of the devices, so each disguise needs a copy of the library.
inline Driver load_copy() {
  static int copies = 0;
  const std::string path = testing::TempDir() + "opencl_" + std::to_string(getpid()) + "_" +
                           std::to_string(++copies) + ".so";
  std::filesystem::copy_file(OPENCL_DRIVER, path);
  Driver driver = Driver::load(path);
  std::filesystem::remove(path);
  return driver;
}

class OpenCl : public testing::Test {
 protected:
  void SetUp() override {
    disguise = {};
    if (cl_uint count = 0; clGetPlatformIDs(0, nullptr, &count) != CL_SUCCESS || count == 0) {
      GTEST_SKIP() << "no OpenCL platform was found";
    }
  }

  void TearDown() override {
    for (const auto& [address, bytes] : allocated_) {
      EXPECT_EQ(api.deallocate(0, PINION_MEMORY_DEVICE, bytes, address), PINION_OK);
    }
  }

  PinionStatus open(const std::vector<PinionOption>& options = {}) {
    const PinionConfig config{sizeof(config), 0, options.data(), options.size(), kCallingThread};
    int32_t devices = 0;
    return api.open(&config, &devices);
  }

  void open_as(const Disguise& chosen) {
    disguise = chosen;
    ok(open());
  }

  void ok(PinionStatus status) const { driver.check(status, "the call"); }

  [[nodiscard]] testing::AssertionResult error_has(const std::string& part) const {
    const std::string message = api.last_error();
    return testing::AssertionResult(message.find(part) != std::string::npos) << message;
  }

  [[nodiscard]] std::string device_name() const { return driver.describe(0).name; }

  // Uninitialised device memory, which lasts until the test ends.
  template <class T>
  T* allocate(size_t count) {
    void* address = nullptr;
    uint32_t flags = 0;
    ok(api.allocate(0, PINION_MEMORY_DEVICE, count * sizeof(T), &address, &flags));
    allocated_.emplace_back(address, count * sizeof(T));
    return static_cast<T*>(address);
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* address = allocate<T>(values.size());
    ok(api.copy(0, nullptr, PINION_COPY_TO_DEVICE, address, values.data(),
                values.size() * sizeof(T)));
    return address;
  }

  template <class T>
  std::vector<T> download(const T* address, size_t count) {
    std::vector<T> values(count);
    ok(api.copy(0, nullptr, PINION_COPY_TO_HOST, values.data(), address, count * sizeof(T)));
    return values;
  }

  [[nodiscard]] const PinionHashExtension& hashing() const {
    return *static_cast<const PinionHashExtension*>(api.get_extension(PINION_HASH_EXTENSION));
  }

  [[nodiscard]] const PinionEmbeddingExtension& embeddings() const {
    return *static_cast<const PinionEmbeddingExtension*>(
        api.get_extension(PINION_EMBEDDING_EXTENSION));
  }

  PinionHashLookup lookup_of(const void* table, uint64_t capacity, const Words& queries) {
    PinionHashLookup lookup{};
    lookup.struct_size = sizeof(lookup);
    lookup.table = table;
    lookup.bucket_count = hash::bucket_count_for(capacity);
    lookup.row_count = capacity;
    lookup.queries = upload(queries);
    lookup.count = queries.size();
    lookup.rows = allocate<int64_t>(queries.size());
    return lookup;
  }

  PinionHashUpdate update_of(void* table, uint64_t capacity, const Words& keys, const Rows& rows,
                             uint64_t row_end = 0) {
    return {.struct_size = sizeof(PinionHashUpdate),
            .table = table,
            .bucket_count = hash::bucket_count_for(capacity),
            .keys = upload(keys),
            .rows = rows.empty() ? nullptr : upload(rows),
            .count = keys.size(),
            .row_end = row_end};
  }

  const Driver driver = load_copy();
  const PinionDriver& api = driver.api();

 private:
  std::vector<std::pair<void*, size_t>> allocated_;
};

}  // namespace pinion::opencl_test
