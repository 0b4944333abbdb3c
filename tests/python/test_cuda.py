"""The cuda driver from Python. tests/cuda has what needs a stand-in for PyTorch's CUDA backend."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_pinion as pinion
from support import ROOT, assert_same, built_library, run_command, run_python

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.mark.setups("host")
def test_without_a_gpu_the_driver_says_so_and_nothing_is_registered():
    built_library("pinion_driver_cuda")
    run_python("""
        with pytest.raises(RuntimeError, match="no NVIDIA (driver|GPU) was found"):
            pinion.register("cuda")
        pinion.register("host")
    """)


@pytest.mark.setups("host")
def test_the_driver_links_neither_libtorch_nor_a_shared_runtime_and_exports_one_function():
    driver = built_library("pinion_driver_cuda")

    def readelf(option):
        return subprocess.run(["readelf", "-W", option, driver], capture_output=True, text=True)

    needed = re.findall(r"NEEDED.*\[(.*)\]", readelf("--dynamic").stdout)
    assert needed
    assert not [name for name in needed if re.search("torch|c10|cuda", name)]
    assert re.findall(r"FUNC +GLOBAL +DEFAULT +\d+ (\S+)", readelf("--dyn-syms").stdout) == [
        "pinion_driver"
    ]


@pytest.mark.setups("host")
def test_without_cuda_kernels_operators_stage_with_one_warning():
    run_python(f"""
        with pytest.warns(UserWarning, match="autograd on `cuda` tensors"):
            pinion.register({built_library("test_driver_cuda")!r})
        x = torch.ones(3, device="pinion")
        with pytest.warns(UserWarning, match="no CUDA kernels") as caught:
            assert (x + x).cos().equal((x * 2).cos())
        assert len(caught) == 1
    """)


@pytest.mark.setups("host")
def test_the_proxy_passes_on_every_function_of_pytorchs_host_allocator():
    include = Path(torch.__file__).parent / "include"
    virtual = set()
    for header, name in [
        ("ATen/core/CachingHostAllocator.h", "HostAllocator"),
        ("c10/core/Allocator.h", "Allocator"),
    ]:
        body = re.search(
            rf"^struct \w+ {name}\b.*?^}};", (include / header).read_text(), re.M | re.S
        )
        virtual |= set(re.findall(r"^ *virtual [^(~]*?(\w+)\(", body[0], re.M))
    source = (ROOT / "backend/torch/cuda_host_allocator.cpp").read_text()
    assert virtual - set(re.findall(r"APPLY\((\w+)\)", source)) == {"allocate", "record_event"}


DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"


@pytest.mark.setups("cuda", "cuda-stand-in")
@pytest.mark.parametrize("name", DTYPES.split())
def test_the_driver_converts_as_the_cpu_does(name):
    numbers = torch.cat([torch.rand(300).double() * 127, torch.arange(100)])
    source = numbers.to(getattr(torch, name)).view(20, 4, 5)
    wide = torch.tensor([2**62 + 2**38 + 1, -(2**24) - 1, 65520, 257]).to(source.dtype)
    if source.is_floating_point():
        wide = torch.cat([wide, torch.tensor([torch.nan, -torch.inf, 1e-7]).to(source.dtype)])
    before = pinion.fallback_counts()
    for dtype in (getattr(torch, other) for other in DTYPES.split()):
        assert_same(
            source.to("pinion").permute(2, 0, 1)[1:].to(dtype).cpu(),
            source.permute(2, 0, 1)[1:].to(dtype),
        )
        if dtype.is_floating_point or not source.is_floating_point():
            assert_same(wide.to("pinion").to(dtype).cpu(), wide.to(dtype))
    assert pinion.fallback_counts() == before


@pytest.mark.setups("cuda", "cuda-stand-in", "unregistered")
@pytest.mark.parametrize("pin", [pinion.pin_, lambda table: table.pin_memory()])
def test_a_gpu_reads_a_pinned_table_in_place(pin):
    if not (HAS_GPU or hasattr(torch, "pinion")):
        pytest.skip("needs a GPU")
    gpu = torch.empty(0, device="pinion" if hasattr(torch, "pinion") else "cuda").device
    values = torch.randn(3, 5, requires_grad=True)
    table, query = pinion.HashTensor([7, 8, 9], values), torch.tensor([9, 1, 7], device=gpu)
    with pytest.raises(RuntimeError, match="only in pinned memory"):
        table[query]
    table = pin(table)
    rows = table.get(query, default=0)
    assert rows.device == table.find(query).device == gpu
    assert_same(rows, torch.stack([values[2], torch.zeros(5), values[0]]))
    rows.sum().backward()
    assert values.grad[:, 0].tolist() == [1, 0, 1]


@needs_gpu
@pytest.mark.setups("unregistered")
def test_a_lookup_on_cuda_tensors_does_not_synchronise():
    keys = torch.arange(1000, device="cuda") * 3
    table = pinion.HashTensor(keys, keys.float())
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        table[keys + 0], table.find(keys + 0)  # a kernel's first launch may wait
        torch.cuda._sleep(2_000_000_000)
        rows, found = table[keys + 3], table.find(keys + 3)
        assert not stream.query()
    stream.synchronize()
    assert (rows[0].item(), found[-1].item()) == (3, -1)


@needs_gpu
@pytest.mark.setups("unregistered")
def test_cuda_sees_pinned_memory_and_a_freed_block_waits_for_its_copy():
    assert pinion.pinned_empty(3).is_pinned()
    assert pinion.pin_(torch.ones(3)).is_pinned()
    source = pinion.pinned_empty(1000).fill_(1)
    torch.cuda._sleep(1_000_000_000)
    copied = source.to("cuda", non_blocking=True)
    del source
    pinion.pinned_empty(1000).fill_(2)
    assert copied.sum().item() == 1000


@needs_gpu
@pytest.mark.setups("unregistered")
def test_a_table_compiles_with_cuda_graphs_and_sees_later_changes():
    keys = torch.arange(100, device="cuda") * 3
    table = pinion.HashTensor(keys, keys.float())
    run = torch.compile(lambda query: table.get(query + 3, default=0) * 2, mode="reduce-overhead")
    for step in range(4):
        table[[3]] = step
        assert run(keys[:2]).tolist() == [2 * step, 12]


@needs_gpu
@pytest.mark.setups("cuda")
def test_cuda_reports_the_memory_of_its_kernels_results():
    before = torch.cuda.memory_allocated()
    result = torch.ones(1 << 20, device="pinion").cos()
    assert torch.cuda.memory_allocated() - before == result.nbytes


@pytest.mark.setups("cuda", "cuda-stand-in")
def test_forking_warns_of_private_memory_that_is_pinned_in_place(recwarn):
    def warnings_of_a_fork():
        recwarn.clear()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        return [str(each.message) for each in recwarn if "pin_" in str(each.message)]

    private = pinion.pin_(torch.empty(65 << 20, dtype=torch.uint8))
    (message,) = warnings_of_a_fork()
    assert re.search("65 MiB.*share_memory_", message)
    pinion.pin_(private.share_memory_())
    assert warnings_of_a_fork() == []


@pytest.mark.setups("cuda", "cuda-stand-in")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_mapping_can_be_pinned(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(5000))
    mapped = pinion.pin_(torch.from_numpy(np.load(tmp_path / "rows.npy", mmap_mode="r")))
    assert_same(mapped.to("pinion", non_blocking=True), torch.arange(5000))


@pytest.mark.setups("cuda", "cuda-stand-in")
def test_wide_copies_agree_with_the_cpu_at_any_offset_and_length():
    rng, dtypes = random.Random(0), [getattr(torch, name) for name in DTYPES.split()]
    before = pinion.fallback_counts()
    for _ in range(300):
        source = torch.randint(100, (3, 2, 48)).to(rng.choice(dtypes))
        target = torch.zeros(3, 2, 48, dtype=rng.choice([source.dtype, rng.choice(dtypes)]))
        length, order = rng.choice([1, 7, 16, 30, 48]), rng.sample(range(3), 3)
        starts = [min(rng.choice([0, 0, 1, 16]), 48 - length) for _ in range(2)]
        pairs = [(source, target), (source.to("pinion"), target.to("pinion"))]
        for pair in pairs:
            read, written = (
                x.narrow(2, start, length) for x, start in zip(pair, starts, strict=True)
            )
            written.permute(order).copy_(read.permute(order))
        assert_same(pairs[1][1], target)
    assert pinion.fallback_counts() == before


@pytest.mark.setups("host")
def test_the_ptx_loads_buckets_and_packs_in_wide_accesses():
    tritons = Path(torch.__file__).parents[1] / "triton/backends/nvidia/bin"
    if not (tool := shutil.which("cuobjdump") or shutil.which("cuobjdump", path=tritons)):
        pytest.skip("needs cuobjdump")
    ptx = run_command(tool, "--dump-ptx", built_library("pinion_driver_cuda")).stdout

    def count(kernel, instruction):
        codes = [part for part in ptx.split(".entry")[1:] if kernel in part.partition("(")[0]]
        return min(len(re.findall(instruction, code)) for code in codes)

    wide = r"\.global(\.\w+)*\.(v4\.[buf]32|v2\.[buf]64)"
    assert count("FindRow", "ld" + wide) >= 4
    assert count("GatherRows", "shfl") > 0
    assert min(count("CopyItemILj4", access + wide) for access in ("ld", "st")) > 0
