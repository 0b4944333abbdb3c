/* The example driver with a hash extension, built against a released interface's headers. */
#include <pinion/hash_extension.h>
#include <string.h>

const PinionDriver* example_driver(void);

static PinionStatus decline_lookup(int32_t device, PinionStream* stream,
                                   const PinionHashLookup* lookup) {
  (void)device, (void)stream, (void)lookup;
  return PINION_UNSUPPORTED;
}

static const void* get_extension(const char* name) {
  /* Pinion must not take what follows the struct for fields that were added later. */
  static struct {
    PinionHashExtension extension;
    unsigned char other_data[256];
  } memory;
  for (size_t i = 0; i < sizeof(memory.other_data); ++i) {
    memory.other_data[i] = 0xFF;
  }
  memory.extension = (PinionHashExtension){.struct_size = sizeof(PinionHashExtension),
                                           .layout_version = PINION_HASH_LAYOUT_VERSION,
                                           .lookup = decline_lookup};
  return strcmp(name, PINION_HASH_EXTENSION) == 0 ? &memory.extension : NULL;
}

const PinionDriver* pinion_driver(void) {
  static PinionDriver driver;
  driver = *example_driver();
  driver.get_extension = get_extension;
  return &driver;
}
