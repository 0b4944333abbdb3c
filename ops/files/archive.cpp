#include "ops/files/archive.h"

#include <caffe2/serialize/crc_alt.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <bit>

#include "backend/files/new_file.h"
#include "backend/torch/errors.h"
#include "ops/files/dtype_names.h"
#include "ops/memory/file_mapping.h"
#include "ops/memory/huge_pages.h"

namespace pinion {
namespace {

using caffe2::serialize::PyTorchStreamReader;
using pickle::Node;
using pickle::Type;

// v2 takes the dtype from the storage's class, and v3 takes it as an argument.
constexpr std::string_view kRebuildTyped = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildUntyped = "torch._utils._rebuild_tensor_v3";
constexpr std::string_view kTorch = "torch.";
constexpr std::string_view kByteOrder = "little";
static_assert(std::endian::native == std::endian::little);

void require_tensor(bool condition) {
  TORCH_CHECK_VALUE(condition, "it has something else where a dense tensor should be");
}

const Node& item(const Node& node, size_t index, Type type) {
  require_tensor(index < node.items.size() && node.items[index]->type == type);
  return *node.items[index];
}

std::vector<int64_t> read_sizes(const Node& tuple) {
  std::vector<int64_t> sizes(tuple.items.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = item(tuple, i, Type::kInt).number;
    require_tensor(sizes[i] >= 0);
  }
  return sizes;
}

pickle::Code write_sizes(at::IntArrayRef sizes) {
  std::vector<pickle::Code> items(sizes.size());
  std::ranges::transform(sizes, items.begin(), pickle::integer);
  return pickle::tuple(items);
}

at::ScalarType dtype_of_storage_class(const std::string& name) {
#define PINION_MATCH(_, dtype)             \
  if (name == "torch." #dtype "Storage") { \
    return at::ScalarType::dtype;          \
  }
  AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(PINION_MATCH)
#undef PINION_MATCH
  TORCH_CHECK_VALUE(false, "it has a storage of the unknown class ", name);
}

// The CRC-32 of a record, from its zip header or from the descriptor after its data. It is 0 if the
// file was saved without checksums.
uint32_t stored_checksum(std::istream& file, PyTorchStreamReader& zip, const std::string& name) {
  const auto word_at = [&](size_t offset) {
    uint32_t word = 0;
    file.seekg(static_cast<std::streamoff>(offset)).read(reinterpret_cast<char*>(&word), 4);
    TORCH_CHECK_VALUE(file.good(), "it is cut short");
    return word;
  };
  constexpr uint32_t kHasDescriptor = 8;
  const size_t header = zip.getRecordHeaderOffset(name);
  const uint32_t flags_and_method = word_at(header + 6);
  // Only the length of an uncompressed record is known here, and PyTorch writes no other.
  if ((flags_and_method & kHasDescriptor) == 0 || flags_and_method >> 16U != 0) {
    return word_at(header + 14);
  }
  return word_at(zip.getRecordOffset(name) + zip.getRecordSize(name) + 4);
}

std::string_view as_text(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

}  // namespace

ArchiveReader::ArchiveReader(const std::filesystem::path& path)
    : file_(path, std::ios::binary),
      zip_(std::make_unique<PyTorchStreamReader>(&file_)),
      document_(as_text(record("data.pkl"))) {
  TORCH_CHECK_VALUE(!zip_->hasRecord("byteorder") || as_text(record("byteorder")) == kByteOrder,
                    "it is not little-endian");
}

ArchiveReader::~ArchiveReader() = default;

// LibTorch's reader does not compare checksums.
at::Tensor ArchiveReader::record(const std::string& name) {
  TORCH_CHECK_VALUE(zip_->hasRecord(name), "it lacks the record ", name);
  const size_t size = zip_->getRecordSize(name);
  at::Tensor bytes = empty_on_huge_pages({static_cast<int64_t>(size)}, at::kByte);
  if (size > 0) {
    zip_->getRecord(name, bytes.mutable_data_ptr(), size);
    const uint32_t checksum = stored_checksum(file_, *zip_, name);
    TORCH_CHECK_VALUE(checksum == 0 || checksum == crc32_fast(bytes.const_data_ptr(), size),
                      "the record ", name, " is damaged: its checksum does not match");
  }
  return bytes;
}

at::Tensor ArchiveReader::storage(const std::string& key) {
  at::Tensor& bytes = storages_[key];
  if (!bytes.defined()) {
    bytes = record("data/" + key);
  }
  return bytes;
}

at::Tensor ArchiveReader::tensor(const Node& node) {
  require_tensor(node.type == Type::kCall);
  const std::string& function = item(node, 0, Type::kGlobal).text;
  const bool typed = function == kRebuildTyped;
  require_tensor(typed || function == kRebuildUntyped);
  const Node& arguments = item(node, 1, Type::kTuple);
  const Node& id = item(item(arguments, 0, Type::kPersistent), 0, Type::kTuple);
  const at::ScalarType dtype = typed ? dtype_of_storage_class(item(id, 1, Type::kGlobal).text)
                                     : read_dtype(item(arguments, 6, Type::kGlobal));
  const at::Tensor bytes = storage(item(id, 2, Type::kString).text);
  require_tensor(bytes.numel() % static_cast<int64_t>(c10::elementSize(dtype)) == 0);
  // This checks that the view lies within the storage.
  at::Tensor view = bytes.view(dtype).as_strided(read_sizes(item(arguments, 2, Type::kTuple)),
                                                 read_sizes(item(arguments, 3, Type::kTuple)),
                                                 item(arguments, 1, Type::kInt).number);
  const auto has_bit = [&](std::string_view name) {
    const Node* flag = arguments.items.back()->find(name);
    return flag != nullptr && flag->number != 0;
  };
  view = has_bit("conj") ? view.conj().resolve_conj() : view;
  return (has_bit("neg") ? view.neg() : view).detach();
}

pickle::Code ArchiveWriter::tensor(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_quantized(),
                    "only dense values can be saved");
  const at::Tensor& plain =
      tensors_.emplace_back(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous());
  using namespace pickle;
  const Code id = tuple({string("storage"), global("torch.storage.UntypedStorage"),
                         string(std::to_string(tensors_.size() - 1)), string("cpu"),
                         integer(static_cast<int64_t>(plain.nbytes()))});
  return call(kRebuildUntyped,
              {persistent(id), integer(0), write_sizes(plain.sizes()), write_sizes(plain.strides()),
               /*requires_grad=*/boolean(false), /*hooks=*/call("collections.OrderedDict", {}),
               write_dtype(plain.scalar_type())});
}

void ArchiveWriter::write(const std::filesystem::path& path, const pickle::Code& root) const {
  NewFile file = with_torch_errors([&] { return NewFile(path); });
  // Write errors wait for commit(): after an exception, the writer's destructor would throw again.
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, size_t bytes) {
    file.write(data, bytes);
    return bytes;
  });
  const std::string document = pickle::document(root);
  zip.writeRecord("data.pkl", document.data(), document.size());
  zip.writeRecord("byteorder", kByteOrder.data(), kByteOrder.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    zip.writeRecord("data/" + std::to_string(i), tensors_[i].const_data_ptr(),
                    tensors_[i].nbytes());
  }
  zip.writeEndOfFile();
  check_mapped(tensors_);
  with_torch_errors([&] { file.commit(); });
}

at::ScalarType read_dtype(const Node& node) {
  const auto dtype =
      node.text.starts_with(kTorch) ? dtype_named(node.text.substr(kTorch.size())) : std::nullopt;
  TORCH_CHECK_VALUE(dtype, "it has the unknown dtype ", node.text);
  return *dtype;
}

pickle::Code write_dtype(at::ScalarType dtype) {
  return pickle::global(std::string(kTorch) + name_of(dtype));
}

}  // namespace pinion
