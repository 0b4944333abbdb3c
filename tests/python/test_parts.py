"""Operators that run from the opencl driver's kernels, in random shapes, against the CPU."""

import random
import threading

import pytest
import torch
from opencl_support import both, check_equal, staged, whole
from support import assert_same, run_python
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.setups("opencl")


def with_gradients(function):
    def run(*tensors):
        result = function(*(tensor.requires_grad_() for tensor in tensors))
        weights = (torch.arange(result.numel()) % 5 - 2).view(result.shape).to(result)
        return result, *torch.autograd.grad(result, tensors, weights)

    return run


@pytest.mark.parametrize("seed", range(40))
def test_convolutions_of_whole_numbers_are_exact_and_laid_out_as_on_the_cpu(seed):
    rng = random.Random(seed)
    rank, groups, transposed = rng.randint(1, 3), rng.randint(1, 3), rng.random() < 0.4
    kernel, stride, dilation = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(3))
    padding = [rng.randint(0, 1) for _ in range(rank)]
    extra = [rng.randrange(step) * transposed for step in stride]
    inputs, outputs = rng.randint(2, 3), rng.randint(2, 3)
    x = whole(rng.randint(1, 3), inputs * groups, *[rng.randint(7, 9) for _ in range(rank)])
    if rank == 2 and seed % 2:
        x = x.to(memory_format=torch.channels_last)
    sizes = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    options = stride, padding, dilation, transposed, extra, groups
    convolve = with_gradients(lambda *tensors: torch.convolution(*tensors, *options))
    actual, expected = both(convolve, x, whole(*sizes, *kernel), whole(outputs * groups))
    assert_same(actual, expected)
    assert actual[0].is_contiguous() == expected[0].is_contiguous()
    flags = None, *options, False, False, False, False
    check_equal(lambda *pair: torch._convolution(*pair, *flags), x.detach(), whole(*sizes, *kernel))


def test_a_large_batch_is_convolved_in_parts_that_bound_its_memory():
    x, weight = whole(14, 1, 256, 256), whole(1, 1, 11, 11).sign()
    torch.pinion.reset_peak_memory_stats()
    before = torch.pinion.memory_allocated()
    actual, expected = both(with_gradients(functional.conv2d), x, weight)
    assert_same(actual, expected)
    assert torch.pinion.max_memory_allocated() - before < 0.3 * 121 * actual[0].nbytes


