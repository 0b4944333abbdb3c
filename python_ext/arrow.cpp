// Gives Python the buffers of an array from the Arrow C data interface, and decodes the two layouts
// that NumPy cannot. torch_pinion/_keys/arrow.py interprets the formats.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <pinion/keys.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

// The interface's three structs. Their layout is fixed by the Arrow specification.
struct Schema {
  const char* format;
  const char* name;
  const char* metadata;
  int64_t flags;
  int64_t child_count;
  Schema** children;
  Schema* dictionary;
  void (*release)(Schema*);
  void* private_data;
};

struct Array {
  int64_t length;
  int64_t null_count;
  int64_t offset;
  int64_t buffer_count;
  int64_t child_count;
  const void** buffers;
  Array** children;
  Array* dictionary;
  void (*release)(Array*);
  void* private_data;
};

struct ArrayStream {
  int (*get_schema)(ArrayStream*, Schema*);
  int (*get_next)(ArrayStream*, Array*);
  const char* (*get_last_error)(ArrayStream*);
  void (*release)(ArrayStream*);
  void* private_data;
};

template <class Struct>
std::shared_ptr<Struct> released_when_unused(const Struct& source = {}) {
  return {new Struct(source), [](Struct* own) {
            const std::unique_ptr<Struct> freed(own);
            if (own->release != nullptr) {
              own->release(own);
            }
          }};
}

// Moves a struct out of its capsule, as the specification asks of a consumer.
template <class Struct>
std::shared_ptr<Struct> take_from(const py::capsule& capsule, const char* name) {
  auto* source = static_cast<Struct*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (source == nullptr) {
    throw py::error_already_set();
  }
  if (source->release == nullptr) {
    throw py::value_error("this Arrow data has been consumed already");
  }
  auto own = released_when_unused(*source);
  source->release = nullptr;
  return own;
}

template <class Number>
Number read_number(const void* base, int64_t byte) {
  Number number{};
  std::memcpy(&number, static_cast<const char*>(base) + byte, sizeof(number));
  return number;
}

// A range of one array. If `array` is null, the slice is empty and has only a schema.
struct ArrowSlice {
  std::shared_ptr<Schema> schema;
  std::shared_ptr<Array> array;
  int64_t offset = 0;  // in the array's buffers
  int64_t length = 0;

  static ArrowSlice whole(std::shared_ptr<Schema> schema, const std::shared_ptr<Array>& array) {
    return {std::move(schema), array, array ? array->offset : 0, array ? array->length : 0};
  }

  [[nodiscard]] ArrowSlice whole_child(int64_t index) const {
    return whole({schema, schema->children[index]},
                 {array, array ? array->children[index] : nullptr});
  }

  [[nodiscard]] ArrowSlice child(int64_t index, int64_t first, int64_t count) const {
    const ArrowSlice slice = whole_child(index);
    if (first < 0 || count < 0 || first + count > slice.length) {
      throw py::value_error("this Arrow array is damaged: a child is shorter than its parent");
    }
    return {slice.schema, slice.array, slice.offset + first, count};
  }

  [[nodiscard]] std::optional<ArrowSlice> dictionary() const {
    if (schema->dictionary == nullptr) {
      return std::nullopt;
    }
    return whole({schema, schema->dictionary}, {array, array ? array->dictionary : nullptr});
  }

  // The metadata is a count, and then keys and values, each with its length in front.
  [[nodiscard]] py::bytes metadata(std::string_view key) const {
    const char* next = schema->metadata;
    const auto read_text = [&] {
      const std::string_view text(next + 4, read_number<int32_t>(next, 0));
      next += 4 + text.size();
      return text;
    };
    int32_t count = next != nullptr ? read_number<int32_t>(std::exchange(next, next + 4), 0) : 0;
    for (; count > 0; --count) {
      const bool found = read_text() == key;
      if (const std::string_view value = read_text(); found) {
        return value;
      }
    }
    return "";
  }

  // Equal for slices of one stream that have the same contents in the same memory.
  [[nodiscard]] std::vector<int64_t> identity() const {
    std::vector<int64_t> numbers{reinterpret_cast<intptr_t>(schema.get()), offset, length};
    // The last buffer of string views holds the others' sizes, and each export allocates its own.
    const int64_t count = length == 0 ? 0 : array->buffer_count - (*schema->format == 'v' ? 1 : 0);
    for (int64_t i = 0; i < count; ++i) {
      numbers.push_back(reinterpret_cast<intptr_t>(array->buffers[i]));
    }
    const auto add = [&](const ArrowSlice& part) {
      std::ranges::copy(part.identity(), std::back_inserter(numbers));
    };
    for (int64_t i = 0; i < schema->child_count; ++i) {
      add(whole_child(i));
    }
    if (const auto values = dictionary()) {
      add(*values);
    }
    return numbers;
  }

  [[nodiscard]] bool has_nulls() const {
    return length > 0 && array->null_count != 0 && array->buffer_count > 0 &&
           array->buffers[0] != nullptr;
  }

  // The first bytes of a buffer, without a copy. For an empty slice this returns zeros.
  [[nodiscard]] at::Tensor buffer(int64_t index, int64_t bytes) const {
    if (length == 0 || bytes == 0) {
      return at::zeros({bytes}, at::kByte);
    }
    return at::from_blob(
        const_cast<void*>(array->buffers[index]), {bytes}, [owner = array](void*) {}, at::kByte);
  }

