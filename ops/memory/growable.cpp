#include "ops/memory/growable.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "allocator/pages.h"
#include "backend/torch/compat.h"

namespace pinion {
namespace {

constexpr size_t kLeastReserved = 2 * kHugePage;

// The address space to reserve. That costs nothing, unless RLIMIT_AS limits it.
size_t addresses_for(size_t bytes) {
  constexpr size_t kMostGrowth = 4096;
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
  return round_up_to_huge_pages(std::max(
      bytes + (bytes / 2), limited ? 0 : std::min(bytes * kMostGrowth, physical_memory())));
}

// The memory behind a tensor's successive storages.
class Reservation {
 public:
  Reservation(size_t bytes, size_t capacity, at::Device device) {
    if (!device.is_cpu() || capacity < kLeastReserved) {
      block_ = at::empty({static_cast<int64_t>(capacity)}, at::device(device).dtype(at::kByte))
                   .storage();
      data_ = static_cast<std::byte*>(block_.mutable_data());
      capacity_ = usable_ = capacity;
      return;
    }
    for (const size_t addresses : {addresses_for(bytes), round_up_to_huge_pages(bytes)}) {
      data_ = try_map_pages(addresses, Mapping::kAddressesOnly);
      if (data_ != nullptr) {
        mapping_ = {data_, [addresses](void* own) { munmap(own, addresses); }};
        capacity_ = addresses;
        return;
      }
    }
    fail(bytes);
  }

  // Null unless the tensor covers all the used bytes of a reservation, and so may grow into it.
  static std::shared_ptr<Reservation> of(const at::Tensor& tensor) {
    const auto* reservation = context_of(tensor);
    return reservation != nullptr && tensor.is_contiguous() && tensor.storage_offset() == 0 &&
                   tensor.nbytes() == (*reservation)->used_
               ? *reservation
               : nullptr;
  }

  // The number of storages in the tensor's reservation; 0 if it has none.
  static int64_t users(const at::Tensor& tensor) {
    const auto* reservation = context_of(tensor);
    return reservation != nullptr ? reservation->use_count() : 0;
  }

  static void forget(void* reservation) {
    delete static_cast<std::shared_ptr<Reservation>*>(reservation);
  }

  [[nodiscard]] size_t capacity() const { return capacity_; }
  [[nodiscard]] size_t usable() const { return usable_; }

  static at::Tensor tensor_in(const std::shared_ptr<Reservation>& reservation, at::IntArrayRef size,
                              const at::TensorOptions& options) {
    const size_t bytes =
        at::detail::computeStorageNbytesContiguous(size, options.dtype().itemsize());
    if (bytes > reservation->usable_) {
      if (mprotect(reservation->data_, round_up_to_huge_pages(bytes), PROT_READ | PROT_WRITE) !=
          0) {
        fail(bytes);
      }
      reservation->usable_ = round_up_to_huge_pages(bytes);
    }
    const at::Tensor tensor = at::empty({0}, options);
    c10::DataPtr data(reservation->data_, new std::shared_ptr(reservation), forget,
                      tensor.device());
    compat::point_at(
        tensor, compat::make_storage(bytes, std::move(data), tensor.storage().allocator(), true),
        size, c10::contiguous_strides(size), 0);
    return tensor;
  }

  // Makes this tensor the one that may grow into its reservation, if it has one.
  static void claim(const at::Tensor& tensor) {
    if (const auto* reservation = context_of(tensor)) {
      (*reservation)->used_ = tensor.storage().nbytes();
    }
  }

 private:
  static const std::shared_ptr<Reservation>* context_of(const at::Tensor& tensor) {
    return tensor.storage().data_ptr().cast_context<std::shared_ptr<Reservation>>(forget);
  }

  [[noreturn]] static void fail(size_t bytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "out of memory: cannot allocate ", bytes,
                     " bytes on the CPU for an embedding's rows");
  }

  c10::Storage block_;
  std::shared_ptr<void> mapping_;
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
  size_t usable_ = 0;
  size_t used_ = 0;
};

// Copies the bytes, and frees each huge page of the source at once to keep peak memory low.
void drain(std::byte* from, std::byte* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const size_t to_boundary = kHugePage - (reinterpret_cast<uintptr_t>(from + done) % kHugePage);
    const size_t part = std::min(to_boundary, bytes - done);
    std::memcpy(to + done, from + done, part);
    if (part == kHugePage) {
      madvise(from + done, part, MADV_DONTNEED);
    }
    done += part;
  }
}

}  // namespace

at::Tensor growable_empty(at::IntArrayRef size, const at::TensorOptions& options) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, options.dtype().itemsize());
  if (!options.device().is_cpu() || bytes < kLeastReserved) {
    return at::empty(size, options);
  }
  at::Tensor tensor =
      Reservation::tensor_in(std::make_shared<Reservation>(bytes, bytes, at::kCPU), size, options);
  Reservation::claim(tensor);
  return tensor;
}

bool is_private_memory(const at::Tensor& tensor) {
  const c10::DeleterFnPtr deleter = tensor.storage().data_ptr().get_deleter();
  return !tensor.is_cpu() || deleter == Reservation::forget ||
         deleter == c10::GetDefaultCPUAllocator()->raw_deleter();
}

Resize::Resize(at::Tensor tensor, int64_t rows, bool rewrites) : tensor_(std::move(tensor)) {
  const int64_t old_rows = tensor_.size(0);
  // Other memory is borrowed, as from NumPy or a file, or shared with another process.
  const bool is_sole_user = !compat::storage_has_other_users(tensor_) &&
                            Reservation::users(tensor_) <= 1 && tensor_.storage().resizable() &&
                            is_private_memory(tensor_) && tensor_.is_contiguous();
  const bool must_leave = rewrites && !is_sole_user;
  if (rows == old_rows && !must_leave) {
    return;
  }
  at::DimVector size(tensor_.sizes());
  size[0] = rows;
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, tensor_.itemsize());
  const std::shared_ptr<Reservation> own = must_leave ? nullptr : Reservation::of(tensor_);
  if (own != nullptr && (rows > old_rows ? bytes <= own->capacity() : 2 * bytes > own->usable())) {
    resized_ = Reservation::tensor_in(own, size, tensor_.options());
    return;
  }
  const size_t capacity = std::max(bytes, rows > old_rows ? tensor_.nbytes() * 3 / 2 : 0);
  resized_ = Reservation::tensor_in(
      std::make_shared<Reservation>(bytes, capacity, tensor_.device()), size, tensor_.options());
  drains_ = tensor_.is_cpu() && is_sole_user;
  if (const int64_t kept = std::min(rows, old_rows); !drains_) {
    resized_.narrow(0, 0, kept).copy_(tensor_.narrow(0, 0, kept));
  }
}

void Resize::commit() noexcept {
  if (!resized_.defined()) {
    return;
  }
  if (drains_) {
    drain(static_cast<std::byte*>(tensor_.mutable_data_ptr()),
          static_cast<std::byte*>(resized_.mutable_data_ptr()),
          std::min(tensor_.nbytes(), resized_.nbytes()));
  }
  compat::point_at(tensor_, resized_);
  Reservation::claim(tensor_);
}

}  // namespace pinion
