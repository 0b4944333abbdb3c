// Classifies Python objects by type and reads their values, in one pass without Python code.
#include <pybind11/pybind11.h>

#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <datetime.h>
#include <string>
#include <string_view>

#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

struct Value {
  Tag tag;
  uint64_t bits = 0;
};

py::object owned(PyObject* result) {
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

Value read_integer(PyObject* object) {
  int overflow = 0;
  const auto number = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow == 0) {
    return {.tag = Tag::kInt, .bits = static_cast<uint64_t>(number)};
  }
  const auto bits = PyLong_AsUnsignedLongLong(object);
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    return {.tag = Tag::kOther};
  }
  return {.tag = Tag::kUnsigned, .bits = bits};
}

// Reads a whole Decimal as an integer. The exponent check avoids building one like 1e999999999.
Value read_decimal(py::handle decimal) {
  constexpr int kLargestExponent = 19;
  if (decimal.attr("adjusted")() <= py::int_(kLargestExponent)) {
    const auto whole = py::reinterpret_steal<py::object>(PyNumber_Long(decimal.ptr()));
    if (whole && decimal.equal(whole)) {
      return read_integer(whole.ptr());
    }
    PyErr_Clear();  // NaN and infinity have no integer
  }
  return {.tag = Tag::kOther};
}

std::chrono::microseconds length_of(PyObject* delta) {
  using namespace std::chrono;
  return days(PyDateTime_DELTA_GET_DAYS(delta)) + seconds(PyDateTime_DELTA_GET_SECONDS(delta)) +
         microseconds(PyDateTime_DELTA_GET_MICROSECONDS(delta));
}

Value read_duration(PyObject* object) {
  constexpr int kMostDays = 106'751'990;
  if (std::abs(PyDateTime_DELTA_GET_DAYS(object)) > kMostDays) {
    throw py::value_error("a duration key must fit 64 bits of microseconds");
  }
  return {.tag = Tag::kDuration, .bits = static_cast<uint64_t>(length_of(object).count())};
}

// Microseconds since 1970 in UTC. A time without a zone is treated as UTC.
Value read_time(PyObject* object) {
  using namespace std::chrono;
  microseconds time = sys_days(year(PyDateTime_GET_YEAR(object)) / PyDateTime_GET_MONTH(object) /
                               PyDateTime_GET_DAY(object))
                          .time_since_epoch();
  if (PyDateTime_Check(object)) {
    time += hours(PyDateTime_DATE_GET_HOUR(object)) + minutes(PyDateTime_DATE_GET_MINUTE(object)) +
            seconds(PyDateTime_DATE_GET_SECOND(object)) +
            microseconds(PyDateTime_DATE_GET_MICROSECOND(object));
    if (PyDateTime_DATE_GET_TZINFO(object) != Py_None) {
      if (const py::object offset = py::handle(object).attr("utcoffset")(); !offset.is_none()) {
        time -= length_of(offset.ptr());
      }
    }
  }
  return {.tag = Tag::kTimestamp, .bits = static_cast<uint64_t>(time.count())};
}

void append_bytes(PyObject* bytes, std::string& text) {
  text.append(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
}

// PyUnicode_AsUTF8AndSize() would leave a copy in the caller's string, and refuses lone surrogates.
void append_str(PyObject* object, std::string& text) {
  if (PyUnicode_IS_ASCII(object)) {
    text.append(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
  } else {
    append_bytes(owned(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass")).ptr(), text);
  }
}

void append_uuid(py::handle uuid, std::string& text) {
  const py::object number = uuid.attr("int");
  for (const py::object& half : {number >> py::int_(64), number}) {
    const uint64_t big_endian = __builtin_bswap64(PyLong_AsUnsignedLongLongMask(half.ptr()));
    text.append(reinterpret_cast<const char*>(&big_endian), sizeof(big_endian));
  }
}

// pandas' nulls and NumPy's masked element are known by name, as pandas is optional.
bool is_null(PyObject* object) {
  const std::string_view name = Py_TYPE(object)->tp_name;
  return object == Py_None || name.ends_with("NAType") || name.ends_with("NaTType") ||
         name == "MaskedConstant";
}

Value read(PyObject* object, py::handle uuid_type, py::handle decimal_type, std::string& text) {
  if (PyLong_Check(object)) {
    return read_integer(object);
  }
  if (PyUnicode_Check(object)) {
    append_str(object, text);
    return {.tag = Tag::kStr};
  }
  if (PyBytes_Check(object)) {
    append_bytes(object, text);
    return {.tag = Tag::kBytes};
  }
  // Exact checks, as subclasses (NumPy's or pandas') have their own dtype or more precision.
  if (PyFloat_CheckExact(object)) {
    return {.tag = Tag::kFloat, .bits = std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object))};
  }
  if (PyDateTime_CheckExact(object) || PyDate_CheckExact(object)) {
    return read_time(object);
  }
  if (PyDelta_CheckExact(object)) {
    return read_duration(object);
  }
  if (py::type::handle_of(object).is(decimal_type)) {
    return read_decimal(object);
  }
  if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(uuid_type.ptr())) != 0) {
    append_uuid(object, text);
    return {.tag = Tag::kUuid};
  }
  return {.tag = is_null(object) ? Tag::kNull : Tag::kOther};
}

py::bytearray blank(size_t bytes) {
  return owned(PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bytes)));
}

// Returns a bit mask of the tags that occur; three arrays with each object's tag, 64-bit value and
// end offset in the text; and the concatenated text.
std::tuple<uint32_t, py::bytearray, py::bytearray, py::bytearray, py::bytearray> scan_objects(
    const py::tuple& objects, const py::type& uuid_type, const py::type& decimal_type) {
  const size_t count = objects.size();
  const py::bytearray tags = blank(count);
  const py::bytearray bits = blank(count * sizeof(uint64_t));
  const py::bytearray ends = blank(count * sizeof(uint64_t));
  uint32_t seen = 0;
  std::string text;
  for (size_t i = 0; i < count; ++i) {
    const Value value = read(PyTuple_GET_ITEM(objects.ptr(), i), uuid_type, decimal_type, text);
    const uint64_t end = text.size();
    seen |= 1U << static_cast<uint32_t>(value.tag);
    PyByteArray_AS_STRING(tags.ptr())[i] = static_cast<char>(value.tag);
    std::memcpy(PyByteArray_AS_STRING(bits.ptr()) + (i * sizeof(end)), &value.bits, sizeof(end));
    std::memcpy(PyByteArray_AS_STRING(ends.ptr()) + (i * sizeof(end)), &end, sizeof(end));
  }
  return {seen, tags, bits, ends, py::bytearray(text)};
}

}  // namespace

void bind_objects(py::module_& module) {
  PyDateTime_IMPORT;
  if (PyDateTimeAPI == nullptr) {
    throw py::error_already_set();
  }
  module.def("scan_objects", &scan_objects);
}

}  // namespace pinion::python
