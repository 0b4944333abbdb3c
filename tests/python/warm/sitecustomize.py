"""Hands this Python's program to a fork of server.py, which has imported PyTorch already.

Importing PyTorch is most of the cost of a test that starts a process. This file is on the tests'
PYTHONPATH, so it also covers what `spawn`, torchrun and shell scripts start. The process that was
started stays, passes signals on, and ends as the fork does.
"""

import gc
import os
import sys

# The folder of a server's socket. Without it, a program runs in its own new Python.
VARIABLE = "WARM_PYTHON"

# In pytest, which imports this file, and in all that it starts. By default, Python walks PyTorch's
# objects again and again while it imports and compiles, and finds no garbage among them.
gc.set_threshold(100_000)


def socket_path(folder):
    """Depends on what a fork cannot take over, so a process that differs finds no server."""
    import zlib

    read_at_start = ("LD_", "MKL_", "PYTHON", "PINION_DRIVER", "PINION_SETUP", "TORCH_")
    facts = sorted(
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith(read_at_start) and name != "PYTHONPATH"
    )
    with open("/proc/self/limits") as limits:
        facts += [line for line in limits if "locked" in line or "address" in line]
    facts += [sys.prefix, os.getuid(), os.sched_getaffinity(0), os.readlink("/proc/self/ns/net")]
    return f"{folder}/{zlib.crc32(repr(facts).encode())}"


def hand_over(path, arguments):
    """Returns only if no server listens there."""
    import json
    import signal
    import socket

    descriptors = [
        int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")
    ]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if server.connect_ex(path) != 0:
            return
        request = [arguments, os.getcwd(), dict(os.environ), descriptors]
        socket.send_fds(server, [json.dumps(request).encode()], descriptors)
        for descriptor in descriptors:  # or a pipe would stay open after the fork has closed it
            os.close(descriptor)
        fork = int(server.recv(64))
        forwarded = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        for number in forwarded:
            signal.signal(number, lambda number, _: os.kill(fork, number))
        status = int(server.recv(64))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "sitecustomize":
    arguments = sys.orig_argv[1:]
    arguments = arguments[arguments[:1] == ["-u"] :]
    is_program = arguments and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    if os.environ.get(VARIABLE) and is_program and "resource_tracker" not in str(arguments):
        hand_over(socket_path(os.environ[VARIABLE]), arguments)

    # This file hides any other of its name.
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    from importlib.machinery import PathFinder

    if hidden := PathFinder.find_spec(__name__, later):
        hidden.loader.exec_module(sys.modules[__name__])
