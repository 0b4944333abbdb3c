// What the conformance suite cannot know of the opencl driver: its option, its errors, and the
// calls that it declines.
#include <cctype>
#include <cerrno>

#include "tests/opencl/fixture.h"

namespace pinion::opencl_test {
namespace {

std::string first_platform_name() {
  cl_platform_id platform = nullptr;
  char name[256] = {};
  EXPECT_EQ(clGetPlatformIDs(1, &platform, nullptr), CL_SUCCESS);
  EXPECT_EQ(clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof(name), name, nullptr), CL_SUCCESS);
  return name;
}

TEST_F(OpenCl, APlatformIsChosenByIndexOrByPartOfItsName) {
  ok(open({{"platform", "0"}}));
  const std::string by_index = device_name();
  std::string part = first_platform_name().substr(1);
  std::ranges::transform(part, part.begin(), [](unsigned char c) { return std::toupper(c); });
  ok(open({{"platform", part.c_str()}}));
  EXPECT_EQ(device_name(), by_index);
}

TEST_F(OpenCl, AnUnknownPlatformIsRefusedWithTheList) {
  for (const char* wanted : {"abacus", "99", "-1", "", "99999999999999999999999"}) {
    EXPECT_EQ(open({{"platform", wanted}}), PINION_INVALID_ARGUMENT);
    EXPECT_TRUE(error_has(std::string("no OpenCL platform '") + wanted + "'"));
    EXPECT_TRUE(error_has("0: '" + first_platform_name() + "'"));
  }
}

TEST_F(OpenCl, WithoutAPlatformTheErrorSaysWhatToInstall) {
  disguise.no_platform = true;
  EXPECT_EQ(open(), PINION_UNSUPPORTED);
  EXPECT_TRUE(error_has("Install your GPU's OpenCL driver"));
}

TEST_F(OpenCl, ADeviceWithoutACompilerIsNotUsed) {
  disguise.no_compiler = true;
  EXPECT_EQ(open(), PINION_UNSUPPORTED);
  EXPECT_TRUE(error_has("has no device with a compiler for OpenCL C 1.2"));
}

TEST_F(OpenCl, RusticlIsRefusedUntilItsFinishWaits) {
  for (const char* version : {"22.3.6", "23.0.4-0ubuntu1~22.04.1", "23.1.9"}) {
    disguise.rusticl = version;
    EXPECT_EQ(open(), PINION_UNSUPPORTED);
    EXPECT_TRUE(error_has(std::string("'rusticl' is from Mesa ") + version));
    EXPECT_TRUE(error_has("clFinish does not wait"));
    EXPECT_TRUE(error_has("Install Mesa 23.2 or later"));
  }
  for (const char* version : {"23.2.1", "23.10.0", "24.0.5", "100.0.0-devel", "22", ""}) {
    disguise.rusticl = version;
    EXPECT_EQ(open(), PINION_OK) << version;
  }
}

TEST_F(OpenCl, ARefusedGpuDoesNotHideAnotherPlatform) {
  disguise = {.rusticl = "22.3.6", .twin_platform = true};
  EXPECT_EQ(open(), PINION_OK);
  for (const char* wanted : {"0", "rusticl"}) {
    EXPECT_EQ(open({{"platform", wanted}}), PINION_UNSUPPORTED);
    EXPECT_TRUE(error_has("Mesa 22.3.6"));
    EXPECT_TRUE(error_has("0: 'rusticl' (refused), 1: '"));
  }
}

TEST_F(OpenCl, MemoryOutlivesASecondOpen) {
  open_as({});
  const Bytes contents = random_values<uint8_t>(100, 1);
  const uint8_t* address = upload(contents);
  ok(open());
  EXPECT_EQ(download(address, contents.size()), contents);
}

TEST_F(OpenCl, AKernelThatDoesNotBuildGivesItsLogAndIsTriedAgain) {
  open_as({.faulty_sources = true});
  auto* address = allocate<uint8_t>(16);
  const Bytes pattern = random_values<uint8_t>(16, 1);
  EXPECT_EQ(api.fill(0, nullptr, address, 16, pattern.data()), PINION_ERROR);
  EXPECT_TRUE(error_has("program 'moves' does not build"));
  EXPECT_TRUE(error_has("planted_mistake"));
  EXPECT_TRUE(error_has("moves.cl:"));
  disguise = {};
  ok(api.fill(0, nullptr, address, 16, pattern.data()));
  EXPECT_EQ(download(address, 16), pattern);
}

TEST_F(OpenCl, ABufferAboveTheLargestNamesThatLimit) {
  open_as({.max_buffer_bytes = 65536});
  allocate<uint8_t>(65536);
  for (const PinionMemoryKind kind : {PINION_MEMORY_DEVICE, PINION_MEMORY_PINNED}) {
    void* address = nullptr;
    uint32_t flags = 0;
    EXPECT_EQ(api.allocate(0, kind, 65537, &address, &flags), PINION_OUT_OF_MEMORY);
    EXPECT_TRUE(error_has("CL_DEVICE_MAX_MEM_ALLOC_SIZE is 65536 bytes"));
  }
}

TEST_F(OpenCl, AFullDeviceIsOutOfMemoryUntilSomeIsFreed) {
  open_as({.memory_bytes = 10000});
  void* first = nullptr;
  void* second = nullptr;
  uint32_t flags = 0;
  ok(api.allocate(0, PINION_MEMORY_DEVICE, 6000, &first, &flags));
  EXPECT_EQ(api.allocate(0, PINION_MEMORY_DEVICE, 6000, &second, &flags), PINION_OUT_OF_MEMORY);
  EXPECT_TRUE(error_has("CL_DEVICE_GLOBAL_MEM_SIZE is 10000 bytes"));
  ok(api.deallocate(0, PINION_MEMORY_DEVICE, 6000, first));
  EXPECT_NO_THROW(allocate<uint8_t>(10000));
}

TEST_F(OpenCl, ALazyAllocationFailsAtOnce) {
  open_as({.lazy_and_full = true});
  void* address = nullptr;
  uint32_t flags = 0;
  EXPECT_EQ(api.allocate(0, PINION_MEMORY_DEVICE, 100, &address, &flags), PINION_OUT_OF_MEMORY);
}

TEST_F(OpenCl, AnAllocationThatIsOutOfResourcesIsOutOfMemory) {
  open_as({});
  const PinionRows rows{sizeof(rows),    upload(Bytes(8)), 1, 8, 8, upload(Rows{0}), 1,
                        upload(Bytes(8))};
  void* address = nullptr;
  uint32_t flags = 0;
  disguise = {.create_error = CL_OUT_OF_RESOURCES};
  for (const PinionMemoryKind kind : {PINION_MEMORY_DEVICE, PINION_MEMORY_PINNED}) {
    EXPECT_EQ(api.allocate(0, kind, 100, &address, &flags), PINION_OUT_OF_MEMORY);
    EXPECT_TRUE(error_has("clCreateBuffer: CL_OUT_OF_RESOURCES"));
  }
  EXPECT_EQ(api.scatter_rows(0, nullptr, &rows), PINION_OUT_OF_MEMORY);  // for its own buffer
  disguise = {.map_error = CL_OUT_OF_RESOURCES};
  EXPECT_EQ(api.allocate(0, PINION_MEMORY_PINNED, 100, &address, &flags), PINION_OUT_OF_MEMORY);
}

TEST_F(OpenCl, MemoryIsOpaqueAndItsBoundsAreChecked) {
  open_as({});
  auto* address = allocate<uint8_t>(100);
  // A system call reports the fault that reading the address would be.
  EXPECT_EQ(access(reinterpret_cast<const char*>(address), F_OK) == 0 ? 0 : errno, EFAULT);
  Bytes host(100);
  EXPECT_EQ(api.copy(0, nullptr, PINION_COPY_TO_HOST, host.data(), address + 1, 100),
            PINION_INVALID_ARGUMENT);
  EXPECT_EQ(api.copy(0, nullptr, PINION_COPY_TO_DEVICE, host.data(), host.data(), 100),
            PINION_INVALID_ARGUMENT);
}

TEST_F(OpenCl, WithoutDoublesTheirConversionsAreDeclined) {
  open_as({.no_extensions = true});
  const PinionView doubles{upload(std::vector{1.5, 2.5}), PINION_TYPE_FLOAT64, 8, {8}};
  auto* floats = upload(std::vector{7.0F, 7.0F});
  PinionStridedCopy copy{sizeof(copy), 1, {2}, {floats, PINION_TYPE_FLOAT32, 4, {4}}, doubles};
  EXPECT_EQ(api.copy_strided(0, nullptr, &copy), PINION_UNSUPPORTED);
  EXPECT_TRUE(error_has("cl_khr_fp64"));
  EXPECT_EQ(download(floats, 2), std::vector({7.0F, 7.0F}));
  std::swap(copy.to, copy.from);
  EXPECT_EQ(api.copy_strided(0, nullptr, &copy), PINION_UNSUPPORTED);
}

TEST_F(OpenCl, UnknownEmbeddingTypesAndRulesAreDeclined) {
  open_as({});
  PinionEmbeddingPool pool{};
  pool.type = PINION_TYPE_FLOAT64;
  pool.width = 1;
  EXPECT_EQ(embeddings().pool(0, nullptr, &pool), PINION_UNSUPPORTED);
  PinionEmbeddingStep step{};
  step.type = PINION_TYPE_FLOAT32;
  step.width = 1;
  step.rule = PINION_STEP_ADAM + 1;
  EXPECT_EQ(embeddings().step(0, nullptr, &step), PINION_UNSUPPORTED);
}

}  // namespace
}  // namespace pinion::opencl_test
