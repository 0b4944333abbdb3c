"""The opencl driver under the profiler, the race checker and Oclgrind."""

import ctypes
import itertools
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from opencl_support import check_close, check_equal, whole
from support import path_with, run_command
from torch.nn import functional

pytestmark = pytest.mark.setups("opencl")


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
