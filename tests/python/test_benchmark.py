import subprocess
import sys

import pytest
from support import ROOT, built, built_library

pytestmark = pytest.mark.setups("host")


def test_the_benchmark_prints_every_row():
    command = [sys.executable, ROOT / "benchmarks" / "hash_table.py"]
    command += ["--peers", built_library("pinion_bench_peers")]
    command += ["--keys=5000", "--small=100", "--large=9000", "--queries=3000", "--rounds=1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    verdicts = [line.split()[-1] for line in output.splitlines()[2:]]
    assert len(verdicts) == 9
    assert set(verdicts) <= {"met", "MISSED", "skipped"}


def test_the_allocator_benchmark_prints_every_row():
    command = [built("bin/pinion_bench_allocator"), "--quick"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    verdicts = [
        line.split()[-1] for line in output.splitlines() if line.endswith(("met", "MISSED"))
    ]
    assert len(verdicts) == 9
