"""Fails each driver call of a real workload in turn."""

import gc
import itertools
import time

import pytest
import sim_control as sim
import torch
import torch_pinion as pinion

pytestmark = pytest.mark.setups("sim", "bare-sim")


def settle():
    """Brings out failures of clean-up, which cannot be raised where they happen."""
    for index in range(torch.pinion.device_count()):
        torch.pinion.synchronize(index)
    pinion.trim_pinned()
    torch.pinion.empty_cache()


def workload(side, reached):
    features = pinion.HashTensor([7, 8, 9], torch.arange(6.0).view(3, 2))
    batch = features.get([9, 7], out=pinion.pinned_empty((2, 2)))
    bias = pinion.pin_(torch.ones(2))
    with sim.held(side), side:  # so that freeing the pinned batch has to record an event
        batch = batch.to("pinion", non_blocking=True)
    bias = bias.to("pinion", non_blocking=True)
    torch.pinion.current_stream().wait_stream(side)
    batch.record_stream(torch.pinion.current_stream())

    weights = torch.ones(3, 2, device="pinion", requires_grad=True)
    rows = pinion.HashTensor([1, 2, 3], weights)[[3, 1]]
    loss = (rows.t() @ batch + bias).to("pinion:1")[[0]].sum()
    reached.append("backward")
    loss.backward()
    reached.append("end")
    return weights.grad.tolist()


def allocated():
    return [torch.pinion.memory_allocated(index) for index in range(torch.pinion.device_count())]


def accounts():
    counts = sim.counts()
    stats = [torch.pinion.memory_stats(index) for index in range(torch.pinion.device_count())]
    assert counts.device_bytes == sum(each["reserved_bytes.all.current"] for each in stats)
    assert counts.pinned_bytes == pinion.pinned_stats()["reserved_bytes"]
    return {
        "driver": (counts.device_bytes, counts.pinned_bytes, counts.events),
        "allocated": allocated(),
        "live": [each["active_bytes.all.current"] for each in stats],
        "pinned": [pinion.pinned_stats()[key] for key in ("requested_bytes", "locked_bytes")],
    }


def wait_for_autograd(start):
    """A failed backward() raises while autograd's threads may still hold its tensors."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and allocated() != start["allocated"]:
        time.sleep(0.001)


@pytest.fixture
def side():
    gc.collect()
    gc.freeze()  # makes the many collections below quick
    yield torch.pinion.Stream()
    gc.unfreeze()


@pytest.mark.parametrize("persistent", [False, True])
def test_every_failure_is_raised_and_nothing_is_lost(side, persistent):
    expected = workload(side, [])
    assert expected == [[1, 0], [0, 0], [9, 0]]
    settle()
    start = accounts()
    places = set()
    for call in itertools.count(1):
        reached, message = ["forward"], None
        failures = sim.counts().injected_failures
        with sim.failing(call, persistent):
            try:
                workload(side, reached)
                settle()
            except RuntimeError as error:
                message = str(error)
        if sim.counts().injected_failures == failures:
            break
        assert message is not None, f"the failure of call {call} went unnoticed"
        assert "injected failure" in message
        places.add(reached[-1])

        gc.collect()
        wait_for_autograd(start)
        for _ in range(3):  # the deferred frees and each pool may hold one more report
            try:
                settle()
            except RuntimeError as error:
                message = str(error)
                assert persistent
        assert "injected failure" in message
        assert accounts() == start, f"after failing call {call}"
    assert message is None
    assert places == {"forward", "backward", "end"}
    assert workload(side, []) == expected


def test_one_refusal_of_memory_is_retried():
    settle()
    with sim.failing(1, status=sim.OUT_OF_MEMORY):
        assert pinion.pinned_empty(50 << 20, torch.uint8).is_pinned()


def test_a_lost_device_says_so():
    x = torch.ones(1, device="pinion")
    with sim.failing(1, status=sim.DEVICE_LOST), pytest.raises(RuntimeError, match="is lost"):
        x.cpu()
