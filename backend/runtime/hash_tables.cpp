#include "backend/runtime/hash_tables.h"

#include <algorithm>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "backend/runtime/partial_lookup.h"
#include "backend/runtime/transfers.h"

namespace pinion {
namespace {

// A copy keeps no order among a bucket's fields, so on opaque memory the defaults may not read a
// table while another thread writes one back.
std::shared_mutex write_back_mutex;

// Host copies of opaque memory, which live as long as this does.
class Mirror {
 public:
  explicit Mirror(const Stream& stream) : stream_(stream) {}

  template <class T>
  T* blank(size_t count) {
    const size_t lines = (count * sizeof(T) / sizeof(hash::Bucket)) + 1;
    return reinterpret_cast<T*>(copies_.emplace_back(lines).data());
  }

  // Null stays null.
  template <class T>
  T* of(const T* address, size_t count) {
    if (address == nullptr) {
      return nullptr;
    }
    T* copy = blank<T>(count);
    stream_.copy_now(PINION_COPY_TO_HOST, copy, address, count * sizeof(T));
    return copy;
  }

  void* of_table(const void* table, uint64_t bucket_count) {
    return of(static_cast<const hash::Bucket*>(table), 1 + bucket_count);
  }

  PinionHashText of_text(const PinionHashText& text, uint64_t count) {
    return {.ends = of(text.ends, count),
            .bytes = of(text.bytes, text.byte_count),
            .byte_count = text.byte_count};
  }

  // Runs a kernel that writes `request.table`, on `copy` in its place.
  template <class Request, class Kernel>
  void write_table(Request request, void* copy, const Kernel& kernel) const {
    void* table = request.table;
    request.table = copy;
    kernel(request);
    const std::unique_lock lock(write_back_mutex);
    stream_.copy_now(PINION_COPY_TO_DEVICE, table, copy,
                     (1 + request.bucket_count) * hash::kLineBytes);
  }

 private:
  const Stream& stream_;
  std::vector<std::vector<hash::Bucket>> copies_;
};

std::vector<int64_t> find_on_host(Runtime& runtime, const Stream& stream, PinionHashLookup lookup) {
  Mirror mirror(stream);
  // These wait for the stream before the lock is taken, so that a stalled one holds up no other.
  lookup.queries = mirror.of(lookup.queries, lookup.count);
  lookup.valid = mirror.of(lookup.valid, lookup.count);
  lookup.query_text = mirror.of_text(lookup.query_text, lookup.count);
  const std::shared_lock lock(write_back_mutex);
  if (auto rows = find_by_partial_download(runtime.device(stream.device()), stream, lookup)) {
    return std::move(*rows);
  }
  std::vector<int64_t> rows(lookup.count);
  lookup.table = mirror.of_table(lookup.table, lookup.bucket_count);
  lookup.key_text = mirror.of_text(lookup.key_text, lookup.row_count);
  lookup.rows = rows.data();
  lookup.out = nullptr;
  hash::cpu_lookup(lookup, runtime.threads());
  return rows;
}

void gather_values(Device& device, const Stream& stream, const PinionHashLookup& lookup,
                   const std::vector<int64_t>& rows) {
  try {
    move_rows(device, stream, RowMove::kGather,
              {.struct_size = sizeof(PinionRows),
               .table = const_cast<void*>(lookup.values),
               .row_count = lookup.row_count,
               .row_bytes = lookup.row_bytes,
               .row_stride = lookup.row_stride,
               .indices = rows.data(),
               .count = lookup.count,
               .packed = lookup.out});
  } catch (const OutOfMemory&) {  // no room for the indices
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] >= 0) {
        stream.copy(PINION_COPY_ON_DEVICE,
                    static_cast<std::byte*>(lookup.out) + (i * lookup.row_bytes),
                    static_cast<const std::byte*>(lookup.values) + (rows[i] * lookup.row_stride),
                    lookup.row_bytes);
      }
    }
  }
}

