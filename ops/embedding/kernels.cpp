#include "ops/embedding/kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <numbers>
#include <optional>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/rules.h"
#include "backend/torch/compat.h"
#include "backend/torch/race_check.h"
#include "backend/torch/threads.h"
#include "ops/aten/driver_type.h"
#include "ops/aten/rows.h"
#include "ops/hash/relabel.h"
#include "ops/hash/table.h"
#include "ops/memory/recycled.h"
#include "ops/memory/site.h"

namespace pinion::embedding {
namespace {

std::optional<PinionType> kernel_type(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) ? driver_type(dtype) : std::nullopt;
}

// A complex matrix as one of twice the width.
at::Tensor as_real(const at::Tensor& matrix) {
  return matrix.is_complex() ? at::view_as_real(matrix).flatten(1) : matrix;
}

// Chooses where a kernel runs, and gives it its addresses.
class Launch {
 public:
  // `by_driver` is the member of the extension.
  template <class Function>
  Launch(const char* name, const at::Tensor& like, Function PinionEmbeddingExtension::* by_driver)
      : name_(name), device_(like.device()) {
    if (is_pinion(like) || (like.is_cuda() && has_cuda_driver())) {
      site_.emplace(device_);
      on_driver_ = site_->stream.driver().embedding_extension().*by_driver != nullptr &&
                   like.scalar_type() != at::kDouble;
    }
    in_place_ = like.is_cpu() || (is_pinion(like) && !is_opaque(device_));
  }

  // Otherwise the kernel cannot reach the tensors.
  [[nodiscard]] bool possible() const { return on_driver_ || in_place_; }

  // An input is copied if the kernel could not read it where it is.
  const void* input(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return nullptr;
    }
    const bool reachable = tensor.device() == device_ || (tensor.is_cpu() && !on_driver_);
    return address(reachable ? tensor : copies_.emplace_back(tensor.to(device_)), false);
  }

  void* output(const at::Tensor& tensor) {
    return tensor.defined() ? const_cast<void*>(address(tensor, true)) : nullptr;
  }

  // Returns false if the driver has declined, and the CPU cannot stand in.
  template <class Function, class Request, class OnCpu>
  bool run(Function PinionEmbeddingExtension::* by_driver, const Request& request,
           const OnCpu& on_cpu) {
    if (site_) {
      const Stream& stream = site_->stream;
      race_check::Call call(name_);  // only now, as an upload waits for all that came before it
      for (const auto& [tensor, written] : accesses_) {
        call.access(tensor, &stream, written);
      }
      const Function function = stream.driver().embedding_extension().*by_driver;
      if (on_driver_ &&
          stream.driver().handled(function(stream.device(), stream.handle(), &request), name_)) {
        return true;
      }
      if (!in_place_) {
        return false;
      }
      stream.synchronize();
    }
    on_cpu(request, torch_threads(), best_vector_path());
    return true;
  }

 private:
  const void* address(const at::Tensor& tensor, bool written) {
    hash::check_storage(tensor, "an embedding's tensor");
    if (site_ && is_pinion(tensor) && race_check::active()) {
      accesses_.emplace_back(tensor, written);
    }
    if (site_ && !tensor.is_cpu()) {
      site_->use(tensor);
    }
    return written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  }

  const char* name_;
  at::Device device_;
  std::vector<std::pair<at::Tensor, bool>> accesses_;  // for the race check
  std::optional<Site> site_;
  bool on_driver_ = false;
  bool in_place_ = false;
  std::vector<at::Tensor> copies_;
};

at::Tensor pool_scratch(const at::Tensor& table, int64_t positions) {
  return recycled_empty({static_cast<int64_t>(scratch_rows(positions)), table.size(1)},
                        table.options().dtype(real_dtype(table.scalar_type())));
}

