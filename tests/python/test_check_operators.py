"""The command `check-operators`."""

import pytest
from support import ROOT, built_library, path_with, run_python

PRELUDE = """
import runpy, sys
from scripted_driver import *

def check(driver, *operators):
    sys.argv[1:] = ["check-operators", "--driver", driver, *operators]
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("torch_pinion", run_name="__main__")
    print("status", stop.value.code)
"""


@pytest.fixture
def lines_of(monkeypatch):
    built_library("test_driver_scripted")
    pytest.importorskip("expecttest")  # for PyTorch's op_db
    monkeypatch.setenv("PYTHONPATH", path_with(ROOT / "tests/python"))
    return lambda code: run_python(PRELUDE, code).stdout.splitlines()


@pytest.mark.setups("opencl")
def test_every_operator_of_the_opencl_driver_passes(lines_of):
    *_, summary, status = lines = lines_of("check('opencl')")
    assert summary.endswith(" 0 failed, 0 not checked"), "\n".join(lines)
    assert status == "status 0"


@pytest.mark.setups("opencl")
def test_every_operator_that_runs_from_the_short_list_passes(lines_of):
    code = "check(opencl_with_only(operator_lists.short_list()), '--parts')"
    *_, summary, status = lines = lines_of(f"import operator_lists; {code}")
    assert status == "status 0", "\n".join(lines)
    assert int(summary.split()[0]) > 100
    assert "aten::sinc not checked: it is staged for want of aten::sin" in map(
        " ".join, map(str.split, lines)
    )


@pytest.mark.setups("unregistered")
def test_wrong_kernels_fail_and_right_ones_pass(lines_of):
    lines = lines_of("""
        def loses_nan(call):
            call.results[0].copy_(call.arguments[0].nan_to_num(0, torch.inf, -torch.inf).relu())

        def ignores_alpha(call):
            call.results[0].copy_(call.arguments[0] + call.arguments[1])

        def ignores_strides(call):
            (x,), (result,) = call.arguments, call.results
            result.copy_(-x.as_strided(x.shape, [min(1, step) for step in x.stride()]))

        def checks_no_index(call):
            x, dim, index = call.arguments
            call.results[0].copy_(x.index_select(dim, index % x.size(dim)))

        floats = {"dtypes": [torch.float32]}
        check(driver_with(
            operator("aten::relu", loses_nan, **floats),
            operator("aten::add.Tensor", ignores_alpha, **floats),
            operator("aten::neg", ignores_strides, STRIDED, **floats),
            operator("aten::index_select", checks_no_index, **floats),
            operator("aten::exp", lambda call: UNSUPPORTED, **floats),
            operator("aten::tanh_backward", **floats),
            operator("aten::cumsum"),
            operator("aten::native_dropout_backward"),
        ))
    """)
    verdicts = {line.split()[0][6:]: line.split()[1] for line in lines if line.startswith("aten::")}
    assert verdicts == {
        **dict.fromkeys(["relu", "add.Tensor", "neg", "index_select"], "FAILED"),
        **dict.fromkeys(["tanh_backward", "cumsum", "native_dropout_backward"], "passed"),
        "exp": "not",
    }, "\n".join(lines)
    assert lines[-2:] == ["3 operators passed, 4 failed, 1 not checked", "status 1"]