// The values stay on the device.
void look_up_on_host(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup) {
  const std::vector<int64_t> rows = find_on_host(runtime, stream, lookup);
  if (lookup.rows != nullptr) {
    stream.copy_now(PINION_COPY_TO_DEVICE, lookup.rows, rows.data(), rows.size() * sizeof(int64_t));
  }
  if (lookup.out == nullptr) {
    return;
  }
  if (std::ranges::find(rows, -1) != rows.end()) {
    fill(stream, lookup.out, lookup.count * lookup.row_bytes, lookup.fill);
  }
  gather_values(runtime.device(stream.device()), stream, lookup, rows);
}

// Returns false if the default has to do the work.
template <class Function, class... Args>
bool by_driver(const Runtime& runtime, const Stream& stream,
               Function PinionHashExtension::* function, const char* name, Args... args) {
  const PinionHashExtension* extension = runtime.hash_extension();
  return extension != nullptr && extension->*function != nullptr &&
         stream.driver().handled((extension->*function)(stream.device(), stream.handle(), args...),
                                 name);
}

// Whether the CPU's kernels can work on the device's memory. If so, they may start now.
bool ready_in_place(Runtime& runtime, const Stream& stream) {
  if (!runtime.device(stream.device()).cpu_addressable()) {
    return false;
  }
  stream.synchronize();
  return true;
}

template <class Kernel>
void update_on_cpu(Runtime& runtime, const Stream& stream, PinionHashUpdate update,
                   const Kernel& kernel) {
  if (ready_in_place(runtime, stream)) {
    kernel(update);
    return;
  }
  Mirror mirror(stream);
  update.keys = mirror.of(update.keys, update.count);
  update.rows = mirror.of(update.rows, update.count);
  mirror.write_table(update, mirror.of_table(update.table, update.bucket_count), kernel);
}

}  // namespace

int64_t build_table(Runtime& runtime, const Stream& stream, const PinionHashBuild& build) {
  int64_t duplicate = -1;
  if (by_driver(runtime, stream, &PinionHashExtension::build, "hash build", &build, &duplicate)) {
    return duplicate;
  }
  if (ready_in_place(runtime, stream)) {
    return hash::cpu_build(build, runtime.threads());
  }
  Mirror mirror(stream);
  mirror.write_table(build, mirror.blank<hash::Bucket>(1 + build.bucket_count),
                     [&](PinionHashBuild on_host) {
                       on_host.keys = mirror.of(build.keys, build.count);
                       duplicate = hash::cpu_build(on_host, runtime.threads());
                     });
  return duplicate;
}

void look_up(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup) {
  if (lookup.count == 0 ||
      by_driver(runtime, stream, &PinionHashExtension::lookup, "hash lookup", &lookup)) {
    return;
  }
  if (ready_in_place(runtime, stream)) {
    hash::cpu_lookup(lookup, runtime.threads());
  } else {
    look_up_on_host(runtime, stream, lookup);
  }
}

void append_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update) {
  if (!by_driver(runtime, stream, &PinionHashExtension::append, "hash append", &update)) {
    update_on_cpu(runtime, stream, update, [&](const PinionHashUpdate& on_cpu) {
      hash::cpu_append(on_cpu, runtime.threads());
    });
  }
}

void erase_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update) {
  if (!by_driver(runtime, stream, &PinionHashExtension::erase, "hash erase", &update)) {
    update_on_cpu(runtime, stream, update, [&](const PinionHashUpdate& on_cpu) {
      hash::cpu_erase(on_cpu, runtime.threads());
    });
  }
}

void rehash_table(Runtime& runtime, const Stream& stream, const PinionHashRehash& rehash) {
  if (by_driver(runtime, stream, &PinionHashExtension::rehash, "hash rehash", &rehash)) {
    return;
  }
  if (ready_in_place(runtime, stream)) {
    hash::cpu_rehash(rehash, runtime.threads());
    return;
  }
  Mirror mirror(stream);
  mirror.write_table(rehash, mirror.blank<hash::Bucket>(1 + rehash.bucket_count),
                     [&](PinionHashRehash on_host) {
                       on_host.from = mirror.of_table(rehash.from, rehash.from_bucket_count);
                       hash::cpu_rehash(on_host, runtime.threads());
                     });
}

}  // namespace pinion
