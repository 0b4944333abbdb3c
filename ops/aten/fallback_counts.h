// How often each operator has had to stage its tensors through host memory.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "backend/runtime/internal_api.h"
#include "ops/aten/aliases.h"

namespace pinion {

// Counts a call that is about to be staged through these aliases, and in the end the bytes that
// they have moved. It throws if the call is a part of another operator, which is then staged whole.
class StagedCall {
 public:
  StagedCall(const std::string& operator_name, const Aliases& aliases);
  ~StagedCall();
  StagedCall(const StagedCall&) = delete;
  StagedCall& operator=(const StagedCall&) = delete;

 private:
  const Aliases& aliases_;
  int64_t* bytes_;
};

// The calls of each operator, or the bytes that they copied in both directions.
PINION_INTERNAL std::map<std::string, int64_t> fallback_counts(bool bytes = false);

}  // namespace pinion
