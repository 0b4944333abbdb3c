// copy_strided's shapes: ranks, strides and element sizes.
#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "tests/conformance/numbers.h"
#include "tests/conformance/sparse.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

using Sizes = std::vector<uint64_t>;

constexpr const char* kNoStridedCopy = "the driver does none of these strided copies";

// Strides are in elements.
struct Shape {
  Sizes sizes;
  Sizes to;
  Sizes from;
};

struct Element {
  PinionType type;
  uint32_t bytes;
};

Element raw(uint32_t bytes) {
  return {PINION_TYPE_BYTES, bytes};
}

Element typed(PinionType type) {
  return {type, format_of(type).bytes};
}

PinionStridedCopy request_for(const Shape& shape, void* to, Element to_element, const void* from,
                              Element from_element) {
  PinionStridedCopy copy{
      .struct_size = sizeof(PinionStridedCopy),
      .rank = static_cast<uint32_t>(shape.sizes.size()),
      .sizes = {},
      .to = {to, to_element.type, to_element.bytes, {}},
      .from = {const_cast<void*>(from), from_element.type, from_element.bytes, {}}};
  for (uint32_t dim = 0; dim < copy.rank; ++dim) {
    copy.sizes[dim] = shape.sizes[dim];
    copy.to.strides[dim] = shape.to[dim] * to_element.bytes;
    copy.from.strides[dim] = shape.from[dim] * from_element.bytes;
  }
  return copy;
}

uint64_t count_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{1}, std::multiplies());
}

// Where the element with this number in row-major order is.
uint64_t place_of(uint64_t element, const Sizes& sizes, const Sizes& strides) {
  uint64_t place = 0;
  for (size_t dim = sizes.size(); dim-- > 0; element /= sizes[dim]) {
    place += element % sizes[dim] * strides[dim];
  }
  return place;
}

uint64_t extent_of(const Sizes& sizes, const Sizes& strides) {
  return place_of(count_of(sizes) - 1, sizes, strides) + 1;
}

// Strides for the dimensions in `order`, fastest first, with `gap` more elements in each.
Sizes strides_for(const Sizes& sizes, const Sizes& order, uint64_t gap) {
  Sizes strides(sizes.size());
  uint64_t stride = 1;
  for (const uint64_t dim : order) {
    strides[dim] = stride;
    stride = (stride * sizes[dim]) + gap;
  }
  return strides;
}

