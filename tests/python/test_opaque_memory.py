"""What only the `sim` driver can show: held streams, and the bytes that cross to the host."""

import signal
import subprocess
import sys

import pytest
import sim_control as sim
import torch
import torch_pinion as pinion
from support import assert_same

pytestmark = pytest.mark.setups("sim", "bare-sim")

ROWS, WIDTH = 100_000, 16


@pytest.mark.setups("sim")
def test_the_host_cannot_touch_device_memory():
    code = (
        "import ctypes, torch, torch_pinion; torch_pinion.register('sim');"
        "x = torch.ones(4, device='pinion'); ctypes.string_at(x.data_ptr(), 4)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGSEGV


def index(*rows, like):
    return torch.tensor(rows, device=like.device)


FEW_ROWS = {
    "subscript": lambda x: x[index([5, -1], [5, 70], like=x)],
    "cpu subscript": lambda x: x[torch.tensor([9, 8], dtype=torch.int32)],
    "index_select": lambda x: x.index_select(0, index(3, 4, 5, 99, like=x)),
    "index_select out": lambda x: torch.index_select(x, 0, index(3, like=x), out=x.new_empty(0)),
    "embedding": lambda x: torch.embedding(x, index([1, 2], [7, 1], like=x)),
    "part of each row": lambda x: x[:, 2:5][index(8, 1, like=x)],
    "one row": lambda x: x[77] + 1,
    "spaced rows": lambda x: x[::10_000].sum(0),
    "assignment": lambda x: x.index_put_((index(4, -2, like=x),), torch.tensor(7.0)),
    "elements": lambda x: x.index_put_((index(4, -2, like=x), index(-1, 3, like=x)), x[0, :2] + 1),
    "index_copy": lambda x: x.index_copy_(0, index(6, 2, like=x), x.new_ones(2, WIDTH)),
    "update of one row": lambda x: x[9].mul_(2),
    "fill": lambda x: x.fill_(1.5),
}


def bytes_moved():
    torch.pinion.synchronize()
    return sim.counts().bytes_to_host + sim.counts().bytes_to_device


@pytest.mark.parametrize("name", FEW_ROWS)
def test_a_few_rows_do_not_move_the_table(name):
    table = torch.randn(ROWS, WIDTH)
    on_device = table.to("pinion")
    before = bytes_moved()
    result = FEW_ROWS[name](on_device)
    assert bytes_moved() - before < table.nbytes / 1000
    assert_same(result, FEW_ROWS[name](table))
    assert_same(on_device, table)


def test_a_few_keys_do_not_move_the_table():
    keys, values = torch.arange(ROWS) * 7, torch.randn(ROWS, WIDTH)
    table = pinion.HashTensor(keys, values, device="pinion")
    query = torch.cat([keys[:100], torch.tensor([1])])
    before = bytes_moved()
    rows = table.get(query, default=0)
    assert bytes_moved() - before < pinion.HashMap(keys).nbytes / 100
    assert_same(rows, torch.cat([values[:100], torch.zeros(1, WIDTH)]))


def test_an_index_out_of_range_changes_nothing():
    x = torch.zeros(3, 2, device="pinion")
    for attempt in (
        lambda: x[index(0, 3, like=x)],
        lambda: x.index_select(0, index(-1, like=x)),
        lambda: x.index_put_((index(0, -4, like=x),), x.new_ones(())),
    ):
        with pytest.raises(IndexError, match="out of bounds"):
            attempt()
    assert not x.any()


def test_staged_calls_are_counted_by_operator():
    x = torch.ones(4, 4, device="pinion")
    before = pinion.fallback_counts()
    x.sin().sin()
    x.view(-1).clone().zero_().cpu()
    assert pinion.fallback_counts() == before | {"aten::sin": before.get("aten::sin", 0) + 2}


@pytest.mark.setups("sim")
def test_the_driver_does_the_strided_copies_that_it_can():
    x = torch.randn(4, 4, device="pinion")
    before = bytes_moved()
    x.t().contiguous().double()
    assert bytes_moved() == before


def test_a_held_stream_delays_its_copies_and_those_that_wait_for_it():
    first, second = torch.pinion.Stream(), torch.pinion.Stream()
    source, target = torch.ones(100, pin_memory=True), torch.zeros(100, pin_memory=True)
    with sim.held(first):
        with first:
            x = source.to("pinion", non_blocking=True)
        second.wait_stream(first)
        with second:
            target.copy_(x.clone(), non_blocking=True)
        assert (torch.ones(2, device="pinion") + 1).tolist() == [2, 2]
        assert not second.query()
        assert not target.any()
    second.synchronize()
    assert target.all()


def test_a_held_stream_blocks_only_its_own_pinned_blocks():
    size = 3 << 20
    stalled, flowing = torch.pinion.Stream(), torch.pinion.Stream()
    targets = torch.empty(2, size, dtype=torch.uint8, device="pinion")

    def upload(stream, target):
        source = pinion.pinned_empty(size, torch.uint8)
        with stream:  # through a pointer into the block that PyTorch cannot trace to it
            target[9:].copy_(torch.from_numpy(source.numpy()[9:]), non_blocking=True)
        return source.data_ptr()

    with sim.held(stalled):
        blocked = upload(stalled, targets[0])
        addresses = set()
        for _ in range(100):
            addresses.add(upload(flowing, targets[1]))
            flowing.synchronize()
    assert len(addresses) == 1
    assert blocked not in addresses


def test_the_drivers_own_size_is_a_limit_too():
    with pytest.raises(torch.OutOfMemoryError, match=r"asked for 5\.00 GiB"):
        torch.empty(5 << 30, dtype=torch.uint8, device="pinion")
    assert torch.pinion.mem_get_info()[1] == 4 << 30
