// pinion/serving.h, over the reader.
#include <pinion/serving.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "backend/embedding/elements.h"
#include "backend/files/errors.h"
#include "backend/serving/lookup.h"
#include "backend/serving/reader.h"

struct PinionReader {
  pinion::serving::Reader reader;
};

struct PinionSnapshot {
  std::shared_ptr<const pinion::serving::Version> version;
};

namespace pinion::serving {
namespace {

thread_local std::array<char, 4096> last_error{};

template <class Body>
PinionStatus guarded(const Body& body) noexcept {
  try {
    body();
    return PINION_OK;
  } catch (const std::exception& error) {
    last_error.at(std::string_view(error.what()).copy(last_error.data(), last_error.size() - 1)) =
        0;
    return dynamic_cast<const std::bad_alloc*>(&error) != nullptr     ? PINION_OUT_OF_MEMORY
           : dynamic_cast<const std::logic_error*>(&error) != nullptr ? PINION_INVALID_ARGUMENT
                                                                      : PINION_ERROR;
  }
}

template <class T>
T* required(T* pointer, const char* name, size_t count = 1) {
  require(pointer != nullptr || count == 0, "`", name, "` must not be NULL");
  return pointer;
}

template <class T>
std::span<const T> array_of(const void* items, const char* name, size_t count) {
  require(reinterpret_cast<uintptr_t>(required(items, name, count)) % alignof(T) == 0, "`", name,
          "` must be aligned to ", alignof(T), " bytes");
  return {static_cast<const T*>(items), count};
}

template <class T>
void set(T* output, T value) {
  output != nullptr ? void(*output = value) : void();
}

// The caller's ids as a query, with the memory that this needs.
class GivenIds {
 public:
  explicit GivenIds(const PinionIds& ids) : kind(required(ids.type, "type")), ids_(ids) {
    query.count = ids.count;
    if (kind == hash::kUuidKind) {
      ends_.resize(ids.count);
      std::ranges::generate(ends_,
                            [end = int64_t{0}]() mutable { return end += hash::kUuidBytes; });
      take_texts(ends_);
    } else if (hash::is_text_kind(kind)) {
      take_texts(array_of<int64_t>(ids.ends, "ends", ids.count));
    } else {
      query.type = hash::WordType::of(kind, kind);
      take_numbers();
      kind = query.type.unit != 0 ? kind : hash::kNumberKind;
    }
  }

  std::string_view kind;
  Query query;

 private:
  void take_texts(std::span<const int64_t> ends) {
    require(ends.empty() || (ends[0] >= 0 && std::ranges::is_sorted(ends)),
            "`ends` must be in order, from 0 on");
    const uint64_t bytes = ends.empty() ? 0 : ends.back();
    query.texts = {ends.data(), array_of<uint8_t>(ids_.items, "items", bytes).data(), bytes};
  }

  template <class T, class WordOf>
  bool take(std::string_view dtype, const WordOf& word_of) {
    if (kind == dtype) {
      words_.resize(ids_.count);
      std::ranges::transform(array_of<T>(ids_.items, "items", ids_.count), words_.begin(), word_of);
      query.words = words_.data();
    }
    return kind == dtype;
  }

  void take_numbers() {
    if (query.type.unit != 0 || kind == "int64" || kind == "uint64") {
      query.words = array_of<uint64_t>(ids_.items, "items", ids_.count).data();
      return;
    }
    const auto whole = [](int64_t number) { return static_cast<uint64_t>(number); };
    const auto real = [](auto number) { return hash::word_of(embedding::widen(number)); };
    require(take<int32_t>("int32", whole) || take<uint32_t>("uint32", whole) ||
                take<int16_t>("int16", whole) || take<uint16_t>("uint16", whole) ||
                take<int8_t>("int8", whole) || take<uint8_t>("uint8", whole) ||
                take<uint8_t>("bool", [](uint8_t byte) { return byte != 0; }) ||
                take<double>("float64", real) || take<float>("float32", real) ||
                take<embedding::Float16>("float16", real) ||
                take<embedding::BFloat16>("bfloat16", real) ||
                take<std::array<float, 2>>(
                    "complex64", [](auto parts) { return hash::word_of(parts[0], parts[1]); }),
            "the type of id '", kind,
            "' is unknown. The types are dtypes such as 'int64', 'str', 'bytes', 'uuid', and times "
            "such as 'datetime64[ns]'");
  }

