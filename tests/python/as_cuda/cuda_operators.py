"""Operators and dtypes on a GPU with cuDNN. These tests know nothing of Pinion."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def ramp(*shape, dtype=torch.float32):
    """On the CPU, with values that half precision holds exactly."""
    values = (torch.arange(torch.Size(shape).numel()) % 7 + 1).reshape(shape) / 8
    return (torch.complex(values, 1 - values) if dtype.is_complex else values).to(dtype)


def assert_near(actual, dtype, expected):
    assert (actual.dtype, actual.device.type) == (dtype, "cuda")
    assert_close(actual.cpu().to(expected.dtype), expected, rtol=2e-2, atol=2e-2)


def raises(message, kind=RuntimeError):
    return pytest.raises(kind, match=re.escape(message))


@contextlib.contextmanager
def deterministic(warn_only=False):
    # The public function also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (lambda x: x @ x, "addmm_cuda"),
        (lambda x: x.clone().addmm_(x, x), "addmm_cuda"),
        (lambda x: torch.mm(x, x, out=x.clone()), "addmm_cuda"),
        (lambda x: x @ x[0], "addmv_impl_cuda"),
        (lambda x: x[0] @ x[0], "dot"),
        (lambda x: torch.einsum("ij,jk", x, x), "baddbmm_cuda"),
        (lambda x: F.avg_pool1d(x, 2), "avg_pool2d_out_cuda_frame"),
        (lambda x: F.max_pool2d(x[None], 2), "max_pool2d_with_indices_out_cuda_frame"),
    ],
)
def test_a_kernel_without_integers_names_itself(call, kernel):
    with raises(f"\"{kernel}\" not implemented for 'Long'", NotImplementedError):
        call(ones(2, 2, dtype=torch.long))


def test_an_empty_integer_product_runs():
    product = ones(2, 0, dtype=torch.long) @ ones(0, 1, dtype=torch.long)
    assert product.tolist() == [[0], [0]]


def test_a_dtype_is_refused_only_if_the_call_computes_in_it():
    half = ones(2, dtype=torch.half)
    assert_near(torch.igamma(half, ones(2)), torch.float32, torch.igamma(*torch.ones(2, 2)))
    with raises("\"igamma_cuda\" not implemented for 'Half'"):
        torch.igamma(half, half)


def test_only_some_reductions_of_a_scatter_take_bool():
    flags, index = ones(2, dtype=torch.bool), ones(1, dtype=torch.long)
    assert flags.scatter_reduce(0, index, flags, "sum").tolist() == [True, True]
    with raises("not implemented for 'Bool'"):
        flags.scatter_reduce(0, index, flags, "amax")


def test_a_backward_pass_can_lack_a_dtype():
    weight = ones(2, 2, dtype=torch.bfloat16).requires_grad_()
    bags = F.embedding_bag(ones(1, 2, dtype=torch.long), weight, mode="max")
    with raises("\"embedding_bag_backward_cuda_max\" not implemented for 'BFloat16'"):
        bags.sum().backward()


@pytest.mark.parametrize(("dtype", "name"), [(torch.half, "Half"), (torch.bfloat16, "BFloat16")])
def test_only_batch_norm_takes_wider_parameters(dtype, name):
    x = ones(2, 4, dtype=dtype)
    assert torch.nn.BatchNorm1d(4).cuda()(x).dtype == dtype
    for norm in (torch.nn.LayerNorm(4).cuda(), torch.nn.GroupNorm(2, 4).cuda()):
        with raises(f"expected scalar type {name} but found Float"):
            norm(x)
        with torch.autocast("cuda", dtype):
            assert norm(x).dtype == torch.float32
        assert norm.to(dtype)(x).dtype == dtype


def test_a_product_of_bytes_needs_large_aligned_sizes():
    def product(rows, inner, columns):
        left, right = (ones(size, inner, dtype=torch.int8) for size in (rows, columns))
        return torch._int_mm(left, right.T)

    assert product(32, 16, 8).unique().tolist() == [16]
    for sizes in ((16, 8, 8), (32, 4, 8), (32, 8, 4)):
        with raises("needs to be greater than"):
            product(*sizes)


def test_an_operator_without_a_cuda_kernel_is_refused():
    with raises("Could not run 'aten::histogram.bin_ct' with arguments from the 'CUDA' backend"):
        torch.histogram(ones(3))


def test_least_squares_has_one_driver():
    with raises("`driver` other than `gels` is not supported on CUDA"):
        torch.linalg.lstsq(ones(1, 1), ones(1, 1), driver="gelsd")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            torch.clamp,
            "Expected all tensors to be on the same device, but got min is on cpu, different from "
            "other tensors on cuda:0 (when checking argument in method wrapper_CUDA_clamp_Tensor)",
        ),
        (lambda x, s: torch.stack([x[0], s]), "Expected all tensors to be on the same device"),
        (lambda x, s: x.index_select(0, s.long()), "method wrapper_CUDA__index_select)"),
        (lambda x, s: F.mse_loss(x[0], s), "found at least two devices, cuda:0 and cpu!"),
        (lambda x, s: x.addcmul(s, x), "CPU Scalar support for tensor1 argument is not supported"),
        (lambda x, s: x.masked_fill(s.bool(), 0), "got mask on cpu and self on cuda:0"),
    ],
)
def test_some_kernels_take_no_cpu_scalar(call, message):
    with raises(message):
        call(ones(2), torch.tensor(1.0))


@pytest.mark.parametrize(
    "call",
    [
        torch.add,
        torch.maximum,
        lambda x, s: s / x,
        lambda x, s: x.addcmul(x, s),
        lambda x, s: x.lerp(-x, s),
        lambda x, s: x.masked_fill(x > 0.2, s),
        lambda x, s: torch.where(x > 0.2, x, s),
    ],
)
def test_most_elementwise_kernels_take_a_cpu_scalar(call):
    x, scalar = ramp(3), torch.tensor(0.25)
    assert_near(call(x.cuda(), scalar), torch.float32, call(x, scalar))


def gradient(function, *shape):
    x = ramp(*shape).cuda().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def index(*shape):
    return ones(*shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (
            lambda: gradient(lambda x: F.adaptive_avg_pool2d(x, 2), 1, 1, 5, 5),
            "adaptive_avg_pool2d_backward_cuda",
        ),
        (
            lambda: gradient(lambda x: F.interpolate(x, 3, mode="linear"), 1, 1, 2),
            "upsample_linear1d_backward_out_cuda",
        ),
        (
            lambda: gradient(lambda x: F.embedding_bag(index(1, 2), x, mode="max"), 2, 2),
            "embedding_bag_backward_cuda_max",
        ),
        (
            lambda: F.cross_entropy(ones(1, 2, 2, 2), index(1, 2, 2)),
            "nll_loss2d_forward_out_cuda_template",
        ),
        (lambda: ones(2).put_(index(1), ones(1), accumulate=True), "put_"),
        (lambda: index(2).bincount(ones(2)), "_bincount_cuda"),
        (lambda: ones(2).histc(2, 0, 2), "_histc_cuda with floating point input"),
        (lambda: ones(2).scatter_reduce(0, index(1), ones(1), "prod"), "scatter_reduce_cuda_prod_"),
        (
            lambda: gradient(lambda x: torch.ops.aten.replication_pad1d(x, (1, 1)), 1, 1, 3),
            "replication_pad1d_backward_cuda",
        ),
    ],
)
def test_deterministic_mode_refuses_a_kernel_or_warns_of_it(call, kernel):
    message, expected = f"{kernel} does not have a deterministic implementation", call()
    with deterministic(), raises(message):
        call()
    with deterministic(warn_only=True), pytest.warns(UserWarning, match=message):
        assert_close(call(), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gradient(lambda x: F.adaptive_avg_pool2d(x, 1), 1, 1, 5, 5),
        lambda: gradient(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), 1, 1, 3, 3),
        lambda: gradient(lambda x: F.pad(x, (1, 1), "replicate"), 1, 1, 3),
        lambda: gradient(lambda x: F.embedding_bag(index(1, 2), x), 2, 2),
        lambda: F.cross_entropy(ones(1, 2, 2, 2), index(1, 2, 2), reduction="none"),
        lambda: F.cross_entropy(ones(1, 2), index(1)),
        lambda: ones(2).scatter_reduce(0, index(1), ones(1), "amax"),
        lambda: ones(2).cumsum(0),
        lambda: index(2).bincount(),
        lambda: index(2).histc(2, 0, 2),
    ],
)
def test_deterministic_mode_runs_the_other_kernels(call):
    expected = call()
    with deterministic():
        assert_close(call(), expected)


@pytest.mark.parametrize(
    "call", [torch.sin, torch.sum, torch.prod, lambda x: x / x.conj(), lambda x: x**2.5]
)
def test_complex_half_is_computed(call):
    x = ramp(3, dtype=torch.cfloat)
    assert_near(call(x.cuda().chalf()), torch.chalf, call(x))


def test_complex_half_is_computed_in_place_and_into_out():
    x = ramp(4, dtype=torch.cfloat)
    whole, out = x.cuda().chalf(), ones(0, dtype=torch.chalf)
    assert torch.exp(whole, out=out) is out
    assert_near(out, torch.chalf, x.exp())
    whole[::2].sqrt_()
    x[::2].sqrt_()
    assert_near(whole, torch.chalf, x)


def test_complex_half_is_promoted_as_other_dtypes_are():
    x = ramp(3, dtype=torch.cfloat)
    half = x.cuda().chalf()
    assert_near(half / ones(3), torch.cfloat, x)
    assert_near(half / ones(), torch.chalf, x)
    assert_near(half.sum(dtype=torch.cfloat), torch.cfloat, x.sum())
    assert_near(half.angle(), torch.half, x.angle())


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_pooling_in_three_dimensions_takes_half_precision(dtype):
    x = ramp(1, 2, 2, 2, dtype=dtype).cuda().requires_grad_()
    pooled = F.avg_pool3d(x, 2)
    pooled.sum().backward()
    assert_near(pooled, dtype, F.avg_pool3d(ramp(1, 2, 2, 2), 2))
    assert_near(x.grad, dtype, torch.full(x.shape, 1 / 8))


def test_integers_are_counted_in_their_own_dtype():
    counts = torch.tensor([0, 1, 1, 3], dtype=torch.int32, device="cuda").histc(4, 0, 4)
    assert_near(counts, torch.int32, torch.tensor([1, 2, 0, 1]))


def test_nansum_skips_complex_nans():
    x = torch.tensor([1 + 2j, complex(5, torch.nan), 3j], device="cuda")
    assert x.nansum().item() == 1 + 5j


@pytest.mark.parametrize("name", ["fft", "rfft", "ihfft2", "rfftn", "irfft", "hfft"])
def test_a_transform_takes_half_precision(name):
    transform, x = getattr(torch.fft, name), ramp(2, 5 if name in ("irfft", "hfft") else 4)
    half = x.cuda().half().requires_grad_()
    result, expected = transform(half), transform(x.requires_grad_())
    assert_near(result, torch.chalf if expected.is_complex() else torch.half, expected)
    for each in (result, expected):
        each.real.sum().backward()
    assert_near(half.grad, torch.half, x.grad)


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (torch.fft.fft, 6),
        (torch.fft.rfft, 6),
        (torch.fft.irfft, 10),
        (lambda x: torch.fft.rfft(x[:4], n=5), 5),
        (lambda x: torch.stft(x, 6, window=x, center=False, return_complex=True), 6),
    ],
)
def test_a_transform_in_half_precision_needs_a_power_of_two(call, size):
    with raises(
        f"powers of two when computing in half precision, but got a signal size of[{size}]"
    ):
        call(ones(6, dtype=torch.half))


def test_a_transform_in_half_precision_can_pad_and_write_to_out():
    out = ones(0, dtype=torch.chalf)
    assert torch.fft.rfft(ramp(6).cuda().half(), n=8, out=out) is out
    assert_near(out, torch.chalf, torch.fft.rfft(ramp(6), n=8))


def test_a_product_of_halves_can_be_kept_in_float32():
    x = ones(2, 2, dtype=torch.half) * 256
    assert torch.mm(x, x, out_dtype=torch.float32).tolist() == [[2**17] * 2] * 2
    added = torch.baddbmm(ones(1, 2, 2), x[None], x[None], out_dtype=torch.float32, beta=3)
    assert added.flatten().tolist() == [2**17 + 3] * 4
    with raises("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"):
        torch.mm(x, x, out_dtype=torch.float64)


def test_a_matrix_is_factored_without_pivoting():
    matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
    packed, pivots = torch.linalg.lu_factor(matrix, pivot=False)
    assert (packed.tolist(), pivots.tolist()) == ([[1, 2], [3, -2]], [1, 2])
    permutation, lower, upper = torch.linalg.lu(matrix, pivot=False)
    assert permutation.numel() == 0
    assert (lower.tolist(), upper.tolist()) == ([[1, 0], [3, 1]], [[1, 2], [0, -2]])
    assert torch.linalg.lu_factor_ex(ones(2, 2), pivot=False).info.item() == 2


def test_a_product_in_float8_needs_a_newer_gpu():
    if torch.cuda.get_device_capability() >= (8, 9):
        pytest.skip("this GPU has it")
    x = ones(16, 16).to(torch.float8_e4m3fn)
    with raises("only supported on CUDA devices with compute capability >= 9.0 or 8.9"):
        torch._scaled_mm(x, x.T, ones(), ones())


def test_fused_dropout_takes_the_share_to_keep():
    output, mask = torch._fused_dropout(ones(2000), 0.8)
    assert 1400 < mask.sum() < 1800
    assert_close(output, mask * 1.25)
    assert_close(torch._masked_scale(ones(2000), mask, 1.25), output)


def test_cudnns_convolution_can_be_called():
    x, weight = ramp(1, 2, 4, 4), ramp(3, 2, 2, 2)
    options = [1, 0], [2, 1], [1, 1], 1, False, False, False
    expected = F.conv2d(x, weight, padding=[1, 0], stride=[2, 1])
    assert_near(torch.cudnn_convolution(x.cuda(), weight.cuda(), *options), x.dtype, expected)
