import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from warm import server
from warm.sitecustomize import VARIABLE as WARM_PYTHON

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 240

# Root ignores the lock limit, so it first becomes an ordinary user.
LIMIT_LOCKING = """
import os, resource
hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
limit = 8 << 20 if hard < 0 else min(8 << 20, hard)
resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
if os.getuid() == 0:
    os.setuid(65534)

def locked_by_kernel():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmLck"))
"""

IN_CHILD = """
import os, signal, traceback, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads is the point

def succeeds_in_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0
"""


def run_command(*command, cwd=None, **environment):
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def start_warm_pythons(with_compiler):
    """Each Python that a test starts is then a fork, unless it is run with WARM_PYTHON=""."""
    os.environ["PYTHONPATH"] = path_with(server.FOLDER)
    os.environ[WARM_PYTHON] = with_torch_alone()
    if with_compiler:  # which every optimizer imports
        slow = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.tensor"]
        os.environ[WARM_PYTHON] = server.start("pytest", "torch", *slow)


@functools.cache
def with_torch_alone():
    return server.start("pytest", "sympy", "torch")


def run_script(*arguments, cwd=None, **environment):
    return run_command(sys.executable, *arguments, cwd=cwd, **environment)


def path_with(folder):
    """For PYTHONPATH, which may be how the package itself is found."""
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


def run_python(*parts):
    """Runs code in a new process that has imported, but not registered, Pinion.

    PyTorch's compiler is not imported yet, so these programs also test Pinion without it.
    """
    code = "import pytest, torch, torch_pinion as pinion\n" + "\n".join(map(textwrap.dedent, parts))
    return run_script("-c", code, WARM_PYTHON=with_torch_alone())


def built_path(name):
    return ROOT / os.environ.get("PINION_BUILD_DIR", "build/venv") / name


def built(name):
    path = built_path(name)
    if not path.exists():
        pytest.skip(f"{path} is not built; run `make test`")
    return str(path)


def built_library(name):
    return built(f"lib/lib{name}.so")


def has_opencl():
    """Whether the driver is built, and an OpenCL platform is installed."""
    vendors = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"))
    return built_path("lib/libpinion_driver_opencl.so").exists() and any(vendors.glob("*.icd"))


def fields_of(state):
    """An embedding's `state_dict` with the ids in separate entries, as format 1 has them."""
    return {"weight": state["weight"], **pinion._C.unpacked(state["ids"])}


def assert_same(actual, expected):
    """Exactly equal in shape, dtype and value, wherever they are. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def polars():
    """A GPU host may lack it, so no test module may import it at the top."""
    return pytest.importorskip("polars")
