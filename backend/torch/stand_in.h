// Whether the device stands in for CUDA, and what its graph captures need to hear of streams.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <optional>
#include <string_view>

#include "backend/runtime/internal_api.h"

namespace pinion::stand_in {

inline std::atomic<bool> is_on = false;

// From as_cuda() until the process ends.
inline bool active() noexcept {
  return is_on.load(std::memory_order_acquire);
}

// It hears of each "record", "wait", "query" and "synchronize" before that happens, and may throw
// to refuse it. A call on the whole device has neither a stream nor an event.
using StreamListener = void (*)(std::string_view call, std::optional<c10::Stream> stream,
                                const void* event);
// Null ends the listening.
PINION_INTERNAL void listen_to_streams(StreamListener listener);
// Whether there is a listener, as there is during any capture.
bool is_capturing() noexcept;

}  // namespace pinion::stand_in
