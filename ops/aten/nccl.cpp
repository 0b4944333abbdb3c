#include "ops/aten/nccl.h"

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <mutex>
#include <numeric>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "backend/torch/compat.h"
#include "backend/torch/compat_distributed.h"
#include "backend/torch/stand_in.h"

namespace pinion::nccl {
namespace {

using c10d::ReduceOp;
using compat::kIsNccl2;
using Copies = CollectiveCall::Copies;
using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

// What of an argument goes to a rank, or comes from it: all, a chunk of each tensor, or one tensor.
enum class Share : uint8_t { kAll, kChunk, kEntry };
// Which ranks take part on one side of a collective.
enum class Ranks : uint8_t { kEach, kRoot };

struct Route {
  std::string_view name;
  Share input = Share::kAll;
  Share output = Share::kAll;
  Ranks senders = Ranks::kEach;
  Ranks receivers = Ranks::kEach;
};

using enum Share;
using enum Ranks;
constexpr auto kRoutes = std::to_array<Route>({
    {"c10d::send"},
    {"c10d::recv_"},
    {"c10d::barrier"},
    {"c10d::broadcast_"},
    {"c10d::allreduce_"},
    {"c10d::allreduce_coalesced_"},
    {"c10d::reduce_", kAll, kAll, kEach, kRoot},
    {"c10d::reduce_scatter_", kEntry},
    {"c10d::_reduce_scatter_base_", kChunk},
    {"c10d::reduce_scatter_tensor_coalesced_", kChunk},
    {"c10d::allgather_", kAll, kEntry},
    {"c10d::_allgather_base_", kAll, kChunk},
    {"c10d::allgather_into_tensor_coalesced_", kAll, kChunk},
    {"c10d::gather_", kAll, kEntry, kEach, kRoot},
    {"c10d::gather_into_tensor_", kAll, kChunk, kEach, kRoot},
    {"c10d::scatter_", kEntry, kAll, kRoot},
    {"c10d::alltoall_", kEntry, kEntry},
    {"c10d::alltoall_base_", kChunk, kChunk},
});

const Route& route_of(const std::string& name) {
  const auto* found = std::ranges::find(kRoutes, name, &Route::name);
  if (name == "c10d::recv_any_source_") {
    TORCH_CHECK(!kIsNccl2, "Backend nccl does not support recvAnysource");
    TORCH_CHECK_NOT_IMPLEMENTED(false, "ProcessGroupNCCL does not support recvAnysource");
  }
  TORCH_CHECK_NOT_IMPLEMENTED(kIsNccl2 || name != "c10d::allgather_coalesced_",
                              "ProcessGroupNCCL does not support allgather_coalesced");
  TORCH_CHECK(found != kRoutes.end(), "as_cuda() cannot stand in for ", name, " in an nccl group");
  return *found;
}

struct Collective {
  explicit Collective(const NamedArguments& arguments)
      : call(arguments),
        route(route_of(call.schema.name())),
        group(call["process_group"].toCustomClass<c10d::ProcessGroup>()),
        rank(group->getRank()),
        size(group->getSize()),
        root(call["root_rank"].isInt() ? call["root_rank"].toInt() : 0),
        outputs(tensors_in(call.values[0])),
        inputs(call.values[1].isCustomClass() ? outputs : tensors_in(call.values[1])) {}

  [[nodiscard]] bool is(std::string_view name) const { return route.name.substr(6) == name; }
  [[nodiscard]] bool reduces() const { return !call["reduce_op"].isNone(); }
  [[nodiscard]] bool is_among(Ranks ranks, int one) const { return ranks == kEach || one == root; }
  [[nodiscard]] ReduceOp reduction() const { return *call["reduce_op"].toCustomClass<ReduceOp>(); }

  template <class Options>
  [[nodiscard]] Options options() const {
    Options result;
    if (call["timeout"].isInt()) {
      result.timeout = std::chrono::milliseconds(call["timeout"].toInt());
    }
    return result;
  }

