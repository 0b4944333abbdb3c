// Matrix products, by CLBlast.
#include <clblast_c.h>

#include <climits>
#include <optional>

#include "../memory.h"
#include "elementwise.h"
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
};

// The step between rows, if their elements are adjacent and they do not overlap.
std::optional<size_t> leading_stride(const PinionTensor& tensor, size_t rows, size_t columns) {
  const uint64_t length = tensor.sizes[columns];
  const uint64_t stride = tensor.sizes[rows] > 1 ? tensor.strides[rows] : length;
  const bool fits = (length == 1 || tensor.strides[columns] == 1) && stride >= length;
  return fits ? std::optional(stride) : std::nullopt;
}

// A tensor whose strides BLAS cannot express is replaced by a temporary. An input is copied to it.
Matrices as_matrices(const Call& call, const PinionTensor& given, bool is_input) {
  const PinionTensor tensor = shifted(given, 3 - given.rank);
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
  const Location location = locate(tensor.address);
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

// Multiplies arguments `first` and `first + 1`. Unless beta is 0, beta * argument 0 is added.
void multiply(const Call& call, size_t first, float alpha, float beta) {
  const PinionTensor result = shifted(call.result(), 3 - call.result().rank);
  const Matrices a = as_matrices(call, call.tensor(first), /*is_input=*/true);
  const Matrices b = as_matrices(call, call.tensor(first + 1), /*is_input=*/true);
  const Matrices c = as_matrices(call, result, /*is_input=*/false);
  if (beta != 0 && c.tensor.address != call[0].tensor->address) {
    compute(call, "copy", c.tensor, shifted(call.tensor(0), 1));
  }

  const size_t batch = result.sizes[0];
  const size_t m = result.sizes[1];
  const size_t n = result.sizes[2];
  const size_t k = a.tensor.sizes[2];
  cl_command_queue queue = call.queue.handle;
  // CLBlast's statuses include OpenCL's.
  check(batch == 1 ? CLBlastSgemm(CLBlastLayoutRowMajor, a.transpose, b.transpose, m, n, k, alpha,
                                  a.buffer, a.offset, a.leading, b.buffer, b.offset, b.leading,
                                  beta, c.buffer, c.offset, c.leading, &queue, nullptr)
                   : CLBlastSgemmStridedBatched(
                         CLBlastLayoutRowMajor, a.transpose, b.transpose, m, n, k, alpha, a.buffer,
                         a.offset, a.leading, a.stride(), b.buffer, b.offset, b.leading, b.stride(),
                         beta, c.buffer, c.offset, c.leading, c.stride(), batch, &queue, nullptr),
        "CLBlast's matrix product");
  if (c.tensor.address != result.address) {
    compute(call, "copy", result, c.tensor);
  }
}

void product(const Call& call) {
  multiply(call, 0, 1, 0);
}

void addmm(const Call& call) {
  if (call[4].real == 0) {
    decline("with alpha = 0 the CPU ignores NaN in the matrices, and CLBlast does not");
  }
  multiply(call, 1, static_cast<float>(call[4].real), static_cast<float>(call[3].real));
}

}  // namespace

void add_products(Operators& operators) {
  operators.push_back(entry<product>("aten::mm", kFloat));
  operators.push_back(entry<product>("aten::bmm", kFloat));
  operators.push_back(entry<addmm>("aten::addmm", kFloat));
}

}  // namespace pinion::drivers::opencl::operators
