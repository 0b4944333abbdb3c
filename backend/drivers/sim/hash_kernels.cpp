// The `sim` driver's hash extension: the CPU's kernels, on checked addresses and a stream's thread.
#include <pinion/threads.hpp>

#include "backend/drivers/sim/kernels.h"
#include "backend/drivers/sim/machine.h"
#include "backend/drivers/sim/resolver.h"
#include "backend/hash/cpu_kernels.h"

namespace pinion::drivers {
namespace {

PinionStatus build(int32_t device, PinionStream* stream, const PinionHashBuild* request,
                   int64_t* duplicate) {
  return Call::run(device, [&] {
    PinionHashBuild real = *request;
    Resolver memory(device);
    memory.table(real.table, real.bucket_count);
    memory.array(real.keys, real.count);
    if (stream != nullptr) {
      stream->drain();
    }
    *duplicate = hash::cpu_build(real, kCallingThread);
  });
}

PinionStatus lookup(int32_t device, PinionStream* stream, const PinionHashLookup* request) {
  return Call::run(device, [&] {
    PinionHashLookup real = *request;
    Resolver memory(device);
    memory.table(real.table, real.bucket_count);
    memory.array(real.queries, real.count);
    memory.array(real.valid, real.count);
    memory.array(real.rows, real.count);
    memory.bytes(real.out, real.count * real.row_bytes);
    memory.bytes(real.values, extent_of_rows(real.row_count, real.row_stride, real.row_bytes));
    memory.text(real.key_text, real.row_count);
    memory.text(real.query_text, real.count);
    submit(stream, [real, memory] { hash::cpu_lookup(real, kCallingThread); });
  });
}

template <bool kAppend>
PinionStatus update(int32_t device, PinionStream* stream, const PinionHashUpdate* request) {
  return Call::run(device, [&] {
    PinionHashUpdate real = *request;
    Resolver memory(device);
    memory.table(real.table, real.bucket_count);
    memory.array(real.keys, real.count);
    memory.array(real.rows, real.count);
    submit(stream, [real, memory] {
      if constexpr (kAppend) {
        hash::cpu_append(real, kCallingThread);
      } else {
        hash::cpu_erase(real, kCallingThread);
      }
    });
  });
}

PinionStatus rehash(int32_t device, PinionStream* stream, const PinionHashRehash* request) {
  return Call::run(device, [&] {
    PinionHashRehash real = *request;
    Resolver memory(device);
    memory.table(real.table, real.bucket_count);
    memory.table(real.from, real.from_bucket_count);
    submit(stream, [real, memory] { hash::cpu_rehash(real, kCallingThread); });
  });
}

}  // namespace

const PinionHashExtension& hash_extension() {
  static constexpr PinionHashExtension kExtension{.struct_size = sizeof(PinionHashExtension),
                                                  .layout_version = PINION_HASH_LAYOUT_VERSION,
                                                  .build = build,
                                                  .lookup = lookup,
                                                  .append = update<true>,
                                                  .erase = update<false>,
                                                  .rehash = rehash};
  return kExtension;
}

}  // namespace pinion::drivers
