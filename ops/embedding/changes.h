// What has changed in a table since one publisher last read it.
//
// Pinion's own writes mark their rows. After any other write, the publisher looks at every row. In
// both cases a row has changed only if its hash has.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "allocator/pages.h"
#include "ops/embedding/history.h"
#include "ops/embedding/index.h"

namespace pinion::embedding {

// Tells two moments apart if the weight may have been written in between, other than by Pinion.
struct WriteStamp {
  int64_t writes = 0;
  int64_t aliases = 0;
  bool is_exposed = true;  // whether someone can write to it without a trace, now and later

  [[nodiscard]] bool may_differ_from(const WriteStamp& earlier) const {
    return is_exposed || earlier.is_exposed || writes != earlier.writes ||
           aliases != earlier.aliases;
  }
};

// The first two members need the table's read guard, and the others its exclusive lock.
class Changes {
 public:
  void mark(std::span<const int64_t> rows) noexcept;
  void mark_all() noexcept { is_unsure_ = true; }

  // Call these before and after rows lose their ids. The first alone does no harm.
  void note_leaving(const Index& index, std::span<const int64_t> rows);
  void follow(const Moves& moves, int64_t rows) noexcept;
  // The table has other ids now, and must be published whole.
  void lose_track() noexcept { is_lost_ = true; }
  [[nodiscard]] bool is_lost() const { return is_lost_; }

  // Nothing is forgotten before accept().
  struct Found {
    std::vector<int64_t> rows;  // that are new or have changed, unless all were asked for
    HugeVector<uint64_t> hashes;
    bool is_all;
    WriteStamp stamp;
  };
  [[nodiscard]] Found find(const at::Tensor& weight, const WriteStamp& stamp, bool is_all);
  // The ids that were published, and that the table lacks now. Their type must not have changed.
  [[nodiscard]] Keys removed(const Index& index) const;
  void accept(Found found, int64_t rows) noexcept;

 private:
  [[nodiscard]] bool finds_hidden_write(const at::Tensor& weight);

  HugeVector<uint64_t> hashes_;  // by row, as published; 0 or beyond the end if its id was not
  HugeVector<uint8_t> marks_;
  std::string left_bytes_;          // of published ids that have left: numbers, or text
  std::vector<int64_t> left_ends_;  // of each of them
  WriteStamp stamp_;
  std::atomic<bool> is_unsure_ = false;
  bool is_lost_ = true;
  int64_t audits_ = 0;
  bool has_hidden_writer_ = false;
};

}  // namespace pinion::embedding
