#include "backend/torch/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"

namespace pinion {
namespace {

// Kernels lock the inner generator and PyTorch locks the outer one, so each method takes the inner
// lock itself.
class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  GeneratorImpl(c10::Device device, at::Generator inner)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        inner_(std::move(inner)) {}

  [[nodiscard]] const at::Generator& inner() const { return inner_; }

  void set_current_seed(uint64_t seed) override {
    const std::scoped_lock lock(engine().mutex_);
    engine().set_current_seed(seed);
    offset_ = 0;
  }

  [[nodiscard]] uint64_t current_seed() const override {
    const std::scoped_lock lock(engine().mutex_);
    return engine().current_seed();
  }

  uint64_t seed() override {
    const std::scoped_lock lock(engine().mutex_);
    offset_ = 0;
    return engine().seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    const std::scoped_lock lock(engine().mutex_);
    engine().set_state(state);
    std::memcpy(&offset_, static_cast<const char*>(state.data()) + compat::kSpareGeneratorBytes,
                sizeof(offset_));
  }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const std::scoped_lock lock(engine().mutex_);
    auto state = engine().get_state();
    std::memcpy(static_cast<char*>(state->mutable_data()) + compat::kSpareGeneratorBytes, &offset_,
                sizeof(offset_));
    return state;
  }

  // The engine has no offset, so setting one could not move all of the generator's numbers. PyTorch
  // still pickles one for every generator that is not the CPU's.
  [[nodiscard]] uint64_t get_offset() const override { return 0; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset == 0, "Generator.set_offset: generators of ", device_,
                " have no offset that can be set; use get_state() and set_state()");
  }

  std::pair<uint64_t, uint64_t> take_positions(uint64_t count) {
    const std::scoped_lock lock(engine().mutex_);
    return {engine().current_seed(), std::exchange(offset_, offset_ + count)};
  }

 protected:
  [[nodiscard]] GeneratorImpl* clone_impl() const override {
    const std::scoped_lock lock(engine().mutex_);
    auto* copy = new GeneratorImpl(device_, inner_.clone());
    copy->offset_ = offset_;
    return copy;
  }

 private:
  [[nodiscard]] c10::GeneratorImpl& engine() const { return *inner_.unsafeGetGeneratorImpl(); }

  at::Generator inner_;
  uint64_t offset_ = 0;  // the inner lock guards it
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

const at::Generator& cpu_generator_of(const at::Generator& generator) {
  return generator.get<GeneratorImpl>()->inner();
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