bool try_pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags,
              const Pooled& pooled) {
  const std::optional<PinionType> type = kernel_type(table.scalar_type());
  Launch launch("embedding pool", table, &PinionEmbeddingExtension::pool);
  if (!type || !launch.possible() || (table.stride(1) != 1 && table.size(1) > 1)) {
    return false;
  }
  const at::Tensor scratch =
      bags.offsets.defined() ? pool_scratch(table, rows.numel()) : at::Tensor();
  const PinionEmbeddingPool request{
      .struct_size = sizeof(PinionEmbeddingPool),
      .type = *type,
      .width = static_cast<uint64_t>(table.size(1)),
      .table = launch.input(table),
      .row_count = static_cast<uint64_t>(table.size(0)),
      .row_stride = static_cast<uint64_t>(table.stride(0)),
      .rows = static_cast<const int64_t*>(launch.input(rows)),
      .count = static_cast<uint64_t>(rows.numel()),
      .offsets = static_cast<const int64_t*>(launch.input(bags.offsets)),
      .weights = launch.input(bags.weights),
      .divisors = launch.output(pooled.divisors),
      .scratch = launch.output(scratch),
      .out = launch.output(pooled.out),
      .bags = static_cast<uint64_t>(pooled.out.size(0))};
  return launch.run(&PinionEmbeddingExtension::pool, request, cpu_pool);
}

// A contiguous copy for the CPU's kernels. They do not take integers or 8-bit floats.
at::Tensor for_cpu_kernels(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const at::ScalarType dtype = tensor.scalar_type();
  return tensor.cpu().to(kernel_type(dtype) ? dtype : real_dtype(dtype)).contiguous();
}

void pool_on_host(const at::Tensor& table, const at::Tensor& rows, const Bags& bags,
                  const Pooled& pooled) {
  const auto [distinct, numbers] = hash::relabel(rows.cpu());
  const at::Tensor known = distinct.items.ge(0).logical_and_(distinct.items.lt(table.size(0)));
  const at::Tensor used = read_rows(table, distinct.items.masked_select(known));
  const at::Tensor places =
      known.cumsum(0).sub_(1).masked_fill_(known.logical_not(), -1).take(numbers);
  if (!bags.offsets.defined() && !kernel_type(table.scalar_type())) {  // a copy needs no arithmetic
    const at::Tensor bits = as_bits(used.cpu());
    const at::Tensor padded = bits.new_zeros({bits.size(0) + 1, bits.size(1)});
    padded.slice(0, 1).copy_(bits);
    as_bits(pooled.out).copy_(padded.index_select(0, places.add(1)));
    return;
  }
  const Pooled result = pool(for_cpu_kernels(used), places, bags);
  pooled.out.copy_(result.out);
  if (bags.mean) {
    pooled.divisors.copy_(result.divisors);
  }
}

bool try_step(const RowStep& step) {
  const at::Tensor& weight = step.weight;
  const std::optional<PinionType> type = kernel_type(weight.scalar_type());
  const auto is_packed = [](const at::Tensor& tensor) {
    return !tensor.defined() || tensor.is_contiguous();
  };
  Launch launch("embedding step", weight, &PinionEmbeddingExtension::step);
  if (!type || !launch.possible() || !is_packed(weight) || !is_packed(step.squares) ||
      !is_packed(step.averages)) {
    return false;
  }
  const at::Tensor gradient = step.gradient.contiguous();
  PinionEmbeddingStep request = step.numbers;
  request.struct_size = sizeof(request);
  request.type = *type;
  request.width = row_elements(weight);
  request.weight = launch.output(weight);
  request.row_count = weight.size(0);
  request.squares = launch.output(step.squares);
  request.averages = launch.output(step.averages);
  request.rows = static_cast<const int64_t*>(launch.input(step.rows));
  request.gradient = launch.input(gradient);
  request.count = gradient.size(0);
  return launch.run(&PinionEmbeddingExtension::step, request, cpu_step);
}

void step_on_host(const RowStep& step) {
  const auto fetch = [&](const at::Tensor& tensor) {
    return for_cpu_kernels(tensor.defined() && step.rows.defined() ? read_rows(tensor, step.rows)
                                                                   : tensor);
  };
  const RowStep on_host{.weight = fetch(step.weight),
                        .squares = fetch(step.squares),
                        .averages = fetch(step.averages),
                        .rows = {},
                        .gradient = for_cpu_kernels(step.gradient),
                        .numbers = step.numbers};
  step_rows(on_host);
  // Every upload comes before the first write, as it may run out of memory.
  std::vector<std::pair<at::Tensor, at::Tensor>> results;
  for (const auto member : {&RowStep::weight, &RowStep::squares, &RowStep::averages}) {
    if (const at::Tensor& tensor = step.*member; tensor.defined()) {
      results.emplace_back(tensor, (on_host.*member).to(tensor.options()));
    }
  }
  for (const auto& [tensor, result] : results) {
    step.rows.defined() ? write_rows(tensor, step.rows, result) : void(tensor.copy_(result));
  }
}

}  // namespace

