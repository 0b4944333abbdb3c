import importlib.metadata
import importlib.resources
import re
import resource
import subprocess
import sys

import pytest
import torch
import torch_pinion as pinion
from support import run_command, run_script

pytestmark = pytest.mark.setups("host")

INFO = ["-m", "torch_pinion", "info"]


def rows_of(result):
    return dict(re.split("  +", line, maxsplit=1) for line in result.stdout.splitlines())


def test_info_shows_versions_drivers_and_the_machine():
    kib = min(512, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % 2**63 // 1024)
    limited = ["sh", "-c", f'ulimit -l {kib} && exec "$@"', "sh"]
    rows = rows_of(run_command(*limited, sys.executable, *INFO))
    assert rows["Pinion"] == importlib.metadata.version("torch-pinion").partition("+")[0]
    assert rows["PyTorch"].startswith(torch.__version__)
    assert rows["Driver host"].startswith("1 device")
    assert rows["Driver sim"].startswith("2 device")
    assert re.match("unavailable: .*(NVIDIA|GPU|toolkit)", rows["Driver cuda"])
    assert rows["Lock limit"].startswith(f"{kib / 1024:g} MiB")
    assert "used" in rows["Huge pages"]
    with open("/proc/cpuinfo") as processors:
        flags = set(processors.read().split())
    wide = "AVX-512" if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags else "AVX2"
    assert rows["Vector path"] == (wide if "avx2" in flags else "portable")
    assert rows["CMake prefix"] == pinion.cmake_prefix_path


def test_both_commands_take_the_driver_of_the_environment():
    assert rows_of(run_script(*INFO, PINION_DRIVER="sim"))["Driver sim"].startswith("2 device")
    demo = run_script("-m", "torch_pinion", "demo", "--epochs=1", PINION_DRIVER="sim")
    assert "test accuracy" in demo.stdout


def test_no_command_is_a_usage_message():
    result = subprocess.run(
        [sys.executable, *INFO[:2]], capture_output=True, text=True, check=False
    )
    assert result.returncode == 2
    assert "{demo,info,check-operators,run}" in result.stderr


def test_the_package_names_and_requires_the_pytorch_that_built_it():
    major, minor = map(int, torch.__version__.split(".")[:2])
    assert importlib.metadata.version("torch-pinion") == f"{pinion.__version__}+pt{major}{minor}"
    (needed,) = (r for r in importlib.metadata.requires("torch-pinion") if re.match("torch[<>]", r))
    assert set(needed[5:].split(",")) == {
        f">={major}.{minor}.0.dev0",
        f"<{major}.{minor + 1}.0.dev0",
    }


def test_the_stubs_name_all_that_the_extension_has():
    stubs = (importlib.resources.files("torch_pinion") / "_C.pyi").read_text()
    declared = set(re.findall(r"^(?:def |class )?([a-zA-Z]\w*)[:(]", stubs, re.MULTILINE))
    assert declared == {name for name in dir(pinion._C) if not name.startswith("_")}
