"""Checks the last commit as users will meet it. Each step has a new environment of its own.

It needs the network, git, and about 30 GB in the temporary folder. With ccache, most builds are
shared between the steps.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
TOOLS = ["scikit-build-core", "pybind11", "pybind11-stubgen", "cmake", "ninja"]
GPU_HOST_PACKAGES = ["pandas", "pyarrow", "pytest", "safetensors", "torch-geometric"]


class Step:
    """A fresh clone, with the environment inside it, where ccache can share what is compiled."""

    def __init__(self, folder, log):
        self.folder, self.log = folder, log
        self.source, self.bin = folder / "source", folder / "source" / ".venv" / "bin"
        self.python = self.bin / "python"
        self.env = os.environ | {"PATH": f"{self.bin}:{os.environ['PATH']}"}
        # make passes the last two on. Without bytecode, each import of PyTorch takes many seconds.
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "MAKEFLAGS", "ARGS"):
            self.env.pop(name, None)
        self.run("git", "clone", "--quiet", ROOT, self.source)
        (folder / "shared").symlink_to(ROOT.parent / "shared")  # the tests look for Cora there
        self.new_environment()

    def run(self, *command, cwd=None, **variables):
        print("+", *command, file=self.log, flush=True)
        options = {"stdout": self.log, "stderr": subprocess.STDOUT, "env": self.env | variables}
        subprocess.run(command, cwd=cwd or self.folder, check=True, **options)

    def new_environment(self):
        self.run(sys.executable, "-m", "venv", "--clear", self.bin.parent)

    def pip(self, *arguments):
        self.run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def distribution(self, kind):
        self.run(self.python, "-m", "build", "--no-isolation", f"--{kind}", self.source)
        (built,) = (self.source / "dist").iterdir()
        return shutil.move(built, self.folder)

    def use_without_source(self):
        for entry in self.source.iterdir():
            if entry.name != ".venv":
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        self.run(self.python, "-m", "torch_pinion", "info")
        self.run(self.python, "-m", "torch_pinion", "demo")
        self.run(self.python, "-c", "import torch; torch.ones(1).pin_memory()", PINION_DRIVER="sim")
        for name in ("py.typed", "_C.pyi", "lib/cmake/Pinion/PinionConfig.cmake"):
            if not any(self.bin.parent.glob(f"lib/*/site-packages/torch_pinion/{name}")):
                raise FileNotFoundError(f"the installed package lacks {name}")

    def torch_version(self):
        (found,) = self.bin.parent.glob("lib/*/site-packages/torch-*.dist-info")
        return found.name.removeprefix("torch-").removesuffix(".dist-info")


def wheel(step):
    """Built against the oldest PyTorch, so that installing it must choose that one."""
    step.pip(f"torch=={OLDEST}.*", "build", *TOOLS)
    file = step.distribution("wheel")
    if f"+pt{OLDEST.replace('.', '')}-" not in file:
        raise OSError(f"the name of {file} does not show PyTorch {OLDEST}")
    step.new_environment()
    step.pip(file)
    step.use_without_source()


def sdist(step):
    """Against a PyTorch that is already installed."""
    step.pip("build", "torch", *TOOLS)
    file = step.distribution("sdist")
    step.pip("--no-build-isolation", file)
    step.use_without_source()


def git(step):
    """With nothing installed beforehand."""
    step.pip(f"git+file://{step.source}")
    step.use_without_source()


def cmake(step):
    """A build without Python, which the package's tests then install and move."""
    step.pip("torch", "pytest", *TOOLS)
    step.pip("--no-build-isolation", step.source)
    (torch,) = step.bin.parent.glob("lib/*/site-packages/torch")
    build = step.source / "build" / "plain"
    options = [f"-DPINION_TORCH_ROOT={torch}", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    options.append("-DCMAKE_UNITY_BUILD=OFF")  # each source must compile alone too
    step.run("cmake", "-S", step.source, "-B", build, "-G", "Ninja", *options)
    step.run("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    tests = ["tests/python/test_package.py", "--setup=unregistered"]
    step.run(step.python, "-m", "pytest", *tests, cwd=step.source, PINION_BUILD_DIR=str(build))


def oldest(step):
    step.pip(f"torch=={OLDEST}.*")
    step.run("make", "test", cwd=step.source)


def gpu_host(step):
    """Rehearses `make gpu-check` with only the packages that a bare GPU host has."""
    step.pip(f"torch=={OLDEST}.*", *GPU_HOST_PACKAGES, "cmake", "ninja")
    brought = step.folder / "brought"
    for folder in ("/usr/src/googletest", "/usr/include/nlohmann"):
        shutil.copytree(folder, brought / Path(folder).name)
    shutil.copy("/usr/include/xxhash.h", brought)
    options = [f"GTEST={brought / 'googletest'}", "ARGS=--rehearse"]
    step.run("make", "gpu-check", *options, cwd=step.source, CMAKE_INCLUDE_PATH=str(brought))


def newest(step):
    step.run("make", "test", cwd=step.source)


STEPS = {each.__name__: each for each in (newest, sdist, cmake, oldest, gpu_host, wheel, git)}
# These have no deadlines, so they take the time that the others leave idle, such as pip's.
IN_BACKGROUND = {"sdist", "wheel", "git"}


def run_step(name):
    path, start, version = ROOT / "build" / f"release-{name}.log", time.monotonic(), ""
    with path.open("w") as log, tempfile.TemporaryDirectory() as folder:
        try:
            STEPS[name](step := Step(Path(folder), log))
            version = step.torch_version()
        except (subprocess.CalledProcessError, OSError) as error:
            print(error, file=log)
    outcome = f"passed with PyTorch {version}" if version else f"FAILED; see {path}"
    print(f"{name:<9}{(time.monotonic() - start) / 60:>4.0f} min  {outcome}", flush=True)
    return bool(version)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; by default all")
    names = parser.parse_args().steps or list(STEPS)
    if unknown := set(names) - set(STEPS):
        parser.error(f"there is no step {', '.join(unknown)}")
    (ROOT / "build").mkdir(exist_ok=True)
    background = ThreadPoolExecutor(1, initializer=os.nice, initargs=[19])  # only its thread
    try:
        others = background.map(run_step, [name for name in names if name in IN_BACKGROUND])
        passed = [run_step(name) for name in names if name not in IN_BACKGROUND]
        sys.exit(not all([*passed, *others]))
    finally:
        background.shutdown(cancel_futures=True)  # after Ctrl-C, no further step starts


if __name__ == "__main__":
    main()
