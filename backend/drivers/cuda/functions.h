// The parts of the `cuda` driver. Each fills in its own functions.
#pragma once

#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>

namespace pinion::drivers::cuda {

void add_memory_functions(PinionDriver& driver);
void add_stream_functions(PinionDriver& driver);
void add_move_kernels(PinionDriver& driver);
void add_strided_copy(PinionDriver& driver);

PinionStatus map_pinned(int32_t device, const void* host, size_t bytes, const void** address);

// A word of pinned memory for a kernel's answer. Downloading that would be one more wait.
class Reply {
 public:
  Reply();
  ~Reply();
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;

  // The same on the host and on every device.
  [[nodiscard]] int64_t* address() const { return address_; }

 private:
  int64_t* address_ = nullptr;
};

const PinionHashExtension& hash_extension();
const PinionEmbeddingExtension& embedding_extension();

}  // namespace pinion::drivers::cuda
