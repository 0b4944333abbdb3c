/* A driver with only the required functions: no streams and no hash extension. */
#include <pinion/driver.h>
#include <stdlib.h>
#include <string.h>

#ifndef TEST_ABI_MAJOR
#define TEST_ABI_MAJOR PINION_ABI_MAJOR
#endif
#ifndef TEST_DEVICE_FLAGS
#define TEST_DEVICE_FLAGS PINION_DEVICE_CPU_ADDRESSABLE
#endif

static PinionStatus open_driver(const PinionConfig* config, int32_t* device_count) {
  (void)config;
  *device_count = 1;
  return PINION_OK;
}

static PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  (void)device;
  memcpy(info->name, "test device", sizeof("test device"));
  info->flags = TEST_DEVICE_FLAGS;
  return PINION_OK;
}

static PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                             uint32_t* flags) {
  (void)device, (void)kind;
  *flags = 0;
  return posix_memalign(address, PINION_ALIGNMENT, bytes) == 0 ? PINION_OK : PINION_OUT_OF_MEMORY;
}

static PinionStatus deallocate(int32_t device, PinionMemoryKind kind, size_t bytes, void* address) {
  (void)device, (void)kind, (void)bytes;
  free(address);
  return PINION_OK;
}

static PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                         const void* from, size_t bytes) {
  (void)device, (void)stream, (void)kind;
  memcpy(to, from, bytes);
  return PINION_OK;
}

static const char* last_error(void) {
  return "out of memory";
}

static const void* get_extension(const char* name) {
  (void)name;
  return NULL;
}

const PinionDriver* pinion_driver(void) {
  static const PinionDriver driver = {.struct_size = offsetof(PinionDriver, stream_create),
                                      .abi_major = TEST_ABI_MAJOR,
                                      .name = "test",
                                      .open = open_driver,
                                      .describe_device = describe_device,
                                      .allocate = allocate,
                                      .deallocate = deallocate,
                                      .copy = copy,
                                      .last_error = last_error,
                                      .get_extension = get_extension};
  return &driver;
}
