"""Compiles the opencl driver's kernels for an AMD GPU, where private memory is slow."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import built_library, has_opencl, run_command, run_python

pytestmark = pytest.mark.setups("unregistered")

BUILT_INS = Path("/usr/lib/clc/gfx900-amdgcn-mesa-mesa3d.bc")


def private_bytes(program, folder):
    """For each kernel, from the compiler's report on its machine code."""
    options, _, source = program.partition("\n")
    (folder / "program.cl").write_text(source)
    run_command(
        *("clang", "-target", "amdgcn-mesa-mesa3d", "-mcpu=gfx900", "-nogpulib", "-O3", "-S"),
        *("-Xclang", "-finclude-default-header", "-Xclang", "-mlink-builtin-bitcode"),
        *("-Xclang", BUILT_INS, *options.replace("-DIS_CPU=1", "-DIS_CPU=0").split()),
        *(folder / "program.cl", "-o", folder / "program.s"),
    )
    report = r"; -- Begin function (\w+).*?; ScratchSize: (\d+)"
    sizes = dict(re.findall(report, (folder / "program.s").read_text(), re.DOTALL))
    return {
        name: int(sizes[name])
        for name in re.findall(r"^kernel void (\w+)", source, re.M)
        if name in sizes
    }


def test_no_kernel_of_an_operator_or_a_copy_uses_private_memory(tmp_path):
    if not (has_opencl() and shutil.which("clang") and BUILT_INS.exists()):
        pytest.skip("needs OpenCL, clang and libclc")
    output = run_python(f"""
        import ctypes, itertools, json
        library = ctypes.CDLL({built_library("test_opencl_counter")!r}, ctypes.RTLD_GLOBAL)
        library.built_program.restype = ctypes.c_char_p
        pinion.register("opencl")
        (torch.ones(2, device="pinion").neg().long() + 1).cpu()
        programs = itertools.takewhile(bool, map(library.built_program, itertools.count()))
        print(json.dumps([each.decode() for each in programs]))
    """).stdout
    sizes = [pair for each in json.loads(output) for pair in private_bytes(each, tmp_path).items()]
    names = [name for name, _ in sizes]
    for name, count in (("elementwise", 2), ("reduce", 2), ("copy_units", 1), ("fill", 1)):
        assert names.count(name) == count
    assert [(name, size) for name, size in sizes if size > 0] == []
