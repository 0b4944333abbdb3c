#include "table_order.h"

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

void in_table_order(cl_command_queue queue, const void* table, TableUse use,
                    const std::function<void()>& enqueue) {
  static auto& pending = *new PendingUses;  // leaked: at exit, OpenCL may shut down first
  const std::scoped_lock lock(pending.mutex);
  std::erase_if(pending.all, [](const PendingUse& earlier) { return reached(earlier.end); });
  for (const PendingUse& earlier : pending.all) {
    if (earlier.table == table && earlier.queue != queue &&
        (use == TableUse::kChange || earlier.use == TableUse::kChange)) {
      wait_on(queue, earlier.end);
    }
  }
  enqueue();
  Marker end = mark(queue);
  // The new work runs after these uses, so later work needs to wait only for the new work.
  std::erase_if(pending.all, [&](const PendingUse& earlier) {
    return earlier.table == table &&
           (use == TableUse::kChange || (earlier.use == use && earlier.queue == queue));
  });
  pending.all.push_back({table, queue, use, std::move(end)});
}

}  // namespace pinion::drivers::opencl
