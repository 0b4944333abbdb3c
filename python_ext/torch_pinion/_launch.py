"""`as_cuda()` and `python -m torch_pinion run`, and how child processes inherit their setup."""

import argparse
import atexit
import contextlib
import ctypes
import json
import os
import sys
import threading
from typing import Any, NoReturn

import torch

from . import _C
from ._device import installed
from ._device import register as registration
from ._device.races import new_log, take_logged

# JSON: the arguments of `register`, and whether to stand in for `cuda`. To check for races, it
# names the file in which child processes log them, and the process that reads it.
SETUP = "PINION_SETUP"

_lock = threading.Lock()
_stands_in = False


def _setup() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(SETUP) or "{}"))


def _refuse_a_real_gpu() -> None:
    if torch.cuda.is_available():
        raise RuntimeError(
            "as_cuda() would hide this machine's GPU. Run the program as it is, or set "
            'CUDA_VISIBLE_DEVICES="" if you mean to hide it'
        )


def _register(arguments: dict[str, Any]) -> None:
    """Under torchrun, each rank expects a device of its own, if the driver can offer so many."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (
        ranks > 1
        and arguments.get("devices") is None
        and ranks > len(_C.driver_devices(installed.locate(arguments["driver"])))
    ):
        with contextlib.suppress(ValueError, RuntimeError):
            one_each: dict[str, Any] = arguments | {"devices": ranks}
            registration.register(**one_each)
            return
    registration.register(**arguments)


def as_cuda() -> None:
    """Until the process ends, "cuda" means the registered device, in its child processes too.

    If no device is registered, this registers `host`. Call it before importing code that uses
    `cuda`. It raises `RuntimeError` where there is a GPU.
    """
    global _stands_in
    with _lock:
        if _stands_in:
            return
        _refuse_a_real_gpu()
        setup = _setup()
        if _C.device_count() == 0:
            _register(setup.setdefault("register", {"driver": "host"}))
        from . import _as_cuda

        _as_cuda.install()
        _stands_in = True
        os.environ[SETUP] = json.dumps(
            {"register": registration.arguments} | setup | {"as_cuda": True}
        )


def follow_environment() -> None:
    setup = _setup()
    if setup.get("check_races"):
        registration.on_registered.append(lambda: _start_check(**setup["check_races"]))
    if setup.get("as_cuda"):
        as_cuda()
    elif "register" in setup:
        registration.register(**setup["register"])
    else:
        registration.register_from_environment()


def _start_check(log: str, reader: int) -> None:
    if os.getpid() != reader:
        _C.log_races_to(log)
    atexit.register(_end_check, _C.RaceCheck(), log, reader)


def _end_check(check: _C.RaceCheck, log: str, reader: int) -> None:
    with contextlib.closing(check):
        races = check.take(is_end=False) + (take_logged(log) if os.getpid() == reader else [])
    if races:
        print("torch_pinion.RaceError:", "\n\n".join(races), file=sys.stderr)
        # A Python exit hook cannot set the status. This C hook does, after Python closes its files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--driver", help="a driver's name or a library's path; by default host")
    parser.add_argument("--devices", type=int, help="how many; by default the driver chooses")
    parser.add_argument("--memory", type=int, metavar="BYTES", help="the size of each device")
    parser.add_argument("--as-cuda", action="store_true", help='make "cuda" mean the device')
    parser.add_argument("--check-races", action="store_true", help="fail if the program races")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script.py [args]")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    """Replaces this process with the program, so signals and the exit status need no relay."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        parser.error("name a script to run")
    driver = args.driver or os.environ.get("PINION_DRIVER") or "host"
    driver = os.path.abspath(driver) if os.sep in driver else driver
    try:
        _C.driver_devices(installed.locate(driver))
        if args.as_cuda and not _stands_in:
            _refuse_a_real_gpu()
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    sizes = {"devices": args.devices, "device_memory_limit": args.memory}
    if any(size is not None and size < 1 for size in sizes.values()):
        parser.error("--devices and --memory must be at least 1")
    setup = {"register": {"driver": driver, **sizes}, "as_cuda": args.as_cuda}
    if args.check_races:
        setup["check_races"] = {"log": new_log(), "reader": os.getpid()}
    environment = os.environ | {SETUP: json.dumps(setup), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    os.execve(sys.executable, [sys.executable, *["-m"] * args.is_module, *program], environment)
