"""Random stream programs, against a machine that runs them in every possible order.

The machine knows nothing of clocks. It finds a race if it can reach a state in which two accesses
that conflict are both free to run.
"""

import itertools
import random
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion

pytestmark = pytest.mark.setups("host", "sim")

HOST, MAIN, COLLECTIVES, QUEUES = None, 0, 3, 4
CELLS = range(8)


@dataclass
class Step:
    queue: int | None
    accesses: tuple = ()  # each is a tensor's name, its cells, and whether it writes them
    after: dict = field(default_factory=dict)  # how many steps each queue must have run
    allocates: tuple = ()  # a tensor's name, and each freed one that it may get, with its `after`


def conflict(one, other, reuse):
    return any(
        (name == other_name and (writes or other_writes) and cells & other_cells)
        or ((name, other_name) == reuse and writes)
        for first, second in ((one, other), (other, one))
        for name, cells, writes in first.accesses
        for other_name, other_cells, other_writes in second.accesses
    )


def can_race(steps):
    """The host takes the steps in turn. It runs its own, and gives the others to their queues."""
    queued = [[i for i, step in enumerate(steps) if step.queue == q] for q in range(QUEUES)]
    # A race needs at most one new tensor to have an old one's memory.
    seen, states = set(), [(0, (0,) * QUEUES, None)]
    while states:
        if (state := states.pop()) in seen:
            continue
        seen.add(state)
        issued, done, reuse = state

        def is_met(after, done=done):
            return all(done[queue] >= count for queue, count in after.items())

        ready = []
        for q in range(QUEUES):
            for i in queued[q][done[q] : done[q] + 1]:
                if i < issued and is_met(steps[i].after):
                    ready.append(steps[i])
                    states.append((issued, (*done[:q], done[q] + 1, *done[q + 1 :]), reuse))
        for step in steps[issued : issued + 1]:
            if step.queue is not HOST or is_met(step.after):
                ready += [step] * (step.queue is HOST)
                states.append((issued + 1, done, reuse))
                if step.allocates and reuse is None:
                    name, freed = step.allocates
                    states += [
                        (issued + 1, done, (name, old)) for old, each in freed if is_met(each)
                    ]
        if any(conflict(*pair, reuse) for pair in itertools.combinations(ready, 2)):
            return True
    return False


