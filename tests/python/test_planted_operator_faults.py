"""check-operators must notice each kind of fault in operators of each kind that can have it."""

import pytest
from support import ROOT, built_library, path_with, run_python

pytestmark = pytest.mark.setups("unregistered")


def test_every_planted_fault_is_found_and_no_right_kernel_fails(monkeypatch):
    built_library("test_driver_scripted")
    pytest.importorskip("expecttest")  # for PyTorch's op_db
    monkeypatch.setenv("PYTHONPATH", path_with(ROOT / "tests/python"))
    run_python("import operator_faults; operator_faults.main()")
