import inspect
import random
import re
import threading

import pytest
import torch
import torch_pinion as pinion
from race_programs import PROGRAMS, Scene
from support import run_python, run_script
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.setups("host", "sim")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_race_is_caught_every_time_and_its_fixed_version_never(name):
    program, message = PROGRAMS[name]
    for _ in range(100):
        racy, fixed = Scene(), Scene()
        with pytest.raises(pinion.RaceError, match=message), pinion.check_races():
            program(racy, False)
        torch.pinion.synchronize()
        with pinion.check_races():
            program(fixed, True)


def test_the_message_has_both_lines_and_streams_and_the_fix():
    scene = Scene()

    def program():
        with scene.side:
            scene.x.add_(1)
        torch.nn.functional.relu(scene.x)

    with pytest.raises(pinion.RaceError) as caught, pinion.check_races():
        program()
    line, side = inspect.getsourcelines(program)[1], f"stream {scene.side.stream_id} of pinion:0"
    assert str(caught.value).splitlines()[1:] == [
        f"  {__file__}:{line + 2}: aten::add_ writes it on {side}",
        f"  {__file__}:{line + 3}: aten::relu reads it on the default stream of pinion:0",
        "  Fix: between the two, call wait_stream() or wait_event() on the default stream of "
        f"pinion:0, to wait for {side}",
    ]


class Model:
    """Happens-before as sets: each queue, and the host, has the accesses that it comes after."""

    def __init__(self):
        self.after, self.accesses, self.raced = {"host": set()}, [], False

    def known(self, who):
        return self.after.get(who, set()) | self.after["host"]

    def wait(self, who, accesses):
        self.after[who] = self.known(who) | accesses

    def access(self, who, cells, writes):
        self.raced |= any(
            cells & other and (writes or wrote) and number not in self.known(who)
            for number, (other, wrote) in enumerate(self.accesses)
        )
        self.wait(who, {len(self.accesses)})
        self.accesses.append((cells, writes))


def run_random_program(rng, streams):
    model, events = Model(), []
    tensors = {"device": torch.zeros(8, device="pinion"), "host": torch.zeros(8).pin_memory()}
    torch.pinion.synchronize()

    def part(name, who, writes, picks):
        model.access(who, {(name, cell) for cell in range(8)[picks]}, writes)
        return tensors[name][picks]

    def step():
        stream, other = rng.sample(streams, 2)
        picks = slice(rng.randrange(4), rng.randrange(4, 9), rng.randrange(1, 4))
        writes, choice = rng.random() < 0.4, rng.randrange(10)
        if choice < 3:
            who, name = (stream, "device") if choice else ("host", "host")
            with stream:
                (torch.Tensor.zero_ if writes else torch.sum)(part(name, who, writes, picks))
        elif choice < 5:
            to, source = rng.sample(list(tensors), 2)
            with stream:
                part(to, stream, True, picks).copy_(part(source, stream, False, picks), choice == 3)
            if choice == 4:
                model.wait("host", model.known(stream))
        elif choice == 5:
            stream.wait_stream(other)
            model.wait(stream, model.known(other))
        elif choice == 6 or not events:
            events.append((stream.record_event(), model.known(stream)))
        elif choice == 7:
            stream.synchronize()
            model.wait("host", model.known(stream))
        else:
            event, marked = rng.choice(events)
            event.synchronize() if choice == 8 else stream.wait_event(event)
            model.wait("host" if choice == 8 else stream, marked)

    try:
        with pinion.check_races():
            for _ in range(rng.randrange(4, 20)):
                step()
    except pinion.RaceError:
        return model.raced, True
    return model.raced, False


def test_random_programs_agree_with_a_happens_before_model():
    streams = [torch.pinion.current_stream(), torch.pinion.Stream(), torch.pinion.Stream()]
    verdicts = [run_random_program(random.Random(seed), streams) for seed in range(600)]
    assert [seed for seed, (expected, found) in enumerate(verdicts) if expected != found] == []
    assert 100 < sum(found for _, found in verdicts) < 500


def test_what_is_safe_is_clean():
    scene = Scene()
    with pinion.check_races():
        scene.upload()
        scene.host.sum(), scene.host.numpy(), scene.host.tolist()
        for number in range(50):  # the pool gives the same memory out again
            torch.full((9,), number).pin_memory().to("pinion", non_blocking=True)
        scene.x.add_(1)
        scene.download()
        scene.upload()
        scene.host.view(16)[3:].is_pinned(), torch.empty_like(scene.host), scene.host.detach()
        scene.x.to("pinion:1").add_(1).to("pinion:0").sum()
        scene.x[scene.x > 0]
        torch.vmap(torch.sum)(scene.x)


@pytest.mark.parametrize("workers", [0, 1])
def test_training_from_a_pinning_loader_and_the_prefetcher_is_clean(workers):
    model = torch.nn.Linear(4, 1).to("pinion")
    optimizer = torch.optim.Adam(model.parameters())
    data = TensorDataset(torch.randn(64, 4))
    with pinion.check_races():
        for pin in (False, True):
            loader = DataLoader(data, 4, num_workers=workers, pin_memory=pin)
            for batches in (loader, pinion.data.Prefetcher(loader, "pinion")):
                for (batch,) in batches:
                    model(batch.to("pinion", non_blocking=True)).sum().backward()
                    optimizer.step()


def test_other_threads_are_watched():
    scene = Scene()
    thread = threading.Thread(target=scene.upload)

    def program():
        thread.start()
        thread.join()
        scene.host.zero_()

    with pytest.raises(pinion.RaceError, match=r"race_programs\.py"), pinion.check_races():
        program()


def test_blocks_nest_and_a_race_explains_an_exception():
    scene = Scene()

    def program():
        scene.download()
        raise KeyError(scene.host.sum())

    with pinion.check_races():
        with pytest.raises(pinion.RaceError) as caught, pinion.check_races():
            program()
        with pytest.raises(ZeroDivisionError), pinion.check_races():
            _ = 1 / 0
    assert isinstance(caught.value.__cause__, KeyError)
    scene.host.sum()


@pytest.mark.setups("unregistered")
def test_checking_needs_the_device():
    run_python(
        """
        with pytest.raises(RuntimeError, match="register"), pinion.check_races():
            pass
        """
    )


SUITE = """
import sys, torch

def test_racy():
    torch.ones(1, device="pinion").to("cpu", non_blocking=True).item()

def test_clean():
    assert torch.ones(1).pin_memory().to("pinion").item() == 1

def test_untouched():
    assert "torch_pinion" not in sys.modules
"""


@pytest.mark.setups("unregistered")
def test_the_pytest_option_checks_each_test_and_without_it_nothing_is_loaded(tmp_path):
    (path := tmp_path / "test_suite.py").write_text(SUITE)
    run_script("-m", "pytest", path, "-k", "untouched")
    with pytest.raises(AssertionError) as caught:
        run_script("-m", "pytest", path, "-k", "not untouched", "--pinion-check")
    assert re.search(r"RaceError.*FAILED \S*test_racy.*1 failed, 1 passed", str(caught.value), re.S)
