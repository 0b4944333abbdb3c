#include "programs.h"

#include <string>

#include "elementwise.cl.h"
#include "formulas.h"
#include "gathers.cl.h"
#include "halves.cl.h"
#include "lanes.cl.h"
#include "losses.cl.h"
#include "nonzero.cl.h"
#include "pooling.cl.h"
#include "random.cl.h"
#include "reductions.cl.h"
#include "scatters.cl.h"
#include "tensors.cl.h"

namespace pinion::drivers::opencl::operators {
namespace {

static_assert(PINION_MAX_RANK == 8, "as in tensors.cl");

// The macro that gives elementwise.cl each formula for these types, numbered by its row.
std::string define_formulas(uint32_t types) {
  std::string text = "#define FORMULAS";
  for (size_t row = 0; row < std::size(kFormulas); ++row) {
    if ((kFormulas[row].types & types) != 0) {
      text += " FORMULA(" + std::to_string(row) + ", " + kFormulas[row].expression + ")";
    }
  }
  return text + "\n";
}

}  // namespace

Program& real_program() {
  static const auto& formulas = *new std::string(define_formulas(kFloat));
  static auto& program =
      *new Program("float operators",
                   {formulas, embedded::lanes_cl, embedded::halves_cl, embedded::tensors_cl,
                    embedded::elementwise_cl, embedded::reductions_cl, embedded::scatters_cl,
                    embedded::random_cl, embedded::losses_cl, embedded::pooling_cl},
                   "-DT=float -DIS_REAL=1");
  return program;
}

Program& integer_program() {
  static const auto& formulas = *new std::string(define_formulas(kLong | kBool));
  static auto& program =
      *new Program("integer operators",
                   {formulas, embedded::lanes_cl, embedded::halves_cl, embedded::tensors_cl,
                    embedded::elementwise_cl, embedded::reductions_cl, embedded::scatters_cl,
                    embedded::random_cl, embedded::gathers_cl, embedded::nonzero_cl},
                   "-DT=long -DIS_REAL=0");
  return program;
}

}  // namespace pinion::drivers::opencl::operators
