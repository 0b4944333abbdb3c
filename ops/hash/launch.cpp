#include "ops/hash/launch.h"

#include "backend/hash/cpu_kernels.h"
#include "backend/runtime/hash_tables.h"
#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"
#include "backend/torch/threads.h"
#include "ops/memory/file_mapping.h"
#include "ops/memory/launch_context.h"

namespace pinion::hash {
namespace {

void add_addresses(PinionHashLookup& lookup, const Table& table, LaunchContext& launch) {
  report_access(table, false);
  lookup.struct_size = sizeof(lookup);
  lookup.table = launch.read(table.lines());
  lookup.bucket_count = table.bucket_count();
  if (table.device().is_cpu()) {  // cpu_insert() stores rows before the header counts them
    lookup.row_count = std::min(lookup.row_count, table.header().rows);
  }
  if (const Keys& keys = table.keys(); keys.text) {
    lookup.key_text = {.ends = static_cast<const int64_t*>(launch.read(keys.items)),
                       .bytes = static_cast<const uint8_t*>(launch.read(*keys.text)),
                       .byte_count = static_cast<uint64_t>(keys.text->numel())};
  }
}

// Runs on_cpu(request) or on_device(runtime, stream, request), which writes the table.
template <class Request, class OnCpu, class OnDevice>
auto launch_writing(const Table& table, Request request, const OnCpu& on_cpu, OnDevice on_device) {
  request.struct_size = sizeof(request);
  report_access(table, true);
  LaunchContext launch(table.device());
  request.table = launch.write(table.lines());
  request.bucket_count = table.bucket_count();
  return table.device().is_cpu() ? on_cpu(request)
                                 : on_device(launch.runtime(), launch.stream(), request);
}

template <class OnCpu, class OnDevice>
void launch_update(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                   int64_t row_end, const OnCpu& on_cpu, OnDevice on_device) {
  const at::Tensor own_words = words.to(table.device());
  const at::Tensor own_rows = rows.defined() ? rows.to(table.device()) : rows;
  PinionHashUpdate update{};
  update.keys = static_cast<const uint64_t*>(own_words.const_data_ptr());
  update.rows = own_rows.defined() ? own_rows.const_data_ptr<int64_t>() : nullptr;
  update.count = words.numel();
  update.row_end = row_end;
  launch_writing(table, update, on_cpu, on_device);
}

}  // namespace

void report_access(const Table& table, bool writes) {
  if (race_check::active() && is_pinion(table.lines())) {
    const Stream* stream = &current_stream(table.device());
    race_check::Call(writes ? "a table's change" : "a table's lookup")
        .access(table.lines(), stream, writes);
    // As LaunchContext does where kernels run on. The program cannot, for a map's own tensors.
    for (const at::Tensor& part : table.parts()) {
      race_check::stream_recorded(part.storage().data_ptr(), stream);
    }
  }
}

bool is_gpu(at::Device device) {
  return device.is_cuda() ||
         (device.type() == kDeviceType && runtime().cuda_extension() != nullptr);
}

at::Device working_device(at::Device device) {
  return device.is_cuda() || (device.type() == kDeviceType && runs_on_cuda()) ? device : at::kCPU;
}

int64_t launch_build(const Table& table, const at::Tensor& words, uint64_t seed) {
  const at::Tensor own_words = words.to(table.device());
  PinionHashBuild build{};
  build.seed = seed;
  build.keys = static_cast<const uint64_t*>(own_words.const_data_ptr());
  build.count = words.numel();
  const int64_t duplicate = launch_writing(
      table, build, [](const auto& request) { return cpu_build(request, torch_threads()); },
      build_table);
  if (race_check::active() && is_pinion(table.lines())) {
    race_check::stream_awaited(kHostStream, &current_stream(table.device()));
  }
  return duplicate;
}

void launch_lookup(const Table& table, const at::Tensor& values, at::Device device,
                   PinionHashLookup lookup) {
  check_mapped({table.lines(), values});
  LaunchContext launch(device);
  add_addresses(lookup, table, launch);
  lookup.values = launch.read(values);
  device.is_cpu() ? cpu_lookup(lookup, torch_threads())
                  : look_up(launch.runtime(), launch.stream(), lookup);
  launch.finish();
  check_mapped({table.lines(), values});
}

void launch_finds(std::span<const Table* const> tables, at::Device device,
                  std::span<PinionHashLookup> lookups) {
  LaunchContext launch(device);
  std::vector<const PinionHashLookup*> requests;
  bool has_strings = false;
  for (size_t i = 0; i < tables.size(); ++i) {
    add_addresses(lookups[i], *tables[i], launch);
    has_strings |= tables[i]->keys().text.has_value();
    if (!device.is_cpu() && lookups[i].count > 0) {
      requests.push_back(&lookups[i]);
    }
  }
  if (device.is_cpu()) {
    cpu_lookup_many(lookups, torch_threads());
    return;
  }
  const Stream& stream = launch.stream();
  const PinionEmbeddingFinds finds{sizeof(finds), requests.data(), requests.size()};
  if (requests.empty() || has_strings ||
      !stream.offer("embedding find_many", stream.driver().embedding_extension().find_many,
                    &finds)) {
    for (const PinionHashLookup* lookup : requests) {
      look_up(launch.runtime(), stream, *lookup);
    }
  }
}

PinionHashLookup with_table(const Table& table, PinionHashLookup lookup) {
  LaunchContext launch(at::kCPU);
  add_addresses(lookup, table, launch);
  return lookup;
}

void launch_append(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                   int64_t row_end) {
  launch_update(
      table, words, rows, row_end, [](const auto& update) { cpu_append(update, torch_threads()); },
      append_keys);
}

void launch_erase(const Table& table, const at::Tensor& words, const at::Tensor& rows) {
  launch_update(
      table, words, rows, 0, [](const auto& update) { cpu_erase(update, torch_threads()); },
      erase_keys);
}

void launch_rehash(const Table& table, const Table& from) {
  PinionHashRehash rehash{};
  rehash.from = LaunchContext(from.device()).read(from.lines());
  rehash.from_bucket_count = from.bucket_count();
  launch_writing(
      table, rehash, [](const auto& request) { cpu_rehash(request, torch_threads()); },
      rehash_table);
}

}  // namespace pinion::hash
