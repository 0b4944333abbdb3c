import subprocess
import sys

from support import ROOT, built_library


def test_the_benchmark_prints_every_row():
    command = [sys.executable, ROOT / "benchmarks" / "hash_table.py"]
    command += ["--peers", built_library("pinion_bench_peers")]
    command += ["--keys=5000", "--small=100", "--large=9000", "--queries=3000", "--rounds=1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    verdicts = [line.split()[-1] for line in output.splitlines()[2:]]
    assert len(verdicts) == 9
    assert set(verdicts) <= {"met", "MISSED", "skipped"}
