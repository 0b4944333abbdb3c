#include "ops/hash/saved.h"

#include <ATen/ops/arange.h>
#include <c10/core/InferenceMode.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "ops/aten/rows.h"
#include "ops/files/archive.h"
#include "ops/hash/contents.h"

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

// The dict that `node` gives to one of the three functions.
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

Map read_table(ArchiveReader& archive, const Node& owner) {
  const Node& state = state_of(field(owner, "table", Type::kCall), kLoadTable);
  Map map{.parts = {},
          .kind = field(state, "kind", Type::kString).text,
          .fixed = field(state, "fixed", Type::kBool).number != 0};
  const auto& parts = field(state, "parts", Type::kList).items;
  TORCH_CHECK_VALUE(parts.size() == 2 || parts.size() == 3, "it has ", parts.size(), " tensors");
  for (const Node* part : parts) {
    map.parts.push_back(archive.tensor(*part));
  }
  const at::ScalarType dtype = read_dtype(field(state, "dtype", Type::kGlobal));
  TORCH_CHECK_VALUE(map.parts[1].itemsize() == c10::elementSize(dtype),
                    "its keys do not have the size of their dtype");
  map.parts[1] = map.parts[1].view(dtype);
  hash::validate(hash::Table(map.parts), map.kind);
  return map;
}

Contents read_map(ArchiveReader& archive) {
  const Node& state = state_of(archive.root(), kLoadMap);
  Map map = read_table(archive, state);
  map.reserved = field(state, "reserved", Type::kInt).number;
  TORCH_CHECK_VALUE(map.reserved >= 0 && map.reserved <= map.parts[1].numel(),
                    "it reserves more than it has room for");
  return {.map = std::move(map)};
}

Contents read_tensor(ArchiveReader& archive) {
  const Node& state = state_of(archive.root(), kLoadTensor);
  Map map = read_table(archive, state);
  const int64_t size = field(state, "size", Type::kInt).number;
  const hash::Header header = hash::Table(map.parts).header();
  TORCH_CHECK_VALUE(std::cmp_equal(size, header.size) && header.size == header.rows,
                    "its keys and rows differ in number");
  const at::ScalarType dtype = read_dtype(field(state, "dtype", Type::kGlobal));
  const Node& stored = field(state, "values", Type::kCall, Type::kNone);
  at::Tensor values =
      stored.type == Type::kNone ? at::arange(size).to(dtype) : archive.tensor(stored);
  TORCH_CHECK_VALUE(values.scalar_type() == dtype && values.dim() >= 1 && values.size(0) == size,
                    "its values do not fit its keys");
  values.requires_grad_(field(state, "requires_grad", Type::kBool).number != 0);
  return {.map = std::move(map), .values = std::move(values)};
}

template <class Read>
auto with_archive(const std::filesystem::path& path, const Read& read) {
  const int error = access(path.c_str(), R_OK) == 0 ? 0 : errno;
  TORCH_CHECK(error == 0, "cannot load ", path, ": ", std::generic_category().message(error));
  TORCH_CHECK_VALUE(std::filesystem::is_regular_file(path), "cannot load ", path, ": not a file");
  // A table that is loaded in inference mode may still grow outside it.
  const c10::InferenceMode normal_tensors(false);
  try {
    ArchiveReader archive(path);
    return read(archive);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& fault) {
    TORCH_CHECK_VALUE(false, "cannot load ", path, " as a table: ", fault.what_without_backtrace());
  }
}

Code versioned(std::string_view function, const Code& state) {
  return pickle::call(function, {pickle::integer(kVersion), state});
}

Code write_table(ArchiveWriter& archive, const Map& map) {
  hash::check_kind(hash::Table(map.parts), map.kind);
  std::vector parts{archive.tensor(map.parts[0]), archive.tensor(as_bits(map.parts[1]))};
  if (map.parts.size() == 3) {
    parts.push_back(archive.tensor(map.parts[2]));
  }
  return versioned(kLoadTable, pickle::dict({{"parts", pickle::list(parts)},
                                             {"kind", pickle::string(map.kind)},
                                             {"dtype", write_dtype(map.parts[1].scalar_type())},
                                             {"fixed", pickle::boolean(map.fixed)}}));
}

}  // namespace

void write(const std::filesystem::path& path, const Contents& contents) {
  using namespace pickle;
  ArchiveWriter archive;
  const Code table = write_table(archive, contents.map);
  const at::Tensor& values = contents.values;
  if (!values.defined()) {
    const Code state = dict({{"table", table}, {"reserved", integer(contents.map.reserved)}});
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

Contents read(const std::filesystem::path& path) {
  return with_archive(path, [](ArchiveReader& archive) {
    return calls(archive.root(), kLoadTensor) ? read_tensor(archive) : read_map(archive);
  });
}

bool has_values(const std::filesystem::path& path) {
  return with_archive(
      path, [](const ArchiveReader& archive) { return calls(archive.root(), kLoadTensor); });
}

}  // namespace pinion::saved
