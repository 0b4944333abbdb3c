"""What only the stand-in does with users' kernels. Run it with --pinion-as-cuda."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch_pinion as pinion

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402


@triton.jit
def increment(source, target):
    i = tl.arange(0, 4)
    tl.store(target + i, tl.load(source + i) + 1)


@torch.library.custom_op("check_kernels::increment", mutates_args=["target"], device_types="cuda")
def increment_op(source: torch.Tensor, target: torch.Tensor) -> None:
    increment[(1,)](source, target)


LAUNCHES = pytest.mark.parametrize("launch", [increment[(1,)], increment_op], ids=["bare", "op"])


def launched_on_a_side_stream(launch):
    source, target = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        launch(source, target)
    return source, target, side


@LAUNCHES
def test_a_read_of_a_kernels_output_on_another_stream_races(launch):
    def program():
        _, target, side = launched_on_a_side_stream(launch)
        target.sum()
        side.synchronize()

    with pytest.raises(pinion.RaceError, match="increment"), pinion.check_races():
        program()


@LAUNCHES
def test_reads_of_its_input_and_reads_after_a_wait_do_not_race(launch):
    with pinion.check_races():
        source, target, side = launched_on_a_side_stream(launch)
        assert source.sum().item() == 0
        torch.cuda.current_stream().wait_stream(side)
        assert target.sum().item() == 4


@LAUNCHES
def test_a_launch_is_no_hidden_wait(launch):
    x = torch.zeros(4, device="cuda")
    with pinion.check_syncs():
        launch(x, x)
    assert x.tolist() == [1, 1, 1, 1]


@triton.jit
def assembly(x):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)


@triton.jit
def bessel(x):
    tl.store(x, libdevice.j0(tl.load(x)))


@triton.jit
def stray(x):
    tl.store(x + tl.arange(0, 8), 1)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(assembly, "inline_asm_elementwise"), (bessel, "__nv_j0f"), (stray, "outside the tensors")],
    ids=["assembly", "bessel", "stray"],
)
def test_what_cannot_be_interpreted_is_refused_by_name(kernel, words):
    x = torch.zeros(4, device="cuda")
    with pytest.raises(RuntimeError, match=rf"as_cuda\(\) cannot stand in for .*{words}"):
        kernel[(1,)](x)
    increment[(1,)](x, x)
    assert x.tolist() == [1, 1, 1, 1]


def test_a_compiled_kernels_attributes_are_refused_by_name():
    compiled = increment.warmup(torch.float32, torch.float32, grid=(1,))
    with pytest.raises(RuntimeError, match=r"as_cuda\(\) cannot stand in for `n_regs`"):
        _ = compiled.n_regs


def test_a_dtype_of_later_gpus_is_refused():
    x = torch.zeros(4, device="cuda").to(torch.float8_e4m3fn)
    with pytest.raises(triton.CompilationError, match="fp8e4nv not supported in this architecture"):
        increment[(1,)](x, x)


def run_without_as_cuda(folder, program, **variables):
    (folder / "program.py").write_text(textwrap.dedent(program))
    environment = {name: value for name, value in os.environ.items() if name != "PINION_SETUP"}
    command = [sys.executable, folder / "program.py"]
    return subprocess.check_output(command, env=environment | variables, text=True).split()


def test_operators_may_be_registered_before_as_cuda_which_does_not_import_triton(tmp_path):
    program = """
        import sys, torch, torch_pinion
        library = torch.library.Library("early", "DEF")
        for name in ("both", "cpu"):
            library.define(name + "(Tensor x) -> Tensor")
            library.impl(name, lambda x: x + 1, "CPU")
        later = torch.library.Library("early", "IMPL")
        later.impl("both", lambda x: x + 2, "CUDA")
        library.define("default(Tensor x, *, int n) -> Tensor")
        library.impl("default", lambda x, n: x + n, "CompositeExplicitAutograd")
        library.impl("default", torch.library.fallthrough_kernel, "AutogradCUDA")
        torch.library.register_autocast("early::both", "cuda", torch.float16)

        def result(op, **options):
            try:
                return op(torch.zeros(1, device="cuda"), **options).item()
            except NotImplementedError:
                return "refused"

        had_triton = "triton" in sys.modules
        torch_pinion.as_cuda()
        print(had_triton, "triton" in sys.modules)
        ops = torch.ops.early
        print(result(ops.both), result(ops.cpu), result(ops.default, n=3))
        with torch.autocast("cuda"):
            print(ops.both(torch.zeros(1, device="cuda")).dtype)
        later._destroy()
        print(result(ops.both))
    """
    expected = ["False", "False", "2.0", "refused", "3.0", "torch.float16", "refused"]
    assert run_without_as_cuda(tmp_path, program) == expected


@pytest.mark.parametrize(("interpret", "on_cpu"), [("0", "refused"), ("1", "4.0")])
def test_a_kernel_may_be_decorated_before_as_cuda(tmp_path, interpret, on_cpu):
    program = """
        import torch, torch_pinion, triton, triton.language as tl

        @triton.jit
        def total(x):
            tl.store(x, tl.load(x + tl.arange(0, 4)).sum())

        torch_pinion.as_cuda()
        for x in (torch.ones(4, dtype=torch.bfloat16, device="cuda"), torch.ones(4)):
            try:
                total[(1,)](x)
                print(x[0].item())
            except ValueError:
                print("refused")
    """
    assert run_without_as_cuda(tmp_path, program, TRITON_INTERPRET=interpret) == ["4.0", on_cpu]
