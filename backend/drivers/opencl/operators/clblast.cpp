// Matrix products, by CLBlast.
#include <clblast.h>
#include <clblast_c.h>

#include <climits>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>

#include "../memory.h"
#include "elementwise.h"
#include "products.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// A batch of row-major matrices as BLAS takes it. All numbers count elements.
struct Matrices {
  PinionTensor tensor;
  cl_mem buffer;
  size_t offset;
  size_t leading;
  CLBlastTranspose transpose;

  [[nodiscard]] size_t stride() const { return tensor.strides[0]; }
  [[nodiscard]] size_t offset_of(size_t matrix) const { return offset + (matrix * stride()); }
};

// The step between rows, if their elements are adjacent and they do not overlap.
std::optional<size_t> leading_stride(const PinionTensor& tensor, size_t rows, size_t columns) {
  const uint64_t length = tensor.sizes[columns];
  const uint64_t stride = tensor.sizes[rows] > 1 ? tensor.strides[rows] : length;
  const bool fits = (length == 1 || tensor.strides[columns] == 1) && stride >= length;
  return fits ? std::optional(stride) : std::nullopt;
}

// A tensor whose strides BLAS cannot express is replaced by a temporary. An input is copied to it.
Matrices as_matrices(const Call& call, const PinionTensor& tensor, bool is_input) {
  const std::optional<size_t> by_rows = leading_stride(tensor, 1, 2);
  const std::optional<size_t> leading =
      by_rows || !is_input ? by_rows : leading_stride(tensor, 2, 1);
  if (!leading) {
    const PinionTensor dense = call.temporary(tensor.type, tensor);
    if (is_input) {
      compute(call, "copy", dense, tensor);
    }
    return as_matrices(call, dense, is_input);
  }
  const Location location = is_input ? for_reading(tensor.address) : locate(tensor.address);
  uint64_t last = location.offset / sizeof(float);
  for (size_t d = 0; d < 3; ++d) {
    last += (tensor.sizes[d] - 1) * tensor.strides[d];
  }
  if (last >= INT_MAX) {
    decline("CLBlast's offsets have 32 bits");
  }
  return {tensor, location.buffer, location.offset / sizeof(float), *leading,
          by_rows ? CLBlastTransposeNo : CLBlastTransposeYes};
}

using Parameters = std::unordered_map<std::string, size_t>;
constexpr const char* kThreshold = "XGEMM_MIN_INDIRECT_SIZE";

// They are read for each product, as a program may override them at any time.
Parameters tuning_of(const Call& call, const char* kernel) {
  Parameters parameters;
  check(static_cast<cl_int>(clblast::RetrieveParameters(call.queue.device.id, kernel,
                                                        clblast::Precision::kSingle, parameters)),
        "reading CLBlast's parameters");
  return parameters;
}

// CLBlast has a direct kernel, and above a size an indirect one, which works on padded copies.
// Before version 1.6.3, that launches too few or too many work-groups if GEMMK is 1 and its tiles
// are not square. With such parameters, this makes CLBlast use the direct kernel for every size.
bool choose_indirect(const Call& call, size_t m, size_t n, size_t k) {
  const uint64_t threshold = tuning_of(call, "GemmRoutine").at(kThreshold);
  if (m * n * k < threshold * threshold * threshold) {
    return false;
  }
  constexpr bool kIsMended = std::tuple(CLBLAST_VERSION_MAJOR, CLBLAST_VERSION_MINOR,
                                        CLBLAST_VERSION_PATCH) >= std::tuple(1, 6, 3);
  const Parameters tiles = tuning_of(call, "Xgemm");
  if (kIsMended || tiles.at("GEMMK") == 0 || tiles.at("MWG") == tiles.at("NWG")) {
    return true;
  }
  constexpr size_t kNever = size_t{1} << 20U;  // its cube exceeds every product's size
  check(static_cast<cl_int>(clblast::OverrideParameters(call.queue.device.id, "GemmRoutine",
                                                        clblast::Precision::kSingle,
                                                        {{kThreshold, kNever}})),
        "setting CLBlast's parameters");
  return false;
}

}  // namespace

void multiply_with_clblast(const Call& call, const Product& product) {
  const PinionTensor& result = product.result;
  const float alpha = product.alpha;
  const float beta = product.beta;
  const Matrices a = as_matrices(call, product.a, /*is_input=*/true);
  const Matrices b = as_matrices(call, product.b, /*is_input=*/true);
  const Matrices c = as_matrices(call, result, /*is_input=*/false);
  const size_t batch = result.sizes[0];
  const size_t m = result.sizes[1];
  const size_t n = result.sizes[2];
  const size_t k = a.tensor.sizes[2];
  cl_command_queue queue = call.queue.handle;
  const bool indirect = choose_indirect(call, m, n, k);
  // CLBlast's statuses include OpenCL's. For the padded copies it allocates, which rusticl fails
  // with CL_OUT_OF_RESOURCES.
  const auto run = [&](CLBlastStatusCode status) {
    check(
        indirect && status == CLBlastOpenCLOutOfResources ? CLBlastTempBufferAllocFailure : status,
        "CLBlast's matrix product");
  };
  if (size_t padded = 0; indirect) {
    // With offsets of 1, it pads all three matrices.
    run(CLBlastSGemmTempBufferSize(CLBlastLayoutRowMajor, a.transpose, b.transpose, m, n, k, 1,
                                   a.leading, 1, b.leading, 1, c.leading, &queue, &padded));
    if (padded / sizeof(float) >= INT_MAX) {
      decline("CLBlast's offsets have 32 bits");
    }
  }
  if (beta != 0 && c.tensor.address != product.addend.address) {
    compute(call, "copy", c.tensor, product.addend);
  }

  // In every version, the batched indirect kernel ignores the offset and the stride of a matrix
  // that needs no padding.
  if (batch > 1 && !indirect) {
    run(CLBlastSgemmStridedBatched(CLBlastLayoutRowMajor, a.transpose, b.transpose, m, n, k, alpha,
                                   a.buffer, a.offset, a.leading, a.stride(), b.buffer, b.offset,
                                   b.leading, b.stride(), beta, c.buffer, c.offset, c.leading,
                                   c.stride(), batch, &queue, nullptr));
  } else {
    for (size_t i = 0; i < batch; ++i) {
      run(CLBlastSgemm(CLBlastLayoutRowMajor, a.transpose, b.transpose, m, n, k, alpha, a.buffer,
                       a.offset_of(i), a.leading, b.buffer, b.offset_of(i), b.leading, beta,
                       c.buffer, c.offset_of(i), c.leading, &queue, nullptr));
    }
  }
  if (c.tensor.address != result.address) {
    compute(call, "copy", result, c.tensor);
  }
}

}  // namespace pinion::drivers::opencl::operators
