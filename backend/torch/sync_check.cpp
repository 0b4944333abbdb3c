#include "backend/torch/sync_check.h"

#include <utility>

#include "backend/torch/race_check.h"

namespace pinion::sync_check {

std::atomic<Listener> listener = nullptr;

namespace {

thread_local std::string_view deferred;
thread_local int declared = 0;

void tell(std::string_view cause) {
  if (const Listener listens = listener; listens != nullptr && !cause.empty() && declared == 0) {
    if (const races::Site site = race_check::locate(); !site->is_tools) {
      listens(site->line, cause);
    }
  }
}

}  // namespace

void defer(std::string_view cause) {
  deferred = cause;
}

void tell_deferred() {
  tell(std::exchange(deferred, {}));
}

Declared::Declared(std::string_view cause) : counts_(active()) {
  if (counts_) {
    tell(cause);
    ++declared;
  }
}

Declared::~Declared() {
  if (counts_) {
    --declared;
  }
}

}  // namespace pinion::sync_check
