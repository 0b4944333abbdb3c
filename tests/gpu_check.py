"""Builds, measures and tests Pinion on a GPU, with this Python's PyTorch and no network.

Needs CMake, Ninja, the CUDA Toolkit, GoogleTest, pytest, pandas, pyarrow, safetensors and PyG. It
installs nothing: the package goes into the build folder. Output is shown and logged as it comes.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# An editable installation would otherwise be found before PYTHONPATH.
SITE_CUSTOMIZE = """import sys
sys.meta_path[:] = [each for each in sys.meta_path if "pinion" not in type(each).__module__]
"""

# The steps that report speeds have the GPU to themselves, and come first.
ALONE = ["benchmark", "training"]
TOGETHER = ["conformance", "sanitizer", "device", "tensors", "programs"]

# The others take long, and do not use the GPU.
NEEDS_GPU = "not test_package and (not test_docs or cuda.md)"
KERNEL_TESTS = "--gtest_filter=Hash.*:Optional.*:*Embedding.*"


class Check:
    def __init__(self, logs, limit, env):
        self.logs, self.env = logs, os.environ | env
        self.start = time.monotonic()
        self.deadline = self.start + limit
        self.rows, self.outputs, self.running = {}, {}, set()

    def run(self, name, commands):
        began, verdict = time.monotonic(), "passed"
        self.outputs[name] = []
        with (self.logs / f"{name}.log").open("w", buffering=1) as log:
            for command in commands:
                if verdict == "passed":
                    verdict = self._run_one(name, [str(word) for word in command], log)
        self.rows[name] = verdict, time.monotonic() - began
        return verdict == "passed"

    def _run_one(self, name, command, log):
        def show(line):
            self.outputs[name].append(line)
            print(line, file=log)
            print(f"[{name}] {line}\n", end="", flush=True)

        if time.monotonic() >= self.deadline:
            return "NO TIME"
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            show(str(error))
            return "FAILED"
        timer = threading.Timer(self.deadline - time.monotonic(), self._end, [process])
        self.running.add(process)
        timer.start()
        with process:
            for line in process.stdout:
                show(line.rstrip("\n"))
        timer.cancel()
        self.running.remove(process)
        if process.returncode == 0:
            return "passed"
        return "NO TIME" if time.monotonic() >= self.deadline else "FAILED"

    @staticmethod
    def _end(process):
        """An interrupted pytest still prints the failures that it has found."""
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(10)

    def stop(self, *_):
        self.deadline = 0
        for process in list(self.running):
            threading.Thread(target=self._end, args=[process]).start()

    def report(self):
        """Last, as only the end of the output may be kept."""
        print()
        for name, (verdict, _) in self.rows.items():
            if verdict != "passed" or name in ALONE:
                print(f"--- {name}", *self.outputs[name][-20:], "", sep="\n")
        for name, (verdict, seconds) in self.rows.items():
            print(f"{name:<14}{verdict:<8}{seconds:>5.0f} s")
        print(f"{'In all':<22}{time.monotonic() - self.start:>5.0f} s. The logs are in {self.logs}")
        return all(verdict == "passed" for verdict, _ in self.rows.values())


def lay_out_package(site):
    """What pip would install of the Python sources, with their entry points."""
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(ROOT / "python_ext" / "torch_pinion", site / "torch_pinion")
    for module in (ROOT / "python_ext").glob("*.py"):
        shutil.copy(module, site)
    (site / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    project = (ROOT / "pyproject.toml").read_text().replace('"', "")
    groups = re.findall(r"^\[project\.entry-points\.(.*\n.*\n)", project, re.MULTILINE)
    (metadata := site / "torch_pinion-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-pinion\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("".join(f"[{group}" for group in groups))
    return site / "torch_pinion"


def build_commands(args):
    package = lay_out_package(args.build / "site")
    options = [
        f"-DPINION_{name}=ON"
        for name in ("WITH_CUDA", "WITH_PYTHON", "BUILD_TESTS", "BUILD_BENCHMARKS")
    ]
    options += [f"-DPython_EXECUTABLE={sys.executable}", "-DFETCHCONTENT_FULLY_DISCONNECTED=ON"]
    options.append("-DCMAKE_INSTALL_MESSAGE=NEVER")
    if args.googletest:
        options.append(f"-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST={args.googletest.resolve()}")
        options.append("-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON")
    targets = ["_C", "pinion-conformance", "pinion_bench_gpu_peers"]
    targets += ["test_driver_cuda", "test_gpu_peers"] if args.rehearse else []
    return [
        ["cmake", "-S", ROOT, "-B", args.build, "-G", "Ninja", *options],
        ["cmake", "--build", args.build, "--target", *targets],
        ["cmake", "--install", args.build, "--prefix", package],
    ]


def step_commands(args, driver):
    python, libraries = sys.executable, args.build / "lib"
    conformance = [args.build / "bin" / "pinion-conformance", "--driver", driver, "--gtest_brief=1"]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
    benchmark = [python, "benchmarks/gpu.py", "--driver", driver, "--peers"]
    pytest = [python, "-m", "pytest", "tests/python", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # Without a GPU the tests of `cuda` tensors would quietly use the CPU.
    needs_gpu = [[python, "-c", "import torch; print(torch.cuda.get_device_name())"]]
    # These are written for a GPU, and `make test` runs them under as_cuda().
    programs = [
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--noconftest",
    ]
    spoiling = ROOT / "tests/python/as_cuda/cuda_failed_captures.py"
    others = sorted(set(spoiling.parent.glob("cuda_*.py")) - {spoiling})
    if args.rehearse:
        needs_gpu, sanitizer = [], []
        programs.append("--pinion-as-cuda")
        benchmark += [libraries / "libtest_gpu_peers.so", "--device=pinion"]
        benchmark += ["--keys=100000", "--queries=20000", "--rows=20000", "--ids=1024", "--mib=4"]
    else:
        benchmark.append(libraries / "libpinion_bench_gpu_peers.so")
    return {
        "benchmark": [*needs_gpu, benchmark],
        "training": [[python, "-m", "torch_pinion", "demo", "--driver", driver]],
        "conformance": [conformance],
        "sanitizer": [[*sanitizer, *conformance, KERNEL_TESTS]],
        "device": [[*pytest, "--setup=cuda"]],
        "tensors": [*needs_gpu, [*pytest, "--setup=unregistered", "-k", NEEDS_GPU]],
        "programs": [*needs_gpu, [*programs, *others], [*programs, spoiling]],
    }


def environment(args, driver):
    env = {
        "PYTHONPATH": os.pathsep.join([str(args.build / "site"), os.getenv("PYTHONPATH", "")]),
        "PYTHONUNBUFFERED": "1",
        "PINION_BUILD_DIR": str(args.build),
        "PINION_TEST_CUDA_DRIVER": driver,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    return env | ({"STAND_IN_ONE_GPU": "1", "CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {})


def main():
    names = ["build", *ALONE, *TOGETHER]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(names)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="use one stand-in GPU")
    parser.add_argument("--googletest", type=Path, help="its sources, if the system has none")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--logs", type=Path, help="a folder; by default the build's")
    parser.add_argument(
        "--limit", type=float, help="seconds for everything; 570, or 1800 rehearsed"
    )
    args = parser.parse_args()
    if unknown := set(args.steps) - set(names):
        parser.error(f"there is no step {', '.join(unknown)}")
    args.build = args.build.resolve()
    logs = args.logs or args.build
    for folder in (args.build, logs):
        folder.mkdir(parents=True, exist_ok=True)

    driver = str(args.build / "lib" / "libtest_driver_cuda.so") if args.rehearse else "cuda"
    check = Check(logs, args.limit or (1800 if args.rehearse else 570), environment(args, driver))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, check.stop)
    if check.run("build", build_commands(args)):  # for any step, as it is quick once done
        steps = step_commands(args, driver)
        chosen = args.steps or names
        for group in [*([name] for name in ALONE), TOGETHER]:
            with ThreadPoolExecutor() as pool:
                runs = [
                    pool.submit(check.run, name, steps[name]) for name in group if name in chosen
                ]
            for run in runs:
                run.result()
    sys.exit(not check.report())


if __name__ == "__main__":
    main()
