// gather_rows and scatter_rows. Where a driver lacks one, this checks Pinion's default over it.
#include <algorithm>
#include <map>

#include "backend/runtime/transfers.h"
#include "tests/conformance/sparse.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr RowMove kGather = RowMove::kGather;
constexpr RowMove kScatter = RowMove::kScatter;

std::string name_of(RowMove move) {
  return move == kGather ? "gather_rows" : "scatter_rows";
}

auto function_of(RowMove move) {
  return move == kGather ? api().gather_rows : api().scatter_rows;
}

void check_rows(RowMove move, Setting setting, size_t row_bytes = 12, size_t stride = 20) {
  SCOPED_TRACE(testing::Message() << "rows of " << row_bytes << " bytes, " << stride << " apart");
  constexpr int64_t kRows = 300;
  // Some that are skipped would look valid in 32 bits.
  const std::vector<int64_t> indices{
      kRows - 1, 0, -1, 3, 4, 5, INT64_MIN, 257, 7, 7, -2, 8 - static_cast<int64_t>(k32Bits), 130};
  const bool gather = move == kGather;
  Bytes table = random_bytes(((kRows - 1) * stride) + row_bytes, 1);
  Bytes packed = random_bytes(indices.size() * row_bytes, 2);
  if (!gather) {  // either row may win at the repeated index
    std::copy_n(&packed[8 * row_bytes], row_bytes, &packed[9 * row_bytes]);
  }
  Trial trial(name_of(move), setting);
  uint8_t* table_at = trial.output(table);
  uint8_t* packed_at = trial.output(packed);
  const PinionRows request{.struct_size = sizeof(PinionRows),
                           .table = table_at,
                           .row_count = kRows,
                           .row_bytes = row_bytes,
                           .row_stride = stride,
                           .indices = trial.input(indices),
                           .count = indices.size(),
                           .packed = packed_at};
  // move_rows() waits for the stream, which would hide a kernel that is out of order.
  trial.run(request, [&](const Stream& stream, const PinionRows& rows) {
    const auto function = function_of(move);
    if (function == nullptr || !takes(function(device(), stream.handle(), &rows), name_of(move))) {
      PinionRows from_host = rows;
      from_host.indices = indices.data();
      move_rows(runtime().device(device()), stream, move, from_host);
    }
    return true;
  });
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= 0) {
      uint8_t* in_table = &table[indices[i] * stride];
      uint8_t* in_packed = &packed[i * row_bytes];
      std::copy_n(gather ? in_table : in_packed, row_bytes, gather ? in_packed : in_table);
    }
  }
  const std::string broken =
      trial.rule("moves the row of each index that is not negative, and nothing else");
  EXPECT_TRUE(same(trial.result(packed_at), packed)) << broken;
  EXPECT_TRUE(same(trial.result(table_at), table)) << broken;
}

void check_each_width(RowMove move) {
  for (const auto& [row_bytes, stride] :
       {std::pair(12, 20), {1, 1}, {2, 2}, {7, 9}, {16, 24}, {32, 33}, {48, 64}, {1000, 1000}}) {
    check_rows(move, Setting::kAligned, row_bytes, stride);
    check_rows(move, Setting::kUnaligned, row_bytes, stride);
  }
}

// Moves only the rows in `chosen`, which maps positions to indices, and checks their landmarks.
void check_sparse_rows(RowMove move, const std::map<uint64_t, int64_t>& chosen, uint64_t row_bytes,
                       uint64_t stride, const std::string& promise) {
  skip_unless(function_of(move) != nullptr, "the driver has no " + name_of(move));
  const uint64_t count = chosen.rbegin()->first + 1;
  const uint64_t last =
      std::ranges::max_element(chosen, {}, [](const auto& pair) { return pair.second; })->second;
  Sparse<uint8_t> table((last * stride) + row_bytes);
  Sparse<uint8_t> packed(count * row_bytes);
  Sparse<int64_t> indices(count, -1);
  for (const auto& [position, index] : chosen) {
    indices.set(position, index);
    for (const uint64_t byte : landmarks(row_bytes)) {
      const uint64_t in_table = (index * stride) + byte;
      const uint64_t in_packed = (position * row_bytes) + byte;
      (move == kGather ? table : packed)
          .set(move == kGather ? in_table : in_packed, mark(in_table));
      (move == kGather ? packed : table)
          .await(move == kGather ? in_packed : in_table, mark(in_table));
    }
  }
  run_or_skip(name_of(move), function_of(move),
              {.struct_size = sizeof(PinionRows),
               .table = table.at(),
               .row_count = last + 1,
               .row_bytes = row_bytes,
               .row_stride = stride,
               .indices = indices.at(),
               .count = count,
               .packed = packed.at()});
  EXPECT_TRUE((move == kGather ? packed : table).as_awaited())
      << rule(name_of(move) + " " + promise);
}

void check_far_rows(RowMove move) {
  const std::string promise = "takes indices, strides and offsets past 32 bits";
  for (const uint64_t far : kFarDistances) {
    check_sparse_rows(move, {{0, 1}, {1, 0}}, 3, far + 5, promise);
    check_sparse_rows(move, {{0, 70000}, {1, 1}}, 3, far / 65536, promise);
    check_sparse_rows(move, {{0, far + 5}, {1, 5}}, 1, 1, promise);
    check_sparse_rows(move, {{0, 1}, {(far / 65536) + 1, 0}}, 65536, 65536, promise);
  }
}

void check_many_rows(RowMove move) {
  std::map<uint64_t, int64_t> chosen;
  for (const uint64_t position : landmarks(scaled(kPastSmallBlocks, kPastThreads))) {
    chosen.emplace(position, chosen.size());
  }
  check_sparse_rows(move, chosen, 1, 1, "takes any number of rows");
}

void check_wide_rows(RowMove move) {
  const std::string promise = "takes rows of any width";
  const uint64_t odd = scaled(kPastSmallBlocks, kPastThreads);
  check_sparse_rows(move, {{0, 1}}, odd, odd, promise);
  const uint64_t round = scaled(2 * kMiB, k32Bits + 256);
  check_sparse_rows(move, {{0, 0}}, round, round, promise);
}

TEST(Optional, GatherOfEachWidth) {
  check_each_width(kGather);
}

TEST(Optional, GatherInStreamOrder) {
  check_rows(kGather, Setting::kInStreamOrder);
}

TEST(Optional, GatherWithoutAStream) {
  check_rows(kGather, Setting::kWithoutStream);
}

TEST(Large, GatherAtFarOffsets) {
  check_rows(kGather, Setting::kFarOffsets);
}

TEST(Large, GatherOfFarRows) {
  check_far_rows(kGather);
}

TEST(Large, GatherOfManyRows) {
  check_many_rows(kGather);
}

TEST(Large, GatherOfWideRows) {
  check_wide_rows(kGather);
}

TEST(Optional, ScatterOfEachWidth) {
  check_each_width(kScatter);
}

TEST(Optional, ScatterInStreamOrder) {
  check_rows(kScatter, Setting::kInStreamOrder);
}

TEST(Optional, ScatterWithoutAStream) {
  check_rows(kScatter, Setting::kWithoutStream);
}

TEST(Large, ScatterAtFarOffsets) {
  check_rows(kScatter, Setting::kFarOffsets);
}

TEST(Large, ScatterOfFarRows) {
  check_far_rows(kScatter);
}

TEST(Large, ScatterOfManyRows) {
  check_many_rows(kScatter);
}

TEST(Large, ScatterOfWideRows) {
  check_wide_rows(kScatter);
}

}  // namespace
}  // namespace pinion::conformance
