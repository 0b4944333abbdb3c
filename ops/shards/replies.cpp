#include "ops/shards/replies.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/real.h>

#include <numeric>

#include "backend/torch/compat.h"
#include "backend/torch/compat_autograd.h"
#include "ops/embedding/gradients.h"
#include "ops/embedding/vectors.h"
#include "ops/memory/recycled.h"

namespace pinion::shards {
namespace {

using embedding::PlainTensors;
using embedding::PoolJob;
using embedding::span_of;

at::Tensor block_of(const at::Tensor& vector, int64_t start, int64_t rows, int64_t width) {
  return compat::view_of(vector, vector.scalar_type(), {rows, width}, {width, 1},
                         rows > 0 ? start : 0);
}

at::Tensor columns_of(const at::Tensor& matrix, int64_t first, int64_t width) {
  return compat::view_of(matrix, matrix.scalar_type(), {matrix.size(0), width}, matrix.strides(),
                         matrix.storage_offset() + (matrix.size(0) > 0 ? first : 0));
}

// Appends, for each result, how many of its ids have a row.
void count_found(const PoolJob& job, std::vector<int32_t>& counts) {
  const std::span rows = span_of(job.rows);
  const int64_t* offsets = job.bags.offsets.defined() ? span_of(job.bags.offsets).data() : nullptr;
  for (int64_t bag = 0; bag < job.bags.count(std::ssize(rows)); ++bag) {
    const std::span own = offsets == nullptr
                              ? rows.subspan(bag, 1)
                              : rows.subspan(offsets[bag], offsets[bag + 1] - offsets[bag]);
    counts.push_back(static_cast<int32_t>(std::ssize(own) - embedding::count_misses(own)));
  }
}

// The owners have sent means. Each counts by its share of the bag's ids that were found.
at::Tensor shares_of(const PoolJob& job, const int32_t* counts) {
  const std::span picks = span_of(job.rows);
  const std::span offsets = span_of(job.bags.offsets);
  const at::Tensor shares = at::detail::empty_cpu({std::ssize(picks)}, at::kDouble);
  double* next = shares.mutable_data_ptr<double>();
  for (size_t bag = 0; bag + 1 < offsets.size(); ++bag) {
    const std::span own = picks.subspan(offsets[bag], offsets[bag + 1] - offsets[bag]);
    const double total = std::accumulate(own.begin(), own.end(), 0.0,
                                         [&](double sum, int64_t at) { return sum + counts[at]; });
    for (const int64_t pick : own) {
      *next++ = counts[pick] / std::max(total, 1.0);
    }
  }
  return shares.to(embedding::real_dtype(job.table.scalar_type()));
}

at::Tensor without_misses(const at::Tensor& picks, const int32_t* counts) {
  const at::Tensor kept = embedding::empty_vector(picks.numel());
  std::ranges::transform(span_of(picks), span_of(kept).begin(),
                         [&](int64_t pick) { return pick >= 0 && counts[pick] > 0 ? pick : -1; });
  return kept;
}

// Gives each partial sum its bag's gradient.
PoolJob spread_over_sums(const at::Tensor& gradient, const PoolJob& forward) {
  const std::span picks = span_of(forward.rows);
  const std::span offsets = span_of(forward.bags.offsets);
  PoolJob job{
      gradient, embedding::empty_vector(std::ssize(picks)), {at::arange(std::ssize(picks) + 1)}};
  const std::span bags = span_of(job.rows);
  for (int64_t bag = 0; bag + 1 < std::ssize(offsets); ++bag) {
    for (const int64_t pick : picks.subspan(offsets[bag], offsets[bag + 1] - offsets[bag])) {
      bags[pick] = bag;
    }
  }
  if (const at::Tensor& shares = forward.bags.weights; shares.defined()) {
    job.bags.weights = shares.clone().index_copy_(0, forward.rows, shares);
  }
  return job;
}

at::Tensor gradient_of_weights(const at::Tensor& gradient, const PoolJob& forward) {
  const at::Tensor& weights = forward.bags.weights;
  const at::Tensor rows = embedding::pool(forward.table, forward.rows, {});
  const at::Tensor spread =
      gradient.index_select(0, embedding::bag_of_each(rows, forward.bags.offsets));
  return at::real(rows.conj().mul(spread))
      .sum(1, false, weights.scalar_type())
      .to(weights.device());
}

// By the weights, which saves a pass over the rows.
void divide(std::vector<PoolJob>& jobs, int64_t divisor) {
  const double factor = 1 / static_cast<double>(divisor);
  int64_t longest = 0;
  for (const PoolJob& job : jobs) {
    longest = std::max(longest, job.bags.weights.defined() ? 0 : job.rows.numel());
  }
  const at::ScalarType real = embedding::real_dtype(jobs[0].table.scalar_type());
  const at::Tensor factors = at::full({longest}, factor, real);
  for (PoolJob& job : jobs) {
    at::Tensor& weights = job.bags.weights;
    weights = weights.defined() ? weights.mul(factor)
                                : compat::view_of(factors, real, {job.rows.numel()}, {1}, 0);
  }
}

}  // namespace

Replies::Replies(const Route& route, const Inputs& inputs, const at::Tensor& requests,
                 const std::vector<int64_t>& request_bytes, at::Tensor served, at::Tensor asked)
    : inputs_(inputs),
      rank_(route.rank),
      requests_([&] {
        const PlainTensors plain;
        return Requests(inputs, requests, request_bytes);
      }()),
      served_{request_bytes.size(), std::vector<Side::Block>(requests_.parts.size()),
              std::move(served)},
      asked_{served_.ranks, served_.blocks, std::move(asked)} {
  const size_t ranks = served_.ranks;
  const auto element = static_cast<int64_t>(inputs.options.dtype().itemsize());
  int64_t width = 0;
  poolings_.reserve(inputs.each.size());
  for (size_t i = 0; i < inputs.each.size(); ++i) {
    const Input& input = inputs.each[i];
    const auto& [picks, sum_offsets, results] = route.features[i];
    embedding::Bags bags = sum_offsets.defined() ? embedding::Bags{sum_offsets} : input.bags;
    const at::Tensor learned = bags.learns_weights() ? bags.weights.detach() : at::Tensor();
    bags.weights = learned.defined() ? learned : bags.weights;
    poolings_.push_back({{{}, picks, bags},
                         picks,
                         sum_offsets.defined(),
                         asked_.rows_size / element,
                         std::reduce(results.begin(), results.end()),
                         width,
                         learned});
    width += input.width;
    const size_t feature = requests_.features[i];
    const Input& own = inputs.each[feature];
    for (size_t rank = 0; rank < ranks; ++rank) {
      asked_.add(i, rank, results[rank], input.width * element, input.asks == Asks::kRows,
                 input.reports_found);
      const Part& part = requests_.parts[(feature * ranks) + rank];
      served_.add(feature, rank, part.results, own.width * element, part.wants_rows,
                  own.reports_found);
    }
  }
  if (inputs.each[0].asks != Asks::kRows) {
    return;
  }
  arriving_ = recycled_empty({asked_.rows_size / element}, inputs.options);
  result_ = recycled_empty({inputs.each[0].results(), width}, inputs.options);
  for (size_t i = 0; i < poolings_.size(); ++i) {
    Pooling& pooling = poolings_[i];
    pooling.job.table = block_of(arriving_, pooling.start, pooling.rows, inputs.each[i].width);
    pooling.job.out = columns_of(result_, pooling.column, inputs.each[i].width);
    result_.is_cpu() ? void() : embedding::reserve_for_pool(pooling.job, reserved_);
  }
}

void Replies::send(const at::Tensor& rows, std::vector<int32_t> counts) {
  sent_ = rows.defined() ? rows.to(served_.messages.device()) : rows;
  sent_counts_ = std::move(counts);
  pack(served_, rank_, sent_, sent_counts_);
}

embedding::Found Replies::serve(const std::function<void()>& exchange) {
  std::vector<embedding::Feature> features = std::exchange(inputs_.tables, {});
  embedding::ShardCall call;
  for (size_t i = 0; i < features.size(); ++i) {
    TableRequest& request = requests_.tables[i];
    const at::Tensor& weight = features[i].weight;
    const int64_t ids = request.ids.shape[0];
    const int64_t rows = ids + (features[i].mode.sparse ? 0 : weight.size(0) + ids);
    backward_reserve_ += (rows * weight.size(1) * static_cast<int64_t>(weight.itemsize())) +
                         (4 * ids * int64_t{sizeof(int64_t)});
    // The owner of these numbers may be an empty shard, which would take any kind of id. A lookup
    // here would not object, as an empty column of numbers passes for one of nulls.
    if (ids == 0 && request.ids.category == hash::kNumberKind) {
      const std::string own = features[i].table->key_type().category();
      TORCH_CHECK_TYPE(own == hash::kNumberKind, "cannot query a table of ",
                       hash::describe_category(own), " with numbers");
    }
    features[i].ids = std::move(request.ids);
    features[i].bags = std::move(request.bags);
    call.occurrences.push_back(std::move(request.occurrences));
  }
  call.exchange = [&](const at::Tensor& rows, std::span<const PoolJob> jobs) {
    std::vector<int32_t> counts;
    for (size_t table = 0; const size_t feature : requests_.features) {
      if (const Input& input = inputs_.each[feature]; input.table == table) {
        input.reports_found ? count_found(jobs[table], counts) : void();
        ++table;
      }
    }
    send(rows, std::move(counts));
    exchange();
  };
  return embedding::look_up_for_ranks(std::move(features), call);
}

bool Replies::wants_rows() const {
  return std::ranges::any_of(requests_.parts, &Part::wants_rows);
}

void Replies::reply(const std::optional<at::Tensor>& rows, const at::Tensor& found) {
  const PlainTensors plain;
  const at::Tensor mask = found.cpu().contiguous();
  const std::span flags(mask.const_data_ptr<bool>(), mask.numel());
  send(rows ? rows->detach().resolve_conj().resolve_neg().contiguous() : at::Tensor(),
       {flags.begin(), flags.end()});
}

at::Tensor Replies::receive(const Side& side, const Side& from, const at::Tensor& rows) {
  const at::Tensor landing =
      rows.device() == side.messages.device()
          ? rows
          : recycled_empty(rows.sizes(), rows.options().device(side.messages.device()));
  unpack_rows(side, rank_, from, std::exchange(sent_, {}), landing);
  reserved_.clear();
  return landing.is_same(rows) ? rows : rows.copy_(landing);
}

at::Tensor Replies::pool() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor rows = receive(asked_, served_, std::exchange(arriving_, {}));
  const std::vector<int32_t> counts = unpack_counts(asked_, rank_, served_, sent_counts_);
  std::vector<PoolJob> jobs;
  jobs.reserve(poolings_.size());
  for (size_t i = 0; i < poolings_.size(); ++i) {
    auto& [job, picks, has_sums, start, count, column, learned] = poolings_[i];
    if (inputs_.each[i].bags.mean) {
      const int32_t* own = counts.data() + asked_.at(i, 0).counts_start;
      has_sums ? void(job.bags.weights = shares_of(job, own))
               : void(job.rows = without_misses(picks, own));
    }
    jobs.push_back(job);
    job.out.reset();
    learned.defined() ? void() : job.table.reset();
  }
  embedding::pool(std::move(jobs));
  return std::exchange(result_, {});
}