Sizes row_major(size_t rank) {
  Sizes order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

// Returns false if the driver declines.
bool check_shape(const Shape& shape, Element to, Element from, Setting setting,
                 const std::string& promise) {
  SCOPED_TRACE(testing::Message() << "sizes " << testing::PrintToString(shape.sizes) << ", to "
                                  << testing::PrintToString(shape.to) << " of " << to.bytes
                                  << " bytes, from " << testing::PrintToString(shape.from));
  const bool converts = to.type != PINION_TYPE_BYTES;
  Bytes source = random_bytes(extent_of(shape.sizes, shape.from) * from.bytes, 1);
  for (size_t i = 0; converts && i < source.size() / from.bytes; ++i) {
    format_of(from.type).store(source, i, format_of(from.type).bits_of(source[i * from.bytes]));
  }
  Bytes expected = random_bytes(extent_of(shape.sizes, shape.to) * to.bytes, 2);
  Trial trial("copy_strided", setting);
  uint8_t* target = trial.output(expected, to.bytes);
  if (!trial.run(request_for(shape, target, to, trial.input(source, from.bytes), from),
                 api().copy_strided)) {
    return false;
  }
  for (uint64_t element = 0; element < count_of(shape.sizes); ++element) {
    const uint64_t written = place_of(element, shape.sizes, shape.to);
    const uint64_t read = place_of(element, shape.sizes, shape.from);
    if (converts) {
      const Exact value = format_of(from.type).value_of(format_of(from.type).load(source, read));
      format_of(to.type).store(expected, written, format_of(to.type).bits_of(value));
    } else {
      std::copy_n(&source[read * from.bytes], from.bytes, &expected[written * to.bytes]);
    }
  }
  EXPECT_TRUE(same(trial.result(target), expected)) << trial.rule(promise);
  return true;
}

// As bytes, and with a cast that narrows and one that widens.
bool check_types(const Shape& shape, Setting setting, const std::string& promise) {
  bool handled = check_shape(shape, raw(4), raw(4), setting, promise);
  handled |=
      check_shape(shape, typed(PINION_TYPE_FLOAT16), typed(PINION_TYPE_FLOAT32), setting, promise);
  handled |=
      check_shape(shape, typed(PINION_TYPE_INT64), typed(PINION_TYPE_INT32), setting, promise);
  return handled;
}

const Shape kTransposed{.sizes = {5, 3, 7}, .to = {42, 14, 2}, .from = {1, 35, 5}};

void check_strided_copy_in(Setting setting) {
  skip_unless(check_shape(kTransposed, raw(4), raw(4), setting, ""), kNoStridedCopy);
}

TEST(Optional, StridedCopyOfEachElementSize) {
  bool handled = false;
  for (const uint32_t bytes : {1, 2, 4, 8, 16}) {
    for (const Setting setting : {Setting::kAligned, Setting::kUnaligned}) {
      for (const Shape& shape :
           {kTransposed, Shape{{1031}, {1}, {1}}, Shape{{3, 37}, {48, 1}, {64, 1}},
            Shape{{35, 67}, {67, 1}, {1, 35}}}) {
        handled |= check_shape(shape, raw(bytes), raw(bytes), setting,
                               "moves elements of 1, 2, 4, 8 and 16 bytes as they are");
      }
    }
  }
  skip_unless(handled, kNoStridedCopy);
}

TEST(Optional, StridedCopyOfEachRank) {
  const std::string promise = "follows both sides' strides at every rank";
  std::mt19937 random(1);
  bool handled = false;
  for (size_t rank = 0; rank <= PINION_MAX_RANK; ++rank) {
    Sizes sizes{3, 2, 5, 2, 2, 3, 2, 2};
    sizes.resize(rank);
    Sizes order = row_major(rank);
    const Sizes dense = strides_for(sizes, order, 0);
    handled |= check_types({sizes, dense, dense}, Setting::kAligned, promise);
    // With gaps, no two dimensions can be merged.
    handled |=
        check_types({sizes, strides_for(sizes, order, 1), dense}, Setting::kAligned, promise);
    handled |=
        check_types({sizes, dense, strides_for(sizes, order, 1)}, Setting::kAligned, promise);
    std::ranges::shuffle(order, random);
    const Sizes shuffled = strides_for(sizes, order, 1);
    std::ranges::reverse(order);
    handled |=
        check_types({sizes, shuffled, strides_for(sizes, order, 0)}, Setting::kUnaligned, promise);
  }
  for (const Shape& shape :
       {Shape{{1}, {7}, {9}}, Shape{{1, 4, 1, 3}, {5, 3, 0, 1}, {0, 1, 99, 4}}}) {
    handled |= check_types(shape, Setting::kUnaligned, promise);
  }
  skip_unless(handled, kNoStridedCopy);
}

TEST(Optional, StridedCopyWithZeroStrides) {
  bool handled = false;
  for (const Sizes& from : {Sizes{0, 0, 0}, {0, 20, 1}, {20, 0, 1}, {4, 1, 0}, {0, 1, 0}}) {
    handled |= check_types({{3, 4, 20}, {80, 20, 1}, from}, Setting::kAligned,
                           "repeats an element where the source's stride is 0");
  }
  skip_unless(handled, kNoStridedCopy);
}

TEST(Optional, StridedCopyInStreamOrder) {
  check_strided_copy_in(Setting::kInStreamOrder);
}

TEST(Optional, StridedCopyWithoutAStream) {
  check_strided_copy_in(Setting::kWithoutStream);
}

TEST(Large, StridedCopyAtFarOffsets) {
  check_strided_copy_in(Setting::kFarOffsets);
}

// Checks the landmarks among the elements only.
void check_sparse_shape(const Shape& shape, const std::string& promise) {
  SCOPED_TRACE(testing::Message() << "sizes " << testing::PrintToString(shape.sizes));
  skip_unless(api().copy_strided != nullptr, kNoStridedCopy);
  Sparse<uint8_t> to(extent_of(shape.sizes, shape.to));
  Sparse<uint8_t> from(extent_of(shape.sizes, shape.from));
  for (const uint64_t element : landmarks(count_of(shape.sizes))) {
    const uint64_t read = place_of(element, shape.sizes, shape.from);
    from.set(read, mark(read));
    to.await(place_of(element, shape.sizes, shape.to), mark(read));
  }
  run_or_skip("copy_strided", api().copy_strided,
              request_for(shape, to.at(), raw(1), from.at(), raw(1)));
  EXPECT_TRUE(to.as_awaited()) << rule("copy_strided " + promise);
}

TEST(Large, StridedCopyWithFarStrides) {
  for (const uint64_t far : kFarDistances) {
    // One stride, a product and a sum are each that far.
    for (const Shape& shape :
         {Shape{{2, 3}, {far + 5, 1}, {3, 1}}, Shape{{5}, {(far / 4) + 1}, {1}},
          Shape{{2, 2}, {(far / 2) + 9, (far / 2) + 1}, {2, 1}}}) {
      check_sparse_shape(shape, "takes strides and offsets past 32 bits");
      check_sparse_shape({shape.sizes, shape.from, shape.to},
                         "takes strides and offsets past 32 bits");
    }
  }
}

TEST(Large, StridedCopyWithEachDimensionLong) {
  for (const size_t rank : {2, 3, 4, PINION_MAX_RANK}) {
    for (size_t dim = 0; dim < rank; ++dim) {
      Sizes sizes(rank, rank <= 3 ? 2 : 1);
      sizes[(dim + 1) % rank] = 2;
      sizes[dim] = scaled(kPastBlocks, rank <= 3 ? kPastThreads : kPastSmallBlocks);
      Sizes order = row_major(rank);
      const Sizes to = strides_for(sizes, order, 1);
      std::ranges::reverse(order);
      check_sparse_shape({sizes, to, strides_for(sizes, order, 0)},
                         "takes any size in any dimension");
    }
  }
}

TEST(Large, StridedCopyOfManyElements) {
  const std::string promise = "takes any number of elements";
  check_sparse_shape({{scaled(kPastThreads, kPast32Bits)}, {1}, {0}}, promise);
  const uint64_t side = scaled(4099, 65537);
  check_sparse_shape({{side, side}, {side, 1}, {1, 2}}, promise);
}

}  // namespace
}  // namespace pinion::conformance