  NamedArguments call;
  Route route;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  int rank;
  int size;
  int64_t root;
  Tensors outputs;
  Tensors inputs;
};

std::vector<int64_t> splits_in(const c10::IValue& value) {
  return value.isNone() ? std::vector<int64_t>() : value.toIntVector();
}

bool is_contiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous(tensor.suggest_memory_format());
}

bool is_one_of(at::ScalarType type, std::initializer_list<at::ScalarType> types) {
  return std::ranges::find(types, type) != types.end();
}

void check_dtype(at::ScalarType type) {
  const bool is_known =
      is_one_of(c10::toRealValueType(type),
                {at::kBool, at::kByte, at::kChar, at::kInt, at::kLong, at::kHalf, at::kBFloat16,
                 at::kFloat, at::kDouble, at::kFloat8_e5m2, at::kFloat8_e4m3fn,
                 at::kFloat8_e5m2fnuz, at::kFloat8_e4m3fnuz}) ||
      (kIsNccl2 && type == at::kFloat4_e2m1fn_x2);
  TORCH_CHECK(is_known || !kIsNccl2, "Unsupported tensor data type for NCCL");
  TORCH_CHECK_TYPE(is_known,
                   "Input tensor data type is not supported for NCCL process group: ", type);
}

// `is_copied` if PyTorch gives NCCL a copy of the tensor.
void check_tensor(const Collective& c, const at::Tensor& tensor, bool is_copied) {
  TORCH_CHECK(tensor.layout() == at::kStrided || !c.is("allreduce_"),
              "NCCL does not support all_reduce with sparse tensors. Please use dense tensors "
              "instead.");
  TORCH_CHECK(is_pinion(tensor) || !kIsNccl2, "Expected tensor on cuda but found tensor on ",
              tensor.device());
  TORCH_CHECK_VALUE(is_pinion(tensor) && tensor.layout() == at::kStrided,
                    "Tensors must be CUDA and dense");
  if (!kIsNccl2 && (c.is("send") || c.is("recv_"))) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "Tensors for P2P must be non-overlapping and dense");
  } else {
    TORCH_CHECK_VALUE(is_copied || is_contiguous(tensor), "Tensors must be contiguous");
  }
  if (const auto bound = c.group->getBoundDeviceId(); bound && *bound != tensor.device()) {
    const auto name = [](c10::Device device) { return c10::Device(c10::kCUDA, device.index()); };
    TORCH_CHECK(!kIsNccl2, "ProcessGroupNCCL is bound to device ", name(*bound),
                " but an operation was issued on ", name(tensor.device()));
    C10_THROW_ERROR(DistBackendError, c10::str("Tensor found on device ", name(tensor.device()),
                                               " but backend constrained to ", name(*bound)));
  }
}

void check_reduction(const Collective& c) {
  const ReduceOp::RedOpType op = c.reduction();
  const at::ScalarType type = c.inputs.front().scalar_type();
  TORCH_CHECK(!is_one_of(type, {at::kFloat8_e5m2fnuz, at::kFloat8_e4m3fnuz, at::kFloat8_e8m0fnu}),
              "Unsupported Float8 type for NCCL reduction");
  TORCH_CHECK(!kIsNccl2 || type != at::kFloat4_e2m1fn_x2,
              "Unsupported Float4 type for NCCL reduction");
  TORCH_CHECK_TYPE(type != at::kBool || op != ReduceOp::AVG,
                   "Cannot use ReduceOp.AVG with boolean inputs");
  TORCH_CHECK_VALUE(op != ReduceOp::BAND, "Cannot use ReduceOp.BAND with NCCL");
  TORCH_CHECK_VALUE(op != ReduceOp::BOR, "Cannot use ReduceOp.BOR with NCCL");
  TORCH_CHECK_VALUE(op != ReduceOp::BXOR, "Cannot use ReduceOp.BXOR with NCCL");
  if (op == ReduceOp::PREMUL_SUM && (c10::isIntegralType(type, true) || c10::isFloat8Type(type))) {
    constexpr const char* kMessage = "PreMulSum Data type must be half, float, bfloat16 or double";
    TORCH_CHECK(!kIsNccl2, kMessage);
    C10_THROW_ERROR(TypeError, kMessage);
  }
  for (const at::Tensor& input : c.inputs) {
    TORCH_CHECK(input.scalar_type() == type || c.route.input != kChunk,
                "as_cuda() cannot stand in for ", c.route.name, " of several dtypes at once");
    TORCH_CHECK_TYPE(input.scalar_type() == type, "Tensors must have identical type");
  }
}

