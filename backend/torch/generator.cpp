#include "backend/torch/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"
#include "backend/torch/stand_in.h"

namespace pinion {
namespace {

// CUDA's state. Its offsets are multiples of the four numbers that one Philox round gives.
using SeedAndOffset = std::array<uint64_t, 2>;
constexpr uint64_t kOffsetStep = 4;

// Seeding takes only 32 bits, so two calls of a long run would draw the same numbers. This fills
// the engine's whole state.
at::Generator engine_at(uint64_t seed, uint64_t offset) {
  at::Generator result = at::detail::createCPUGenerator(seed);
  auto& impl = *result.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl.engine();
  at::mt19937_data_pod data = engine.data();
  at::Philox4_32 words(seed, offset);
  std::ranges::generate(data.state_, [&] { return words(); });
  engine.set_data(data);
  impl.set_engine(engine);
  return result;
}

// Kernels lock the inner generator and PyTorch locks the outer one, so each method takes the inner
// lock itself.
class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  GeneratorImpl(c10::Device device, at::Generator inner)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        inner_(std::move(inner)) {}

  at::Generator for_one_call() {
    std::unique_lock lock(engine().mutex_);
    if (!is_counted()) {
      return inner_;
    }
    lock.unlock();
    const auto [seed, offset] = take_positions(kOffsetStep);
    return engine_at(seed, offset);
  }

  void set_current_seed(uint64_t seed) override {
    const std::scoped_lock lock(engine().mutex_);
    engine().set_current_seed(seed);
    offset_ = 0;
    keeps_engine_ = false;
  }

  [[nodiscard]] uint64_t current_seed() const override {
    const std::scoped_lock lock(engine().mutex_);
    return engine().current_seed();
  }

  uint64_t seed() override {
    const std::scoped_lock lock(engine().mutex_);
    offset_ = 0;
    keeps_engine_ = false;
    return engine().seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    const std::scoped_lock lock(engine().mutex_);
    at::detail::check_rng_state(state);
    // CUDA also takes a seed alone.
    if (SeedAndOffset words{}; stand_in::active() && (state.numel() == sizeof(words) ||
                                                      state.numel() == sizeof(words[0]))) {
      std::memcpy(words.data(), state.data(), state.numel());
      offset_ = checked(words[1]);
      engine().set_current_seed(words[0]);
      keeps_engine_ = false;
      return;
    }
    engine().set_state(state);
    keeps_engine_ = true;
    std::memcpy(&offset_, static_cast<const char*>(state.data()) + compat::kSpareGeneratorBytes,
                sizeof(offset_));
  }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const std::scoped_lock lock(engine().mutex_);
    if (is_counted()) {
      const SeedAndOffset words{engine().current_seed(), offset_};
      const at::TensorBase state = at::detail::empty_cpu({int64_t{sizeof(words)}}, at::kByte);
      std::memcpy(state.mutable_data_ptr(), words.data(), sizeof(words));
      return state.getIntrusivePtr();
    }
    auto state = engine().get_state();
    std::memcpy(static_cast<char*>(state->mutable_data()) + compat::kSpareGeneratorBytes, &offset_,
                sizeof(offset_));
    return state;
  }

  // The engine has no offset, so setting one could not move all of the generator's numbers. PyTorch
  // still pickles one for every generator that is not the CPU's.
  [[nodiscard]] uint64_t get_offset() const override {
    const std::scoped_lock lock(engine().mutex_);
    return is_counted() ? offset_ : 0;
  }

  void set_offset(uint64_t offset) override {
    const std::scoped_lock lock(engine().mutex_);
    if (stand_in::active()) {
      offset_ = checked(offset);
      keeps_engine_ = false;
    }
    TORCH_CHECK(offset == 0 || is_counted(), "Generator.set_offset: generators of ", device_,
                " have no offset that can be set; use get_state() and set_state()");
  }

  std::pair<uint64_t, uint64_t> take_positions(uint64_t count) {
    const std::scoped_lock lock(engine().mutex_);
    count = is_counted() ? (count + kOffsetStep - 1) / kOffsetStep * kOffsetStep : count;
    return {engine().current_seed(), std::exchange(offset_, offset_ + count)};
  }

 protected:
  [[nodiscard]] GeneratorImpl* clone_impl() const override {
    const std::scoped_lock lock(engine().mutex_);
    auto* copy = new GeneratorImpl(device_, inner_.clone());
    copy->offset_ = offset_;
    copy->keeps_engine_ = keeps_engine_;
    return copy;
  }

 private:
  [[nodiscard]] c10::GeneratorImpl& engine() const { return *inner_.unsafeGetGeneratorImpl(); }

  // Whether the seed and the offset are the whole state, as on CUDA.
  [[nodiscard]] bool is_counted() const { return stand_in::active() && !keeps_engine_; }

  static uint64_t checked(uint64_t offset) {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    return offset;
  }

  at::Generator inner_;
  uint64_t offset_ = 0;        // the inner lock guards these two
  bool keeps_engine_ = false;  // an engine's state was loaded, and its sequence must go on
};

// By device index. Never destroyed, as autograd's threads may outlive static destructors.
const std::vector<at::Generator>* default_generators = nullptr;

}  // namespace

at::Generator make_generator(c10::Device device) {
  return at::make_generator<GeneratorImpl>(device, at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::Device device) {
  return default_generators->at(device.index());
}

at::Generator cpu_generator_of(const at::Generator& generator) {
  return generator.get<GeneratorImpl>()->for_one_call();
}

std::pair<uint64_t, uint64_t> take_positions(const at::Generator& generator, uint64_t count) {
  return generator.get<GeneratorImpl>()->take_positions(count);
}

at::Generator cuda_generator_from(const at::Generator& generator, c10::DeviceIndex index) {
  at::Generator source = cpu_generator_of(generator);
  at::Generator result = at::detail::getCUDAHooks().getNewGenerator(index);
  const std::scoped_lock lock(source.mutex());
  result.set_current_seed(source.get<at::CPUGeneratorImpl>()->random64());
  return result;
}

void install_default_generators() {
  auto* generators = new std::vector<at::Generator>;
  default_generators = generators;
  for (int32_t index = 0; index < runtime().device_count(); ++index) {
    generators->push_back(make_generator({kDeviceType, static_cast<c10::DeviceIndex>(index)}));
    generators->back().set_current_seed(at::detail::getDefaultCPUGenerator().current_seed());
  }
}

}  // namespace pinion
