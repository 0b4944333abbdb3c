"""The opencl driver's operators against the CPU's, where PyTorch's small samples do not reach."""

import math

import pytest
import torch
from opencl_support import both, check_close, check_equal, staged, whole
from support import assert_same
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.setups("opencl")

aten = torch.ops.aten
EDGES = torch.tensor([math.nan, -math.inf, -3e38, -1.5, -0.0, 0.0, 1e-30, 0.5, 2.0, 90.0, math.inf])


@pytest.mark.parametrize(
    "function",
    [
        *(torch.neg, torch.abs, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.exp, torch.log),
        *(torch.relu, functional.leaky_relu, torch.sigmoid, torch.tanh, torch.logical_not),
        lambda x: [x**exponent for exponent in (2, 3, 0.5, -0.5, -1, 0, 1.5)],
        lambda x: [x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0), x.clamp(1, -1)],
        lambda x: [x.clamp_min(0), x.clamp_max(0), x.masked_fill(x > 1, math.nan)],
    ],
)
def test_unary_operators_treat_nan_and_infinity_as_the_cpu_does(function):
    check_close(function, EDGES.repeat(3))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum),
        *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.logical_and),
        lambda x, y: aten.threshold_backward(x, y, 0),
        lambda x, y: torch.where(x > y, x, y),
    ],
)
def test_binary_operators_treat_nan_and_infinity_as_the_cpu_does(function):
    check_close(function, EDGES[:, None], EDGES.repeat(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 4097, 70_001])
def test_elementwise_operators_write_their_view_and_nothing_beside_it(dtype, length):
    def function(x, y):
        x[1, 1:-1].add_(y[0, 2:])
        x[:, 1::2].mul_(y[:, 1::2])
        return x, y[:, 0] == x.T, torch.cat([x[:, 1:], y], dim=1)

    check_equal(function, whole(3, length + 2, dtype=dtype), whole(3, length + 2, dtype=dtype))


def test_eight_dimensions_that_cannot_be_merged():
    def function(x, y):
        reversed_ = y.permute(*reversed(range(8)))
        return x + reversed_, reversed_.sum((0, 2, 4, 6)), reversed_.argmax()

    check_equal(function, whole(*[3] * 8), whole(*[3] * 8))


def test_integers_keep_all_their_bits():
    large = 2**62 + torch.arange(40)
    check_equal(lambda x: [x + 1, x - 2**62 + 1, x == 2**62 + 1, x.argmax(), x.amin()], large)


def test_a_range_of_floats_is_as_exact_as_the_cpus():
    def function(x):
        return torch.arange(-1000, 1000, 0.1, device=x.device)

    check_close(function, torch.ones(1), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    ("sizes", "dims"),
    [((70_001,), (0,)), ((3, 5000), (1,)), ((5000, 3), (0,)), ((40, 300, 9), (0, 2))],
)
def test_long_reductions(dtype, sizes, dims):
    def function(x):
        return x.sum(dims), x.amax(dims), x.max(dims[0]), x.min(dims[0]), x.argmax(), x.min()

    check_equal(function, whole(*sizes, dtype=dtype))


def test_a_long_sum_loses_no_more_than_a_few_digits():
    x = torch.rand(1 << 21)
    actual, _ = both(lambda x: [x.sum(), x.mean(), x.norm(), x.dot(x)], x)
    x = x.double()
    exact = torch.stack([x.sum(), x.mean(), x.norm(), x.dot(x)])
    torch.testing.assert_close(torch.stack(actual).cpu().double(), exact, rtol=2e-6, atol=0)


def test_the_first_nan_wins_a_long_reduction():
    x = torch.randn(3, 3000)
    x[0, [700, 2999]], x[1] = math.nan, -math.inf
    check_equal(lambda x: [x.max(1), x.min(1), x.argmax(1), x.argmin(), x.amax(1), x.max()], x)


def test_any_and_all_see_one_element_of_many():
    mask = torch.arange(70_000).view(2, -1) == 69_999
    check_equal(lambda m: [m.any(), m.any(1), (~m).all(), (~m).all(1), m.sum()], mask)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_of_long_and_masked_rows(softmax, dim):
    def function(x, gradient):
        result = softmax(x.requires_grad_(), dim)
        return result, torch.autograd.grad(result, x, gradient)

    x = torch.randn(5, 2000) + 1000
    x[0, ::2], x[1], x[2, 7], x[3, 9] = -math.inf, -math.inf, math.nan, math.inf
    check_close(function, x, torch.randn(5, 2000))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses_of_many_samples(reduction):
    def function(x, labels, weight):
        x.requires_grad_()
        losses = [
            functional.nll_loss(x, labels, weight, ignore_index=-5, reduction=reduction),
            functional.mse_loss(x, weight.expand_as(x), reduction=reduction),
        ]
        return losses, [torch.autograd.grad(loss.sum(), x) for loss in losses]

    labels = torch.randint(7, (3000,))
    labels[::10] = -5
    check_close(function, whole(3000, 7), labels, torch.arange(7.0))


