#include "ops/hash/saved.h"

#include <ATen/ops/arange.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "backend/torch/errors.h"
#include "ops/aten/rows.h"
#include "ops/files/archive.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/contents.h"
#include "ops/hash/map.h"
#include "ops/hash/table_file.h"

namespace pinion::saved {
namespace {

using pickle::Code;
using pickle::Node;
using pickle::Type;

constexpr std::string_view kLoadTable = "torch_pinion._saved.load_table";
constexpr std::string_view kLoadMap = "torch_pinion._saved.load_map";
constexpr std::string_view kLoadTensor = "torch_pinion._saved.load_tensor";

bool calls(const Node& node, std::string_view function) {
  return node.type == Type::kCall && node.items[0]->type == Type::kGlobal &&
         node.items[0]->text == function;
}

// The state dict that `node` passes to `function`, one of the three loaders above.
const Node& state_of(const Node& node, std::string_view function) {
  TORCH_CHECK_VALUE(calls(node, function),
                    "it holds something else than one HashMap or HashTensor; save the table alone");
  const auto& arguments = node.items[1]->items;
  TORCH_CHECK_VALUE(arguments.size() == 2 && arguments[0]->type == Type::kInt,
                    "it has no format version");
  TORCH_CHECK_VALUE(arguments[0]->number == kVersion, "it was saved in format version ",
                    arguments[0]->number, ", and this Pinion reads version ", kVersion,
                    "; upgrade Pinion");
  return *arguments[1];
}

const Node& field(const Node& state, std::string_view name, Type type, Type or_type) {
  const Node* node = state.find(name);
  TORCH_CHECK_VALUE(node != nullptr && (node->type == type || node->type == or_type), "its field '",
                    name, "' is missing or of the wrong type");
  return *node;
}

const Node& field(const Node& state, std::string_view name, Type type) {
  return field(state, name, type, type);
}

hash::TypedTable read_table(ArchiveReader& archive, const Node& owner) {
  const Node& state = state_of(field(owner, "table", Type::kCall), kLoadTable);
  const auto& parts = field(state, "parts", Type::kList).items;
  TORCH_CHECK_VALUE(parts.size() == 2 || parts.size() == 3, "it has ", parts.size(), " tensors");
  const at::ScalarType dtype = read_dtype(field(state, "dtype", Type::kGlobal));
  const at::Tensor bits = archive.tensor(*parts[1]);
  TORCH_CHECK_VALUE(bits.itemsize() == c10::elementSize(dtype),
                    "its keys do not have the size of their dtype");
  const Keys keys(bits.view(dtype),
                  parts.size() == 3 ? std::optional(archive.tensor(*parts[2])) : std::nullopt);
  hash::TypedTable typed{.table{archive.tensor(*parts[0]), keys},
                         .kind = field(state, "kind", Type::kString).text,
                         .fixed = field(state, "fixed", Type::kBool).number != 0};
  hash::validate(typed);
  return typed;
}

at::Tensor positions_as(at::ScalarType dtype, int64_t size) {
  const auto [values, exact] = hash::cast_exactly(at::arange(size), dtype);
  TORCH_CHECK_VALUE(!exact.defined() || exact.all().item<bool>(), "its dtype ", name_of(dtype),
                    " cannot hold the positions of its ", size, " keys");
  return values;
}

at::Tensor read_values(ArchiveReader& archive, const Node& state, const hash::Header& header) {
  const int64_t size = field(state, "size", Type::kInt).number;
  TORCH_CHECK_VALUE(std::cmp_equal(size, header.size) && header.size == header.rows,
                    "its keys and rows differ in number");
  const at::ScalarType dtype = read_dtype(field(state, "dtype", Type::kGlobal));
  const Node& stored = field(state, "values", Type::kCall, Type::kNone);
  const at::Tensor values =
      stored.type == Type::kNone ? positions_as(dtype, size) : archive.tensor(stored);
  TORCH_CHECK_VALUE(values.scalar_type() == dtype && values.dim() >= 1 && values.size(0) == size,
                    "its values do not fit its keys");
  return values.requires_grad_(field(state, "requires_grad", Type::kBool).number != 0);
}

Code versioned(std::string_view function, const Code& state) {
  return pickle::call(function, {pickle::integer(kVersion), state});
}

Code write_table(ArchiveWriter& archive, const hash::TypedTable& typed) {
  hash::check_kind(typed);
  const Keys& keys = typed.table.keys();
  std::vector parts{archive.tensor(typed.table.lines()), archive.tensor(as_bits(keys.items))};
  if (keys.text) {
    parts.push_back(archive.tensor(*keys.text));
  }
  return versioned(kLoadTable, pickle::dict({{"parts", pickle::list(parts)},
                                             {"kind", pickle::string(typed.kind)},
                                             {"dtype", write_dtype(typed.type().dtype)},
                                             {"fixed", pickle::boolean(typed.fixed)}}));
}

}  // namespace

void write(const std::filesystem::path& path, hash::Map& map,
           const std::optional<std::string>& kind, const at::Tensor& values) {
  using namespace pickle;
  auto [typed, reserved, process_mutex] = map.for_saving();
  typed.kind = kind.value_or(typed.kind);
  ArchiveWriter archive;
  const Code table = write_table(archive, typed);
  if (!values.defined()) {
    const Code state = dict({{"table", table}, {"reserved", integer(reserved)}});
    archive.write(path, versioned(kLoadMap, state));
    return;
  }
  const Code state = dict({{"table", table},
                           {"values", archive.tensor(values)},
                           {"size", integer(values.size(0))},
                           {"dtype", write_dtype(values.scalar_type())},
                           {"requires_grad", boolean(values.requires_grad())},
                           {"attributes", dict({})}});
  archive.write(path, versioned(kLoadTensor, state));
}

AnyTable Reader::read(const std::filesystem::path& path) {
  const int error = access(path.c_str(), R_OK) == 0 ? 0 : errno;
  TORCH_CHECK(error == 0, "cannot load ", path, ": ", std::generic_category().message(error));
  TORCH_CHECK_VALUE(std::filesystem::is_regular_file(path), "cannot load ", path, ": not a file");
  // A table that is loaded in inference mode may still grow outside it.
  const c10::InferenceMode normal_tensors(false);
  try {
    ArchiveReader archive(path);
    const bool has_values = calls(archive.root(), kLoadTensor);
    const Node& state = state_of(archive.root(), has_values ? kLoadTensor : kLoadMap);
    const hash::TypedTable typed = read_table(archive, state);
    const int64_t reserved = has_values ? 0 : field(state, "reserved", Type::kInt).number;
    TORCH_CHECK_VALUE(reserved >= 0 && reserved <= typed.table.capacity(),
                      "it reserves more than its capacity");
    HashMap map(hash::Map::create({typed, reserved}));
    if (!has_values) {
      return map;
    }
    return HashTensor(map, read_values(archive, state, typed.table.header()));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& fault) {
    TORCH_CHECK_VALUE(false, "cannot load ", path, " as a table: ", fault.what_without_backtrace());
  }
}

void Mapper::write(const std::filesystem::path& path, hash::Map& map,
                   const std::optional<std::string>& kind,
                   const std::optional<hash::Values>& values) {
  auto [typed, reserved, process_mutex] = map.for_saving();
  typed.kind = kind.value_or(typed.kind);
  hash::check_kind(typed);
  hash::write_file(path, {.typed = typed, .reserved = reserved, .values = values});
}

AnyTable Mapper::read(const std::filesystem::path& path, bool verify) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    throw FileError(SystemError("load", path, errno));
  }
  const auto closer = c10::make_scope_exit([&] { close(descriptor); });
  hash::TableFile file = hash::read_file(descriptor, c10::str(path), verify);
  HashMap map(file.map());
  if (!file.values) {
    return map;
  }
  if (!file.values->stored.defined()) {
    file.values->stored = positions_as(file.values->dtype, map.size());
  }
  return HashTensor(map, *file.values);
}

}  // namespace pinion::saved
