// A table of backend/serving/reader.h, for ids as Python gives them and results as tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>

#include "backend/runtime/internal_api.h"
#include "backend/serving/reader.h"
#include "ops/embedding/bags.h"
#include "ops/hash/columns.h"

namespace pinion::serving {

// With PyTorch's threads and errors.
PINION_INTERNAL std::unique_ptr<Reader> open_reader(const std::filesystem::path& path);

// Both give a result on the CPU, wherever the ids are.

// Each id's number, as in Shard::find().
PINION_INTERNAL at::Tensor find_ids(const Version& version, const Module& module,
                                    const hash::Column& ids);
// A row for each id, in the ids' shape, or for each bag.
PINION_INTERNAL at::Tensor look_up(const Version& version, const Module& module,
                                   const hash::Column& ids,
                                   const std::optional<embedding::BagInput>& bags);

}  // namespace pinion::serving
