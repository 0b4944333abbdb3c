#include "ops/embedding/saved.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <sstream>
#include <string_view>

#include "backend/hash/text.h"
#include "ops/aten/rows.h"
#include "ops/embedding/vectors.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/texts.h"

namespace pinion::embedding {
namespace {

constexpr std::string_view kFormat = "pinion.ids";
constexpr int kVersion = 2;
constexpr const char* kAdvice =
    ". Convert or average only 'weight', and only between checkpoints with the same ids";

at::Tensor bytes_of(std::string_view text) {
  return at::tensor(at::ArrayRef(reinterpret_cast<const uint8_t*>(text.data()), text.size()));
}

std::string_view text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

uint64_t hash_of(std::string_view bytes) {
  return hash::hash_text({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()}, kVersion);
}

at::Tensor bits_of(uint64_t digest) {
  return at::scalar_tensor(static_cast<int64_t>(digest), at::kLong)
      .bitwise_right_shift(at::arange(64))
      .bitwise_and(1);
}

// A contiguous vector or scalar on the CPU.
at::Tensor entry(const Entries& entries, const std::string& name,
                 std::optional<at::ScalarType> dtype, int64_t dimensions = 1) {
  TORCH_CHECK_VALUE(entries.contains(name), "the entry '", name, "' is missing");
  const at::Tensor& tensor = entries.at(name);
  TORCH_CHECK_VALUE(
      tensor.dim() == dimensions && tensor.layout() == at::kStrided && !tensor.is_meta(), "'", name,
      "' must be a ", dimensions == 0 ? "scalar" : "vector", " with data, not a tensor of shape ",
      tensor.sizes(), " on ", tensor.device());
  TORCH_CHECK_VALUE(!dtype || tensor.scalar_type() == *dtype, "'", name, "' must be ", *dtype,
                    ", not ", tensor.scalar_type(), kAdvice);
  return tensor.detach().cpu().contiguous();
}

// Some tools drop empty tensors.
at::Tensor entry_or_empty(const Entries& entries, const std::string& name, at::ScalarType dtype) {
  return entries.contains(name) ? entry(entries, name, dtype) : at::empty({0}, dtype);
}

Keys keys_in(const Entries& entries, const at::Tensor& items, const std::string& text_name,
             const std::string& kind) {
  const at::Tensor text = entry_or_empty(entries, text_name, at::kByte);
  const bool has_text = hash::is_text_kind(kind);
  const int64_t used = has_text && items.numel() > 0 ? span_of(items).back() : 0;
  TORCH_CHECK_VALUE(used == text.numel(), "each key's length accounts for ", used,
                    " bytes in all, but '", text_name, "' has ", text.numel());
  Keys keys = has_text ? hash::checked_texts({items, text}) : Keys(items);
  hash::check_kind(keys, kind);
  return keys;
}

at::Tensor counts_in(const Entries& entries, const std::string& name, int64_t size, int64_t least,
                     int64_t most) {
  at::Tensor counts = entry_or_empty(entries, name, at::kLong);
  TORCH_CHECK_VALUE(counts.numel() == size && counts.clamp(least, most).equal(counts), "'", name,
                    "' must have ", size, " numbers from ", least, " to ", most);
  return counts;
}

// Format 1 has no clock, and its ages are the numbers of calls.
at::Tensor scores_in(const Entries& entries, int64_t rows) {
  const int64_t size = entry_or_empty(entries, "ages", at::kLong).numel() > 0 ? rows : 0;
  return entries.contains("clock")
             ? counts_in(entries, "ages", size, 0, kHighestScore)
             : counts_in(entries, "ages", size, 0, (kOneUse / kTicksPerCall) - 1)
                   .mul(kTicksPerCall);
}

// Of the shards' checkpoint, it has each rank's.
Clock clock_in(const Entries& entries) {
  const int64_t size = entry_or_empty(entries, "clock", at::kLong).numel() / 2 * 2;
  const at::Tensor numbers = counts_in(entries, "clock", size, 0, kOneUse - 1);
  Clock clock;
  for (int64_t i = 0; i < size; i += 2) {
    clock.tick = std::max(clock.tick, span_of(numbers)[i]);
    clock.ids_since_halving =
        std::min(clock.ids_since_halving + span_of(numbers)[i + 1], kOneUse - 1);
  }
  const at::Tensor carries =
      counts_in(entries, "carries", entry_or_empty(entries, "carries", at::kLong).numel(), 1,
                clock.tick / kTicksPerCall);
  const std::set distinct(span_of(carries).begin(), span_of(carries).end());
  clock.carries.assign(distinct.begin(), distinct.end());
  return clock;
}

Initializer initializer_in(const Entries& entries) {
  const at::Tensor bits = entry(entries, "initializer", at::kLong);
  TORCH_CHECK_VALUE(bits.numel() == 5, "'initializer' must have 5 numbers");
  const auto* numbers = static_cast<const double*>(bits.const_data_ptr());
  return checked({numbers[0] != 0, numbers[1], numbers[2], numbers[3], numbers[4]});
}

}  // namespace

Initializer checked(const Initializer& initializer) {
  const auto [uniform, scale, shift, low, high] = initializer;
  TORCH_CHECK_VALUE(
      std::isfinite(scale) && std::isfinite(shift) && low < high && low < 1e6 && high > -1e6,
      "an embedding's initializer needs finite parameters, and bounds in order");
  return initializer;
}

Entries fields_of(const Keys& keys, const std::string& kind) {
  return {{"keys", keys.items},
          {"key_text", keys.text.value_or(at::empty({0}, at::kByte))},
          {"key_kind", bytes_of(kind)}};
}

Entries fields_of(const Saved& saved) {
  const IdRecords& ids = saved.ids;
  const auto [uniform, scale, shift, low, high] = saved.initializer.value_or(Initializer());
  Entries entries = fields_of(ids.keys, ids.kind);
  entries.insert(
      {{"seed", at::scalar_tensor(saved.seed.value_or(0), at::kLong)},
       // As integers, which a conversion of the weight leaves alone.
       {"initializer",
        at::tensor({uniform ? 1.0 : 0.0, scale, shift, low, high}, at::kDouble).view(at::kLong)},
       {"ages", ids.scores},
       {"clock", tensor_of(std::array{ids.clock.tick, ids.clock.ids_since_halving})},
       {"carries", tensor_of(ids.clock.carries)},
       {"waiting_keys", ids.candidates.items},
       {"waiting_text", ids.candidates.text.value_or(at::empty({0}, at::kByte))},
       {"waiting_counts", ids.candidate_counts}});
  return entries;
}

Entries packed(const Saved& saved, uint64_t digest) {
  std::string header = c10::str(kFormat, " ", kVersion);
  std::vector<at::Tensor> parts(1);
  for (const auto& [name, field] : fields_of(saved)) {
    header += c10::str(" ", name, " ", name_of(field.scalar_type()), " ",
                       field.dim() == 0 ? -1 : field.numel());
    parts.push_back(field.numel() > 0 ? field.view(-1).view(at::kByte) : at::empty({0}, at::kByte));
  }
  parts.front() = bytes_of(header + "\n");
  parts.push_back(at::empty({sizeof(uint64_t)}, at::kByte));
  const at::Tensor bytes = at::cat(parts);
  const size_t size = bytes.numel() - sizeof(uint64_t);
  const uint64_t hash = hash_of(text_of(bytes).substr(0, size));
  std::memcpy(bytes.mutable_data_ptr<uint8_t>() + size, &hash, sizeof(hash));
  return {{"ids", bytes}, {"ids_checksum", bits_of(digest).to(at::kFloat)}};
}

Entries unpacked(const at::Tensor& ids) {
  const at::Tensor bytes = entry({{"ids", ids}}, "ids", at::kByte);
  std::string_view rest = text_of(bytes);
  const size_t size = rest.size() - std::min(rest.size(), sizeof(uint64_t));
  const uint64_t hash = hash_of(rest.substr(0, size));
  std::istringstream header(std::string(rest.substr(0, std::min<size_t>(rest.find('\n'), 4096))));
  std::string format;
  int version = 0;
  header >> format >> version;
  TORCH_CHECK_VALUE(format != kFormat || version <= kVersion, "'ids' has format ", version,
                    ", which needs a later release of Pinion");
  TORCH_CHECK_VALUE(format == kFormat && rest.ends_with(std::string_view(
                                             reinterpret_cast<const char*>(&hash), sizeof(hash))),
                    "'ids' is damaged", kAdvice);
  rest = rest.substr(0, size).substr(std::min(size, header.view().size() + 1));
  Entries fields;
  int64_t count = 0;
  for (std::string name, dtype_name; header >> name >> dtype_name >> count;) {
    const std::optional<at::ScalarType> dtype = dtype_named(dtype_name);
    TORCH_CHECK_VALUE(
        dtype && count >= -1 &&
            std::cmp_less_equal(std::abs(count), rest.size() / c10::elementSize(*dtype)),
        "'ids' is damaged at its field '", name, "'");
    const at::Tensor& field = fields[name] =
        count < 0 ? at::empty({}, *dtype) : at::empty({count}, *dtype);
    rest.remove_prefix(rest.copy(static_cast<char*>(field.mutable_data_ptr()), field.nbytes()));
  }
  return fields;
}

Saved read_saved(const Entries& entries) {
  if (entries.contains("ids")) {
    Entries fields = unpacked(entries.at("ids"));
    fields.erase("ids");
    return read_saved(fields);
  }
  const std::string kind(text_of(entry(entries, "key_kind", at::kByte)));
  TORCH_CHECK_VALUE(hash::is_kind(kind), "'key_kind' is an unknown kind of key");
  const at::Tensor items =
      entry(entries, "keys", kind == hash::kNumberKind ? std::nullopt : std::optional(at::kLong));
  const Keys keys = keys_in(entries, items, "key_text", kind);
  const Keys waiting = keys_in(
      entries, entry_or_empty(entries, "waiting_keys", items.scalar_type()), "waiting_text", kind);
  return {.ids = {kind, keys, scores_in(entries, keys.count()), waiting,
                  counts_in(entries, "waiting_counts", waiting.count(), 1, kMaxRows),
                  clock_in(entries)},
          .seed = entries.contains("seed")
                      ? std::optional(entry(entries, "seed", at::kLong, 0).item<int64_t>())
                      : std::nullopt,
          .initializer = entries.contains("initializer") ? std::optional(initializer_in(entries))
                                                         : std::nullopt};
}

// The checksum is floating, so that whatever blends the rows also blends it. A blend with any other
// checksum, however slight, spoils a zero. One with itself, or a conversion, keeps the zeros exact.
void check_digest(const Entries& entries, uint64_t digest) {
  TORCH_CHECK_VALUE(!entries.contains("ids") || entry(entries, "ids_checksum", std::nullopt)
                                                    .to(at::kDouble)
                                                    .ne(0)
                                                    .equal(bits_of(digest).to(at::kBool)),
                    "'ids_checksum' does not match 'ids', so the rows may be those of other ids",
                    kAdvice, "; follow() gives a module another one's ids");
}

}  // namespace pinion::embedding
