"""Runs functions on several ranks over Gloo, on loopback. Each rank runs this file."""

import datetime
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch_pinion as pinion
from support import ROOT, path_with

TIMEOUT = datetime.timedelta(seconds=60)
DEVICE_MEMORY = 64 << 20  # so that a test can fill it


def run_ranks(count, folder, driver, *functions, killed=()):
    """Each function gets the folder. `killed` are the ranks that are to die."""
    names = [f"{function.__module__}.{function.__name__}" for function in functions]
    (folder / "store").unlink(missing_ok=True)
    programs = [[__file__, rank, count, folder, driver, *names] for rank in range(count)]
    environment = os.environ | {"PYTHONPATH": path_with(ROOT / "benchmarks")}

    def run(program):
        command = [sys.executable, *map(str, program)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, programs))
    failed = [rank for rank, result in enumerate(results) if result.returncode != 0]
    assert failed == list(killed), "\n".join(each.stdout + each.stderr for each in results)


def main(rank, count, folder, driver, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if driver:
        pinion.register(driver, device_memory_limit=DEVICE_MEMORY if driver == "sim" else None)
    place = {"rank": int(rank), "world_size": int(count), "init_method": f"file://{folder}/store"}
    dist.init_process_group("gloo", timeout=TIMEOUT, **place)
    for module, _, name in (name.rpartition(".") for name in names):
        torch.manual_seed(0)
        getattr(importlib.import_module(module), name)(Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
