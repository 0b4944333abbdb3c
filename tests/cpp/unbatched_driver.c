/* The `sim` driver without what serves many tables at once, or draws new rows. With TEST_DECLINES
 * it has those functions, and declines each call. Without it, it is as a 1.1 driver was. */
#include <dlfcn.h>
#include <pinion/embedding_extension.h>
#include <stddef.h>
#include <string.h>

static const PinionDriver* sim;

#ifdef TEST_DECLINES
#define DECLINE(name, Request)                                                             \
  static PinionStatus name(int32_t device, PinionStream* stream, const Request* request) { \
    return (void)device, (void)stream, (void)request, PINION_UNSUPPORTED;                  \
  }
DECLINE(initialize, PinionEmbeddingInitialize)
DECLINE(find_many, PinionEmbeddingFinds)
DECLINE(pool_many, PinionEmbeddingPools)
DECLINE(step_many, PinionEmbeddingSteps)
#endif

static const void* get_extension(const char* name) {
  static PinionEmbeddingExtension extension;
  if (strcmp(name, PINION_EMBEDDING_EXTENSION) != 0) {
    return sim->get_extension(name);
  }
  extension = *(const PinionEmbeddingExtension*)sim->get_extension(name);
#ifdef TEST_DECLINES
  extension.initialize = initialize;
  extension.find_many = find_many;
  extension.pool_many = pool_many;
  extension.step_many = step_many;
#else
  extension.struct_size = offsetof(PinionEmbeddingExtension, initialize);
#endif
  return &extension;
}

const PinionDriver* pinion_driver(void) {
  static PinionDriver driver;
  const PinionDriver* (*entry)(void) = NULL;
  *(void**)&entry = dlsym(dlopen(SIM_DRIVER, RTLD_NOW), "pinion_driver");
  driver = *(sim = entry());
  driver.get_extension = get_extension;
#ifndef TEST_DECLINES
  driver.abi_minor = 1;
#endif
  return &driver;
}