  [[nodiscard]] bool is_null(int64_t i) const {
    const auto bit = static_cast<uint32_t>((offset + i) % 8);
    return has_nulls() &&
           (read_number<uint8_t>(array->buffers[0], (offset + i) / 8) & (1U << bit)) == 0;
  }

  // A view has 16 bytes: a length, and then the string itself or where to find it.
  [[nodiscard]] Keys string_views() const {
    constexpr int32_t kLongestInline = 12;
    std::vector<std::string_view> strings(length);
    for (int64_t i = 0; i < length; ++i) {
      const char* view = static_cast<const char*>(array->buffers[1]) + (16 * (offset + i));
      const int32_t size = is_null(i) ? 0 : read_number<int32_t>(view, 0);
      const char* bytes =
          size <= kLongestInline
              ? view + 4
              : static_cast<const char*>(array->buffers[2 + read_number<int32_t>(view, 8)]) +
                    read_number<int32_t>(view, 12);
      strings[i] = {bytes, static_cast<size_t>(size)};
    }
    return Keys(strings);
  }

  // Reads signed integers of `bytes` each, divided by 10^scale. Returns the tag and the bits of
  // each, as scan_objects() does.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> decimals(int64_t bytes, int64_t scale,
                                                            bool is_signed) const {
    constexpr int64_t kLargestScale = 38;
    __int128_t divisor = 1;
    for (int64_t i = 0; i < std::min(scale, kLargestScale); ++i) {
      divisor *= 10;
    }
    const at::Tensor tags = at::empty({length}, at::kByte);
    const at::Tensor bits = at::empty({length}, at::kLong);
    auto* tag = static_cast<Tag*>(tags.mutable_data_ptr());
    auto* word = bits.mutable_data_ptr<int64_t>();
    for (int64_t i = 0; i < length; ++i) {
      const auto at = [&]<class Number>(Number, int64_t byte) -> __int128_t {
        return read_number<Number>(array->buffers[1], ((offset + i) * bytes) + byte);
      };
      const __int128_t stored = bytes == 4   ? at(int32_t(), 0)
                                : bytes == 8 ? at(int64_t(), 0)
                                             : at(__int128_t(), 0);
      const __int128_t value = scale == 0 ? stored : stored / divisor;
      const bool is_whole = scale >= 0 && scale <= kLargestScale && value * divisor == stored &&
                            (bytes < 32 || at(__int128_t(), 16) == (stored < 0 ? -1 : 0)) &&
                            (is_signed || stored >= 0);
      word[i] = static_cast<int64_t>(value);
      tag[i] = is_null(i)                                             ? Tag::kNull
               : !is_whole || value < INT64_MIN || value > UINT64_MAX ? Tag::kOther
               : value > INT64_MAX                                    ? Tag::kUnsigned
                                                                      : Tag::kInt;
    }
    return {tags, bits};
  }
};

// One slice for each chunk, and at least one.
std::vector<ArrowSlice> arrow_chunks(const py::object& source) {
  if (py::hasattr(source, "__arrow_c_array__")) {
    const py::tuple capsules = source.attr("__arrow_c_array__")();
    return {ArrowSlice::whole(take_from<Schema>(capsules[0], "arrow_schema"),
                              take_from<Array>(capsules[1], "arrow_array"))};
  }
  const auto stream =
      take_from<ArrayStream>(source.attr("__arrow_c_stream__")(), "arrow_array_stream");
  const auto check = [&](int status) {
    if (status != 0) {
      const char* reason = stream->get_last_error(stream.get());
      throw std::runtime_error(c10::str("cannot read the Arrow stream: ", reason ? reason : "?"));
    }
  };
  const py::gil_scoped_release producer_may_block;
  const auto schema = released_when_unused<Schema>();
  check(stream->get_schema(stream.get(), schema.get()));
  for (std::vector<ArrowSlice> chunks;;) {
    const auto array = released_when_unused<Array>();
    check(stream->get_next(stream.get(), array.get()));
    if (array->release == nullptr) {
      return chunks.empty() ? std::vector{ArrowSlice::whole(schema, nullptr)} : chunks;
    }
    chunks.push_back(ArrowSlice::whole(schema, array));
  }
}

}  // namespace

void bind_arrow(py::module_& module) {
  py::class_<ArrowSlice>(module, "ArrowSlice")
      .def_readonly("offset", &ArrowSlice::offset)
      .def_readonly("length", &ArrowSlice::length)
      .def_property_readonly("format", [](const ArrowSlice& own) { return own.schema->format; })
      .def_property_readonly("child_count",
                             [](const ArrowSlice& own) { return own.schema->child_count; })
      .def("child", &ArrowSlice::child)
      .def("whole_child", &ArrowSlice::whole_child)
      .def("dictionary", &ArrowSlice::dictionary)
      .def("metadata", &ArrowSlice::metadata)
      .def("identity", &ArrowSlice::identity)
      .def("has_nulls", &ArrowSlice::has_nulls)
      .def("buffer", &ArrowSlice::buffer)
      .def("string_views", &ArrowSlice::string_views)
      .def("decimals", &ArrowSlice::decimals);
  module.def("arrow_chunks", &arrow_chunks);
}

}  // namespace pinion::python
