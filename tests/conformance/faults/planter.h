// Plants faults in a function that takes a device, a stream and a request.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "tests/conformance/faults/tools.h"

namespace pinion::faults {

inline constexpr uint64_t kBlocks = 65535;

template <class Request>
class Planter {
 public:
  using Function = PinionStatus (*)(int32_t, PinionStream*, const Request*);
  using Count = uint64_t Request::*;

  // A call on its way to the sound function.
  struct Call : Request, Place {  // NOLINT(misc-multiple-inheritance): both are plain data
    const Request* original;
    Function function;

    // NOLINTNEXTLINE(modernize-use-nodiscard): faults lose statuses.
    PinionStatus run() const { return function(device, stream, this); }
  };

  // The suite's tests for the function are named `group`.`stem`..., and its rules start with
  // `name`. `install` puts entry() in the function's place.
  Planter(Faults& faults, std::string name, std::string group, std::string stem, Function function,
          void (*install)(Tables&))
      : faults_(faults),
        name_(std::move(name)),
        group_(std::move(group)),
        stem_(std::move(stem)),
        function_(function),
        install_(install) {}

  static PinionStatus entry(int32_t device, PinionStream* stream, const Request* request) {
    Call call{*request, {device, stream}, request, planted_function};
    return planted_body(call);
  }

  [[nodiscard]] Verdict by(const std::string& test, const std::string& rule) const {
    return {group_ + "." + stem_ + test + "*", name_ + " " + rule};
  }
  [[nodiscard]] Verdict by_large(const std::string& test, const std::string& rule,
                                 bool exhaustive = false) const {
    return {"Large." + test, name_ + " " + rule, exhaustive};
  }

  void instead(const std::string& fault, const Verdict& verdict,
               PinionStatus (*body)(Call&)) const {
    plant(fault, verdict, body);
  }
  void before(const std::string& fault, const Verdict& verdict, void (*change)(Call&)) const {
    plant(fault, verdict, [change](Call& call) { return change(call), call.run(); });
  }
  void after(const std::string& fault, const Verdict& verdict, void (*spoil)(Call&)) const {
    plant(fault, verdict, [spoil](Call& call) {
      const PinionStatus status = call.run();
      return spoil(call), status;
    });
  }

  void stops_at(const std::string& field, Count count, uint64_t most,
                const Verdict& verdict) const {
    plant("stops at " + std::to_string(most) + " of " + field, verdict,
          [=](Call& call) { return call.*count = std::min(call.*count, most), call.run(); });
  }
  void cuts(const std::string& field, Count count, unsigned bits, const Verdict& verdict) const {
    plant("cuts " + field + " to " + std::to_string(bits) + " bits", verdict,
          [=](Call& call) { return call.*count %= uint64_t{1} << bits, call.run(); });
  }
  void misses_by(const std::string& field, Count count, int error, const Verdict& verdict) const {
    plant("takes " + field + (error < 0 ? " too small" : " too large"), verdict,
          [=](Call& call) { return call.*count += call.*count > 1 ? error : 0, call.run(); });
  }

  // The operand's offset in its allocation is cut to 32 bits.
  template <class T>
  void nears(const std::string& field, T* Request::* address) const {
    plant("cuts the offset of " + field + " to 32 bits", at_far_offsets(), [=](Call& call) {
      return call.*address = static_cast<T*>(with_short_offset(call.*address)), call.run();
    });
  }
  template <class T>
  void aligns(const std::string& field, T* Request::* address, const Verdict& verdict) const {
    plant("takes " + field + " as aligned to 16 bytes", verdict,
          [=](Call& call) { return call.*address = rounded_down(call.*address, 16), call.run(); });
  }

  [[nodiscard]] Verdict at_far_offsets() const {
    return by_large(stem_ + "AtFarOffsets", "takes addresses more than 4 GiB");
  }
  [[nodiscard]] Verdict in_stream_order() const {
    return by("InStreamOrder", "runs in stream order");
  }

  // The faults that any such function can have.
  void common(const Verdict& basic) const {
    instead("does nothing", basic, [](Call&) -> PinionStatus { return PINION_OK; });
    before("ignores the device", {basic.test, name_ + " does a valid call"},
           [](Call& call) { call.device = 0; });
    before("ignores the stream", in_stream_order(), [](Call& call) { call.stream = nullptr; });
    const auto late = [](Call& call) -> PinionStatus {
      put_off([call] { call.run(); });
      return PINION_OK;
    };
    plant("lets later work overtake it", in_stream_order(), late, catch_up_in_synchronize);
    plant("returns early without a stream", by("WithoutAStream", "without a stream is finished"),
          late, catch_up_in_synchronize);
  }

  // A request that has changed is dropped, as running it could crash.
  void keeps_its_request() const {
    const auto late = [](Call& call) -> PinionStatus {
      put_off([call] {
        if (call.original->struct_size != 0) {
          call.run();
        }
      });
      return PINION_OK;
    };
    plant("reads its request after it has returned", in_stream_order(), late, catch_up_in_copy);
  }

 private:
  void plant(const std::string& fault, const Verdict& verdict,
             const std::function<PinionStatus(Call&)>& body,
             void (*also)(Tables&) = nullptr) const {
    faults_.push_back({name_ + " " + fault, verdict,
                       [body, also, function = function_, install = install_](Tables& tables) {
                         planted_body = body;
                         planted_function = function;
                         install(tables);
                         if (also != nullptr) {
                           also(tables);
                         }
                       }});
  }

  // A process runs with one fault only.
  static inline std::function<PinionStatus(Call&)> planted_body;
  static inline Function planted_function = nullptr;

  Faults& faults_;
  std::string name_;
  std::string group_;
  std::string stem_;
  Function function_;
  void (*install_)(Tables&);
};

}  // namespace pinion::faults