  PinionIds ids_;
  std::vector<uint64_t> words_;
  std::vector<int64_t> ends_;
};

const Module& module_of(const PinionSnapshot* snapshot, const char* table) {
  return required(snapshot, "snapshot")->version->module(required(table, "table"));
}

Lookup found(const PinionSnapshot* snapshot, const char* table, const PinionIds* ids) {
  const Module& module = module_of(snapshot, table);
  Lookup lookup(*snapshot->version, module, required(ids, "ids")->count, kCallingThread);
  const GivenIds given(*ids);
  lookup.find(given.kind, given.query);
  return lookup;
}

std::span<std::byte> result_of(void* out, size_t bytes) {
  return {static_cast<std::byte*>(required(out, "out", bytes)), bytes};
}

}  // namespace
}  // namespace pinion::serving

using namespace pinion::serving;

const char* pinion_serving_last_error() {
  return last_error.data();
}

PinionStatus pinion_reader_open(const char* path, PinionReader** reader) {
  return guarded([&] {
    PinionReader*& result = *required(reader, "reader");
    result = new PinionReader{{required(path, "path"), pinion::kCallingThread}};
  });
}

void pinion_reader_free(PinionReader* reader) {
  delete reader;
}

PinionStatus pinion_reader_refresh(PinionReader* reader, int64_t* version, int64_t* newest) {
  return guarded([&] {
    const Reader::Progress progress = required(reader, "reader")->reader.refresh();
    set(version, progress.version);
    set(newest, progress.newest);
  });
}

PinionStatus pinion_reader_snapshot(const PinionReader* reader, PinionSnapshot** snapshot) {
  return guarded([&] {
    PinionSnapshot*& result = *required(snapshot, "snapshot");
    result = new PinionSnapshot{required(reader, "reader")->reader.snapshot()};
  });
}

void pinion_snapshot_free(PinionSnapshot* snapshot) {
  delete snapshot;
}

int64_t pinion_snapshot_version(const PinionSnapshot* snapshot) {
  return snapshot != nullptr ? snapshot->version->number() : 0;
}

const char* pinion_snapshot_name(const PinionSnapshot* snapshot, size_t index) {
  const bool exists = snapshot != nullptr && index < snapshot->version->names().size();
  return exists ? snapshot->version->names()[index].c_str() : nullptr;
}

PinionStatus pinion_snapshot_describe(const PinionSnapshot* snapshot, const char* table,
                                      size_t* count, const char** key_type, const char** value_type,
                                      size_t* width, size_t* row_bytes) {
  return guarded([&] {
    const Module& module = module_of(snapshot, table);
    const Table& own = snapshot->version->table_of(module);
    const Description about = describe(own);
    const auto& base = (about.typed != nullptr ? *about.typed : own.shards[0]).base();
    set(count, about.size);
    set(key_type, (base.kind == pinion::hash::kNumberKind ? base.key_dtype : base.kind).c_str());
    set(value_type, about.rows != nullptr ? about.rows->dtype.c_str() : nullptr);
    set(width, about.rows != nullptr ? about.width : 0);
    set(row_bytes, about.row_bytes);
  });
}

PinionStatus pinion_snapshot_find(const PinionSnapshot* snapshot, const char* table,
                                  const PinionIds* ids, int64_t* rows) {
  return guarded([&] {
    const Lookup lookup = found(snapshot, table, ids);
    lookup.write_numbers(required(rows, "rows", ids->count));
  });
}

PinionStatus pinion_snapshot_lookup(const PinionSnapshot* snapshot, const char* table,
                                    const PinionIds* ids, void* out, size_t out_bytes) {
  return guarded([&] { found(snapshot, table, ids).write_rows(result_of(out, out_bytes)); });
}

PinionStatus pinion_snapshot_pool(const PinionSnapshot* snapshot, const char* table,
                                  const PinionIds* ids, const PinionBags* bags, void* out,
                                  size_t out_bytes) {
  return guarded([&] {
    const auto [offsets, count, weights, given] = *required(bags, "bags");
    const std::string_view mode =
        given != nullptr ? given : module_of(snapshot, table).mode.c_str();
    pinion::require(mode == "sum" || mode == "mean",
                    "`mode` must be 'sum' or 'mean', or NULL for a published bag");
    pinion::require(count <= pinion::hash::kMaxKeys, "a call may have at most ",
                    pinion::hash::kMaxKeys, " bags");
    found(snapshot, table, ids)
        .write_bags({array_of<int64_t>(offsets, "offsets", count + 1),
                     array_of<float>(weights, "weights", 0).data(), mode == "mean"},
                    result_of(out, out_bytes));
  });
}
