import collections
import contextlib
import dataclasses
import gc
import os
import random
import threading
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from sim_control import held
from support import assert_same
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torch_pinion.data import Prefetcher

pytestmark = pytest.mark.tables

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    tensor: torch.Tensor
    name: str


class Movable:
    def __init__(self, x):
        self.x, self.whole = x, self

    def to(self, device, non_blocking=False):
        return Movable(self.x.to(device, non_blocking=non_blocking))


class MovesInPlace:
    __slots__ = ("parts",)

    def __init__(self, **parts):
        self.parts = parts

    def to(self, device):
        self.parts.update({name: part.to(device) for name, part in self.parts.items()})


def tensor_dict(x):
    tensordict = pytest.importorskip("tensordict")
    return tensordict.TensorDict({"inner": {"x": x}}, batch_size=[2], device="cpu").lock_()


class Labelled(dict):
    def __init__(self, label, **items):
        super().__init__(**items)
        self.label = label


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pinion-prefetch"]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: [("text", None, [x])], lambda batch: batch[0][2][0]),
        (lambda x: Pair(1, {"x": x}), lambda batch: batch.right["x"]),
        (lambda x: Record(x, "name"), lambda batch: batch.tensor),
        (lambda x: Labelled("x", x=x), lambda batch: batch[batch.label]),
        (lambda x: collections.defaultdict(int, {0: x}), lambda batch: batch[batch["new"]]),
        (lambda x: collections.OrderedDict(b=x, a=1), lambda batch: next(iter(batch.values()))),
        (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
        (lambda x: collections.deque([x], 3), lambda batch: batch[0]),
        (lambda x: [Movable(x)], lambda batch: batch[0].x),
        (lambda x: MovesInPlace(inner=Movable(x)), lambda batch: batch.parts["inner"].x),
        (tensor_dict, lambda batch: batch["inner", "x"]),
        (lambda x: pack_sequence([x]), lambda batch: batch.data),
        (lambda x: pinion.HashTensor(["a", "b"], x), lambda batch: batch[["a", "b"]]),
        (lambda x: import_pyg().data.Data(x=x, more={"x": x}), lambda batch: batch.more["x"]),
        (lambda x: import_pyg().data.HeteroData(a={"x": x}), lambda batch: batch["a"].x),
        (
            lambda x: import_pyg().data.Batch.from_data_list([import_pyg().data.Data(x=x)]),
            lambda batch: batch.get_example(0).x,
        ),
    ],
)
def test_batches_keep_their_type_and_order_and_the_originals_stay(device, wrap, unwrap):
    tensors = list(torch.randn(5, 2, 3))
    batches = [wrap(tensor) for tensor in tensors]
    prefetcher = Prefetcher(batches, device)
    assert len(prefetcher) == 5
    for _ in range(2):
        for batch, original, tensor in zip(prefetcher, batches, tensors, strict=True):
            assert type(batch) is type(original)
            assert (unwrap(batch).device, unwrap(original).device) == (device, tensor.device)
            assert_same(unwrap(batch), tensor)


def test_any_layout_arrives(device):
    x = torch.randn(4, 6, dtype=torch.complex64)
    views = [x.t(), x[:, ::2], x[1].expand(3, 6), x.conj(), x.conj().imag, x[:0], x[0, 0], x[2:]]
    leaf = torch.ones(2, requires_grad=True)
    (batch,) = Prefetcher([(views, x, x, x.to(device), leaf, pinion.HashMap([5, 6]))], device)
    assert_same(batch[0], views)
    assert batch[1] is batch[2]
    assert_same(batch[3], x)
    batch[4].sum().backward()
    assert leaf.grad.tolist() == [1, 1]
    assert (batch[5].device, batch[5][6]) == (device, 1)


@pytest.mark.parametrize("wrap", [lambda x: types.SimpleNamespace(x=x), Movable])
def test_a_loader_may_fill_one_buffer_again(device, wrap):
    size = 1 << 20
    for buffer in (torch.empty(size), pinion.pinned_empty(size), torch.empty(size, device=device)):
        batches = list(Prefetcher((wrap(buffer.fill_(number)) for number in range(20)), device))
        assert [batch.x.aminmax() for batch in batches] == [(n, n) for n in range(20)]


def test_a_batchs_own_to_decides_what_moves(device):
    @dataclasses.dataclass
    class Padded:
        x: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            return Padded(self.x.to(device) * 2, self.lengths)

    (batch,) = Prefetcher([Padded(torch.ones(2), torch.ones(1))], device)
    assert (batch.x.device, batch.x.tolist(), batch.lengths.is_cpu) == (device, [2, 2], True)


@pytest.mark.registered
def test_a_copy_on_the_cpu_stays_pinned():
    (batch,) = Prefetcher([[torch.ones(2, pin_memory=True), torch.ones(2)]], "cpu")
    assert [tensor.is_pinned() for tensor in batch] == [True, False]