class Program:
    """Makes random calls on the device, and writes each down for the machine."""

    def __init__(self, rng, streams):
        self.rng, self.streams, self.steps = rng, streams, []
        self.tensors = {"x": torch.zeros(8, device="pinion"), "host": torch.zeros(8).pin_memory()}
        self.array = self.tensors["host"].numpy()
        self.rows = [rng.sample(CELLS, 2) for _ in range(4)]
        self.indices = torch.tensor(self.rows, device="pinion")
        self.results = torch.zeros(len(streams), 2, device="pinion")
        self.events, self.works, self.owners, self.recorded = [], [], {}, {}
        self.freed = [[] for _ in streams]
        torch.pinion.synchronize()

    def now(self, *queues):
        return {queue: sum(step.queue == queue for step in self.steps) for queue in queues}

    def add(self, queue, *accesses, **others):
        accesses = [(name, set(cells), writes) for name, cells, writes in accesses]
        self.steps.append(Step(queue, tuple(accesses), **others))

    def some_cells(self):
        return slice(self.rng.randrange(4), self.rng.randrange(4, 9), self.rng.randrange(1, 4))

    def compute(self, q, other):
        name, part = self.rng.choice(["x", *self.owners]), self.some_cells()
        tensor, writes = self.tensors[name][part], self.rng.random() < 0.4
        tensor.zero_() if writes else torch.sum(tensor, 0, out=self.results[q, 0])
        self.add(q, (name, CELLS[part], writes))

    def by_index(self, q, other):
        x, which, writes = self.tensors["x"], self.rng.randrange(4), self.rng.random() < 0.6
        index = self.indices[which]
        x.index_fill_(0, index, 1) if writes else torch.index_select(
            x, 0, index, out=self.results[q]
        )
        self.add(q, ("x", self.rows[which], writes))

    def on_the_host(self, q, other):
        part, writes = self.some_cells(), self.rng.random() < 0.4
        view = self.rng.choice([self.array, self.tensors["host"]])[part]
        view.__iadd__(1) if writes else view.sum()
        self.add(HOST, ("host", CELLS[part], writes))

    def copy(self, q, other):
        (to, source), part = self.rng.sample(["x", "host"], 2), self.some_cells()
        blocks = self.rng.random() < 0.3
        self.tensors[to][part].copy_(self.tensors[source][part], non_blocking=not blocks)
        self.add(q, (to, CELLS[part], True), (source, CELLS[part], False))
        self.add(HOST, after=self.now(*[q] * blocks))

    def wait_stream(self, q, other):
        self.streams[q].wait_stream(self.streams[other])
        self.add(q, after=self.now(other))

    def synchronize(self, q, other):
        is_all = self.rng.random() < 0.3
        torch.pinion.synchronize() if is_all else self.streams[q].synchronize()
        self.add(HOST, after=self.now(*range(QUEUES) if is_all else [q]))

    def event(self, q, other):
        if not self.events or self.rng.random() < 0.4:
            self.events.append((self.streams[q].record_event(), self.now(q)))
            return
        (event, after), by_host = self.rng.choice(self.events), self.rng.random() < 0.4
        event.synchronize() if by_host else self.streams[q].wait_event(event)
        self.add(HOST if by_host else q, after=after)

    def collective(self, q, other):
        if self.works and self.rng.random() < 0.7:
            work, after = self.rng.choice(self.works)
            work.wait()
            self.add(q, after=after)
            return
        part = slice(first := self.rng.randrange(7), first + 2)
        work = dist.all_reduce(self.tensors["x"][part], async_op=True)
        self.add(COLLECTIVES, ("x", CELLS[part], True), after=self.now(q))
        self.works.append((work, self.now(COLLECTIVES)))

    def allocate(self, q, other):
        name = len(self.steps)
        self.tensors[name] = torch.empty(8, device="pinion")
        self.owners[name], self.recorded[name] = q, set()
        self.add(HOST, allocates=(name, [*self.freed[q]]))
        with self.streams[writer := self.rng.choice([q, q, other])]:
            self.tensors[name].zero_()
        self.add(writer, (name, CELLS, True))

    def free(self, q, other):
        for name in self.rng.sample([*self.owners], min(1, len(self.owners))):
            if self.rng.random() < 0.4:
                self.tensors[name].record_stream(self.streams[q])
                self.recorded[name] |= {q} - {self.owners[name]}
            del self.tensors[name]
            self.freed[self.owners.pop(name)].append((name, self.now(*self.recorded[name])))

    def run(self):
        uses = [self.compute, self.by_index, self.on_the_host, self.copy, self.collective]
        memory = [self.compute, self.allocate, self.allocate, self.free, self.free]
        calls = [self.wait_stream, self.synchronize, self.event] * self.rng.randrange(1, 3)
        calls += self.rng.choice([uses, memory, uses + memory])
        for _ in range(self.rng.randrange(4, 24)):
            q, other = self.rng.sample(range(len(self.streams)), 2)
            with self.streams[q]:
                self.rng.choice(calls)(q, other)
        # What follows the check may allocate on the current stream.
        self.add(HOST, allocates=("next", self.freed[MAIN]))
        self.add(MAIN, ("next", CELLS, True))


@pytest.fixture
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
def test_a_race_is_reported_exactly_if_some_order_has_one():
    streams = [torch.pinion.current_stream(), torch.pinion.Stream(), torch.pinion.Stream()]
    reports = []
    for seed in range(1000):
        program, report = Program(random.Random(seed), streams), ""
        try:
            with pinion.check_races():
                program.run()
        except pinion.RaceError as error:
            report = str(error)
        assert bool(report) == can_race(program.steps), (seed, report, program.steps)
        reports.append(report)
    assert 300 < reports.count("") < 700
    for kind in ("is freed", "recycled", "without an operator", "c10d", "index_fill_"):
        assert sum(kind in report for report in reports) >= 10, kind
