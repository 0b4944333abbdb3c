/* A complete Pinion driver: the seven required functions and nothing else.
 *
 *   cc -shared -fPIC -I PREFIX/include driver.c -o libminimal.so
 *   PREFIX/bin/pinion-conformance --driver ./libminimal.so
 *
 * The three vendor_ functions stand for an accelerator's own library. The driver never says that
 * the CPU can address their memory, so Pinion reaches it through copy() alone. */
#define _DEFAULT_SOURCE /* NOLINT: the C library's switch for MAP_ANONYMOUS */

#include <pinion/driver.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void* vendor_malloc(size_t bytes) {
  void* address = NULL;
  return posix_memalign(&address, PINION_ALIGNMENT, bytes) == 0 ? address : NULL;
}

static void vendor_free(void* address) {
  free(address);
}

static void vendor_memcpy(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
}

/* Each thread has its own last error. */
static _Thread_local char message[128];

static PinionStatus fail(PinionStatus status, const char* what, const char* detail) {
  (void)snprintf(message, sizeof(message), "%s%s", what, detail);
  return status;
}

static const char* last_error(void) {
  return message;
}

static PinionStatus open_driver(const PinionConfig* config, int32_t* device_count) {
  if (config->option_count > 0) {
    return fail(PINION_INVALID_ARGUMENT, "unknown option ", config->options[0].name);
  }
  *device_count = 1;
  return PINION_OK;
}

static PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  if (device != 0) {
    return fail(PINION_INVALID_ARGUMENT, "no such device", "");
  }
  (void)snprintf(info->name, sizeof(info->name), "Minimal example device");
  return PINION_OK;
}

/* Pinned memory is host pages, locked in RAM if the system allows. */
static void* map_pinned(size_t bytes, uint32_t* flags) {
  void* address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    return NULL;
  }
  if (mlock(address, bytes) != 0) {
    munlock(address, bytes);
    *flags = PINION_ALLOCATION_UNLOCKED;
  }
  return address;
}

static PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                             uint32_t* flags) {
  (void)device;
  *address = kind == PINION_MEMORY_PINNED ? map_pinned(bytes, flags) : vendor_malloc(bytes);
  return *address != NULL ? PINION_OK : fail(PINION_OUT_OF_MEMORY, "out of memory", "");
}

static PinionStatus deallocate(int32_t device, PinionMemoryKind kind, size_t bytes, void* address) {
  (void)device;
  if (kind == PINION_MEMORY_PINNED) {
    munmap(address, bytes);
  } else {
    vendor_free(address);
  }
  return PINION_OK;
}

/* The table has no stream functions, so `stream` is NULL and the copy must end before returning. */
static PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                         const void* from, size_t bytes) {
  (void)device, (void)stream, (void)kind;
  vendor_memcpy(to, from, bytes);
  return PINION_OK;
}

static const void* get_extension(const char* name) {
  (void)name;
  return NULL;
}

const PinionDriver* pinion_driver(void) {
  static const PinionDriver driver = {
      .struct_size = sizeof(PinionDriver),
      .abi_major = PINION_ABI_MAJOR,
      .abi_minor = PINION_ABI_MINOR,
      .name = "minimal",
      .open = open_driver,
      .describe_device = describe_device,
      .allocate = allocate,
      .deallocate = deallocate,
      .copy = copy,
      .last_error = last_error,
      .get_extension = get_extension,
  };
  return &driver;
}
