import re
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch_pinion
from support import LIMIT_LOCKING, ROOT, run_python, run_script
from torch_pinion._demo.graphs import generate, read_cora
from torch_pinion._demo.train import run, split

CORA = ROOT.parent / "shared" / "data" / "cora.zip"
needs_cora = pytest.mark.skipif(not CORA.exists(), reason=f"{CORA} is absent")

pytestmark = pytest.mark.setups("host")

PAPERS = "35\t0\t1\tTheory\n1155073\t1\t0\tCase based\n"
CITATIONS = "35\t1155073\n"


def demo(*arguments):
    command = [sys.executable, "-m", "torch_pinion", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def accuracy(result):
    assert result.returncode == 0, result.stderr
    return float(re.search(r"test accuracy +([\d.]+)%", result.stdout)[1])


def write_archive(folder, papers=PAPERS, citations=CITATIONS, encoding="ascii"):
    path = folder / "cora.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cora/cora.content", papers.encode(encoding))
        archive.writestr("cora/cora.cites", citations.encode(encoding))
    return path


@needs_cora
def test_cora_reaches_the_cpus_accuracy():
    on_device = accuracy(demo("--data", CORA))
    assert on_device >= 75
    assert abs(on_device - accuracy(demo("--data", CORA, "--device", "cpu"))) <= 2


@needs_cora
def test_two_ranks_train_on_cora_with_sharded_features():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [ROOT / "examples" / "train_distributed.py", "--data", CORA]
    result = run_script(*torchrun, f"--master-port={port}", *script, GLOO_SOCKET_IFNAME="lo")
    assert accuracy(result) >= 75


def test_the_demo_has_no_race():
    graph = generate(nodes=2000)
    with torch_pinion.check_races():
        assert run(graph, *split(graph, 0), torch.device("pinion"), 5, 0).accuracy > 0.25


def test_the_example_driver_builds_against_the_installed_header_and_trains_the_demo(tmp_path):
    package = Path(torch_pinion.cmake_prefix_path)
    source = shutil.copy(ROOT / "examples" / "minimal_driver" / "driver.c", tmp_path)
    assert len(Path(source).read_text().splitlines()) < 150
    library = tmp_path / "libminimal.so"
    flags = ["-std=c11", "-pedantic", "-Werror", "-shared", "-fPIC", "-I", package / "include"]
    subprocess.run(["cc", *flags, source, "-o", library], cwd=tmp_path, check=True)
    assert accuracy(demo("--driver", library, "--epochs", "20")) >= 70


def test_without_data_it_learns_a_generated_graph_and_says_so():
    result = demo()
    assert accuracy(result) >= 70  # chance is 12.5
    for text in ("generated graph", "epoch  10/50", "throughput", "device memory", "pinned memory"):
        assert text in result.stdout


@needs_cora
def test_an_ordinary_user_gets_one_warning_and_a_true_count():
    result = run_python(
        f"""
        from torch_pinion._demo import graphs, train
        # The user may be unable to read these files, so all is loaded beforehand.
        graph = graphs.read_cora({str(CORA)!r})
        pinion.register()
        job = (graph, *train.split(graph, 0))
        train.run(*job, torch.device("cpu"), 1, 0)
        """,
        LIMIT_LOCKING,
        """
        assert train.run(*job, torch.device("pinion"), 20, 0).accuracy > 0.7
        stats = pinion.pinned_stats()
        assert stats["locked_bytes"] == locked_by_kernel() <= limit < stats["reserved_bytes"]
        """,
    )
    assert result.stderr.count("could not lock") == 1


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_the_reader_takes_windows_text_and_blank_lines(tmp_path, encoding):
    papers = "\r\n" + PAPERS.replace("\n", " \r\n\r\n")
    graph = read_cora(write_archive(tmp_path, papers, encoding=encoding))
    assert graph.ids.tolist() == [35, 1155073]
    assert graph.features.tolist() == [[0, 1], [1, 0]]
    assert graph.labels.tolist() == [1, 0]
    assert graph.edges.tolist() == [[35, 1155073]]


@pytest.mark.parametrize(
    "papers",
    [
        '"35","0","1","Theory"\n"1155073","1","0","Case, based"\n',
        '"35"\t"0"\t"1"\t"Theory"\n1155073\t1\t0\tCase, based; and more\t\t\n',
        "Papers of 2008;;;\n;;;\n35;0;1;Theory;;\n;;;\n1155073;1;0;Case, based;;\n",
        ",35, 0, 1, Theory\r,1155073 , 1, 0, Case based",
        "  35  0 1 Theory\n1155073 1 0 Case,based\n",
        "35 0 1 Theory\n\t1155073\t1\t0\tCase based\n",
    ],
    ids=["quoted", "tabs", "title", "padded", "spaces", "mixed"],
)
def test_the_reader_takes_a_folder_that_a_spreadsheet_saved(tmp_path, papers):
    (tmp_path / "cora.content").write_text(papers)
    (tmp_path / "cora.cites").write_text("cited paper,citing paper\n35,1155073\n")
    graph = read_cora(tmp_path)
    assert graph.ids.tolist() == [35, 1155073]
    assert graph.features.tolist() == [[0, 1], [1, 0]]
    assert graph.labels.tolist() == [1, 0]
    assert graph.edges.tolist() == [[35, 1155073]]


def test_classes_in_a_legacy_encoding_stay_distinct(tmp_path):
    papers = "35\t0\t1\tCafé\n1155073\t1\t0\tCafè\n"
    assert read_cora(write_archive(tmp_path, papers, encoding="cp1252")).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"papers": PAPERS + "7\t1\tTheory\n"}, "cora.content, line 3: expected 4 fields"),
        ({"papers": PAPERS + "7\t1\t2\tTheory\n"}, "line 3: the word flags"),
        ({"papers": PAPERS + "x\t1\t0\tTheory\n"}, "line 3: 'x' is not a paper id"),
        ({"papers": "35\t0\t1\t\n"}, "line 1: the last field must be the name of a class"),
        ({"papers": PAPERS * 2}, "line 3: the paper 35 is already in cora.content, line 1"),
        ({"citations": "35\t36\n"}, "cora.cites, line 1: cora.content lacks"),
        ({"papers": "7\t1\tTheory\n" + PAPERS}, "cora.content, line 1: expected 4 fields"),
        ({"papers": PAPERS + '7,1,0,"Theory\n'}, "cora.content, line 3: .* quotation marks"),
        ({"citations": "see 35,35\n" + CITATIONS}, "cora.cites, line 1: "),
        ({"citations": "cited,citing\n"}, "cora.cites has no line of paper ids"),
        ({"citations": ""}, "cora.cites is empty"),
    ],
)
def test_the_reader_names_what_is_wrong(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read_cora(write_archive(tmp_path, **files))


@pytest.mark.parametrize("model", ["graph", "recommend"])
def test_a_missing_file_is_a_message_and_not_a_traceback(tmp_path, model):
    result = demo(model, "--data", tmp_path / "absent.zip")
    assert result.returncode == 1
    assert "absent.zip" in result.stderr
    assert "Traceback" not in result.stderr
