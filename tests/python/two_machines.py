"""Runs a sharded example in two network namespaces, kills a rank, and starts the job again.

It must itself run in a new network namespace, which is the first machine.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def start(entries, port, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=192.0.2.1", f"--master-port={port}"]
    return [
        subprocess.Popen(
            [
                *entry,
                *launch,
                f"--node-rank={rank}",
                f"--local-addr=192.0.2.{rank + 1}",
                *arguments,
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": f"wire{rank}", "OMP_NUM_THREADS": "1"},
        )
        for rank, entry in enumerate(entries)
    ]


def main(example, folder, *arguments):
    holder = ["unshare", "--net", "sh", "-c", "echo; read never"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        second.stdout.readline()
        entries = [], ["nsenter", f"--net=/proc/{second.pid}/ns/net"]
        subprocess.run(
            f"ip link add name wire0 type veth peer name wire1 netns {second.pid}".split(),
            check=True,
        )
        for rank, entry in enumerate(entries):
            for command in (
                f"address add 192.0.2.{rank + 1}/24 dev wire{rank}",
                f"link set wire{rank} up",
                "link set lo up",
            ):
                subprocess.run([*entry, "ip", *command.split()], check=True)

        jobs = start(entries, 29500, example, "--checkpoints", folder, *arguments)
        while not Path(folder, "epoch-1/.metadata").exists():
            assert all(job.poll() is None for job in jobs)
            time.sleep(0.01)
        (worker,) = Path(f"/proc/{jobs[1].pid}/task/{jobs[1].pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert all(job.wait() != 0 for job in jobs)
        assert all(
            job.wait() == 0
            for job in start(entries, 29501, example, "--checkpoints", folder, *arguments)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
