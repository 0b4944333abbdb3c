"""Runs Python programs in forks of a process that has imported PyTorch, which takes seconds.

A fork has imported nothing of Pinion's. It runs its program as `__main__`, and ends as any Python
does, with exit hooks and destructors.
"""

import atexit
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile


def run(programs, cwd, env, timeout):
    """Runs `python *arguments` for each of `programs` at once. Returns a CompletedProcess each."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [[f"{folder}/{n}.out", f"{folder}/{n}.err"] for n in range(len(programs))]
        programs = [[str(word) for word in arguments] for arguments in programs]
        env = {name: str(value) for name, value in env.items()}
        request = [list(zip(programs, logs, strict=True)), str(cwd or os.getcwd()), env, timeout]
        print(json.dumps(request), file=_server(), flush=True)
        statuses = json.loads(_server().readline())
        return [
            subprocess.CompletedProcess(arguments, status, *map(_read, paths))
            for arguments, status, paths in zip(programs, statuses, logs, strict=True)
        ]


def _read(path):
    with open(path, errors="replace") as log:
        return log.read()


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen([sys.executable, __file__], stdin=theirs)
    atexit.register(lambda: (server.kill(), server.wait()))
    return ours.makefile("rw")


def _serve():
    """Returns only in a fork, with its program's arguments."""
    import gc
    import select

    import pytest  # noqa: F401
    import sympy  # noqa: F401  (most of what importing an optimizer costs)
    import torch  # noqa: F401

    gc.freeze()  # or each fork's collector would walk and copy it all
    for line in sys.stdin:
        programs, cwd, env, timeout = json.loads(line)
        children = []
        for arguments, logs in programs:
            if (child := os.fork()) == 0:
                for descriptor, path in enumerate([os.devnull, *logs]):
                    with open(path, "w" if descriptor else "r") as file:
                        os.dup2(file.fileno(), descriptor)
                os.chdir(cwd)
                os.environ.clear()
                os.environ.update(env)
                return arguments
            children.append(child)
        statuses = []
        for child in children:
            if not select.select([handle := os.pidfd_open(child)], [], [], timeout)[0]:
                os.kill(child, 9)
            os.close(handle)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.write(0, f"{json.dumps(statuses)}\n".encode())
    sys.exit()


def _become(arguments):
    main = sys.modules["__main__"] = type(sys)("__main__")
    extra = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if arguments[0] == "-c":
        sys.argv, sys.path[:1] = ["-c", *arguments[2:]], ["", *extra]
        code = compile(arguments[1], "<string>", "exec")
    else:
        sys.argv, sys.path[:1] = arguments, [os.path.dirname(arguments[0]), *extra]
        main.__file__ = arguments[0]
        code = compile(_read(arguments[0]), arguments[0], "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    _become(_serve())
