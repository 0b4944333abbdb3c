/* The minimal driver, with one operator. It serves relu(), relu_() and their out= form. */
#define pinion_driver minimal_driver /* NOLINT: renames its export */
#include "driver.c"                  /* NOLINT */
#undef pinion_driver

#include <pinion/operator_extension.h>

/* With no flags, both tensors are contiguous. A real driver would launch a kernel here. */
static PinionStatus relu(int32_t device, PinionStream* stream, const PinionCall* call) {
  (void)device, (void)stream;
  const float* input = call->arguments[0].tensor->address;
  float* output = call->results[0].address;
  for (uint64_t i = 0; i < call->results[0].count; ++i) {
    output[i] = input[i] < 0 ? 0 : input[i];
  }
  return PINION_OK;
}

static const PinionOperator operators[] = {
    {.name = "aten::relu", .types = PINION_TYPE_BIT(PINION_TYPE_FLOAT32), .kernel = relu},
};

static const void* get_operators(const char* name) {
  static const PinionOperatorExtension extension = {
      .struct_size = sizeof(extension), .operators = operators, .count = 1};
  return strcmp(name, PINION_OPERATOR_EXTENSION) == 0 ? &extension : NULL;
}

const PinionDriver* pinion_driver(void) { /* NOLINT: the export */
  static PinionDriver driver;
  driver = *minimal_driver();
  driver.get_extension = get_operators;
  return &driver;
}
