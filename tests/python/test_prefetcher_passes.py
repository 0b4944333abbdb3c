"""Passes of a Prefetcher that are left half way, and programs that end in the middle of one."""

import itertools
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import IN_CHILD, run_python
from torch.utils.data import DataLoader
from torch_pinion.data import Prefetcher

pytestmark = [pytest.mark.tables, pytest.mark.setups("host", "cuda")]


def test_a_peek_does_not_cost_the_next_pass_its_batches(device):
    loader = DataLoader(range(40), 2, num_workers=2, persistent_workers=True, timeout=60)
    prefetcher = Prefetcher(loader, device)
    for peeker in (prefetcher, Prefetcher(loader, device)) * 5:
        peek = iter(peeker)
        next(peek)
        assert torch.cat(list(prefetcher)).tolist() == list(range(40))
    with pytest.raises(RuntimeError, match="a later pass has restarted the loader"):
        next(peek)


def test_a_loader_that_rewinds_itself_starts_again(device):
    class Rewinding:
        def __iter__(self):
            self.numbers = iter(range(9))
            return self

        def __next__(self):
            return next(self.numbers)

    prefetcher = Prefetcher(Rewinding(), device)
    assert next(iter(prefetcher)) == 0
    assert list(prefetcher) == list(range(9))


@pytest.mark.parametrize("make", [list, iter, lambda numbers: (n for n in numbers)])
def test_passes_that_overlap_or_are_dropped_agree_with_the_bare_loader(device, make):
    rng = random.Random(0)
    prefetcher, bare = Prefetcher(make(range(70)), device, depth=3), make(range(70))
    passes = []
    for _ in range(120):
        if not passes or rng.random() < 0.2:
            passes = [*rng.sample(passes, len(passes) // 2), (iter(prefetcher), iter(bare))]
        ours, theirs = rng.choice(passes)
        assert next(ours, None) == next(theirs, None)


def test_the_loader_of_an_abandoned_pass_rests_during_the_next(device):
    loaded_by = []

    class Loader:
        passes = itertools.count()

        def __iter__(self):
            number = next(self.passes)
            for _ in range(50):
                loaded_by.append(number)
                threading.Event().wait(0.001)
                yield

    prefetcher = Prefetcher(Loader(), device, depth=50)
    next(abandoned := iter(prefetcher))
    assert len(list(prefetcher)) == 50
    assert loaded_by == sorted(loaded_by)
    assert len(list(abandoned)) == 49


def test_a_run_repeats_when_the_loader_has_a_generator_of_its_own(device):
    def run():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        loader = (torch.rand(9, generator=own) for _ in range(30))
        return [(batch.cpu() + torch.rand(9)).tolist() for batch in Prefetcher(loader, device)]

    assert run() == run()


ENDLESS = """
import torch, torch_pinion as pinion
pinion.register()
def loader():
    yield torch.ones(1)
    while True:  # a batch that never ends
        torch.rand(400, 400) @ torch.rand(400, 400)
batches = iter(pinion.data.Prefetcher(loader(), "pinion"))
next(batches)
"""


@pytest.mark.setups("host")
def test_a_program_may_end_in_the_middle_of_a_batch():
    workers = """
        slow = torch.utils.data.DataLoader(range(999), num_workers=1, persistent_workers=True)
        next(held := iter(pinion.data.Prefetcher(slow, "cpu")))
    """
    assert run_python(ENDLESS, workers).stderr.count("Error") == 0


@pytest.mark.setups("unregistered")
def test_a_worker_can_be_forked_while_a_loader_draws_random_numbers():
    run_python(
        IN_CHILD,
        """
        def loader():
            yield torch.ones(1)
            numbers = torch.empty(1 << 20)
            while True:
                numbers.uniform_()

        next(batches := iter(pinion.data.Prefetcher(loader(), "cpu")))
        for _ in range(3):
            assert succeeds_in_child(lambda: torch.default_generator.manual_seed(0))
    """,
    )


@pytest.mark.setups("host")
def test_ctrl_c_ends_a_program_that_waits_for_a_batch():
    program = f"""{ENDLESS}
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
next(batches)
"""
    command = ["env", "WARM_PYTHON=", sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n")
