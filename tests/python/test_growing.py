"""`HashMap` as an insertion-ordered dict."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sim_control as sim
import torch
from key_kinds import KINDS, as_python, containers, make_keys
from torch_pinion import HashMap

pytestmark = pytest.mark.tables


class Model:
    def __init__(self):
        self.rows, self.used = {}, 0

    def insert(self, keys):
        for key in keys:
            if key not in self.rows:
                self.rows[key] = self.used
                self.used += 1
        return self.find(keys)

    def find(self, keys):
        return [self.rows.get(key, -1) for key in keys]

    def erase(self, keys):
        present = [key in self.rows for key in keys]
        for key in keys:
            self.rows.pop(key, None)
        return present

    def compact(self):
        old = list(self.rows.values())
        self.rows = {key: row for row, key in enumerate(self.rows)}
        self.used = len(old)
        return old


def run_sequence(rng, kind, device, steps, most):
    table, model = HashMap(device=device), Model()
    for _ in range(steps):
        keys = make_keys(kind, [rng.randrange(2 * most) for _ in range(rng.randrange(most))])
        held = rng.choice(containers(kind))(keys)
        action = rng.choice(["insert"] * 3 + ["find", "erase", "erase", "compact", "other"])
        if action == "compact":
            assert table.compact().tolist() == model.compact()
        elif action != "other":
            assert getattr(table, action)(held).tolist() == getattr(model, action)(keys)
        elif keys:
            assert table.pop(keys[0], None) == model.rows.pop(keys[0], None)
            table.reserve(rng.randrange(3 * most))
            table = copy.deepcopy(table.to("cpu")).to(device) | HashMap(list(dict.fromkeys(keys)))
            model.insert(keys)
        assert len(table) == len(model.rows)
    assert as_python(table.keys()) == list(model.rows)
    assert [row for _, row in table.items()] == list(model.rows.values())
    assert table.find(list(model.rows)).tolist() == list(model.rows.values())
    table._table.native.validate()


@pytest.mark.parametrize("kind", KINDS)
def test_random_operations_agree_with_dict(device, kind, threads):
    rng = random.Random(f"{kind} {threads}")
    run_sequence(rng, kind, device, steps=80, most=12)
    run_sequence(rng, kind, device, steps=30, most=300)
    if threads > 1:  # large enough to be shared out
        run_sequence(rng, kind, device, steps=6, most=25_000)


def test_insert_keeps_the_shape_and_takes_device_keys(device):
    table = HashMap([7], device=device)
    rows = table.insert(torch.tensor([[9, 7], [8, 9]], device=device).t())
    assert (rows.tolist(), rows.device) == ([[1, 2], [0, 1]], device)
    assert table.insert(5).tolist() == 3
    assert table.erase(torch.tensor([[9, 9, 1]], device=device)).tolist() == [[True, True, False]]


def test_single_keys_and_unions_behave_as_in_a_dict():
    table = HashMap(["a", "b"])
    union = table | HashMap(["c", "a"])
    assert (list(union), list(table)) == (["a", "b", "c"], ["a", "b"])
    same = table
    table |= ["d", "d"]
    table |= table
    assert same is table
    assert (table.pop("a"), table.pop("a", 7), list(reversed(table))) == (0, 7, ["d", "b"])
    with pytest.raises(KeyError, match="'a'"):
        table.pop("a")
    with pytest.raises(TypeError, match="unsupported operand"):
        table | ["e"]
    copy.copy(table).erase("b")
    assert list(table.items()) == [("b", 1), ("d", 2)]


@pytest.mark.parametrize(
    ("keys", "more", "dtype"),
    [
        (np.array([1, 2, 3], np.int8), [2**40], torch.int64),
        ([1, 2, 3], [2**63], torch.uint64),
        ([1, 2, 3], [0.5], torch.float64),
        (np.array([1, 2, 3], np.float16), np.array([0.1]), torch.float64),
        (np.array([1, 2, 3], "M8[s]"), np.array([1], "M8[ns]"), np.dtype("M8[ns]")),
    ],
)
@pytest.mark.parametrize("erased", [1, 3])
def test_a_map_widens_unless_its_dtype_was_chosen(device, keys, more, dtype, erased):
    table = HashMap(keys, device=device)
    with pytest.raises(ValueError, match="does not fit"):
        HashMap(keys, dtype=table.dtype).insert(more)
    table.erase(keys[:erased])
    assert table.insert(more).tolist() == [3]
    assert table.dtype == dtype
    assert table.find(keys).tolist() == [-1] * erased + [1, 2][erased - 1 :]
    table._table.native.validate()


def test_a_refused_insert_changes_nothing(device):
    table = HashMap([-1, 2**60 + 1], device=device)
    for keys in ([5, None], [5, "a"], [5, 2**63], [5, 0.5], [5, 10**400], range(2**32)):
        with pytest.raises((ValueError, TypeError)):
            table.insert(keys)
        assert list(table.items()) == [(-1, 0), (2**60 + 1, 1)]
    for attempt in (table.reserve, lambda size: HashMap(capacity=size)):
        for size in (-1, 2**32, 2**70):
            with pytest.raises(ValueError, match="from 0 to 4294967295"):
                attempt(size)


@pytest.mark.setups("sim", "bare-sim")
@pytest.mark.parametrize("kind", ["int", "str"])
@pytest.mark.parametrize("capacity", [0, 100])
@pytest.mark.parametrize("action", ["insert", "erase", "compact"])
def test_a_driver_failure_at_any_call_changes_nothing(kind, capacity, action):
    keys = make_keys(kind, range(9))
    table = HashMap(keys[:4], device="pinion", capacity=capacity)
    table.erase(keys[0])
    before = table.find(keys).tolist()
    for call in range(1, 500):
        try:
            with sim.failing(call):
                getattr(table, action)(*([] if action == "compact" else [keys[2:]]))
            break
        except RuntimeError:
            assert (table.find(keys).tolist(), len(table)) == (before, 3), f"call {call}"
    assert call > 1
    after = {"insert": [-1, *range(1, 9)], "erase": [-1, 1], "compact": [-1, 0, 1, 2]}[action]
    assert table.find(keys).tolist() == after + [-1] * (9 - len(after))


def test_reserved_room_is_used_and_kept():
    table = HashMap(capacity=100)
    size, address = table.nbytes, table._parts()[0].data_ptr()
    table.insert(torch.arange(1000) % 100)
    assert (table.nbytes, table._parts()[0].data_ptr()) == (size, address)
    table.erase(range(90))
    table.compact()
    assert table.nbytes == size
    table.reserve(0)
    table.compact()
    assert table.nbytes == HashMap(range(10)).nbytes


@pytest.mark.parametrize("new", [0, 100, 101, 6000])
def test_a_large_batch_doubles_the_map_only_if_its_new_keys_do_not_fit(new):
    table = HashMap(range(7000), capacity=7100)
    keys = torch.cat([7000 + torch.arange(new), torch.arange(6000 - new)]).view(2, -1)
    assert table.insert(keys).equal(keys)
    assert table.nbytes == HashMap(capacity=7100 if new <= 100 else 14_200).nbytes
    assert table.keys().equal(torch.arange(7000 + new))


def test_a_key_that_comes_and_goes_takes_one_slot():
    table = HashMap(capacity=500)
    for row in range(500):
        assert (table.insert(7).item(), table.pop(7)) == (row, row)
    assert (table._parts()[0][1:, :5] == 7).sum() == 1


@pytest.mark.registered
def test_a_map_stays_pinned_or_shared_as_it_grows():
    pinned, shared = HashMap(["a"]).pin_memory(), HashMap(["a"]).share_memory_()
    for table in (pinned, shared):
        table.insert([str(n) for n in range(99)])
        table.compact()
    assert (pinned.is_pinned(), shared.is_shared()) == (True, True)


def test_a_map_changes_in_and_out_of_inference_mode():
    with torch.inference_mode():
        table = HashMap([1]).copy()
    table.insert([2])
    with torch.inference_mode():
        table.insert([3, 4, 5])
    assert table.erase([1]).item()
    assert table.insert([6, 5]).tolist() == [5, 4]


@pytest.mark.parametrize("kind", ["int", "str"])
def test_lookups_beside_inserts_give_the_right_row_or_none(device, kind):
    keys = containers(kind)[-1](make_keys(kind, range(30_000)))
    table, done, rows = HashMap(device=device), threading.Event(), torch.arange(len(keys))

    def look():
        while not done.is_set():
            settled = len(table)
            found = table.find(keys).cpu()
            assert found[:settled].equal(rows[:settled])
            assert ((found == rows) | (found == -1)).all()

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(look) for _ in range(2)]
        try:
            for first in range(0, len(keys), 500):
                table.insert(keys[first : first + 500])
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert len(table) == len(keys)


def test_inserts_from_many_threads_agree(device):
    table, batches = HashMap(device=device), torch.randint(5000, (60, 300))
    with ThreadPoolExecutor(4) as pool:
        rows = torch.stack(list(pool.map(table.insert, batches)))
    assert table.keys()[rows].cpu().equal(batches)
    assert len(table) == len(batches.unique())


@pytest.mark.parametrize("kind", ["int", "str"])
def test_keys_that_come_and_go_need_bounded_memory_with_compaction(kind):
    table, sizes = HashMap(), []
    for first in range(1000, 9000, 100):
        table.insert(make_keys(kind, range(first, first + 100)))
        table.erase(make_keys(kind, range(first - 200, first - 100)))
        if first % 400 == 0:
            table.compact()
        sizes.append(table.nbytes)
    assert max(sizes[40:]) <= 1.1 * max(sizes[:40])
