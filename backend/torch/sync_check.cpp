#include "backend/torch/sync_check.h"

#include <utility>

#include "backend/torch/race_check.h"

namespace pinion::sync_check {

std::atomic<Listener> listener = nullptr;

namespace {

thread_local std::exception_ptr refusal;
thread_local int declared = 0;

}  // namespace

void tell(std::string_view cause) {
  if (const Listener listens = listener; listens != nullptr && !cause.empty() && declared == 0) {
    if (const races::Site site = race_check::locate(); !site->is_tools) {
      listens(*site, cause);
    }
  }
}

std::exception_ptr exchange_refusal(std::exception_ptr next) {
  return std::exchange(refusal, std::move(next));
}

void throw_refusal() {
  if (refusal) {
    std::rethrow_exception(exchange_refusal(nullptr));
  }
}

void allow_on_this_thread() {
  ++declared;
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