def test_an_empty_loader_yields_nothing_and_an_unsized_one_has_no_length(device):
    prefetcher = Prefetcher(iter([]), device)
    assert list(prefetcher) == []
    with pytest.raises(TypeError, match="len"):
        len(prefetcher)


class FailsAtTwo:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor(10 // (2 - index))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_arrives_after_the_batches_before_it(device, workers):
    batches = iter(Prefetcher(DataLoader(FailsAtTwo(), num_workers=workers), device, depth=4))
    assert [next(batches).item() for _ in range(2)] == [5, 10]
    with pytest.raises(ZeroDivisionError) as error:
        next(batches)
    assert prefetch_threads() == []
    traceback.clear_frames(error.tb)  # a loader that ends in a cycle waits 5 s for its worker


@pytest.mark.registered
def test_a_break_leaves_no_thread_or_memory_and_loads_only_depth_ahead():
    def state():
        return torch.pinion.memory_allocated(), pinion.pinned_stats()["requested_bytes"]

    gc.collect()
    before, source = state(), (torch.full((1000,), number) for number in range(99))
    gc.disable()
    try:
        for batch in Prefetcher(source, "pinion", depth=3):
            time.sleep(0.2)
            assert batch[0] == 0
            break
        del batch
        assert (state(), prefetch_threads()) == (before, [])
    finally:
        gc.enable()
    assert 1 <= next(source)[0] <= 4


@pytest.mark.setups("sim")
def test_a_batch_is_not_reused_while_the_consumers_stream_needs_it():
    stream, copies = torch.pinion.Stream(), torch.zeros(8, 1000, device="pinion")
    torch.pinion.synchronize()
    with held(stream), stream:
        for row, batch in enumerate(Prefetcher(torch.arange(8.0)[:, None].repeat(1, 1000), 0)):
            copies[row].copy_(batch)
    stream.synchronize()
    assert copies.mean(1).tolist() == list(range(8))


def test_the_loader_sees_the_callers_grad_mode(device):
    with torch.no_grad():
        assert list(Prefetcher((torch.is_grad_enabled() for _ in "x"), device)) == [False]


def test_waiting_is_reported_for_each_pass(device):
    prefetcher = Prefetcher(map(time.sleep, [0.1, 0.1]), device)
    assert list(prefetcher) == [None, None]
    assert prefetcher.wait_seconds >= 0.15  # both, less what the consumer overlapped
    assert (list(prefetcher), prefetcher.wait_seconds) == ([], 0)


@pytest.mark.registered
def test_pinned_memory_is_reused_over_many_epochs():
    rng, source = random.Random(0), torch.zeros(600_000)
    pinion.trim_pinned()
    before = pinion.pinned_stats()["reserved_bytes"]
    batches = [None] * 4
    prefetcher = Prefetcher(batches, "pinion")
    for _ in range(200):
        batches[:] = (source[: rng.randrange(len(source))] for _ in batches)
        assert [len(batch) for batch in prefetcher] == [len(batch) for batch in batches]
        assert pinion.pinned_stats()["reserved_bytes"] - before <= 5 * source.nbytes


@pytest.mark.setups("host", "sim")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_copy_threads_get_their_cores_and_give_them_back():
    allowed = os.sched_getaffinity(0)
    chosen, seen = {max(allowed)}, []

    class Spy(dict):
        def items(self):
            seen.append(os.sched_getaffinity(0))
            return super().items()

    def stream_cores():
        cores = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                if (task / "comm").read_text() == "pinion-stream\n":
                    cores.append(os.sched_getaffinity(int(task.name)))
        return cores

    loader = (Spy(x=torch.ones(1), cores=os.sched_getaffinity(0)) for _ in range(3))
    for batch in Prefetcher(loader, "pinion", cores=chosen):
        assert batch["cores"] == os.sched_getaffinity(0) == allowed
        assert stream_cores().count(chosen) == 1
    assert seen
    assert all(cores == chosen for cores in seen)
    assert chosen not in stream_cores()


def test_bad_arguments_are_refused_at_once(device):
    with pytest.raises(TypeError, match="iterable"):
        Prefetcher(3, device)
    with pytest.raises(ValueError, match="depth"):
        Prefetcher([], device, depth=0)
    for cores in ([], [10**6], [-1]):
        with pytest.raises(ValueError, match="which this process may use"):
            Prefetcher([], device, cores=cores)


@pytest.mark.setups("host")
def test_the_loader_leaves_the_cores_to_a_consumer_on_the_cpu(device, threads):
    counts = (torch.get_num_threads() for _ in range(2))
    assert list(Prefetcher(counts, device)) == [1, 1]
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads
