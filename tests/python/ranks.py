"""Runs functions on several ranks, on loopback. Each rank runs this file."""

import contextlib
import datetime
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch_pinion as pinion
from support import ROOT, path_with

TIMEOUT = datetime.timedelta(seconds=60)
DEVICE_MEMORY = 64 << 20  # so that a test can fill it


def device():
    """Where a rank keeps its shards."""
    return "pinion" if hasattr(torch, "pinion") else "cuda" if torch.cuda.is_available() else "cpu"


def run_ranks(count, folder, driver, *functions, killed=(), backend="gloo"):
    """Each function gets the folder. `killed` are the ranks that are to die."""
    names = [f"{function.__module__}.{function.__name__}" for function in functions]
    (folder / "store").unlink(missing_ok=True)
    programs = [[__file__, rank, count, folder, driver, backend, *names] for rank in range(count)]
    environment = os.environ | {"PYTHONPATH": path_with(ROOT / "benchmarks")}
    if "nccl" not in backend:
        environment["CUDA_VISIBLE_DEVICES"] = ""

    def run(program):
        command = [sys.executable, *map(str, program)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, programs))
    failed = [rank for rank, result in enumerate(results) if result.returncode != 0]
    assert failed == list(killed), "\n".join(each.stdout + each.stderr for each in results)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def exchanges():
    """Gives a list, which gets the bytes that each exchange has sent to other ranks."""
    sent = []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        yield sent
    for call in exchange.call_args_list:
        _, _, _, sizes, group, _ = call.args
        assert group is not dist.group.WORLD
        sent.append(sum(sizes) - sizes[dist.get_rank()])


def group_like_nccl():
    """Rows on `pinion` are sent from there, as those on `cuda` are with NCCL. Gloo carries them."""
    from torch_pinion.distributed import _channel

    group, new_peers = dist.new_group(), _channel._new_peers
    with mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,pinion:other"):
        channel = _channel.channel_of(group)
    with mock.patch.object(_channel, "_new_peers", lambda like, _: new_peers(like, "gloo")):
        channel.rows("pinion")
    return group


def take_gpu(rank, count):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines."""
    if torch.cuda.device_count() < count:
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
    torch.cuda.set_device(rank % torch.cuda.device_count())


def main(rank, count, folder, driver, backend, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if "nccl" in backend:
        take_gpu(int(rank), int(count))
    torch.set_num_threads(1)
    if driver:
        pinion.register(driver, device_memory_limit=DEVICE_MEMORY if driver == "sim" else None)
    place = {"rank": int(rank), "world_size": int(count), "init_method": f"file://{folder}/store"}
    dist.init_process_group(backend, timeout=TIMEOUT, **place)
    for module, _, name in (name.rpartition(".") for name in names):
        torch.manual_seed(0)
        getattr(importlib.import_module(module), name)(Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