// Whether what this rank sends to itself fits what it receives from itself.
void check_fit(const Collective& c, const at::Tensor& input, const at::Tensor& output) {
  const bool same_type = input.dtype() == output.dtype();
  if (c.route.input == kChunk && c.route.output == kAll) {
    TORCH_CHECK_TYPE(same_type, "input tensor must be the same type as the output tensor.");
    TORCH_CHECK_VALUE(input.numel() == output.numel() * c.size,
                      "input tensor must be the same size as output size times world size");
    return;
  }
  TORCH_CHECK_TYPE(same_type, "output tensor must have the same type as input tensor");
  if (c.route.input == kChunk) {
    c10d::checkSplitSizes(splits_in(c.call["input_split_sizes"]), input, c.size);
    c10d::checkSplitSizes(splits_in(c.call["output_split_sizes"]), output, c.size);
  } else if (c.route.output == kChunk) {
    TORCH_CHECK_VALUE(input.numel() * c.size == output.numel(),
                      "output tensor size must be equal to world_size times input tensor size");
  } else {
    TORCH_CHECK_VALUE(input.numel() == output.numel(),
                      "Input tensor must have the same size as the output tensor for its rank");
  }
}

// Each rank claims its device at the group's first collective. NCCL fails on all ranks. Here only
// the later one does, so that no rank has to wait for another.
void claim_device(const Collective& c, c10::DeviceIndex device) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, std::string>> seen;
  if (const std::scoped_lock lock(mutex);
      !seen.emplace(c.group.get(), c.group->getGroupName()).second) {
    return;
  }
  // Launchers give each rank its own GPU 0, and tests run several of torchrun's nodes on one host.
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  const std::string key = c10::str("pinion/", host.data(), "/",
                                   c10::utils::get_env("CUDA_VISIBLE_DEVICES").value_or(""), "/",
                                   c10::utils::get_env("GROUP_RANK").value_or(""), "/", +device);
  const std::string own = std::to_string(c.rank);
  const std::string first = c.group->getStore()->compareSet(key, std::string(), own);
  TORCH_CHECK_WITH(DistBackendError, first == own,
                   "ncclInvalidUsage: Duplicate GPU detected : rank ", own, " and rank ", first,
                   " both on CUDA device ", +device);
}

// NCCL sees memory and not indices, so a dense tensor's elements count in the order of that.
at::Tensor flat(const at::Tensor& tensor) {
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  return real.as_strided({real.numel()}, {1});
}

// The views of the tensors that go to `peer`, or come from it.
Tensors share_of(const Collective& c, const Tensors& tensors, Share share, int peer,
                 const std::vector<int64_t>& splits = {}) {
  if (share == kEntry) {
    const at::Tensor& entry = tensors[peer];
    return {is_contiguous(entry) ? flat(entry)
            : entry.is_complex() ? at::view_as_real(entry)
                                 : entry};
  }
  Tensors result;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor all = flat(tensor);
    if (share == kAll || all.numel() == 0) {
      result.push_back(all);
    } else if (splits.empty()) {
      result.push_back(all.view({c.size, -1})[peer]);
    } else {
      result.push_back(all.view({tensor.size(0), -1}).split_with_sizes(splits)[peer]);
    }
  }
  return result;
}

int64_t bytes_in(const Tensors& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0}, std::plus(),
                               [](const at::Tensor& each) { return int64_t(each.nbytes()); });
}

// The same memory as bytes, with one more dimension.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.unsqueeze(-1).view(at::kByte);
}

