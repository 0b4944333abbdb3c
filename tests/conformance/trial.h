// One call of a driver's kernel, with its operands placed and timed in a chosen way.
#pragma once

#include <cstring>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "tests/conformance/subject.h"

namespace pinion::conformance {

enum class Setting : uint8_t {
  kAligned,        // operands start at multiples of PINION_ALIGNMENT
  kUnaligned,      // they are aligned only to their elements
  kInStreamOrder,  // they arrive behind much other work, and are fetched on the stream
  kWithoutStream,  // the stream is NULL, and they are fetched as soon as the call returns
  kFarOffsets      // they lie more than 4 GiB into an allocation
};

class Trial {
 public:
  Trial(std::string function, Setting setting);
  // Waits for the stream, which is still at work if a call has failed.
  ~Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // Operands on the device. An empty one is NULL.
  template <class T>
  const T* input(const std::vector<T>& contents, size_t alignment = sizeof(T)) {
    return static_cast<const T*>(place(as_bytes(contents), alignment, false));
  }
  template <class T>
  T* output(const std::vector<T>& contents, size_t alignment = sizeof(T)) {
    return static_cast<T*>(place(as_bytes(contents), alignment, true));
  }

  // Runs call(stream, request), which returns false if the driver declines. Checks that nothing but
  // the outputs was written, and not even those by a call that was declined.
  template <class Request, class Call>
  bool run(Request request, const Call& call) {
    send();
    bool handled = false;
    try {
      handled = call(stream_, request);
    } catch (const DriverError& error) {
      reject(error, function_);
    }
    request = {};  // it is valid during the call only
    fetch(handled);
    return handled;
  }

  // The same for a function of the driver's, which may be NULL.
  template <class Request>
  bool run(const Request& request,
           PinionStatus (*function)(int32_t, PinionStream*, const Request*)) {
    return function != nullptr && run(request, [&](const Stream& stream, const Request& kept) {
             return takes(function(device(), stream.handle(), &kept), function_);
           });
  }

  // What an output held after the run.
  template <class T>
  [[nodiscard]] std::vector<T> result(const T* output) const {
    const Bytes bytes = fetched(output);
    std::vector<T> values(bytes.size() / sizeof(T));
    std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
    return values;
  }

  // The rule that a wrong result breaks: the function's own, or that of a special setting.
  [[nodiscard]] std::string rule(const std::string& text) const;

 private:
  struct Operand {
    std::optional<Buffer> own;
    std::optional<Buffer> pinned;
    uint8_t* start = nullptr;  // of the guard before it
    size_t guard = 0;
    size_t size = 0;
    bool written = false;
    Bytes before;  // with both guards, as is `after`
    Bytes after;
  };

  void* place(const Bytes& contents, size_t alignment, bool written);
  void send();
  void fetch(bool handled);
  [[nodiscard]] Bytes fetched(const void* output) const;

  std::string function_;
  Setting setting_;
  const Stream& stream_;
  std::optional<Ballast> ballast_;
  std::optional<Buffer> far_;
  size_t far_used_ = 0;
  std::list<Operand> operands_;
};

}  // namespace pinion::conformance
