// The `sim` driver's optional functions and extensions. They run on the stream's thread.
#pragma once

#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>

namespace pinion::drivers {

PinionStatus fill(int32_t device, PinionStream* stream, void* to, size_t bytes,
                  const uint8_t* pattern);
PinionStatus copy_strided(int32_t device, PinionStream* stream, const PinionStridedCopy* copy);
PinionStatus gather_rows(int32_t device, PinionStream* stream, const PinionRows* rows);
PinionStatus scatter_rows(int32_t device, PinionStream* stream, const PinionRows* rows);

const PinionHashExtension& hash_extension();
const PinionEmbeddingExtension& embedding_extension();

}  // namespace pinion::drivers
