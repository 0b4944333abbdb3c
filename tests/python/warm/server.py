"""Imports some modules once, and then runs each program that sitecustomize.py sends in a fork.

A fork has imported nothing of Pinion's. It runs its program as `__main__`, and ends as any Python
does, with exit hooks and destructors.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
LARGE = ("_pytest", "mpmath", "numpy", "sympy", "torch", "torchgen", "triton")


def start(*modules):
    """Returns the value of WARM_PYTHON for a new server. It imports nothing until it is used."""
    from .sitecustomize import VARIABLE, socket_path

    folder = tempfile.mkdtemp(prefix="warm-")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(socket_path(folder))
        listener.listen()
        command = [sys.executable, __file__, str(os.getpid()), *modules]
        server = subprocess.Popen(command, stdin=listener, env=os.environ | {VARIABLE: ""})
    owner = os.getpid()
    atexit.register(
        lambda: owner == os.getpid() and (server.kill(), server.wait(), shutil.rmtree(folder))
    )
    return folder


def leave_alone(names):
    """Python would take a second at exit to free these modules, most of it copying shared pages."""
    kept = [sys.modules.pop(name, None) for name in names]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def serve(owner, modules):
    """Returns only in a fork, with the request and the descriptors of its program."""
    listener, owner_ended = socket.socket(fileno=os.dup(0)), os.pidfd_open(owner)
    forks = {}  # the pid and the client's socket, by pidfd
    while True:
        clients = {client: pid for pid, client in forks.values() if client.fileno() >= 0}
        ready = select.select([owner_ended, *forks, *clients, listener], [], [])[0][0]
        if ready == owner_ended:
            sys.exit()
        if ready in clients:  # which has been killed
            os.kill(clients[ready], signal.SIGKILL)
            ready.close()
        elif ready in forks:
            pid, client = forks.pop(ready)
            os.close(ready)
            with client, contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            while modules:
                importlib.import_module(modules.pop(0))
            gc.freeze()  # or each fork's collector would walk and copy it all
            client = listener.accept()[0]
            request, descriptors, *_ = socket.recv_fds(client, 1 << 20, 250)
            if (pid := os.fork()) == 0:
                for each in (listener, client, *clients):
                    each.close()
                for each in (owner_ended, *forks):
                    os.close(each)
                return json.loads(request), descriptors
            for each in descriptors:
                os.close(each)
            forks[os.pidfd_open(pid)] = pid, client
            with contextlib.suppress(OSError):
                client.send(b"%d" % pid)


def become(request, descriptors):
    arguments, cwd, environment, numbers = request
    moved = [
        fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers + descriptors) + 1) for each in descriptors
    ]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].default_generator.seed()
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))

    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__builtins__ = __builtins__
    kind, *rest = arguments
    first = {"-c": "", "-m": cwd}.get(kind, os.path.dirname(os.path.abspath(kind)))
    sys.path[:1] = [first, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [kind, *rest[1:]] if kind in ("-c", "-m") else arguments
    if kind == "-m":
        runpy._run_module_as_main(rest[0])
    elif kind == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(kind)
        exec(compile(Path(kind).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    preloaded = []
    atexit.register(leave_alone, preloaded)  # first, so that it runs after all other hooks
    program = serve(int(sys.argv[1]), sys.argv[2:])
    preloaded += (name for name in sys.modules if name.partition(".")[0] in LARGE)
    become(*program)
