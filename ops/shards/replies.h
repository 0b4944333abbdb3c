// The output distribution of one call: the rows that this rank serves, the result that it makes of
// those it gets, and their gradients on the way back.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/shards/packing.h"
#include "ops/shards/requests.h"
#include "ops/shards/route.h"

namespace pinion::shards {

// No status follows an exchange of rows. So the calls that precede one take, or reserve, all the
// device memory that those after it need.
class Replies {
 public:
  // `served` and `asked` are the memory of the messages that this rank sends and gets. The
  // gradients use it in the other direction.
  PINION_INTERNAL Replies(const Route& route, const Inputs& inputs, const at::Tensor& requests,
                          const std::vector<int64_t>& request_bytes, at::Tensor served,
                          at::Tensor asked);

  // Before the exchange, for embeddings. It calls `exchange` once the replies are packed, and
  // admits ids only if that returns. The result carries the gradient to the tables.
  PINION_INTERNAL embedding::Found serve(const std::function<void()>& exchange);

  // Before the exchange, for a caller that reads one table itself. It gives a row for each id, if
  // any rank wants them, and a mask of the ids that it has.
  [[nodiscard]] const hash::Column& ids() const { return requests_.tables.at(0).ids; }
  [[nodiscard]] PINION_INTERNAL bool wants_rows() const;
  PINION_INTERNAL void reply(const std::optional<at::Tensor>& rows, const at::Tensor& found);

  // After the exchange: all features' results side by side, or the first one's mask on the CPU.
  PINION_INTERNAL at::Tensor pool();
  PINION_INTERNAL at::Tensor found();

  // Before the exchange of gradients. Returns those of Inputs::learned_weights().
  PINION_INTERNAL std::vector<at::Tensor> pack_gradient(const at::Tensor& gradient,
                                                        int64_t divisor);
  // After it: the gradient of the served rows, as a vector.
  PINION_INTERNAL at::Tensor served_gradient();

 private:
  struct Pooling {
    embedding::PoolJob job;  // its rows leave out the ids that a mean does not count
    at::Tensor picks;
    bool has_sums;
    int64_t start;  // among the elements of the asked rows
    int64_t rows;
    int64_t column;
    at::Tensor learned;  // weights
  };

  void send(const at::Tensor& rows, std::vector<int32_t> counts);
  [[nodiscard]] at::Tensor receive(const Side& side, const Side& from, const at::Tensor& rows);

  Inputs inputs_;
  size_t rank_;
  Requests requests_;
  Side served_;
  Side asked_;
  std::vector<Pooling> poolings_;
  int64_t backward_reserve_ = 0;  // the bytes that the tables' backward pass may need

  // These live from before an exchange until after it.
  at::Tensor sent_;
  std::vector<int32_t> sent_counts_;
  at::Tensor arriving_;
  at::Tensor result_;
  std::vector<at::Tensor> reserved_;
};

}  // namespace pinion::shards
