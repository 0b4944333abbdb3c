"""The opencl driver's operators against the CPU's, where PyTorch's small samples do not reach."""

import copy
import ctypes
import itertools
import math
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from support import ROOT, assert_same, path_with, run_command
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_pinion._demo import graphs, ratings, recommend, train

pytestmark = pytest.mark.setups("opencl")

CORA = ROOT.parent / "shared" / "data" / "cora.zip"
aten = torch.ops.aten
EDGES = torch.tensor([math.nan, -math.inf, -3e38, -1.5, -0.0, 0.0, 1e-30, 0.5, 2.0, 90.0, math.inf])


def staged():
    return Counter(pinion.fallback_counts())


def calls_run():
    return sum(operator.calls for operator in pinion._C.listed_operators())


def both(function, *arguments):
    """The device's result, for which no call may be staged, and the CPU's."""
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to("pinion"), arguments)
    before = staged()
    actual = function(*moved)
    assert staged() == before
    return actual, function(*arguments)


def check_equal(function, *arguments):
    assert_same(*both(function, *arguments))


def check_close(function, *arguments, **tolerances):
    actual, expected = both(function, *arguments)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, **tolerances)


def whole(*sizes, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-9, 10, sizes).to(dtype)


@pytest.fixture
def clblast():
    before = staged()
    torch.ones(1, 1, device="pinion").mm(torch.ones(1, 1, device="pinion"))
    if "aten::mm" in staged() - before:
        pytest.skip("the driver was built without CLBlast")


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


@pytest.mark.usefixtures("clblast")
def test_products_of_views():
    def function(a, b):
        out = torch.empty_like(b[:, :70]).T
        return (
            a @ b,
            b.T @ a.T,
            a[1:, 3:40] @ b[3:40, 5:],
            a[::2, ::2] @ b[::2, :1],
            a[:1].expand(9, -1) @ b,
            torch.mm(a, b[:, :50], out=out),
            torch.addmm(b[0], a, b, beta=2, alpha=-3),
            b.clone().addmm_(a[:50], b),
        )

    check_equal(function, whole(70, 50), whole(50, 90))


@pytest.mark.usefixtures("clblast")
def test_a_product_ignores_nan_that_it_does_not_add():
    def function(nan, a):
        return torch.addmm(nan, a, a, beta=0), torch.mm(a, a, out=nan)

    check_equal(function, torch.full((40, 40), math.nan), whole(40, 40))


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


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_profile_has_a_kernels_time_on_the_device(is_legacy):
    """The stream's own events bound the kernels' times."""
    x = torch.ones(1 << 22, device="pinion")
    x.exp()
    start, end = (torch.pinion.Event(enable_timing=True) for _ in range(2))
    legacy = torch.autograd.profiler.profile(use_device="pinion")
    with legacy if is_legacy else torch.profiler.profile() as profile:
        start.record()
        for _ in range(5):
            x.exp()
        end.record()
    end.synchronize()
    (exp,) = (each for each in profile.key_averages() if each.key == "aten::exp")
    assert 0 < exp.device_time_total <= 1000 * start.elapsed_time(end) + 5
    if not is_legacy:
        kernels = [
            each.time_range for each in profile.events() if each.name == "kernel of aten::exp"
        ]
        assert sum(each.elapsed_us() for each in kernels) == pytest.approx(exp.device_time_total)
        assert len(kernels) == 5
        assert all(one.end <= other.start + 1 for one, other in itertools.pairwise(kernels))


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize("seed", range(30))
def test_products_of_any_sizes_and_strides(seed):
    rng = random.Random(seed)
    batch, (m, n, k) = rng.randint(1, 3), (rng.choice([1, 7, 8, 17, 32, 33, 100]) for _ in range(3))
    layouts = [(rng.choice([1, batch]), rng.random() < 0.5, rng.randint(1, 2)) for _ in range(3)]

    def function(data):
        def matrices(place, rows, columns, count, flips, step):
            part = data[place, :count, :, ::step]
            return (part.mT if flips else part)[:, :rows, :columns]

        a, b = (
            matrices(i, *s, *layouts[i]).expand(batch, *s) for i, s in enumerate([(m, k), (k, n)])
        )
        out = matrices(2, m, n, batch, *layouts[2][1:])
        return out[0].addmm_(a[0], b[0], beta=2, alpha=-1).clone(), torch.bmm(a, b, out=out), data

    check_equal(lambda data: function(data.clone()), whole(3, 3, 200, 200))


