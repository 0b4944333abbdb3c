// The list of faults that can be planted in the `sim` driver. They show that the suite can fail.
#pragma once

#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>
#include <pinion/operator_extension.h>

#include <functional>
#include <string>
#include <vector>

namespace pinion::faults {

// The environment variable that names the fault to plant. An option would come too late, as a
// driver's table is read before it is opened.
inline constexpr const char* kFaultVariable = "PINION_TEST_FAULT";

struct Tables {
  PinionDriver driver;
  PinionHashExtension hash;
  PinionEmbeddingExtension embedding;
  PinionOperatorExtension operators;
};

// What must reject a fault.
struct Verdict {
  std::string test;  // a GoogleTest filter, which only saves time
  std::string rule;  // or its start
  bool exhaustive = false;
};

struct Fault {
  std::string name;
  Verdict verdict;
  std::function<void(Tables&)> plant;
};

using Faults = std::vector<Fault>;

const Faults& all_faults();

void add_opening_faults(Faults& faults);
void add_memory_faults(Faults& faults);
void add_stream_faults(Faults& faults);
void add_move_faults(Faults& faults);
void add_strided_faults(Faults& faults);
void add_cast_faults(Faults& faults);
void add_hash_faults(Faults& faults);
void add_lookup_faults(Faults& faults);
void add_embedding_faults(Faults& faults);
void add_batch_faults(Faults& faults);

// The driver without a fault: `sim`, with every cast and a list of operators.
const Tables& sound();

}  // namespace pinion::faults
