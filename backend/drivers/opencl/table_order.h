// The hash extension allows a lookup while another stream changes the table. OpenCL 1.2 kernels
// cannot make that safe, so such work is serialised in call order.
#pragma once

#include <CL/cl.h>

#include <cstdint>
#include <functional>
#include <span>

namespace pinion::drivers::opencl {

enum class TableUse : uint8_t { kRead, kChange };

// Calls `enqueue` to queue work, ordered after conflicting work on other queues. Never waits for
// the device. Two reads do not conflict, and neither does work on different tables.
void in_table_order(cl_command_queue queue, std::span<const void* const> tables, TableUse use,
                    const std::function<void()>& enqueue);

}  // namespace pinion::drivers::opencl
