#include "ops/hash/quantized.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cstring>

#include "backend/embedding/cpu_quantized.h"
#include "backend/torch/threads.h"
#include "ops/aten/driver_type.h"
#include "ops/files/dtype_names.h"
#include "ops/memory/file_mapping.h"
#include "ops/memory/huge_pages.h"
#include "ops/memory/launch_context.h"

namespace pinion::hash {
namespace {

bool is_expanded_type(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

void check_bits(int64_t bits) {
  TORCH_CHECK_VALUE(bits == 8 || bits == 4, "quantize: bits must be 8 or 4, not ", bits);
}

int64_t width_of(const Values& values) {
  uint64_t width = 0;
  TORCH_CHECK_VALUE(!c10::safe_multiplies_u64(values.row_shape, &width) && width < INT64_MAX / 16 &&
                        std::ranges::none_of(
                            values.row_shape, [](int64_t n) { return n < 0; }),
                    "no row has the shape ", at::IntArrayRef(values.row_shape));
  return static_cast<int64_t>(width);
}

// The caller fills in the request's addresses.
PinionEmbeddingExpand request_for(const Values& values, int64_t count, float fill) {
  return {.struct_size = sizeof(PinionEmbeddingExpand),
          .type = driver_type(values.dtype).value_or(PINION_TYPE_BYTES),
          .bits = static_cast<uint32_t>(values.bits),
          .width = static_cast<uint64_t>(width_of(values)),
          .table = nullptr,
          .row_count = static_cast<uint64_t>(values.stored.size(0)),
          .rows = nullptr,
          .count = static_cast<uint64_t>(count),
          .fill = fill,
          .out = nullptr};
}

// `rows` is a vector on the device of `out`, or is undefined to expand every row.
void expand_rows(const Values& values, const at::Tensor& rows, float fill, const at::Tensor& out) {
  if (out.numel() == 0) {
    return;
  }
  LaunchContext launch(out.device());
  const auto kernel =
      launch.driver() != nullptr ? launch.driver()->embedding_extension().expand : nullptr;
  if (kernel != nullptr || launch.cpu_addressable()) {
    PinionEmbeddingExpand request =
        request_for(values, (rows.defined() ? rows : values.stored).size(0), fill);
    request.table = launch.read(values.stored);
    request.rows = static_cast<const int64_t*>(launch.read(rows));
    request.out = launch.write(out);
    if (launch.run("expand", kernel, request,
                   [&] { embedding::cpu_expand(request, torch_threads()); })) {
      return;
    }
  }
  // Only the rows in use come to the host.
  Values used = values;
  at::Tensor places;
  if (rows.defined()) {
    const at::Tensor on_host = rows.cpu();
    const at::Tensor found = on_host.ge(0);
    used.stored = values.stored.index({on_host.masked_select(found)});
    places = found.cumsum(0).sub_(1).masked_fill_(found.logical_not(), -1);
  }
  used.stored = used.stored.cpu();
  const at::Tensor result = at::empty(out.sizes(), values.dtype);
  expand_rows(used, places, fill, result);
  out.copy_(result);
}

}  // namespace

Values quantize(const Values& values, int64_t bits,
                const std::function<std::string(int64_t row)>& describe) {
  Values result = quantize_to_cpu(values, bits, describe);
  result.stored = result.stored.to(values.stored.device());
  return result;
}

Values quantize_to_cpu(const Values& values, int64_t bits,
                       const std::function<std::string(int64_t row)>& describe) {
  check_bits(bits);
  TORCH_CHECK_VALUE(values.bits == 0, "quantize: the table is quantised already");
  TORCH_CHECK_TYPE(at::isFloatingType(values.dtype), "quantize: the values must be floats, not ",
                   name_of(values.dtype));
  const at::Tensor source = values.stored.detach();
  TORCH_CHECK_VALUE(!source.is_meta(), "quantize: a table on the meta device has no values");
  check_storage(source, "the values");
  const int64_t width = width_of(values);
  const int64_t count = source.size(0);
  const at::Tensor stored =
      empty_on_huge_pages({count, PINION_QUANTIZED_ROW_BYTES(width, bits)}, at::kByte);
  // In parts, so that no second copy of the values is made.
  const int64_t step = std::max<int64_t>(1, int64_t{1U << 20U} / std::max<int64_t>(width, 1));
  for (int64_t first = 0; first < count; first += step) {
    const at::Tensor part =
        source.slice(0, first, first + step).cpu().resolve_neg().to(at::kFloat).contiguous();
    const int64_t bad = embedding::cpu_quantize({.rows = part.const_data_ptr<float>(),
                                                 .count = static_cast<uint64_t>(part.size(0)),
                                                 .width = static_cast<uint64_t>(width),
                                                 .bits = static_cast<uint32_t>(bits),
                                                 .out = stored[first].mutable_data_ptr<uint8_t>()},
                                                torch_threads());
    TORCH_CHECK_VALUE(bad < 0, "quantize: the row of the key ", describe(first + bad),
                      " is not finite, or spans more than float32 can hold");
  }
  check_mapped(source);
  return {stored, is_expanded_type(values.dtype) ? values.dtype : at::kFloat, bits,
          values.row_shape};
}

void check_quantized(const Values& values) {
  check_bits(values.bits);
  const at::Tensor& stored = values.stored;
  TORCH_CHECK_VALUE(is_expanded_type(values.dtype) && stored.scalar_type() == at::kByte &&
                        stored.layout() == at::kStrided && stored.dim() == 2 &&
                        stored.is_contiguous() && stored.storage_offset() % 4 == 0 &&
                        stored.size(1) == PINION_QUANTIZED_ROW_BYTES(width_of(values), values.bits),
                    "the quantised rows do not fit their shape and dtype");
  if (!stored.is_meta()) {
    check_storage(stored, "the values");
  }
}

at::Tensor constant_row(const Values& values, float fill) {
  at::Tensor row = at::zeros({1, values.stored.size(1)}, at::kByte);
  const std::array<float, 2> scale_and_offset{-0.0F, fill};  // adding -0 changes no number
  std::memcpy(row.mutable_data_ptr<uint8_t>() + row.numel() - sizeof(scale_and_offset),
              scale_and_offset.data(), sizeof(scale_and_offset));
  return row;
}

void expand(const Values& values, const at::Tensor& out) {
  expand_rows(values, {}, 0, out);
  check_mapped(values.stored);
}

void expand(const Values& values, const Lookup& lookup, float fill, const at::Tensor& out) {
  if (!out.is_cpu()) {
    expand_rows(values, lookup.find().view(-1), fill, out);
    return;
  }
  PinionEmbeddingExpand request = request_for(values, lookup.words().numel(), fill);
  request.table = values.stored.const_data_ptr();
  request.out = out.mutable_data_ptr();
  embedding::cpu_find_and_expand(lookup.request_on_cpu(), request, torch_threads());
  check_mapped(values.stored);
}

}  // namespace pinion::hash