at::Tensor Replies::found() {
  const std::vector<int32_t> counts = unpack_counts(asked_, rank_, served_, sent_counts_);
  return without_misses(poolings_[0].picks, counts.data()).ge(0).view(inputs_.shape);
}

std::vector<at::Tensor> Replies::pack_gradient(const at::Tensor& gradient, int64_t divisor) {
  const PlainTensors plain;
  const auto element = static_cast<int64_t>(inputs_.options.dtype().itemsize());
  TORCH_CHECK_TYPE(!compat::is_wrapper(gradient), "a sharded lookup needs a plain gradient");
  const at::Tensor whole = embedding::with_contiguous_rows(
      compat::with_memory(gradient).to_dense().resolve_conj().resolve_neg());
  std::vector<PoolJob> jobs(poolings_.size());
  std::vector<embedding::LookupGradient> of_rows;
  std::vector<at::Tensor> of_weights;
  for (size_t i = 0; i < poolings_.size(); ++i) {
    const auto& [job, picks, has_sums, start, rows, column, learned] = poolings_[i];
    const at::Tensor own = columns_of(whole, column, inputs_.each[i].width);
    has_sums ? void(jobs[i] = spread_over_sums(own, job))
             : of_rows.push_back({own, picks, rows, job.bags, job.rows});
    learned.defined() ? of_weights.push_back(gradient_of_weights(own, job)) : void();
  }
  // Each asked row has some position, so the groups are those rows in order.
  std::vector grouped = embedding::group_gradients(std::move(of_rows));
  const at::Tensor all = recycled_empty({asked_.rows_size / element}, inputs_.options);
  for (auto next = grouped.begin(); const Pooling& pooling : poolings_) {
    PoolJob& job = jobs[&pooling - poolings_.data()];
    job = std::move(pooling.has_sums ? job : next++->sums);
    job.out = block_of(all, pooling.start, pooling.rows, job.table.size(1));
  }
  divide(jobs, divisor);
  embedding::pool(std::move(jobs));
  sent_ = all.to(asked_.messages.device());
  pack(asked_, rank_, sent_, {});
  arriving_ = recycled_empty({served_.rows_size / element}, inputs_.options);
  if (!all.is_cpu()) {
    reserved_ = {all.new_empty({backward_reserve_}, at::kByte)};
  }
  return of_weights;
}

at::Tensor Replies::served_gradient() {
  const PlainTensors plain;
  return receive(served_, asked_, std::exchange(arriving_, {}));
}

}  // namespace pinion::shards
