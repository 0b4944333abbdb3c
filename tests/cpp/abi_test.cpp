// Version 1.1 of the driver interface, as compiled drivers have it. Add to this; never change it.
#include <gtest/gtest.h>
#include <pinion/cuda_extension.h>
#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>
#include <pinion/operator_extension.h>
#include <pinion/sim_extension.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <vector>

namespace {

using Status = int32_t;
using Stream = PinionStream*;
using Event = PinionEvent*;

// The macros name the struct `S`.
#define FIELD(offset, name, ...)        \
  EXPECT_EQ(offsetof(S, name), offset); \
  EXPECT_TRUE((std::is_same_v<decltype(S::name), __VA_ARGS__>)) << #name
// A function that takes a device and returns a status.
#define CALL(offset, name, ...) FIELD(offset, name, Status (*)(int32_t, __VA_ARGS__))

std::vector<int> numbers(std::initializer_list<int> constants) {
  return constants;
}

TEST(Abi, TheDriverTableKeepsItsLayout) {
  using S = PinionDriver;
  EXPECT_EQ(PINION_ABI_MAJOR, 1);
  FIELD(0, struct_size, size_t);
  FIELD(8, abi_major, uint32_t);
  FIELD(12, abi_minor, uint32_t);
  FIELD(16, name, const char*);
  FIELD(24, open, Status (*)(const PinionConfig*, int32_t*));
  CALL(32, describe_device, PinionDeviceInfo*);
  CALL(40, allocate, int32_t, size_t, void**, uint32_t*);
  CALL(48, deallocate, int32_t, size_t, void*);
  CALL(56, copy, Stream, int32_t, void*, const void*, size_t);
  FIELD(64, last_error, const char* (*)());
  FIELD(72, get_extension, const void* (*)(const char*));
  CALL(80, stream_create, Stream*);
  CALL(88, stream_destroy, Stream);
  CALL(96, stream_query, Stream, int32_t*);
  CALL(104, stream_synchronize, Stream);
  CALL(112, stream_wait_event, Stream, Event);
  CALL(120, event_create, uint32_t, Event*);
  CALL(128, event_destroy, Event);
  CALL(136, event_record, Event, Stream);
  CALL(144, event_query, Event, int32_t*);
  CALL(152, event_synchronize, Event);
  CALL(160, event_elapsed, Event, Event, double*);
  CALL(168, fill, Stream, void*, size_t, const uint8_t*);
  CALL(176, copy_strided, Stream, const PinionStridedCopy*);
  CALL(184, gather_rows, Stream, const PinionRows*);
  CALL(192, scatter_rows, Stream, const PinionRows*);
  CALL(200, register_host, void*, size_t, uint32_t*);
  CALL(208, unregister_host, void*, size_t);
  CALL(216, stream_place, Stream, const int32_t*, size_t);
}

TEST(Abi, ConstantsKeepTheirValues) {
  EXPECT_EQ(numbers({PINION_OK, PINION_ERROR, PINION_INVALID_ARGUMENT, PINION_OUT_OF_MEMORY,
                     PINION_DEVICE_LOST, PINION_UNSUPPORTED}),
            numbers({0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(numbers({PINION_MEMORY_DEVICE, PINION_MEMORY_PINNED, PINION_COPY_TO_DEVICE,
                     PINION_COPY_TO_HOST, PINION_COPY_ON_DEVICE}),
            numbers({0, 1, 0, 1, 2}));
  EXPECT_EQ(numbers({PINION_DEVICE_CPU_ADDRESSABLE, PINION_DEVICE_REGISTERS_BYTES,
                     PINION_DEVICE_HAS_NUMA_NODE, PINION_ALLOCATION_UNLOCKED, PINION_EVENT_TIMING}),
            numbers({1, 2, 4, 1, 1}));
  EXPECT_EQ(numbers({PINION_TYPE_BYTES, PINION_TYPE_BOOL, PINION_TYPE_UINT8, PINION_TYPE_INT8,
                     PINION_TYPE_INT16, PINION_TYPE_INT32, PINION_TYPE_INT64, PINION_TYPE_FLOAT16,
                     PINION_TYPE_BFLOAT16, PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT64}),
            numbers({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}));
  EXPECT_EQ(numbers({PINION_ALIGNMENT, PINION_MAX_RANK}), numbers({256, 8}));
  EXPECT_STREQ(PINION_HASH_EXTENSION, "pinion.hash");
  EXPECT_STREQ(PINION_CUDA_EXTENSION, "pinion.cuda");
  EXPECT_STREQ(PINION_SIM_EXTENSION, "pinion.sim");
}

// These stand in arrays or within other structs, and so can never grow.
TEST(Abi, NestedStructsKeepTheirLayout) {
  {
    using S = PinionOption;
    EXPECT_EQ(sizeof(S), 16);
    FIELD(0, name, const char*);
    FIELD(8, value, const char*);
  }
  {
    using S = PinionThreads;
    EXPECT_EQ(sizeof(S), 16);
    FIELD(0, count, int32_t (*)());
    FIELD(8, run, void (*)(int32_t, void (*)(void*, int32_t), void*));
  }
  {
    using S = PinionView;
    EXPECT_EQ(sizeof(S), 80);
    FIELD(0, address, void*);
    FIELD(8, type, int32_t);
    FIELD(12, element_bytes, uint32_t);
    FIELD(16, strides, uint64_t[8]);
  }
  using S = PinionHashText;
  EXPECT_EQ(sizeof(S), 24);
  FIELD(0, ends, const int64_t*);
  FIELD(8, bytes, const uint8_t*);
  FIELD(16, byte_count, uint64_t);
}

TEST(Abi, ArgumentsKeepTheirLayout) {
  {
    using S = PinionConfig;
    FIELD(8, devices, int32_t);
    FIELD(16, options, const PinionOption*);
    FIELD(24, option_count, size_t);
    FIELD(32, threads, PinionThreads);
  }
  {
    using S = PinionDeviceInfo;
    FIELD(8, name, char[64]);
    FIELD(72, total_bytes, uint64_t);
    FIELD(80, flags, uint32_t);
    FIELD(84, numa_node, int32_t);
  }
  {
    using S = PinionStridedCopy;
    FIELD(8, rank, uint32_t);
    FIELD(16, sizes, uint64_t[8]);
    FIELD(80, to, PinionView);
    FIELD(160, from, PinionView);
  }
  using S = PinionRows;
  FIELD(8, table, void*);
  FIELD(16, row_count, uint64_t);
  FIELD(24, row_bytes, uint64_t);
  FIELD(32, row_stride, uint64_t);
  FIELD(40, indices, const int64_t*);
  FIELD(48, count, uint64_t);
  FIELD(56, packed, void*);
}

TEST(Abi, TheHashExtensionKeepsItsLayout) {
  {
    using S = PinionHashBuild;
    FIELD(8, table, void*);
    FIELD(16, bucket_count, uint64_t);
    FIELD(24, seed, uint64_t);
    FIELD(32, keys, const uint64_t*);
    FIELD(40, count, uint64_t);
  }
  {
    using S = PinionHashLookup;
    FIELD(8, table, const void*);
    FIELD(16, bucket_count, uint64_t);
    FIELD(24, row_count, uint64_t);
    FIELD(32, queries, const uint64_t*);
    FIELD(40, valid, const uint8_t*);
    FIELD(48, count, uint64_t);
    FIELD(56, rows, int64_t*);
    FIELD(64, out, void*);
    FIELD(72, values, const void*);
    FIELD(80, row_bytes, uint64_t);
    FIELD(88, row_stride, uint64_t);
    FIELD(96, fill, uint8_t[16]);
    FIELD(112, key_text, PinionHashText);
    FIELD(136, query_text, PinionHashText);
  }
  {
    using S = PinionHashUpdate;
    FIELD(8, table, void*);
    FIELD(16, bucket_count, uint64_t);
    FIELD(24, keys, const uint64_t*);
    FIELD(32, rows, const int64_t*);
    FIELD(40, count, uint64_t);
    FIELD(48, row_end, uint64_t);
  }
  {
    using S = PinionHashRehash;
    FIELD(8, table, void*);
    FIELD(16, bucket_count, uint64_t);
    FIELD(24, from, const void*);
    FIELD(32, from_bucket_count, uint64_t);
  }
  using S = PinionHashExtension;
  FIELD(8, layout_version, uint32_t);
  CALL(16, build, Stream, const PinionHashBuild*, int64_t*);
  CALL(24, lookup, Stream, const PinionHashLookup*);
  CALL(32, append, Stream, const PinionHashUpdate*);
  CALL(40, erase, Stream, const PinionHashUpdate*);
  CALL(48, rehash, Stream, const PinionHashRehash*);
}

TEST(Abi, TheOperatorExtensionKeepsItsLayout) {
  EXPECT_STREQ(PINION_OPERATOR_EXTENSION, "pinion.operators");
  EXPECT_EQ(numbers({PINION_VALUE_NONE, PINION_VALUE_TENSOR, PINION_VALUE_INTEGER,
                     PINION_VALUE_REAL, PINION_VALUE_TEXT, PINION_VALUE_LIST}),
            numbers({0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(numbers({PINION_OPERATOR_STRIDED, PINION_OPERATOR_NUMBERS, PINION_CALL_DETERMINISTIC}),
            numbers({1, 2, 1}));
  {
    using S = PinionTensor;
    EXPECT_EQ(sizeof(S), 152);
    FIELD(0, address, void*);
    FIELD(8, type, int32_t);
    FIELD(12, rank, uint32_t);
    FIELD(16, count, uint64_t);
    FIELD(24, sizes, uint64_t[8]);
    FIELD(88, strides, uint64_t[8]);
  }
  {
    using S = PinionValue;
    EXPECT_EQ(sizeof(S), 56);
    FIELD(0, kind, int32_t);
    FIELD(8, tensor, const PinionTensor*);
    FIELD(16, integer, int64_t);
    FIELD(24, real, double);
    FIELD(32, text, const char*);
    FIELD(40, items, const PinionValue*);
    FIELD(48, count, size_t);
  }
  {
    using S = PinionCall;
    FIELD(8, data, const void*);
    FIELD(16, flags, uint32_t);
    FIELD(20, type, int32_t);
    FIELD(24, arguments, const PinionValue*);
    FIELD(32, argument_count, size_t);
    FIELD(40, results, const PinionTensor*);
    FIELD(48, result_count, size_t);
    FIELD(56, scratch, void* (*)(const PinionCall*, size_t));
    FIELD(64, seed, uint64_t);
    FIELD(72, offset, uint64_t);
  }
  {
    using S = PinionOperator;
    EXPECT_EQ(sizeof(S), 32);
    FIELD(0, name, const char*);
    FIELD(8, types, uint32_t);
    FIELD(12, flags, uint32_t);
    CALL(16, kernel, Stream, const PinionCall*);
    FIELD(24, data, const void*);
  }
  using S = PinionOperatorExtension;
  FIELD(8, operators, const PinionOperator*);
  FIELD(16, count, size_t);
}

TEST(Abi, TheEmbeddingExtensionKeepsItsLayout) {
  EXPECT_EQ(numbers({PINION_QUANTIZED_ROW_BYTES(64, 8), PINION_QUANTIZED_ROW_BYTES(9, 4)}),
            numbers({72, 16}));
  {
    using S = PinionEmbeddingExpand;
    FIELD(8, type, int32_t);
    FIELD(12, bits, uint32_t);
    FIELD(16, width, uint64_t);
    FIELD(24, table, const void*);
    FIELD(32, row_count, uint64_t);
    FIELD(40, rows, const int64_t*);
    FIELD(48, count, uint64_t);
    FIELD(56, fill, float);
    FIELD(64, out, void*);
  }
  {
    using S = PinionEmbeddingStep;
    FIELD(112, beta2, double);
    FIELD(120, rounding_seed, uint32_t);
  }
  {
    using S = PinionEmbeddingInitialize;
    FIELD(8, type, int32_t);
    FIELD(12, uniform, uint32_t);
    FIELD(16, width, uint64_t);
    FIELD(24, seed, uint64_t);
    FIELD(32, scale, float);
    FIELD(36, shift, float);
    FIELD(40, keys, const uint64_t*);
    FIELD(48, count, uint64_t);
    FIELD(56, out, void*);
  }
  {
    using S = PinionEmbeddingFinds;
    FIELD(8, requests, const PinionHashLookup* const*);
    FIELD(16, count, uint64_t);
  }
  {
    using S = PinionEmbeddingPools;
    FIELD(8, requests, const PinionEmbeddingPool* const*);
    FIELD(16, count, uint64_t);
    FIELD(24, out_stride, uint64_t);
  }
  {
    using S = PinionEmbeddingSteps;
    FIELD(8, requests, const PinionEmbeddingStep* const*);
    FIELD(16, count, uint64_t);
  }
  using S = PinionEmbeddingExtension;
  CALL(8, pool, Stream, const PinionEmbeddingPool*);
  CALL(16, step, Stream, const PinionEmbeddingStep*);
  CALL(24, expand, Stream, const PinionEmbeddingExpand*);
  CALL(32, initialize, Stream, const PinionEmbeddingInitialize*);
  CALL(40, find_many, Stream, const PinionEmbeddingFinds*);
  CALL(48, pool_many, Stream, const PinionEmbeddingPools*);
  CALL(56, step_many, Stream, const PinionEmbeddingSteps*);
}

TEST(Abi, TheOtherExtensionsKeepTheirLayout) {
  {
    using S = PinionCudaExtension;
    FIELD(8, borrow_stream, Stream (*)(void*));
    CALL(16, map_pinned, const void*, size_t, const void**);
  }
  {
    using S = PinionSimCounts;
    FIELD(8, calls, uint64_t);
    FIELD(16, injected_failures, uint64_t);
    FIELD(24, bytes_to_device, uint64_t);
    FIELD(32, bytes_to_host, uint64_t);
    FIELD(40, device_bytes, uint64_t);
    FIELD(48, pinned_bytes, uint64_t);
    FIELD(56, events, uint64_t);
  }
  using S = PinionSimExtension;
  FIELD(8, hold, void (*)(Stream));
  FIELD(16, release, void (*)(Stream));
  FIELD(24, fail_call, void (*)(uint64_t, int32_t, Status));
  FIELD(32, get_counts, void (*)(PinionSimCounts*));
}

}  // namespace
