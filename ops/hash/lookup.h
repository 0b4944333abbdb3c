// One checked and encoded query of one table, ready to run.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/hash_extension.h>
#include <pinion/keys.h>

#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

#include "backend/runtime/table_locks.h"
#include "ops/hash/columns.h"
#include "ops/hash/table.h"

namespace pinion::hash {

class Lookup {
 public:
  // Holds the memory gate, so no table's memory moves. Queries miss where `valid` is false.
  Lookup(const Table& table, const Keys& query,
         const std::optional<at::Tensor>& valid = std::nullopt);

  // The rows of each query in its table, as vectors. The tables are not mapped files, and those
  // that are not on the CPU are on one device. Nothing waits for that, unless a query is on it and
  // its table is not.
  static std::vector<at::Tensor> find_all(std::span<const Table* const> tables,
                                          std::vector<Query> queries);

  // The device of the kernel and the results: the table's, or a GPU that reads a pinned table.
  [[nodiscard]] at::Device device() const { return words_.device(); }
  [[nodiscard]] const at::Tensor& words() const { return words_; }

  // An uninitialised tensor for the rows.
  [[nodiscard]] at::Tensor empty_rows() const;

  [[nodiscard]] at::Tensor find() const;
  // Throws c10::IndexError for a miss. `advice` ends the message.
  void require_found(const at::Tensor& rows, const std::string& advice) const;

  // The value for a missing key's elements, as a CPU scalar. Without `fill`, bool and unsigned
  // dtypes have no such value, so this throws if a key is missing.
  [[nodiscard]] at::Tensor missing_value(at::ScalarType dtype,
                                         const std::optional<at::Scalar>& fill) const;

  // The request for a caller that runs its own kernel. device() must be the CPU.
  [[nodiscard]] PinionHashLookup request_on_cpu() const;

  // Finds and copies in one pass. Each row of `values`, and all of `out`, must be contiguous.
  // `fill` is a CPU scalar of their dtype. `rows` is from empty_rows(), or undefined.
  void gather(const at::Tensor& values, const at::Tensor& fill, const at::Tensor& out,
              const at::Tensor& rows) const;

 private:
  // Leaves the words where the query is.
  Lookup(const Query& query, const Table& table);

  [[nodiscard]] PinionHashLookup request() const;

  std::shared_lock<Gate> reading_{memory_gate()};
  Table table_;
  Keys query_;
  // All on device().
  at::Tensor words_;
  at::Tensor valid_;
  std::optional<Keys> texts_;
};

}  // namespace pinion::hash
