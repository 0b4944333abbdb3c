"""`python -m torch_pinion info`: what is installed, and what this machine allows."""

import platform
import re
import resource
from pathlib import Path

import torch

from .. import _C
from .._build_info import TORCH_VERSION, VERSION
from . import installed

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _driver(name: str) -> str:
    try:
        devices = _C.driver_devices(installed.locate(name))
    except (RuntimeError, ValueError) as error:
        return f"unavailable: {error}"
    return f"{len(devices)} device(s): {', '.join(devices)}"


def _lock_limit() -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return "none"
    return f"{limit / 2**20:g} MiB (ulimit -l), unless the process has CAP_IPC_LOCK"


def _huge_pages() -> str:
    try:
        setting = re.search(r"\[(\w+)\]", _HUGE_PAGES.read_text())
    except OSError:
        setting = None
    if setting is None:
        return "not used: this system has no transparent huge pages"
    use = "not used, so large tables are slower" if setting[1] == "never" else "used"
    return f"{use} (transparent_hugepage is {setting[1]})"


def main() -> None:
    rows = {
        "Pinion": VERSION,
        "PyTorch": f"{torch.__version__} (built for {TORCH_VERSION})",
        "Python": f"{platform.python_version()} on {platform.machine()}",
        "Driver interface": "{}.{}".format(*_C.DRIVER_ABI),
        "Table format": _C.FORMAT_VERSION,
        "CMake prefix": Path(_C.__file__).parent,
        **{f"Driver {name}": _driver(name) for name in installed.names()},
        "Lock limit": _lock_limit(),
        "Huge pages": _huge_pages(),
        "Vector path": _C.VECTOR_PATH,
        "Threads": torch.get_num_threads(),
    }
    for label, value in rows.items():
        print(f"{label:<18}{value}")