@pytest.mark.parametrize("count", [1, 16, 17, 100, 5000])
@pytest.mark.parametrize("width", [1, 33, 1100])
def test_repeated_indices_are_added_in_the_cpus_order(count, width):
    def function(x, index, source):
        expanded = index[:, None].expand_as(source)
        return (
            x.index_add(0, index, source),
            x.scatter_add(0, expanded, source),
            aten.embedding_dense_backward(source, index, 40, 3, False),
            index.bincount(source[:, 0]),
            index.bincount(),
        )

    index = torch.randint(40, (min(count, 200_000 // width),))
    check_equal(function, torch.randn(40, width), index, torch.randn(len(index), width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scatters_and_gathers_along_each_dimension(dtype, dim):
    def function(x, index, source):
        flat = index[0, 0].repeat(40)
        selected = x.index_select(dim, flat)
        added = x.scatter_add(dim, index, source), x.index_add(dim, flat, selected, alpha=3)
        return x.gather(dim, index), selected, added

    index = torch.randint(9, (9, 11, 12))
    check_equal(function, whole(9, 20, 30, dtype=dtype), index, whole(9, 12, 13, dtype=dtype))


def test_indexing_by_tensors_and_masks():
    def function(x, i):
        mask = x > 5
        return x[i], x[:, i], x[i, :, i], x[:, i, i], x[mask], x[:, mask[0]], mask.nonzero()

    check_equal(function, whole(20, 30, 40), torch.randint(-20, 20, (7, 50)))


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, source: x.index_add_(0, i, source),
        lambda x, i, source: x.scatter_add_(0, i[:, None].expand_as(source), source),
        lambda x, i, source: x.index_select(0, i),
        lambda x, i, source: x.gather(0, i[:, None]),
        lambda x, i, source: x[i],
        lambda x, i, source: functional.nll_loss(source, i),
    ],
)
def test_an_index_out_of_range_raises_and_changes_nothing(function, bad):
    index = torch.randint(5, (1000,))
    index[777] = bad
    x = torch.ones(5, 5, device="pinion")
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        function(x, index.to("pinion"), torch.ones(1000, 5, device="pinion"))
    assert_same(x, torch.ones(5, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [5, 70])
def test_half_tensors_are_rounded_once_from_float_arithmetic(dtype, length):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)  # every value
    y = torch.randn(len(x)).to(dtype)
    actual, _ = both(lambda x, y: [x * y, x[1:] + y[:-1], x[::3] * 0.3, x > y], x, y)
    x, y = x.float(), y.float()
    assert_same(
        actual, [(x * y).to(dtype), (x[1:] + y[:-1]).to(dtype), (x[::3] * 0.3).to(dtype), x > y]
    )

    ones, index = torch.ones(3000, length, dtype=dtype), torch.zeros(3000, dtype=torch.int64)
    sums, _ = both(
        lambda x, i: [x.sum(0), x[:1].index_add(0, i, x)[0] - 1, x.T.cumsum(1)[:, -1]], ones, index
    )
    assert_same(sums, [torch.full((length,), 3000.0).to(dtype)] * 3)
    assert_same(both(torch.mean, ones * 60000)[0], (ones * 60000)[0, 0])


@pytest.mark.parametrize("number", [65536.0, 1e-8, 70000])
def test_a_single_number_on_the_device_is_not_rounded_to_a_half_tensors_dtype(number):
    x = torch.tensor([1e-3, 0.5, 1000.0]).half()
    check_equal(lambda x, s: [x * s, x / s, x.clone().mul_(s)], x, torch.tensor(number))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_adam_and_unscaling_skip_an_empty_parameter(name, dtype):
    def function(x):
        parameters = [nn.Parameter(x[:0]), nn.Parameter(x.clone())]
        gradients = [x[:0], x * 4]
        found = x.new_zeros(1, dtype=torch.float32)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, found + 0.25)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        getattr(torch.optim, name)(parameters, lr=0.5, fused=True).step()
        return parameters

    check_close(function, torch.randn(9).to(dtype))


def test_millions_of_terms_for_one_target_are_summed_in_blocks():
    """One work-item that added them all would also be off by two percent, as the CPU is."""
    labels = (torch.arange(2_300_000) % 1000 == 0).long()
    check_equal(torch.bincount, labels)
    (sums,), _ = both(lambda x: [x.bincount(torch.full_like(x, 0.1, dtype=torch.float32))], labels)
    assert sums.tolist() == pytest.approx([229_770, 230], rel=1e-3)
    index = torch.cat([torch.randint(3, (9000,)), torch.arange(3, 40)])
    check_equal(lambda x, i, y: x.index_add(0, i, y), whole(40, 33), index, whole(len(index), 33))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 17, 4099])
def test_cumsum_of_any_length(size):
    check_equal(lambda x: [x.cumsum(1), x.T.cumsum(0), (x > 0).cumsum(1)], whole(3, size))


def test_the_last_of_a_scatters_repeated_indices_wins():
    def function(x, index, source):
        return (
            x.scatter(1, index, source),
            x.scatter(1, index[:, :3], 7),
            (x > 0).scatter(1, index, source > 0),
        )

    check_equal(function, whole(3, 9), torch.randint(9, (3, 3000)), whole(3, 3000))


def test_dropout_draws_philox_and_the_generators_state_replays_it():
    words = [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]  # published, for a key and counter of 0
    for word in words:
        for limit in (word, word + 1):
            torch.manual_seed(0)
            drawn = torch.empty(4, device="pinion").bernoulli_(limit / 2**32)
            assert drawn.tolist() == [each < limit for each in words]

    def gradient(run):
        torch.manual_seed(3)
        x = torch.ones(500, device="pinion", requires_grad=True)
        output = run(lambda x: functional.dropout(x, 0.25) * x, x)
        return output, torch.autograd.grad(output.sum(), x)[0]

    before = staged()
    output, slope = gradient(lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    assert_same((output, slope), gradient(lambda layer, x: layer(x)))
    assert_same(slope, 2 * output)
    assert staged() == before
