"""The installed CMake package, as projects outside the tree use it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from support import ROOT, built, run_command, run_script
from test_export import QUICK

pytestmark = pytest.mark.setups("unregistered")

TORCH = Path(torch.__file__).parent


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run_command("cmake", "--install", built(""), "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved away")


def configure(example, folder, *prefixes):
    source = shutil.copytree(ROOT / "examples" / example, folder / example)
    options = [f"-DCMAKE_DISABLE_FIND_PACKAGE_Python{v}=ON" for v in ("", "3")]
    options.append(f"-DCMAKE_PREFIX_PATH={';'.join(map(str, prefixes))}")
    command = ["cmake", "-S", source, "-B", folder / "build", "-G", "Ninja", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def build(example, folder, *prefixes):
    result = configure(example, folder, *prefixes)
    assert result.returncode == 0, result.stderr
    run_command("cmake", "--build", folder / "build")
    return folder / "build"


@pytest.fixture(scope="module")
def cpp_programs(prefix, tmp_path_factory):
    return build("cpp", tmp_path_factory.mktemp("cpp"), prefix, TORCH)


def test_a_cpp_program_uses_the_device_and_saves_a_table_for_python(prefix, cpp_programs, tmp_path):
    program = cpp_programs / "features"
    assert run_command(program, cwd=tmp_path).stdout == "sum on pinion:0: 10\nsaved 3 rows\n"
    assert torch.load(tmp_path / "features.pt")[[1155073]].tolist() == [[2, 3]]
    assert run_command(program.with_name("training")).stdout == "2 rows with mean 1\n"
    assert run_command(program.with_name("sampling")).stdout == "[10, 70, 90]\n"
    libraries = run_command("ldd", program).stdout
    assert str(prefix) in libraries
    assert not re.search(r"lib(torch_)?python[\d.]*\.so", libraries)


def test_a_cpp_program_runs_a_collection_from_aot_inductor_without_python(cpp_programs, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            bags = {
                "user": pinion.nn.HashEmbeddingBag.from_pretrained([5, 7], [[1.0], [2.0]]),
                "item": pinion.nn.HashEmbeddingBag.from_pretrained([2, 1], [[30.0], [40.0]]),
            }
            self.sparse = pinion.nn.HashEmbeddingBagCollection(bags)

        def forward(self, user, item):
            return self.sparse({"user": user, "item": item}).values().sum(1)

    shapes = [{0: torch.export.Dim("examples")}] * 2
    inputs = torch.arange(2), torch.arange(2)
    program = torch.export.export(Model().eval(), inputs, dynamic_shapes=shapes)
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=QUICK)
    assert run_command(cpp_programs / "scoring", path).stdout.split()[:3] == ["42", "31", "40"]
    libraries = run_command("ldd", cpp_programs / "scoring").stdout
    assert not re.search(r"lib(torch_)?python[\d.]*\.so", libraries)


@pytest.mark.parametrize("installed_by", ["cmake", "pip"])
def test_a_c_program_reads_a_table_from_python(prefix, tmp_path, installed_by):
    prefixes = {"cmake": [prefix, torch.utils.cmake_prefix_path], "pip": [pinion.cmake_prefix_path]}
    program = build("c", tmp_path, *prefixes[installed_by]) / "lookup"
    torch.save(pinion.HashTensor([9, -4], [[1.0, 2.0], [3.0, 4.5]]), tmp_path / "table.pt")
    assert run_command(program, tmp_path / "table.pt", "-4").stdout == "3\n4.5\n"
    failed = subprocess.run([program, program, "1"], capture_output=True, text=True, check=False)
    assert failed.returncode == 1
    assert "cannot load" in failed.stderr


MOVIELENS = ROOT.parent / "shared" / "data" / "ml-latest-small.zip"
DATA = ["--data", MOVIELENS] if MOVIELENS.exists() else []


@pytest.fixture(scope="module")
def servers(prefix, tmp_path_factory):
    return build("serving", tmp_path_factory.mktemp("serving"), prefix)


def test_a_quantised_rating_model_is_served_from_c(servers, tmp_path):
    trained = run_script(ROOT / "examples/serving/export.py", "--epochs=3", *DATA, cwd=tmp_path)
    served = run_command("sh", "-c", f"'{servers}/serve' < held_out.txt", cwd=tmp_path)
    assert abs(float(served.stdout.split()[-1]) - float(trained.stdout.split()[-1])) < 0.005


def test_a_c_server_follows_a_model_that_learns_and_gives_its_predictions(servers):
    output = run_script(
        ROOT / "examples/serving/stream.py", servers / "live", "--batches=120", *DATA
    )
    constant, served, gap = (float(line.split()[-1]) for line in output.stdout.splitlines()[1:])
    assert served < constant
    assert gap < 1e-12  # the two add their doubles in other orders
    assert "cannot" not in output.stderr  # no refresh has failed


def test_the_reader_is_small_and_needs_only_the_c_and_cpp_runtimes(prefix, servers):
    assert (prefix / "lib" / "libpinion_serving.so").stat().st_size < 2_000_000
    needed = set(re.findall(r"lib([\w+]+)\.so\S* =>", run_command("ldd", servers / "live").stdout))
    assert needed - {"c", "m", "stdc++", "gcc_s", "pthread"} == {"pinion_serving"}


def test_the_allocator_needs_no_libtorch(prefix, tmp_path):
    program = build("allocator", tmp_path, prefix) / "reuse"
    assert run_command(program).stdout == "1000 blocks from 1 segment\n"
    assert not re.search("libtorch|libc10|libpinion", run_command("ldd", program).stdout)


def test_a_driver_builds_against_the_headers_and_passes_the_installed_suite(prefix, tmp_path):
    suite = prefix / "bin" / "pinion-conformance"
    driver = build("minimal_driver", tmp_path, prefix) / "libminimal.so"
    assert "PASSED" in run_command(suite, "--driver", driver).stdout
    assert "PASSED" in run_command(suite, "--driver", "host", "--gtest_filter=Opening.*").stdout


@pytest.mark.skipif(not shutil.which("ruby"), reason="needs ruby")
def test_ruby_calls_the_c_api(prefix, tmp_path):
    script = ROOT / "examples" / "ruby" / "lookup.rb"
    library = os.path.relpath(prefix / "lib" / "libpinion_torch.so", tmp_path)
    output = run_command(
        "ruby", script, library, cwd=tmp_path, LD_LIBRARY_PATH=TORCH / "lib"
    ).stdout
    assert "prices [4.0, NaN, 2.25], pinned true" in output
    assert re.search("refused: .*'tea' is at positions 0 and 1", output)
    assert torch.load(tmp_path / "prices.pt")["café"].item() == 2.25


def test_another_libtorch_is_refused_by_name(prefix, tmp_path):
    header = tmp_path / "old" / "include" / "torch" / "headeronly" / "version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 3\n")
    result = configure("c", tmp_path, prefix, tmp_path / "old", TORCH)
    assert result.returncode != 0
    assert re.search(r"needs LibTorch 2\.\d+, but .*old is 2\.3", " ".join(result.stderr.split()))


def test_a_later_version_than_the_installed_one_is_not_found(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(Probe C)\n"
        "find_package(Pinion 99 QUIET)\nmessage(STATUS later=${Pinion_FOUND})\n"
        "find_package(Pinion 0.1 REQUIRED)\nfind_package(Pinion REQUIRED)\n"
        "message(STATUS version=${Pinion_VERSION})\n"
    )
    output = run_command(
        "cmake", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=tmp_path
    ).stdout
    assert "later=0" in output
    assert f"version={pinion.__version__}\n" in output


def exports(library):
    lines = run_command("nm", "-DC", "--defined-only", library).stdout.splitlines()
    names = (line.split(maxsplit=2)[2] for line in lines if "[abi:internal]" not in line)
    return {re.sub(r"(\[abi:\w+\])?(\(.*)?$", "", name) for name in names}


def test_only_public_symbols_are_exported_and_none_is_lost(prefix):
    public = set((ROOT / "tests" / "fixtures" / "exports.txt").read_text().splitlines())
    assert exports(prefix / "lib" / "libpinion_torch.so") == public
    declared = re.findall(r"(pinion_\w+)\(", (prefix / "include/pinion/serving.h").read_text())
    assert exports(prefix / "lib" / "libpinion_serving.so") == set(declared)
    for name in ("host", "sim"):
        assert exports(prefix / "lib" / f"libpinion_driver_{name}.so") == {"pinion_driver"}


def test_only_the_internal_functions_that_the_extension_calls_are_exported(prefix):
    def functions(library, which):
        lines = run_command("nm", "-DC", which, library).stdout
        return set(re.findall(r"pinion::\S*\[abi:internal\]", lines))

    called = functions(pinion._C.__file__, "--undefined-only")  # the prefix may have no extension
    assert "pinion::hash::Map::create[abi:internal]" in called
    libraries = [prefix / "lib" / f"libpinion_{name}.so" for name in ("torch", "serving")]
    upper, lower = (functions(library, "--defined-only") for library in libraries)
    assert upper | lower == called | functions(libraries[0], "--undefined-only")
    assert upper <= called


def test_the_c_headers_are_plain_c(prefix):
    headers = sorted((ROOT / "backend/abi/pinion").glob("*.h"))
    for name in ("c_api.h", "serving.h", *(header.name for header in headers)):
        header = prefix / "include" / "pinion" / name
        flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only"]
        assert not run_command("cc", *flags, "-I", prefix / "include", header).stderr