def make_problem(name):
    """A model, its inputs, and its loss."""
    x, labels = torch.randn(300, 20), torch.randint(4, (300,))
    if name in ("classifier", "regressor"):
        model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.GELU())
        model.append(nn.Linear(32, 4))
        if name == "regressor":
            return model, [x], lambda scores: functional.mse_loss(scores, x[:, :4].to(scores))
        inputs = [x]
    else:
        model = getattr(import_pyg().nn, name)(20, 32, num_layers=2, out_channels=4)
        inputs = [x, torch.randint(300, (2, 1500))]
    return model, inputs, lambda scores: functional.cross_entropy(scores, labels.to(scores.device))


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}), (torch.optim.Adam, {"lr": 0.01})],
    ids=["SGD", "Adam"],
)
@pytest.mark.parametrize("name", ["classifier", "regressor", "GCN", "GraphSAGE"])
def test_models_train_as_on_the_cpu_with_nothing_staged(name, optimizer_class, options):
    model, inputs, loss_of = make_problem(name)

    def fit(device):
        trained, losses = copy.deepcopy(model).to(device), []
        optimizer = optimizer_class(trained.parameters(), weight_decay=1e-3, **options)
        moved = [tensor.to(device) for tensor in inputs]
        torch.manual_seed(1)
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(loss_of(trained(*moved)))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 0.5)
            optimizer.step()
        return losses, trained.state_dict()

    before = staged()
    actual = fit("pinion")
    added = staged() - before
    torch.testing.assert_close(actual, fit("cpu"), check_device=False, rtol=1e-4, atol=1e-4)
    assert not added


def train_graph_demo(device):
    graph = graphs.read_cora(CORA) if CORA.exists() else graphs.generate(nodes=2000)
    return train.run(graph, *train.split(graph, 0), torch.device(device), 10, 0).accuracy


def train_rating_demo(device):
    data = ratings.generate()
    return recommend.run(data, *recommend.split(data, 0), torch.device(device), 1, 0).rmse


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize("demo", [train_graph_demo, train_rating_demo])
def test_the_demos_reach_the_cpus_quality_with_few_calls_staged(demo):
    before, run = staged(), calls_run()
    quality = demo("pinion")
    added = staged() - before
    assert added.total() < 0.02 * (calls_run() - run + added.total()), added
    assert quality == pytest.approx(demo("cpu"), abs=0.005)


def test_the_race_checker_sees_the_drivers_operators():
    x, side = torch.ones(4, device="pinion"), torch.Stream("pinion")
    torch.pinion.synchronize()

    def program(waits):
        with pinion.check_races():
            with side:
                x.add_(1)
            if waits:
                torch.pinion.current_stream().wait_stream(side)
            x.relu()

    program(waits=True)
    torch.pinion.synchronize()
    with pytest.raises(pinion.RaceError, match=r"(?s)aten::add_ writes.*aten::relu reads"):
        program(waits=False)


def test_native_handle_is_the_streams_command_queue():
    finish = ctypes.CDLL("libOpenCL.so.1").clFinish
    x, side = torch.ones(1 << 22, device="pinion"), torch.Stream("pinion")
    torch.pinion.synchronize()
    with side:
        for _ in range(20):
            x.exp()
    done = side.record_event()
    assert side.native_handle != torch.pinion.current_stream().native_handle
    assert finish(ctypes.c_void_p(side.native_handle)) == 0
    assert done.query()


def launch_each_kernel():
    """In both of the driver's programs, with sizes that need several passes and leave a tail."""

    def function(x, index):
        strided = x.T[:, ::2] * x[::2, 0] + 1
        reductions = x.sum(0), x.max(0), x.argmin(), (x > 0).any(1)
        added = x.index_add(0, index, x[index]), x.scatter_add(0, index.view(-1, 5), x)
        return x + x, strided, reductions, added, (x > 0)[index], x.nonzero()

    def loss(x, labels, weight):
        value = functional.cross_entropy(x.requires_grad_(), labels, weight, ignore_index=2)
        return value, torch.autograd.grad(value, x)

    torch.manual_seed(0)
    for dtype in (torch.float32, torch.int64):
        check_equal(function, whole(37, 6, dtype=dtype), torch.randint(37, (70,)))

    def layers(x, labels):
        pooled = functional.max_pool2d(x.requires_grad_(), 3, 2, 1) + functional.avg_pool2d(
            x, 3, 2, 1
        )
        halves = x.half()[..., 1:] * 2, x.bfloat16()[:, 0] * 2
        others = labels.bincount(), x.cumsum(1), x.double().reciprocal()
        return pooled, torch.autograd.grad(pooled.sum(), x), halves, others

    check_close(layers, torch.randn(2, 7, 9), torch.zeros(1100, dtype=torch.int64))
    assert 0 < torch.empty(37, device="pinion").bernoulli_(0.5).sum() < 37
    check_close(loss, torch.randn(37, 6), torch.randint(6, (37,)), torch.rand(6))


def test_oclgrind_finds_no_race_or_bad_access(tmp_path):
    """Its device is no CPU, so this also runs the kernels as a GPU would."""
    if (oclgrind := shutil.which("oclgrind")) is None:
        pytest.skip("needs oclgrind")
    log = tmp_path / "reports"
    # It loses track of uninitialised bytes when parts of a buffer are written, as in a pool.
    checks = ["--check-api", "--data-races", "--log", str(log)]
    code = f"from {Path(__file__).stem} import *; pinion.register('opencl'); launch_each_kernel()"
    folders = f"{Path(__file__).parent}:{Path(__file__).parents[2] / 'benchmarks'}"
    run_command(oclgrind, *checks, sys.executable, "-c", code, PYTHONPATH=path_with(folders))
    assert log.read_text() == ""