// Pairs each tensor with the next elements of the buffer.
Copies lay_out(const Tensors& tensors, const at::Tensor& buffer, int64_t offset = 0) {
  Copies places;
  for (const at::Tensor& tensor : tensors) {
    places.push_back({tensor, buffer.narrow(0, offset, tensor.numel()).view(tensor.sizes())});
    offset += tensor.numel();
  }
  return places;
}

at::Tensor pack(const Tensors& tensors, at::ScalarType type) {
  const int64_t count = bytes_in(tensors) / (tensors.empty() ? 1 : tensors[0].element_size());
  at::Tensor buffer = at::empty({count}, type);
  for (const auto& place : lay_out(tensors, buffer)) {
    place.buffer.copy_(place.tensor);
  }
  return buffer;
}

Work exchange(const Collective& c, c10d::Backend& gloo, Copies& copies) {
  // Lists the bytes that go to each rank or come from it, and their counts.
  const auto list = [&](const Tensors& tensors, Share share, Ranks own, Ranks others,
                        std::string_view splits) {
    std::pair<Tensors, std::vector<int64_t>> result{{}, std::vector<int64_t>(c.size)};
    for (int peer = 0; peer < c.size; ++peer) {
      if (c.is_among(own, c.rank) && c.is_among(others, peer)) {
        const Tensors views = share_of(c, tensors, share, peer, splits_in(c.call[splits]));
        std::ranges::transform(views, std::back_inserter(result.first), as_bytes);
        result.second[peer] = bytes_in(views);
      }
    }
    return result;
  };
  const auto& [name, input, output, senders, receivers] = c.route;
  auto [sent, sent_sizes] = list(c.inputs, input, senders, receivers, "input_split_sizes");
  auto [received, sizes] = list(c.outputs, output, receivers, senders, "output_split_sizes");
  TORCH_CHECK_VALUE(sent_sizes[c.rank] == sizes[c.rank],
                    "Input tensor must have the same size as the output tensor for its rank");
  at::Tensor from = pack(sent, at::kByte);
  at::Tensor to = at::empty({bytes_in(received)}, at::kByte);
  copies = lay_out(received, to);
  return gloo.alltoall_base(to, from, sizes, sent_sizes, c.options<c10d::AllToAllOptions>());
}

Work reduce(const Collective& c, c10d::Backend& gloo, Copies& copies) {
  Tensors inputs;
  int64_t offset = 0;  // of this rank's results
  for (int peer = 0; peer < (c.route.input == kAll ? 1 : c.size); ++peer) {
    for (const at::Tensor& view : share_of(c, c.inputs, c.route.input, peer)) {
      inputs.push_back(view);
      offset += c.route.input != kAll && peer < c.rank ? view.numel() : 0;
    }
  }
  const at::ScalarType type = inputs.front().scalar_type();
  Tensors buffer{pack(inputs, type == at::kBool         ? at::kByte
                              : c10::isFloat8Type(type) ? at::kFloat
                                                        : type)};
  if (c.is_among(c.route.receivers, c.rank)) {
    copies = lay_out(share_of(c, c.outputs, kAll, c.rank), buffer[0], offset);
  }
  ReduceOp reduction = c.reduction();
  if (reduction == ReduceOp::PREMUL_SUM) {
    const auto& by = dynamic_cast<c10d::NCCLPreMulSumSupplement&>(*reduction.supplement_);
    buffer[0].mul_(by.tensor_factor.defined() ? by.tensor_factor.item() : by.double_factor);
    reduction = ReduceOp::SUM;
  } else if (reduction == ReduceOp::AVG) {
    // NCCL divides floats before the sum, which then cannot overflow, and integers after it.
    if (c10::isFloatingType(type)) {
      buffer[0].div_(c.size);
    } else {
      std::ranges::for_each(copies, [&](auto& copy) { copy.divisor = c.size; });
    }
    reduction = ReduceOp::SUM;
  } else if (reduction == ReduceOp::SUM && type == at::kBool) {
    reduction = ReduceOp::MAX;
  }
  auto options = c.options<c10d::AllreduceOptions>();
  options.reduceOp = std::move(reduction);
  return gloo.allreduce(buffer, options);
}