@pytest.mark.parametrize("seed", range(60))
def test_index_put_agrees_with_the_cpu(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
    x = whole(*sizes, 2)[..., 0] if seed % 2 else whole(*sizes)
    shape = rng.choice([(), (4,), (2, 3)])
    chosen = rng.sample(range(len(sizes)), rng.randint(1, len(sizes)))
    indices = [torch.randint(-n, n, shape) if d in chosen else None for d, n in enumerate(sizes)]
    if seed % 5 == 0:
        indices = [None] * chosen[0] + [torch.rand(sizes[chosen[0] :][:2]) < 0.5]
    taken = torch.ops.aten.index(x, indices)
    accumulates = seed % 3 > 0
    values = whole(*taken.shape[rng.randint(0, 1) :]) if accumulates else torch.tensor(11.0)

    def put(x, indices, values):
        view = torch.stack([x, x], -1).transpose(0, -1).clone()
        torch.ops.aten.index_put_(view[seed % 2].movedim(-1, 0), indices, values, accumulates)
        return view, torch.ops.aten.index_put(x, indices, values, accumulates)

    check_equal(put, x, indices, values)


@pytest.mark.parametrize("bad", [(0, 4), (-4, 0), (3, 0), (0, -5)])
def test_index_put_checks_each_index_before_it_writes(bad):
    x = torch.zeros(3, 4, device="pinion")
    indices = [torch.tensor([1, each], device="pinion") for each in bad]
    with pytest.raises(IndexError, match="out of bounds"):
        x.index_put_(indices, torch.ones(2, device="pinion"), accumulate=True)
    assert not x.any()
    check_equal(lambda x, i: x.index_put([i, i], x[0, :2] + 1, True), x.cpu(), torch.tensor([1, 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(6),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4).eval(),
        nn.GroupNorm(2, 4),
        nn.LogSigmoid(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_results_have_the_cpus_dtypes_and_strides_so_the_backward_pass_may_be_staged(layer, dtype):
    def saved(device):
        tensors = []
        x = torch.ones(2, 4, 5, 6, dtype=dtype).to(device, memory_format=torch.channels_last)
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, print):
            tensors.append(layer.to(device, dtype)(x.requires_grad_()))
        return [(each.shape, each.dtype, each.squeeze().stride()) for each in tensors]

    before = staged()
    assert saved("pinion") == saved("cpu")
    assert staged() == before


def test_a_result_never_shares_memory_with_an_input():
    x = torch.ones(1, 2, 3, 3, device="pinion")
    for result in (
        functional.unfold(x, 1),
        functional.interpolate(x, 3),
        x.roll(0, 0),
        x.nan_to_num(),
    ):
        result.zero_()
    assert x.all()


def test_decompositions_are_hidden_from_modes_subclasses_and_dynamo():
    seen = []

    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(4, 6, device="pinion")
    functional.silu(x.as_subclass(Loud))
    assert seen == [functional.silu]

    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def function(x):
        torch._dynamo.graph_break()
        return torch.compiler.disable(functional.layer_norm, recursive=False)(x, [6])

    before = staged()
    torch.testing.assert_close(function(x).cpu(), functional.layer_norm(x.cpu(), [6]))
    assert not any("var_mean" in str(graph.graph) for graph in graphs)
    assert staged() == before


def test_one_threads_missing_part_does_not_affect_another():
    x, results = torch.randn(4, 6), []

    def work(tensor):
        on_device = tensor.to("pinion")
        results.extend(functional.layer_norm(on_device, [6]).cpu().float() for _ in range(50))

    before = staged()
    threads = [threading.Thread(target=work, args=[each]) for each in (x, x.double(), x)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [functional.layer_norm(x, [6])] * 150)
    assert staged() - before == {"aten::native_layer_norm": 50}


@pytest.mark.parametrize("bad", [1.5, -0.1, torch.nan])
def test_binary_cross_entropy_still_refuses_what_is_no_probability(bad):
    x = torch.rand(5)
    torch.testing.assert_close(
        *both(functional.binary_cross_entropy, x, x.round()), check_device=False
    )
    x[3] = bad
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        functional.binary_cross_entropy(x.to("pinion"), torch.ones(5, device="pinion"))


@pytest.mark.parametrize("kind", ["causal", "rows", "keys"])
def test_long_attention_keeps_only_a_block_of_its_weights(kind):
    mask = {"rows": torch.randn(3000, 3000), "keys": torch.randn(1, 1, 1, 3000)}.get(kind)

    def attend(*tensors):
        own = None if mask is None else mask.to(tensors[0].device)
        return functional.scaled_dot_product_attention(
            *tensors, own, is_causal=mask is None, enable_gqa=True
        )

    torch.pinion.reset_peak_memory_stats()
    before = torch.pinion.memory_allocated()
    inputs = torch.randn(1, 6, 3000, 8), torch.randn(1, 2, 3000, 8), torch.randn(1, 2, 3000, 8)
    torch.testing.assert_close(
        *both(with_gradients(attend), *inputs), check_device=False, rtol=1e-4, atol=1e-4
    )
    assert torch.pinion.max_memory_allocated() - before < 6 * 3000 * 3000 * 4


def test_a_call_whose_parts_run_out_of_memory_is_staged():
    run_python("""
        pinion.register("opencl", device_memory_limit=48 << 20)
        x, weight = torch.ones(1, 32, 64, 64), torch.ones(32, 1, 7, 7)
        result = torch.conv2d(x.to("pinion"), weight.to("pinion"), padding=3, groups=32)
        assert result.cpu().equal(torch.conv2d(x, weight, padding=3, groups=32))
        assert pinion.fallback_counts() == {"aten::convolution": 1}
        with pytest.raises(torch.OutOfMemoryError, match="scratch"):
            (long := torch.ones(1, 1 << 20, device="pinion")) @ long.T
    """)


@pytest.mark.parametrize("seed", range(60))
def test_interpolation_agrees_with_the_cpu_at_any_scale(seed):
    rng = random.Random(seed)
    rank = rng.randint(1, 3)
    x = torch.randn(1, 2, *(rng.randint(1, 23 if rank < 3 else 7) for _ in range(rank)))
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    for mode in ("nearest", "nearest-exact", *smooth):
        corners = {"align_corners": rng.random() < 0.5} if mode in smooth else {}
        scale, size = rng.choice([1.01, 1.1, 1.5, 2, 2.1, 3]), rng.randint(1, 40)
        for options in ({"scale_factor": scale}, {"size": size}):
            actual = functional.interpolate(x.to("pinion"), mode=mode, **options, **corners)
            expected = functional.interpolate(x, mode=mode, **options, **corners)
            torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_result_is_on_the_device_even_if_the_first_argument_is_a_cpu_scalar():
    index = torch.zeros(2, dtype=torch.int64, device="pinion")
    result = torch.take(torch.tensor(3.0), index)
    assert (result.device, result.tolist()) == (index.device, [3, 3])


def test_a_loss_still_refuses_a_weight_of_another_dtype():
    x, labels = torch.ones(2, 3, device="pinion"), torch.tensor([0, 1], device="pinion")
    with pytest.raises(RuntimeError, match="expected scalar type"):
        functional.cross_entropy(x, labels, x[0].half())
