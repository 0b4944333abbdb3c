/* The example driver, with operators that a Python test fills in through ctypes. */
#include <pinion/operator_extension.h>
#include <string.h>

const PinionDriver* example_driver(void);

PinionOperatorExtension scripted_operators; /* NOLINT(misc-use-internal-linkage) */
uint32_t scripted_versions_ahead;           /* NOLINT(misc-use-internal-linkage) */

static const void* get_extension(const char* name) {
  return strcmp(name, PINION_OPERATOR_EXTENSION) == 0 ? &scripted_operators : NULL;
}

const PinionDriver* pinion_driver(void) {
  static PinionDriver driver;
  driver = *example_driver();
  driver.get_extension = get_extension;
  driver.abi_minor += scripted_versions_ahead;
  return &driver;
}
