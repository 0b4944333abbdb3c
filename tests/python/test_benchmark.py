import subprocess

import pytest
from support import ROOT, built, built_library, has_opencl, run_script

pytestmark = pytest.mark.setups("host")


def verdicts_of(script, *options):
    rounds = [] if script == "sharding.py" else ["--rounds=1"]
    output = run_script(ROOT / "benchmarks" / script, *rounds, *options).stdout
    verdicts = [line.split()[-1] for line in output.splitlines()[2:]]
    assert set(verdicts) <= {"met", "MISSED", "skipped"}
    return verdicts


def test_the_table_benchmark_prints_every_row_and_draws_its_chart(tmp_path):
    sizes = ["--keys=5000", "--small=100", "--large=9000", "--queries=3000"]
    peers, chart = built_library("pinion_bench_peers"), tmp_path / "chart.svg"
    assert len(verdicts_of("hash_table.py", "--peers", peers, *sizes, "--chart", chart)) == 18
    assert ">pandas<" in chart.read_text()


def test_the_tensor_benchmark_prints_every_row():
    assert len(verdicts_of("hash_tensor.py", "--keys=500", "--rows=100", "--strings=300")) == 6


def test_the_embedding_benchmark_prints_every_row_and_draws_its_chart(tmp_path):
    sizes = ["--keys=2000", "--ids=256", "--batches=2", "--max-rows=256", "--stream=3"]
    chart = tmp_path / "chart.svg"
    verdicts = verdicts_of("embedding.py", *sizes, "--threads=1", "--chart", chart)
    assert (len(verdicts), verdicts.count("skipped")) == (41, 14)
    assert ">EmbeddingBag<" in chart.read_text()


def test_the_device_benchmark_prints_every_row():
    assert len(verdicts_of("device.py")) == 4


def test_the_opencl_benchmark_prints_every_row():
    peers = built_library("pinion_bench_opencl_peers")
    assert len(verdicts_of("opencl.py", "--peers", peers, "--keys=5000", "--copy-mib=1")) == 6


def test_the_benchmark_of_training_steps_has_a_row_for_each_contender():
    if not has_opencl():
        pytest.skip("needs OpenCL")
    output = run_script(ROOT / "benchmarks/steps.py", "dlrm", "--rounds=1").stdout
    rows = [line.split() for line in output.splitlines()[2:]]
    assert [(row[1], row[-1]) for row in rows] == [("Pinion", "0"), ("CPU", "0")]


def test_the_serving_benchmark_prints_every_row():
    verdicts = verdicts_of("serving.py", "--keys=20000", "--rows=2000", "--batches=1")
    assert (len(verdicts), verdicts.count("skipped")) == (12, 2)


def test_the_publishing_benchmark_prints_every_row():
    assert len(verdicts_of("publishing.py", "--rows=5000", "--ids=64", "--deltas=6")) == 9


def test_the_graph_benchmark_prints_every_row():
    verdicts = verdicts_of("graphs.py", "--nodes=100", "--edges=1000")
    assert (len(verdicts), verdicts.count("skipped")) == (18, 12)


def test_the_benchmark_of_link_options_prints_every_row():
    sizes = ["--nodes=300", "--edges=1000", "--fanouts=2"]
    assert len(verdicts_of("graph_options.py", *sizes)) == 16


def test_the_feeding_benchmark_prints_every_row():
    sizes = ["--nodes=3000", "--seeds=2048", "--keys=5000", "--mib=1", "--side=32"]
    assert len(verdicts_of("feeding.py", *sizes, "--epochs=4")) == 8


def test_the_sharding_benchmark_prints_every_row():
    assert len(verdicts_of("sharding.py", "--keys=5000", "--ranks=2")) == 1


def test_the_sharded_embedding_benchmark_prints_every_row():
    verdicts = verdicts_of("sharded_embedding.py", "--keys=2000", "--ids=256", "--ranks=2")
    assert (len(verdicts), verdicts.count("skipped")) == (12, 6)


def test_the_as_cuda_benchmark_prints_every_row():
    assert len(verdicts_of("as_cuda.py", "--steps=2")) == 2


def test_the_race_benchmark_prints_every_row():
    assert len(verdicts_of("races.py", "--steps=50", "--epochs=1")) == 8


def test_the_gpu_benchmark_prints_every_row_over_the_stand_in():
    options = ["--driver", built_library("test_driver_cuda"), "--device=pinion"]
    options += ["--peers", built_library("test_gpu_peers")]
    sizes = ["--keys=900", "--queries=500", "--rows=300", "--ids=64", "--mib=1"]
    assert len(verdicts_of("gpu.py", *options, *sizes)) == 9


def test_the_allocator_benchmark_prints_every_row():
    command = [built("bin/pinion_bench_allocator"), "--quick"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    verdicts = [
        line.split()[-1] for line in output.splitlines() if line.endswith(("met", "MISSED"))
    ]
    assert len(verdicts) == 9
