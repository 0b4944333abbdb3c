// An embedding's entries in a state_dict. docs/architecture.md describes them.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "backend/embedding/cpu_kernels.h"
#include "backend/runtime/internal_api.h"
#include "ops/embedding/ids.h"

namespace pinion::embedding {

// Throws c10::ValueError unless it describes a distribution.
Initializer checked(const Initializer& initializer);

using Entries = std::map<std::string, at::Tensor>;

// What a table saves besides its rows.
struct Saved {
  IdRecords ids;
  std::optional<int64_t> seed;
  std::optional<Initializer> initializer;
};

// One entry for each field, as shards save them and as format 1 has them.
Entries fields_of(const Saved& saved);
// The entries of the ids alone.
PINION_INTERNAL Entries fields_of(const Keys& keys, const std::string& kind);

// Format 2: the bytes of all fields in the entry `ids`, and the entry `ids_checksum`.
Entries packed(const Saved& saved, uint64_t digest);
// The fields in an `ids` entry. Throws c10::ValueError if it is damaged.
PINION_INTERNAL Entries unpacked(const at::Tensor& ids);

// Reads either format. Both throw c10::ValueError if the entries are damaged.
Saved read_saved(const Entries& entries);
void check_digest(const Entries& entries, uint64_t digest);

}  // namespace pinion::embedding
