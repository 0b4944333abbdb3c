#include "table_order.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "streams.h"

namespace pinion::drivers::opencl {
namespace {

// The latest work of one kind that a queue has on a table.
struct PendingUse {
  const void* table;
  cl_command_queue queue;  // only compared, as the queue may have been destroyed
  TableUse use;
  Marker end;
};

struct PendingUses {
  std::mutex mutex;  // guards `all`, and is held while work is queued
  std::vector<PendingUse> all;
};

}  // namespace

void in_table_order(cl_command_queue queue, std::span<const void* const> tables, TableUse use,
                    const std::function<void()>& enqueue) {
  static auto& pending = *new PendingUses;  // leaked: at exit, OpenCL may shut down first
  const std::scoped_lock lock(pending.mutex);
  std::erase_if(pending.all, [](const PendingUse& earlier) { return reached(earlier.end); });
  const auto is_used = [&](const PendingUse& earlier) {
    return std::ranges::find(tables, earlier.table) != tables.end();
  };
  for (const PendingUse& earlier : pending.all) {
    if (is_used(earlier) && earlier.queue != queue &&
        (use == TableUse::kChange || earlier.use == TableUse::kChange)) {
      wait_on(queue, earlier.end);
    }
  }
  enqueue();
  const Marker end = mark(queue);
  // The new work runs after these uses, so later work needs to wait only for the new work.
  std::erase_if(pending.all, [&](const PendingUse& earlier) {
    return is_used(earlier) &&
           (use == TableUse::kChange || (earlier.use == use && earlier.queue == queue));
  });
  for (const void* table : tables) {
    pending.all.push_back({table, queue, use, end});
  }
}

}  // namespace pinion::drivers::opencl
