/* The example driver, whose export is renamed to example_driver, with one thing changed. */
#include <pinion/driver.h>

const PinionDriver* example_driver(void);

static PinionStatus describe_as_addressable(int32_t device, PinionDeviceInfo* info) {
  info->flags = PINION_DEVICE_CPU_ADDRESSABLE;
  return example_driver()->describe_device(device, info);
}

const PinionDriver* pinion_driver(void) {
  static PinionDriver driver;
  driver = *example_driver();
  driver.abi_major = TEST_ABI_MAJOR;
  driver.describe_device = describe_as_addressable;
  return &driver;
}