at::ScalarType real_dtype(at::ScalarType dtype) {
  const bool is_wide =
      c10::toRealValueType(dtype) == at::kDouble || c10::isIntegralType(dtype, true);
  return is_wide ? at::kDouble : at::kFloat;
}

Pooled pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags) {
  const int64_t count = bags.count(rows.numel());
  const at::ScalarType real = real_dtype(table.scalar_type());
  Pooled pooled{.out = recycled_empty({count, table.size(1)}, table.options()),
                .divisors = bags.mean ? table.new_empty({count}, real) : at::Tensor()};
  if (pooled.out.numel() == 0) {
    return pooled;
  }
  Bags own = bags;
  if (bags.weights.defined()) {
    own.weights = bags.weights.to(real).contiguous();
  }
  const at::Tensor source = as_real(table.resolve_conj().resolve_neg());
  const Pooled target{.out = as_real(pooled.out), .divisors = pooled.divisors};
  if (!try_pool(source, rows, own, target)) {
    for (at::Tensor* tensor : {&own.offsets, &own.weights}) {
      *tensor = tensor->defined() ? tensor->cpu() : *tensor;
    }
    pool_on_host(source, rows, own, target);
  }
  return pooled;
}

std::vector<at::Tensor> room_to_pool(const at::Tensor& table, int64_t positions, const Bags& bags) {
  const int64_t count = bags.count(positions);
  std::vector room{recycled_empty({count, table.size(1)}, table.options())};
  if (bags.offsets.defined()) {
    room.push_back(pool_scratch(table, positions));
  }
  if (!table.is_cpu()) {
    for (const int64_t indices : {positions, positions, positions, count + 1, count}) {
      room.push_back(table.new_empty({indices}, at::kLong));
    }
    if (!Launch("embedding pool", table, &PinionEmbeddingExtension::pool).possible()) {
      room.push_back(table.new_empty({positions, table.size(1)}));
    }
  }
  return room;
}

void step_rows(const RowStep& step) {
  if (step.gradient.numel() > 0 && !try_step(step)) {
    step_on_host(step);
  }
}

void draw_first_values(const at::Tensor& out, const at::Tensor& words, int64_t seed,
                       double deviation) {
  const at::Tensor real = as_real(out);
  const std::optional<PinionType> type = kernel_type(real.scalar_type());
  const at::Tensor drawn =
      type && out.is_cpu() ? real
                           : recycled_empty(real.sizes(), type ? real.scalar_type() : at::kFloat);
  cpu_first_values({.keys = {static_cast<const uint64_t*>(words.const_data_ptr()),
                             static_cast<size_t>(words.numel())},
                    .seed = static_cast<uint64_t>(seed),
                    .deviation = out.is_complex() ? deviation / std::numbers::sqrt2 : deviation,
                    .type = type.value_or(PINION_TYPE_FLOAT32),
                    .width = static_cast<uint64_t>(real.size(1)),
                    .out = drawn.mutable_data_ptr()},
                   torch_threads());
  real.copy_(drawn);
}

void write_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& values) {
  if (!table.is_cpu() || !table.is_contiguous() || !values.is_contiguous()) {
    as_bits(table).index_put_({rows}, as_bits(values));
    return;
  }
  const uint64_t row_bytes = row_elements(table) * table.itemsize();
  cpu_scatter({.table = static_cast<std::byte*>(table.mutable_data_ptr()),
               .rows = {rows.const_data_ptr<int64_t>(), static_cast<size_t>(rows.numel())},
               .from = static_cast<const std::byte*>(values.const_data_ptr()),
               .from_stride = values.size(0) == 1 ? 0 : row_bytes,
               .row_bytes = row_bytes},
              torch_threads());
}

at::Tensor read_rows(const at::Tensor& table, const at::Tensor& rows) {
  return as_bits(table).index({rows}).view(table.scalar_type());
}

}  // namespace pinion::embedding
