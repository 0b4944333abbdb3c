#include "backend/serving/lookup.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/cpu_quantized.h"
#include "backend/embedding/rules.h"
#include "backend/files/errors.h"

namespace pinion::serving {
namespace {

// Quantised rows pass through buffers of about this size, which stay in the cache.
constexpr uint64_t kBufferBytes = uint64_t{256} << 10U;

PinionType kernel_type(std::string_view dtype) {
  return dtype == "float32"    ? PINION_TYPE_FLOAT32
         : dtype == "float16"  ? PINION_TYPE_FLOAT16
         : dtype == "bfloat16" ? PINION_TYPE_BFLOAT16
         : dtype == "float64"  ? PINION_TYPE_FLOAT64
                               : PINION_TYPE_BYTES;
}

std::unique_ptr<std::byte[]> buffer_of(uint64_t bytes) {
  return std::make_unique_for_overwrite<std::byte[]>(bytes);
}

}  // namespace

Description describe(const Table& table) {
  Description about;
  for (const Shard& shard : table.shards) {
    about.size += shard.size();
    about.typed = about.typed == nullptr && !shard.is_open() ? &shard : about.typed;
  }
  if (const auto& rows = table.shards[0].base().rows; rows && rows->stored) {
    about.rows = &*rows;
    std::ranges::for_each(rows->row_shape, [&](int64_t size) { about.width *= size; });
    about.row_bytes = rows->bits == 0 ? table.shards[0].row_bytes()
                                      : about.width * (rows->dtype == "float32" ? 4 : 2);
  }
  return about;
}

Lookup::Lookup(const Version& version, const Module& module, uint64_t count,
               const PinionThreads& threads)
    : version_(version),
      module_(module),
      table_(version.table_of(module)),
      about_(describe(table_)),
      threads_(threads),
      count_(count) {
  require(count <= hash::kMaxKeys, "a call may have at most ", hash::kMaxKeys, " ids");
  rows_.resize(count);
  numbers_.resize(count, -1);
  handle_bus_errors();
}

void Lookup::find_in_shards(const Query& query, Row* rows, int64_t* numbers) const {
  const std::vector<Shard>& shards = table_.shards;
  if (shards.size() == 1) {
    shards[0].find(query, rows, numbers, threads_);
    return;
  }
  hash::find_owners(query.words, query.type, query.texts, shards.size(), {numbers, query.count});
  std::vector<Selection> owned(shards.size());
  std::vector<std::vector<uint32_t>> positions(shards.size());
  for (uint64_t i = 0; i < query.count; ++i) {
    const int64_t owner = std::exchange(numbers[i], -1);
    if ((query.valid == nullptr || query.valid[i] != 0) && !shards[owner].is_open()) {
      owned[owner].add(query, positions[owner].emplace_back(i));
    }
  }
  for (size_t owner = 0; owner < shards.size(); ++owner) {
    std::vector<Row> own_rows(positions[owner].size());
    std::vector<int64_t> own_numbers(own_rows.size());
    own_rows.empty()
        ? void()
        : shards[owner].find(owned[owner].query(), own_rows.data(), own_numbers.data(), threads_);
    for (size_t i = 0; const uint32_t position : positions[owner]) {
      rows[position] = own_rows[i];
      numbers[position] = own_numbers[i++];
    }
  }
}

void Lookup::find(std::string_view kind, const Query& query) {
  if (about_.typed == nullptr) {
    return;
  }
  const std::string category = hash::category_of(about_.typed->base().kind);
  if (category != hash::category_of(kind)) {
    throw std::invalid_argument(joined("cannot query a table of ",
                                       hash::describe_category(category), " with ",
                                       hash::describe_category(hash::category_of(kind))));
  }
  if (count_ == 0) {
    return;
  }
  if (!std::exchange(has_searched_, true)) {
    find_in_shards(query, rows_.data(), numbers_.data());
  } else {
    std::vector<Row> rows(count_);
    std::vector<int64_t> numbers(count_);
    find_in_shards(query, rows.data(), numbers.data());
    for (uint64_t i = 0; i < count_; ++i) {
      rows[i] != nullptr ? void((rows_[i] = rows[i], numbers_[i] = numbers[i])) : void();
    }
  }
  for (const Query& id : module_.padding) {
    Row padding = nullptr;
    int64_t number = -1;
    find_in_shards(id, &padding, &number);
    for (uint64_t i = 0; padding != nullptr && i < count_; ++i) {
      rows_[i] == padding ? void((rows_[i] = nullptr, numbers_[i] = -1)) : void();
    }
  }
}

void Lookup::check_result(uint64_t rows, std::span<std::byte> out) const {
  require(about_.rows != nullptr, "the table stores no rows; find() gives each id's number");
  uint64_t bytes = 0;
  require(!__builtin_mul_overflow(rows, about_.row_bytes, &bytes) && bytes == out.size(),
          "the result has ", rows, " rows of ", about_.row_bytes, " bytes, but `out` has ",
          out.size(), " bytes");
  require(kernel_type(about_.rows->dtype) == PINION_TYPE_BYTES || bytes == 0 ||
              reinterpret_cast<uintptr_t>(out.data()) % (about_.row_bytes / about_.width) == 0,
          "`out` must be aligned for its elements");
}

// As they are stored. Quantised zeros expand to zeros.
void Lookup::copy(std::span<const Row> rows, std::byte* out) const {
  const uint64_t bytes = table_.shards[0].row_bytes();
  const uint64_t ahead = embedding::rows_in(embedding::kBytesAheadOfPool, bytes);
  Partition(threads_, rows.size(), embedding::grain_for(bytes / sizeof(float)))
      .run([&](int32_t, uint64_t begin, uint64_t end) {
        for (uint64_t i = begin, fetched = begin; i < end; ++i) {
          for (; fetched < std::min(i + ahead, end); ++fetched) {
            rows[fetched] != nullptr ? embedding::prefetch_row(rows[fetched], bytes) : void();
          }
          rows[i] != nullptr ? std::memcpy(out + (i * bytes), rows[i], bytes)
                             : std::memset(out + (i * bytes), 0, bytes);
        }
      });
}

void Lookup::expand(std::span<const Row> rows, std::byte* out) const {
  const uint64_t bytes = table_.shards[0].row_bytes();
  const uint64_t most =
      std::min<uint64_t>(rows.size(), 1 + (kBufferBytes * threads_.count() / bytes));
  const auto codes = buffer_of(most * bytes);
  for (uint64_t first = 0; first < rows.size(); first += most) {
    const uint64_t count = std::min(most, rows.size() - first);
    copy(rows.subspan(first, count), codes.get());
    embedding::cpu_expand(
        {0, kernel_type(about_.rows->dtype), static_cast<uint32_t>(about_.rows->bits), about_.width,
         codes.get(), count, nullptr, count, 0, out + (first * about_.row_bytes)},
        threads_);
  }
}

// The rows lie in several files. To the kernel they are those of one table, which starts at the
// lowest of them and has a row at every element.
void Lookup::pool(std::span<const Row> rows, const Bags& bags, std::byte* out) const {
  const auto address = [](Row row) { return reinterpret_cast<uintptr_t>(row); };
  Row lowest = nullptr;
  for (const Row row : rows) {
    lowest = address(row) - 1 < address(lowest) - 1 ? row : lowest;
  }
  const unsigned shift = std::countr_zero(about_.row_bytes / about_.width);
  std::vector<int64_t> places(rows.size());
  std::ranges::transform(rows, places.begin(), [&](Row row) {
    return row != nullptr ? static_cast<int64_t>((address(row) - address(lowest)) >> shift) : -1;
  });
  const uint64_t count = bags.offsets.size() - 1;
  const uint64_t sums = embedding::scratch_rows(rows.size()) * about_.width * sizeof(double);
  const auto scratch = buffer_of(sums + (count * sizeof(double)));
  const PinionEmbeddingPool request{0,
                                    kernel_type(about_.rows->dtype),
                                    about_.width,
                                    lowest,
                                    INT64_MAX,
                                    1,
                                    places.data(),
                                    places.size(),
                                    bags.offsets.data(),
                                    bags.weights,
                                    bags.mean ? scratch.get() + sums : nullptr,
                                    scratch.get(),
                                    out,
                                    count};
  embedding::cpu_pool({&request, 1}, 0, threads_);
}

void Lookup::write_numbers(int64_t* out) const {
  std::ranges::copy(numbers_, out);
  version_.check();
}

void Lookup::write_rows(std::span<std::byte> out) const {
  check_result(count_, out);
  if (!out.empty()) {
    about_.rows->bits != 0 ? expand(rows_, out.data()) : copy(rows_, out.data());
  }
  version_.check();
}

void Lookup::write_bags(const Bags& bags, std::span<std::byte> out) const {
  const std::span offsets = bags.offsets;
  check_result(offsets.size() - 1, out);
  require(kernel_type(about_.rows->dtype) != PINION_TYPE_BYTES,
          "only rows of float16, bfloat16, float32 or float64 can be pooled, not ",
          about_.rows->dtype);
  require(offsets.front() == 0 && std::cmp_equal(offsets.back(), count_) &&
              std::ranges::is_sorted(offsets),
          "offsets must start with 0, never decrease, and end with the number of ids, ", count_);
  require(!bags.mean || bags.weights == nullptr, "weights need the mode 'sum'");
  if (!out.empty() && about_.rows->bits == 0) {
    pool(rows_, bags, out.data());
  } else if (!out.empty()) {
    const auto most = static_cast<int64_t>(kBufferBytes * threads_.count() / about_.row_bytes);
    std::vector<std::byte> expanded;
    for (auto first = offsets.begin(), last = first; first + 1 < offsets.end(); first = last) {
      last = std::max(std::upper_bound(first, offsets.end(), *first + most) - 1, first + 1);
      std::vector<Row> rows(rows_.begin() + *first, rows_.begin() + *last);
      expanded.resize(std::max(expanded.size(), rows.size() * about_.row_bytes));
      expand(rows, expanded.data());
      for (uint64_t i = 0; i < rows.size(); ++i) {
        rows[i] = rows[i] != nullptr ? &expanded[i * about_.row_bytes] : nullptr;
      }
      std::vector<int64_t> own(first, last + 1);
      std::ranges::for_each(own, [&](int64_t& offset) { offset -= *first; });
      const auto* weights = static_cast<const float*>(bags.weights);
      pool(rows, {own, weights != nullptr ? weights + *first : nullptr, bags.mean},
           &out[(first - offsets.begin()) * about_.row_bytes]);
    }
  }
  version_.check();
}

}  // namespace pinion::serving
