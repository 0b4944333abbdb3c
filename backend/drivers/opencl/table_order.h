// The hash extension lets a lookup run beside a change of its table on another stream. OpenCL 1.2
// cannot make that safe within kernels, so such work is put in the order of its calls.
#pragma once

#include <CL/cl.h>

#include <cstdint>
#include <functional>

namespace pinion::drivers::opencl {

enum class TableUse : uint8_t { kRead, kChange };

// Calls `enqueue` to put work on the queue, behind any on other queues that it must not run beside.
// Never waits for the device. Reads do not hold each other back, and neither do different tables.
void in_table_order(cl_command_queue queue, const void* table, TableUse use,
                    const std::function<void()>& enqueue);

}  // namespace pinion::drivers::opencl
