#include "tests/conformance/trial.h"

#include <algorithm>
#include <utility>

namespace pinion::conformance {
namespace {

constexpr size_t kGuardBytes = PINION_ALIGNMENT;
constexpr size_t kFarMargin = 16 * kMiB;

}  // namespace

Trial::Trial(std::string function, Setting setting)
    : function_(std::move(function)),
      setting_(setting),
      stream_(setting == Setting::kWithoutStream ? no_stream() : default_stream()) {
  if (setting == Setting::kInStreamOrder) {
    ballast_.emplace();
  } else if (setting == Setting::kFarOffsets) {
    far_.emplace(WhereMemoryAllows{}, k32Bits + kFarMargin);
  }
}

Trial::~Trial() {
  if (stream_.handle() != nullptr) {
    api().stream_synchronize(device(), stream_.handle());
  }
}

std::string Trial::rule(const std::string& text) const {
  switch (setting_) {
    case Setting::kInStreamOrder:
      return conformance::rule(function_ + " runs in stream order, on its arguments as they were");
    case Setting::kWithoutStream:
      return conformance::rule(function_ + " without a stream is finished when it returns");
    case Setting::kFarOffsets:
      return conformance::rule(function_ + " takes addresses more than 4 GiB into an allocation");
    default:
      return conformance::rule(function_ + " " + text);
  }
}

void* Trial::place(const Bytes& contents, size_t alignment, bool written) {
  if (contents.empty()) {
    return nullptr;
  }
  Operand& operand = operands_.emplace_back();
  operand.guard = kGuardBytes + (setting_ == Setting::kUnaligned ? alignment : 0);
  operand.size = contents.size();
  operand.written = written;
  operand.before = random_bytes(operand.guard, operands_.size());
  const Bytes last_guard = random_bytes(kGuardBytes, ~operands_.size());
  operand.before.insert(operand.before.end(), contents.begin(), contents.end());
  operand.before.insert(operand.before.end(), last_guard.begin(), last_guard.end());
  if (far_) {
    operand.start = far_->at(k32Bits + far_used_);
    far_used_ += ((operand.before.size() / PINION_ALIGNMENT) + 1) * PINION_ALIGNMENT;
  } else {
    operand.start = operand.own.emplace(PINION_MEMORY_DEVICE, operand.before.size()).at();
  }
  return operand.start + operand.guard;
}

// A kernel that starts too early finds zeros, which are safe as indices. Its results are then lost
// under the uploads.
void Trial::send() {
  for (Operand& operand : operands_) {
    const Bytes& first = ballast_ ? Bytes(operand.before.size()) : operand.before;
    write_to(PINION_MEMORY_DEVICE, operand.start, first.data(), first.size());
    if (far_) {  // an offset that is cut to 32 bits finds zeros too
      write_to(PINION_MEMORY_DEVICE, operand.start - k32Bits, Bytes(first.size()).data(),
               first.size());
    }
    if (ballast_) {
      operand.pinned.emplace(PINION_MEMORY_PINNED, operand.before);
    }
  }
  if (ballast_) {
    ballast_->load(stream_);
  }
  for (const Operand& operand : operands_) {
    if (operand.pinned) {
      stream_.copy(PINION_COPY_TO_DEVICE, operand.start, operand.pinned->at(),
                   operand.before.size());
    }
  }
}

void Trial::fetch(bool handled) {
  for (const Operand& operand : operands_) {
    if (operand.pinned) {
      stream_.copy(PINION_COPY_TO_HOST, operand.pinned->at(), operand.start, operand.before.size());
    }
  }
  finish(stream_);
  for (Operand& operand : operands_) {
    operand.after = operand.pinned
                        ? operand.pinned->read()
                        : read_from(PINION_MEMORY_DEVICE, operand.start, operand.before.size());
    Bytes expected = operand.before;
    if (operand.written && handled) {
      std::copy_n(&operand.after[operand.guard], operand.size, &expected[operand.guard]);
    }
    EXPECT_TRUE(same(operand.after, expected))
        << rule(handled ? "writes nothing but its results" : "writes nothing when it declines");
  }
}

Bytes Trial::fetched(const void* output) const {
  for (const Operand& operand : operands_) {
    if (operand.start + operand.guard == output) {
      const auto first = operand.after.begin() + operand.guard;
      return {first, first + operand.size};
    }
  }
  return {};
}

}  // namespace pinion::conformance
