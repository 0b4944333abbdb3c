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

// A copy writes a bucket's fields in no fixed order, so on opaque memory the default kernels must
// not download a table while another thread uploads one.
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
  // These copies wait for the stream before locking, so that a stalled stream blocks no others.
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
  move_rows(device, stream, RowMove::kGather,
            {.struct_size = sizeof(PinionRows),
             .table = const_cast<void*>(lookup.values),
             .row_count = lookup.row_count,
             .row_bytes = lookup.row_bytes,
             .row_stride = lookup.row_stride,
             .indices = rows.data(),
             .count = lookup.count,
             .packed = lookup.out});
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

// Its functions are null if the driver has none.
const PinionHashExtension& kernels_of(const Runtime& runtime) {
  static constexpr PinionHashExtension kNone{};
  return runtime.hash_extension() != nullptr ? *runtime.hash_extension() : kNone;
}

template <class Function, class OnCpu>
void update_table(Runtime& runtime, const Stream& stream, const char* name, Function* by_driver,
                  const OnCpu& on_cpu, const PinionHashUpdate& update) {
  if (!runtime.launch(stream, name, by_driver, [&] { on_cpu(update); }, &update)) {
    Mirror mirror(stream);
    PinionHashUpdate staged = update;
    staged.keys = mirror.of(update.keys, update.count);
    staged.rows = mirror.of(update.rows, update.count);
    mirror.write_table(staged, mirror.of_table(update.table, update.bucket_count), on_cpu);
  }
}

}  // namespace

int64_t build_table(Runtime& runtime, const Stream& stream, const PinionHashBuild& build) {
  int64_t duplicate = -1;
  const auto on_cpu = [&](const PinionHashBuild& own) {
    duplicate = hash::cpu_build(own, runtime.threads());
  };
  if (!runtime.launch(
          stream, "hash build", kernels_of(runtime).build, [&] { on_cpu(build); }, &build,
          &duplicate)) {
    Mirror mirror(stream);
    PinionHashBuild staged = build;
    staged.keys = mirror.of(build.keys, build.count);
    mirror.write_table(staged, mirror.blank<hash::Bucket>(1 + build.bucket_count), on_cpu);
  }
  return duplicate;
}

void look_up(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup) {
  const auto on_cpu = [&] { hash::cpu_lookup(lookup, runtime.threads()); };
  if (lookup.count > 0 &&
      !runtime.launch(stream, "hash lookup", kernels_of(runtime).lookup, on_cpu, &lookup)) {
    look_up_on_host(runtime, stream, lookup);
  }
}

void append_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update) {
  const auto on_cpu = [&](const auto& own) { hash::cpu_append(own, runtime.threads()); };
  update_table(runtime, stream, "hash append", kernels_of(runtime).append, on_cpu, update);
}

void erase_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update) {
  const auto on_cpu = [&](const auto& own) { hash::cpu_erase(own, runtime.threads()); };
  update_table(runtime, stream, "hash erase", kernels_of(runtime).erase, on_cpu, update);
}

void rehash_table(Runtime& runtime, const Stream& stream, const PinionHashRehash& rehash) {
  const auto on_cpu = [&](const auto& own) { hash::cpu_rehash(own, runtime.threads()); };
  if (!runtime.launch(
          stream, "hash rehash", kernels_of(runtime).rehash, [&] { on_cpu(rehash); }, &rehash)) {
    Mirror mirror(stream);
    PinionHashRehash staged = rehash;
    staged.from = mirror.of_table(rehash.from, rehash.from_bucket_count);
    mirror.write_table(staged, mirror.blank<hash::Bucket>(1 + rehash.bucket_count), on_cpu);
  }
}

}  // namespace pinion
