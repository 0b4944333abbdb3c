#include "ops/shards/packing.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <numeric>

#include "backend/torch/compat.h"
#include "ops/memory/packed_copies.h"
#include "ops/shards/messages.h"

namespace pinion::shards {
namespace {

constexpr int64_t kCountBytes = sizeof(int32_t);

// Some bytes of a contiguous tensor.
struct Piece {
  const at::Tensor* tensor;
  int64_t start;
  int64_t size;
};

at::Tensor bytes_of(const Piece& piece) {
  const at::Tensor& tensor = *piece.tensor;
  return compat::view_of(
      tensor, at::kByte, {piece.size}, {1},
      (tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize())) + piece.start);
}

// On a device, it is one launch.
void concatenate(std::vector<Piece> pieces, const at::Tensor& out) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.size == 0; });
  int64_t size = 0;
  for (const auto& [tensor, start, own] : pieces) {
    TORCH_INTERNAL_ASSERT(start + own <= static_cast<int64_t>(tensor->nbytes()));
    size += own;
  }
  TORCH_INTERNAL_ASSERT(size == static_cast<int64_t>(out.nbytes()));
  if (out.is_cpu()) {
    auto* to = static_cast<std::byte*>(out.mutable_data_ptr());
    for (const auto& [tensor, start, own] : pieces) {
      to = std::copy_n(static_cast<const std::byte*>(tensor->const_data_ptr()) + start, own, to);
    }
  } else if (size > 0) {
    std::vector<at::Tensor> views(pieces.size());
    std::ranges::transform(pieces, views.begin(), bytes_of);
    at::Tensor all = bytes_of({&out, 0, size});
    at::cat_out(all, views);
  }
}

// Where each block's rows and counts start in the messages, in bytes.
std::vector<Side::Block> places_in_messages(const Side& side, size_t own) {
  std::vector<Side::Block> places = side.blocks;
  int64_t next = 0;
  for (size_t rank = 0; rank < side.ranks; ++rank) {
    next += kStatusBytes;
    for (size_t i = rank; rank != own && i < places.size(); i += side.ranks) {
      places[i].counts_start = std::exchange(next, next + (places[i].counts_size * kCountBytes));
    }
    for (size_t i = rank; rank != own && i < places.size(); i += side.ranks) {
      places[i].rows_start = std::exchange(next, next + places[i].rows_size);
    }
  }
  return places;
}

}  // namespace

void Side::add(size_t feature, size_t rank, int64_t results, int64_t row_bytes, bool has_rows,
               bool has_counts) {
  order.push_back((feature * ranks) + rank);
  blocks[order.back()] = {rows_size, has_rows ? results * row_bytes : 0, counts_size,
                          has_counts ? results : 0};
  rows_size += results * row_bytes;
  counts_size += has_counts ? results : 0;
}

void pack(const Side& side, size_t own, const at::Tensor& rows,
          const std::vector<int32_t>& counts) {
  at::Tensor extras = at::zeros({(kStatusBytes / kCountBytes) + side.counts_size}, at::kInt);
  std::ranges::copy(counts, extras.mutable_data_ptr<int32_t>() + (kStatusBytes / kCountBytes));
  upload_together({&extras}, side.messages.device());
  std::vector<Piece> pieces;
  pieces.reserve((2 * side.blocks.size()) + side.ranks);
  for (size_t rank = 0; rank < side.ranks; ++rank) {
    pieces.push_back({&extras, 0, kStatusBytes});
    for (size_t i = rank; rank != own && i < side.blocks.size(); i += side.ranks) {
      pieces.push_back({&extras, kStatusBytes + (side.blocks[i].counts_start * kCountBytes),
                        side.blocks[i].counts_size * kCountBytes});
    }
    for (size_t i = rank; rank != own && i < side.blocks.size(); i += side.ranks) {
      pieces.push_back({&rows, side.blocks[i].rows_start, side.blocks[i].rows_size});
    }
  }
  concatenate(std::move(pieces), side.messages);
}

void unpack_rows(const Side& side, size_t own, const Side& from, const at::Tensor& sent,
                 const at::Tensor& rows) {
  const std::vector<Side::Block> places = places_in_messages(side, own);
  std::vector<Piece> pieces;
  pieces.reserve(places.size());
  for (const size_t i : side.order) {
    const bool is_own = i % side.ranks == own;
    pieces.push_back({is_own ? &sent : &side.messages,
                      (is_own ? from.blocks : places)[i].rows_start, places[i].rows_size});
  }
  concatenate(std::move(pieces), rows);
}

std::vector<int32_t> unpack_counts(const Side& side, size_t own, const Side& from,
                                   const std::vector<int32_t>& sent) {
  std::vector<int32_t> counts;
  if (side.counts_size == 0) {
    return counts;
  }
  const std::vector<Side::Block> places = places_in_messages(side, own);
  std::vector<Piece> pieces;
  int64_t size = 0;
  for (const size_t i : side.order) {
    if (i % side.ranks != own) {
      pieces.push_back(
          {&side.messages, places[i].counts_start, places[i].counts_size * kCountBytes});
      size += places[i].counts_size;
    }
  }
  at::Tensor others = at::empty({size}, side.messages.options().dtype(at::kInt));
  concatenate(std::move(pieces), others);
  others = others.cpu();
  counts.reserve(side.counts_size);
  for (const int32_t* next = others.const_data_ptr<int32_t>(); const size_t i : side.order) {
    const int32_t* first = i % side.ranks == own
                               ? sent.data() + from.blocks[i].counts_start
                               : std::exchange(next, next + places[i].counts_size);
    counts.insert(counts.end(), first, first + places[i].counts_size);
  }
  return counts;
}

}  // namespace pinion::shards
