"""`as_cuda()` and `run`. The programs are in as_cuda/, and are written for a GPU."""

import signal
import subprocess
import sys

import pytest
from support import ROOT, has_opencl, run_command, run_python

pytestmark = pytest.mark.setups("unregistered")

PROGRAMS = ROOT / "tests/python/as_cuda"
RUN = [sys.executable, "-m", "torch_pinion", "run"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
PYTEST += ["-o", "python_files=cuda_*.py check_*.py", "--tb=short"]
PYTEST += ["--pinion-as-cuda", "--pinion-check"]
thorough = pytest.mark.skipif("not config.option.libraries", reason="make test-as-cuda runs it")


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }.items():
        monkeypatch.setenv(name, value)


def outcome(*command, timeout=300):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


@pytest.mark.parametrize(
    "driver", ["sim", *(pytest.param(each, marks=thorough) for each in ("host", "opencl"))]
)
def test_a_test_suite_for_cuda_passes(driver):
    """Only check_*.py know of Pinion. `make gpu-check` runs the others on a real GPU."""
    if driver == "opencl" and not has_opencl():
        pytest.skip("needs OpenCL")
    run_command(*PYTEST, PROGRAMS, PINION_DRIVER=driver)


@thorough
def test_all_of_op_db_runs_or_is_refused_as_on_cuda(monkeypatch):
    monkeypatch.setenv("PINION_FULL", "1")
    monkeypatch.setenv("PINION_DRIVER", "host")
    result = outcome(*PYTEST, PROGRAMS / "cuda_op_db.py", timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr


def test_nothing_is_patched_until_it_is_asked_for_and_a_gpu_is_never_hidden():
    run_python("""
        import os, sys, pytest
        from unittest import mock
        early, zeros = torch.device("cuda:1"), torch.zeros
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            pytest.raises(RuntimeError, pinion.as_cuda).match("would hide")
        pinion.register("sim", "other")
        assert torch.zeros is zeros and not torch.cuda.is_available()
        assert "torch_pinion._as_cuda" not in sys.modules and "PINION_SETUP" not in os.environ
        pinion.as_cuda(), pinion.as_cuda()
        x = torch.ones(1).to(early)
        assert x.is_cuda and x.is_other and x.device == torch.device("other:1")
        assert x.device.type == "cuda" and type(x.device.type) is str
        assert zeros(1, device="cuda").is_other and torch.zeros is zeros
        child = "import torch; assert torch.ones(1, device='cuda:1').is_other"
        assert os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-c", child]) == 0
    """)


def test_a_compiler_that_was_imported_first_learns_of_the_stand_ins():
    run_python("""
        import torch._dynamo
        pinion.as_cuda()
        def count(x):
            return x + torch.cuda.is_available() + torch.cuda.is_initialized()
        assert torch.compile(count, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 2
    """)


def test_a_kernel_for_cuda_is_found_although_the_program_has_frozen_its_objects():
    run_python("""
        import gc
        library = torch.library.Library("frozen", "DEF")
        library.define("which(Tensor x) -> Tensor")
        library.impl("which", lambda x: x + 1, "CPU")
        library.impl("which", lambda x: x + 2, "CUDA")
        gc.freeze()
        pinion.as_cuda()
        assert torch.ops.frozen.which(torch.zeros(1, device="cuda")).item() == 2
        assert not any(each is library for each in gc.get_objects())
    """)


def test_run_fails_a_program_that_races_and_names_its_lines(tmp_path):
    (script := tmp_path / "racy.py").write_text(
        "import sys, torch\n"
        "log = open(sys.argv[2], 'w'); log.write(sys.argv[1])\n"
        "batch = torch.ones(9).pin_memory()\n"
        "batch.cuda(non_blocking=True)\n"
        "batch.zero_()\n"
    )
    result = outcome(*RUN, "--as-cuda", "--check-races", script, "--driver", tmp_path / "log")
    assert (result.returncode, (tmp_path / "log").read_text()) == (1, "--driver")
    assert f"{script}:4" in result.stderr
    assert f"{script}:5" in result.stderr


def test_run_passes_on_signals_and_the_exit_status(tmp_path):
    (script := tmp_path / "waits.py").write_text(
        "import signal, sys, torch\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "print(torch.pinion.get_device_name(), torch.cuda.is_available(), flush=True)\n"
        "sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "--driver=sim", "--check-races", script], **pipes) as job:
        name = job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 7
    assert "sim" in name.lower()
    assert name.endswith("False\n")


@thorough
@pytest.mark.parametrize("launcher", ["spawn", "torchrun outside", "torchrun inside"])
def test_ranks_each_get_a_device_and_gloo_for_nccl(launcher, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    script, flags = PROGRAMS / "ranks.py", ["--as-cuda", "--check-races"]
    command = {
        "spawn": [*RUN, *flags, "--devices=2", script, tmp_path / "store"],
        "torchrun outside": [sys.executable, *torchrun, *RUN[1:], *flags, script],
        "torchrun inside": [*RUN, *flags, *torchrun, script],
    }[launcher]
    assert run_command(*command).stdout.endswith("1.5 2.0 cuda:0 cuda:1\n")


JOBS = ["timm", "lightning", "lightning_mixed", "accelerate", "trainer"]


@thorough
@pytest.mark.parametrize("driver", ["host", "sim", "opencl"])
def test_libraries_train_on_cuda_as_on_the_cpu_without_a_false_alarm(driver):
    if driver == "opencl" and not has_opencl():
        pytest.skip("needs OpenCL")
    run_command(
        *RUN,
        "--driver",
        driver,
        "--devices=1",
        "--as-cuda",
        "--check-races",
        PROGRAMS / "libraries.py",
        "cuda",
        *JOBS,
    )


@thorough
@pytest.mark.parametrize("driver", ["host", "sim"])
def test_timms_prefetcher_without_its_wait_races_every_time(driver):
    result = outcome(
        *RUN,
        "--driver",
        driver,
        "--as-cuda",
        "--check-races",
        PROGRAMS / "libraries.py",
        "cuda",
        "timm_without_its_wait",
    )
    assert result.returncode == 1
    assert "RaceError: Two streams use the same" in result.stderr


@thorough
def test_libraries_train_on_the_device_under_its_own_name():
    run_command(sys.executable, PROGRAMS / "libraries.py", "pinion", *JOBS[1:], PINION_DRIVER="sim")
