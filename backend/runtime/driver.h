// Finds, loads and checks a driver library, and turns its statuses into exceptions.
#pragma once

#include <pinion/cuda_extension.h>
#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>
#include <pinion/operator_extension.h>

#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "backend/runtime/deferred_frees.h"

namespace pinion {

class DriverError : public std::runtime_error {
 public:
  DriverError(PinionStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] PinionStatus status() const { return status_; }

 private:
  PinionStatus status_;
};

class Driver {
 public:
  // Takes a built-in driver's name, or a library's path. The library is never unloaded.
  static Driver load(const std::string& name_or_path);

  static bool is_built_in(const std::string& name);

  // Checks a table's version and completeness. `origin` appears in error messages.
  Driver(const PinionDriver* table, const std::string& origin);

  // The functions, with null for any that the driver is too old to have.
  [[nodiscard]] const PinionDriver& api() const { return api_; }
  [[nodiscard]] bool asynchronous() const { return api_.stream_create != nullptr; }

  // Call after open(). Until then the driver has no extensions.
  void read_extensions();
  // Null unless the driver has the extension for our table layout.
  [[nodiscard]] const PinionHashExtension* hash_extension() const {
    return hash_ ? &*hash_ : nullptr;
  }
  // Its functions are null where the driver has none.
  [[nodiscard]] const PinionEmbeddingExtension& embedding_extension() const { return embedding_; }
  [[nodiscard]] std::span<const PinionOperator> operators() const { return operators_; }
  // Null unless the driver's devices are CUDA devices.
  [[nodiscard]] const PinionCudaExtension* cuda_extension() const {
    return cuda_ ? &*cuda_ : nullptr;
  }
  [[nodiscard]] PinionDeviceInfo describe(int32_t device) const;

  // Throws OutOfMemory or DriverError, with the driver's message, unless `status` is PINION_OK.
  void check(PinionStatus status, const char* call) const {
    if (status != PINION_OK) {
      fail(status, call);
    }
  }

  // The same for an optional function. Returns false if the default has to do the work.
  [[nodiscard]] bool handled(PinionStatus status, const char* call) const {
    if (status != PINION_UNSUPPORTED) {
      check(status, call);
    }
    return status == PINION_OK;
  }

  // Clean-up that failed, shared by all copies of this object.
  [[nodiscard]] DeferredFrees& deferred_frees() const { return *deferred_frees_; }

  // Whether both drivers came from the same library.
  bool operator==(const Driver& other) const { return table_ == other.table_; }

 private:
  [[noreturn]] void fail(PinionStatus status, const char* call) const;

  const PinionDriver* table_;
  PinionDriver api_{};
  std::optional<PinionHashExtension> hash_;
  PinionEmbeddingExtension embedding_{};
  std::span<const PinionOperator> operators_;
  std::optional<PinionCudaExtension> cuda_;
  std::shared_ptr<DeferredFrees> deferred_frees_ = std::make_shared<DeferredFrees>();
};

}  // namespace pinion
