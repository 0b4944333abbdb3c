// Makes numbers compare by value, whatever their dtype.
//
// A table stores each key as a 64-bit word: its bits as uint64 if the keys have that dtype, and
// else as int64, float64 or complex64, with one pattern for zero and one for NaN.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "backend/runtime/internal_api.h"

namespace pinion::hash {

struct Converted {
  at::Tensor values;
  at::Tensor exact;  // bool, false where the result stands for another number; undefined if never
};

// The logical AND of two masks. An undefined mask counts as true everywhere.
PINION_INTERNAL at::Tensor both(const at::Tensor& mask, const at::Tensor& other);

// The flat position of the first true element, or -1.
int64_t first_true(const at::Tensor& mask);

PINION_INTERNAL Converted cast_exactly(const at::Tensor& numbers, at::ScalarType dtype);

// Like cast_exactly(), but throws c10::ValueError unless every number is exact.
at::Tensor cast_keys(const at::Tensor& numbers, at::ScalarType dtype);

// The dtype whose bits the words of such keys are.
at::ScalarType word_dtype(at::ScalarType dtype);

// Contiguous words for a table whose keys have `key_dtype`. An inexact word matches no key.
Converted number_words(const at::Tensor& numbers, at::ScalarType key_dtype);

void check_key_dtype(at::ScalarType dtype);

std::string describe_number(const at::Tensor& number);

}  // namespace pinion::hash
