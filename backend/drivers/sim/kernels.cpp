#include "backend/drivers/sim/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/drivers/sim/machine.h"

namespace pinion::drivers {
namespace {

[[noreturn]] void decline() {
  throw Failure(PINION_UNSUPPORTED, "this is left to Pinion's default");
}

template <class Body>
PinionStatus run_optional(int32_t device, const Body& body) {
  return Call::run(device, [&] {
    if (!machine().optional_functions) {
      decline();
    }
    body();
  });
}

using Convert = void (*)(std::byte* to, const std::byte* from, size_t bytes);

template <class To, class From>
void convert(std::byte* to, const std::byte* from, size_t /*bytes*/) {
  From source;
  std::memcpy(&source, from, sizeof(source));
  const auto result = static_cast<To>(source);
  std::memcpy(to, &result, sizeof(result));
}

// Only a few conversions, so that Pinion's default gets used too.
Convert converter(PinionType to, PinionType from) {
  if (to == PINION_TYPE_BYTES) {
    return [](std::byte* target, const std::byte* source, size_t bytes) {
      std::memcpy(target, source, bytes);
    };
  }
  if (to == PINION_TYPE_FLOAT32 && from == PINION_TYPE_FLOAT64) {
    return convert<float, double>;
  }
  if (to == PINION_TYPE_FLOAT64 && from == PINION_TYPE_FLOAT32) {
    return convert<double, float>;
  }
  if (to == PINION_TYPE_INT64 && from == PINION_TYPE_INT32) {
    return convert<int64_t, int32_t>;
  }
  decline();
}

Bytes resolve_view(int32_t device, const PinionStridedCopy& copy, const PinionView& view) {
  size_t extent = view.element_bytes;
  for (uint32_t dim = 0; dim < copy.rank; ++dim) {
    extent += (copy.sizes[dim] - 1) * view.strides[dim];
  }
  return resolve(device, view.address, extent);
}

void copy_from_dim(const PinionStridedCopy& copy, uint32_t dim, Convert one, std::byte* to,
                   const std::byte* from) {
  if (dim == copy.rank) {
    one(to, from, copy.to.element_bytes);
    return;
  }
  for (uint64_t i = 0; i < copy.sizes[dim]; ++i) {
    copy_from_dim(copy, dim + 1, one, to + (i * copy.to.strides[dim]),
                  from + (i * copy.from.strides[dim]));
  }
}

PinionStatus move_rows(int32_t device, PinionStream* stream, const PinionRows& rows, bool gather) {
  return run_optional(device, [&] {
    const Bytes table = resolve(device, rows.table,
                                extent_of_rows(rows.row_count, rows.row_stride, rows.row_bytes));
    const Bytes indices = resolve(device, rows.indices, rows.count * sizeof(int64_t));
    const Bytes packed = resolve(device, rows.packed, rows.count * rows.row_bytes);
    submit(stream, [=] {
      for (uint64_t i = 0; i < rows.count; ++i) {
        if (const int64_t index = reinterpret_cast<const int64_t*>(indices.get())[i]; index >= 0) {
          std::byte* in_table = table.get() + (index * rows.row_stride);
          std::byte* in_packed = packed.get() + (i * rows.row_bytes);
          std::memcpy(gather ? in_packed : in_table, gather ? in_table : in_packed, rows.row_bytes);
        }
      }
    });
  });
}

}  // namespace

PinionStatus fill(int32_t device, PinionStream* stream, void* to, size_t bytes,
                  const uint8_t* pattern) {
  return run_optional(device, [&] {
    std::array<uint8_t, 16> kept;
    std::copy_n(pattern, kept.size(), kept.begin());
    submit(stream, [target = resolve(device, to, bytes), bytes, kept] {
      for (size_t done = 0; done < bytes; done += kept.size()) {
        std::memcpy(target.get() + done, kept.data(), std::min(kept.size(), bytes - done));
      }
    });
  });
}

PinionStatus copy_strided(int32_t device, PinionStream* stream, const PinionStridedCopy* copy) {
  return run_optional(device, [&] {
    const Convert one = converter(copy->to.type, copy->from.type);
    const Bytes to = resolve_view(device, *copy, copy->to);
    const Bytes from = resolve_view(device, *copy, copy->from);
    submit(stream, [=, kept = *copy] { copy_from_dim(kept, 0, one, to.get(), from.get()); });
  });
}

PinionStatus gather_rows(int32_t device, PinionStream* stream, const PinionRows* rows) {
  return move_rows(device, stream, *rows, true);
}

PinionStatus scatter_rows(int32_t device, PinionStream* stream, const PinionRows* rows) {
  return move_rows(device, stream, *rows, false);
}

}  // namespace pinion::drivers
