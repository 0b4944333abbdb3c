"""Triton kernels, in programs that are written for a GPU. PyTorch on the CPU is the model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.libdevice import log1p  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def add(x, y, kernel=add_kernel, **options):
    out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, y, out, len(x), **options)
    return out


@triton.jit
def map_kernel(x, out, F: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(out + i, F(tl.load(x + i)))


def mapped(function, x, dtype=None):
    out = torch.empty(16, dtype=dtype or x.dtype, device="cuda")
    map_kernel[(1,)](x.cuda(), out, function)
    return out.cpu()


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.int64])
def test_a_sum_is_rounded_as_on_the_cpu(dtype):
    x, y = random(100, dtype=dtype), random(100, dtype=dtype, seed=1)
    assert torch.equal(add(x.cuda(), y.cuda(), BLOCK=32, num_warps=2).cpu(), x + y)


def test_arguments_may_share_a_storage():
    x = torch.arange(8.0, device="cuda")
    add_kernel[(1,)](x, x[4:], x[4:], 4, BLOCK=4)
    assert x.tolist() == [0, 1, 2, 3, 4, 6, 8, 10]


def test_a_kernel_reads_and_writes_pinned_memory():
    x = torch.ones(4).pin_memory()
    add_kernel[(1,)](x, x, x, 4, BLOCK=4)
    torch.cuda.synchronize()
    assert x.tolist() == [2, 2, 2, 2]


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match=r"cannot be accessed from Triton \(cpu tensor\?\)"):
        add(torch.ones(4), torch.ones(4).cuda(), BLOCK=4)


def test_what_the_compiler_refuses_is_refused():
    x = torch.ones(4, device="cuda")
    with pytest.raises(triton.CompilationError, match="power of 2"):
        add(x, x, BLOCK=3)
    with pytest.raises(KeyError, match="num_wraps was specified but unrecognised"):
        add(x, x, BLOCK=4, num_wraps=4)
    with pytest.raises(AssertionError, match="num_warps must be a power of 2"):
        add(x, x, BLOCK=4, num_warps=3)
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        softmax(x)


PLAIN = 2.0


@triton.jit
def reads_a_global(x):
    return x * PLAIN


@triton.jit
def calls_python(x):
    return random(x)


@triton.jit
def breaks(x):
    for _ in range(2):
        break
    return x


@triton.jit
def changes_a_shape(x):
    total = 0.0
    for _ in range(2):
        total += x
    return total


@pytest.mark.parametrize("function", [reads_a_global, calls_python, breaks, changes_a_shape])
def test_python_that_is_not_triton_is_refused(function):
    with pytest.raises((triton.CompilationError, RuntimeError), match=r"at \d+:\d+|Unsupported"):
        mapped(function, random(16))


@triton.jit
def softmax(x):
    e = (x - tl.max(x, 0)).to(tl.float32).exp()
    return e / e.sum()


@triton.jit
def centred(x):
    return x * 16 - tl.sum(x)


@triton.jit
def running_sum(x):
    return tl.cumsum(x, 0)


@triton.jit
def negative_part(x):
    return tl.where(x < 0, -x, 0.5) + (x > 1).to(x.dtype)


@triton.jit
def logic(x):
    return (x > -1 and x < 1 and not x > 0) or x > 2


@triton.jit
def clipped(x):
    return min(max(x, -0.5), 0.5)


@triton.jit
def position_of_largest(x):
    return x * 0 + tl.argmax(x, 0)


@triton.jit
def ascending(x):
    return tl.sort(x)


@triton.jit
def library_functions(x):
    x = x.to(tl.float32)
    return libdevice.tanh(x) + log1p(x * x) + tl.extra.cuda.libdevice.pow(tl.abs(x), 1.5)


MODELS = {
    "softmax": (softmax, lambda x: x.softmax(0)),
    "running_sum": (running_sum, lambda x: x.cumsum(0)),
    "negative_part": (negative_part, lambda x: torch.where(x < 0, -x, 0.5) + (x > 1)),
    "logic": (logic, lambda x: ((x > -1) & (x <= 0)) | (x > 2)),
    "clipped": (clipped, lambda x: x.clamp(-0.5, 0.5)),
    "centred": (centred, lambda x: x * 16 - x.sum()),
    "position_of_largest": (position_of_largest, lambda x: x * 0 + x.argmax()),
    "ascending": (ascending, lambda x: x.sort().values),
    "library_functions": (library_functions, lambda x: x.tanh() + (x * x).log1p() + x.abs() ** 1.5),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", MODELS)
def test_a_function_agrees_with_its_model(name, dtype):
    function, model = MODELS[name]
    x = (torch.arange(16) * 7 % 16 - 6).to(dtype) / 4  # sums of these are exact in any order
    assert_close(mapped(function, x), model(x.float()).to(dtype))


def test_a_kernel_sees_the_names_of_the_function_around_it():
    factor = tl.constexpr(3)

    @triton.jit
    def scaled(x):
        return x * factor

    @triton.jit
    def twice(x):
        return scaled(scaled(x))

    assert mapped(twice, torch.arange(16)).tolist() == list(range(0, 144, 9))


def test_scalars_and_loop_variables_have_tritons_types():
    @triton.jit
    def kernel(out, n, scale, wide: tl.int64):
        for i in range(n):
            tl.store(out + i, i.to(tl.float32) * scale.to(tl.float64) + (wide << 40 >> 40))

    out = torch.zeros(3, dtype=torch.float64, device="cuda")
    kernel[(1,)](out, 3, 0.1, 2)
    assert out.tolist() == [i * torch.tensor(0.1).item() + 2 for i in range(3)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_matrix_product_accumulates_over_blocks(dtype):
    @triton.jit
    def kernel(a, b, out, k):
        i = tl.arange(0, 16)
        total = tl.zeros((16, 16), tl.float32)
        for start in tl.range(0, k, 16):
            left = tl.load(a + i[:, None] * k + start + i[None, :])
            right = tl.load(b + (start + i[:, None]) * 16 + i[None, :])
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + i[:, None] * 16 + i[None, :], total)

    a, b = random(16, 48, dtype=dtype), random(48, 16, dtype=dtype, seed=1)
    out = torch.empty(16, 16, device="cuda")
    kernel[(1,)](a.cuda(), b.cuda(), out, 48)
    assert_close(out.cpu(), a.float() @ b.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32])
def test_atomics_count_every_program_and_lane(dtype):
    @triton.jit
    def kernel(counts):
        i = tl.arange(0, 8)
        tl.atomic_add(counts + i % 2, 1, i < 7)

    counts = torch.zeros(2, dtype=dtype, device="cuda")
    kernel[(2, 3, 2)](counts)
    assert counts.tolist() == [48, 36]


def test_random_numbers_are_those_of_philox():
    @triton.jit
    def kernel(bits, uniform):
        i = tl.arange(0, 1024)
        tl.store(bits + i, tl.randint(0, i))
        tl.store(uniform + i, tl.rand(7, i))

    bits, uniform = torch.empty(1024, dtype=torch.int32).cuda(), torch.empty(1024).cuda()
    kernel[(1,)](bits, uniform)
    assert bits[0].item() == 0x6627E8D5  # Philox4x32-10 of a zero key and counter
    assert_close(uniform.cpu().sort().values, torch.linspace(0, 1, 1024), atol=0.06, rtol=0)


def test_autotuning_uses_a_configuration_that_survives_pruning():
    tuned = triton.autotune(
        [triton.Config({"BLOCK": size}) for size in (3, 8, 16)],
        key=["n"],
        prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]},
    )(add_kernel)
    x = random(20)
    assert torch.equal(add(x.cuda(), x.cuda(), tuned).cpu(), x + x)
    assert tuned.best_config.kwargs["BLOCK"] in (8, 16)


def test_heuristics_choose_an_argument():
    kernel = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
    x = random(20)
    assert torch.equal(add(x.cuda(), x.cuda(), kernel(add_kernel)).cpu(), x + x)


def test_a_descriptor_pads_its_tensor_with_zeros():
    @triton.jit
    def kernel(source, target):
        target.store([0, 0], source.load([4, 0]) + 1)

    x, out = random(8, 8), torch.empty(8, 8, device="cuda")
    kernel[(1,)](*(TensorDescriptor.from_tensor(each, [8, 8]) for each in (x.cuda(), out)))
    assert torch.equal(out.cpu(), torch.cat([x[4:], torch.zeros(4, 8)]) + 1)


def test_tuples_and_reinterpreted_tensors_are_arguments():
    @triton.jit
    def kernel(pair):
        tl.store(pair[1], tl.load(pair[0]))

    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    kernel[(1,)]((triton.reinterpret(torch.ones(1).cuda(), tl.int32), out))
    assert out.item() == 0x3F800000


def test_threads_launch_at_the_same_time():
    def work(number):
        x = torch.full((256,), number, device="cuda")
        return add(x, x, BLOCK=8).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [512 * number for number in range(8)]


def test_the_driver_describes_the_current_device():
    driver = triton.runtime.driver.active
    major, minor = torch.cuda.get_device_capability()
    target = driver.get_current_target()
    assert (target.backend, target.arch) == ("cuda", major * 10 + minor)
    assert driver.get_active_torch_device() == torch.ones(1).cuda().device
    count = torch.cuda.get_device_properties(0).multi_processor_count
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == count


def test_do_bench_times_a_kernel():
    x = torch.ones(4, device="cuda")
    assert triton.testing.do_bench(lambda: add(x, x, BLOCK=4), warmup=1, rep=5) > 0


def test_a_graph_replays_a_kernel_on_new_values():
    x = torch.ones(4, device="cuda")
    add(x, x, BLOCK=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = add(x, x, BLOCK=4)
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [6, 6, 6, 6]


def test_a_compiled_function_launches_a_kernel():
    def double(x):
        out = torch.empty_like(x)
        add_kernel[(1,)](x, x, out, 4, BLOCK=4)
        return out

    assert torch.compile(double, backend="aot_eager")(torch.ones(4).cuda()).tolist() == [2] * 4


def test_a_triton_op_runs_eagerly_and_in_a_whole_graph():
    @torch.library.triton_op("cuda_triton::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(add_kernel)[(1,)](x, x, out, 4, BLOCK=4)
        return out

    x = torch.ones(4, device="cuda")
    assert double(x).tolist() == [2] * 4
    assert torch.compile(lambda x: double(x + 1), fullgraph=True)(x).tolist() == [4] * 4
