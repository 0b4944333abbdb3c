"""Runs a peer in a child process, as it needs a PyTorch of its own."""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import torch

# Pinion asks for huge pages, and reuses its results' memory. These give a peer the same.
TUNING = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**31}",
}
# Idle OpenMP threads spin, LLVM's for 0.2 s, on the cores that the other process is about to use.
SPIN_SECONDS = 0.25

P = TypeVar("P", bound="Peer")


def _send(pipe: Connection, message: Any) -> None:
    """PyTorch's file format is the one that different versions of it agree on."""
    torch.save(message, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getbuffer())


def _receive(pipe: Connection) -> Any:
    return torch.load(io.BytesIO(pipe.recv_bytes()))


class Peer:
    """The parent's side."""

    def __init__(self, name: str, pipe: Connection) -> None:
        self.name, self.pipe = name, pipe

    @classmethod
    @contextlib.contextmanager
    def start(cls: type[P], name: str, python: str, script: str, threads: int) -> Iterator[P]:
        """The script calls `serve`."""
        ours, theirs = Pipe()
        # -E, as PYTHONPATH may lead to this process's PyTorch.
        flags = [] if python == sys.executable else ["-E"]
        command = [python, *flags, script, str(theirs.fileno()), str(threads)]
        environment = os.environ | TUNING | {"OMP_NUM_THREADS": str(threads)}
        with theirs:
            child = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
        with child, ours:  # closing the pipe ends the child
            yield cls(name, ours)

    def call(self, method: str, *arguments: Any) -> Any:
        return call_all([self], method, *arguments)[0]

    def turn(self, method: str = "turn") -> list[float]:
        time.sleep(SPIN_SECONDS)
        times = list(self.call(method))
        time.sleep(SPIN_SECONDS)
        return times


def call_all(peers: Sequence[Peer], method: str, *arguments: Any) -> list[Any]:
    """They run at the same time."""
    try:
        for peer in peers:
            _send(peer.pipe, (method, *arguments))
        return [_receive(peer.pipe) for peer in peers]
    except (EOFError, ConnectionError):
        name = peers[0].name
        raise SystemExit(f"{name}'s process has ended. Does its Python have {name}?") from None


def serve(child: Any) -> None:
    """Calls the methods of `child` that the parent names."""
    descriptor, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = _receive(pipe)
            _send(pipe, getattr(child, method)(*arguments))