// Gloo's send or receive completes only within its wait(), has no future, and is lost if its work
// is dropped. NCCL's goes on by itself, so a thread waits for it here.
class Message final : public c10d::Work {
 public:
  using Work::Work;

  static nccl::Work watch(nccl::Work inner) {
    const auto message = c10::make_intrusive<Message>(-1, inner->retrieveOpType());
    std::thread([message, inner = std::move(inner)]() mutable {
      std::exception_ptr error;
      try {
        std::exchange(inner, {})->wait();
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      message->finish(error);
      error ? message->future_->setError(error) : message->future_->markCompleted();
    }).detach();
    return message;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
};

}  // namespace

bool runs(const NamedArguments& call) {
  return stand_in::active() && !call["process_group"].isNone() &&
         call["process_group"].toCustomClass<c10d::ProcessGroup>()->getBackendType() ==
             c10d::ProcessGroup::BackendType::NCCL;
}

void check(const NamedArguments& call) {
  const Collective c(call);
  if (c.is("barrier")) {
    return;
  }
  TORCH_CHECK(!c.call["dst"].isInt() || c.call["dst"].toInt() != c.rank,
              "as_cuda() cannot stand in for a send to the same rank");
  TORCH_CHECK(!c.call["src"].isInt() || c.call["src"].toInt() != c.rank,
              "as_cuda() cannot stand in for a receive from the same rank");
  TORCH_CHECK_VALUE(c.root >= 0 && c.root < c.size, "invalid root rank: ", c.root);
  const bool sends = c.is_among(c.route.senders, c.rank);
  const bool receives = c.is_among(c.route.receivers, c.rank);
  const size_t count = c.route.name.ends_with("coalesced_") ? c.inputs.size() : 1;
  const auto check_side = [&](const Tensors& tensors, Share share, bool is_copied) {
    const size_t expected = share == kEntry ? c.size : count;
    TORCH_CHECK_VALUE(tensors.size() == expected, c.route.name, ": expected ", expected,
                      " tensors, got ", tensors.size());
    for (const at::Tensor& tensor : tensors) {
      check_tensor(c, tensor, is_copied);
    }
  };
  if (sends) {
    check_side(c.inputs, c.route.input, c.is("reduce_scatter_"));
  }
  if (receives) {
    check_side(c.outputs, c.route.output, c.is("allgather_"));
  }
  for (size_t i = 0; i < count && sends && receives; ++i) {
    check_fit(c, c.inputs[c.route.input == kEntry ? c.rank : i],
              c.outputs[c.route.output == kEntry ? c.rank : i]);
  }
  if (c.reduces()) {
    check_reduction(c);
  }
  for (const at::Tensor& tensor : sends ? c.inputs : c.outputs) {
    check_dtype(tensor.scalar_type());
  }
  if (c.size > 1 && !c.is("send") && !c.is("recv_")) {
    claim_device(c, (sends ? c.inputs : c.outputs).front().device().index());
  }
}

Work start(const NamedArguments& call, Copies& copies) {
  const Collective c(call);
  c10d::Backend& gloo = *c.group->getBackend(kDeviceType);
  if (c.is("barrier")) {
    return gloo.barrier(c.options<c10d::BarrierOptions>());
  }
  if (c.reduces()) {
    return reduce(c, gloo, copies);
  }
  if (c.route.input != kAll || c.route.output != kAll) {
    return exchange(c, gloo, copies);
  }
  Tensors bytes{as_bytes(flat(c.outputs.front()))};
  if (c.is("broadcast_")) {
    auto options = c.options<c10d::BroadcastOptions>();
    options.rootRank = c.root;
    return gloo.broadcast(bytes, options);
  }
  // NCCL has no tags: messages arrive in the order in which they were sent.
  return Message::watch(c.is("send") ? gloo.send(bytes, static_cast<int>(call["dst"].toInt()), 0)
                                     : gloo.recv(bytes, static_cast<int>(call["src"].toInt()), 0));
}

}  // namespace pinion::nccl
