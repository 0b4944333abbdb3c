import multiprocessing

import pytest
import torch
import torch_pinion as pinion
from support import LIMIT_LOCKING, assert_same, run_python
from torch.utils.data import DataLoader, TensorDataset


def test_pinned_memory_its_views_and_interior_pointers_are_pinned():
    x = torch.arange(1000).pin_memory()
    assert x.is_pinned()
    assert x[500:].view(2, -1).t().is_pinned()
    assert torch.from_numpy(x.numpy()[999:]).is_pinned()


def test_nothing_else_is_pinned():
    pinned = torch.ones(3, pin_memory=True)
    for other in (torch.ones(3), pinned.clone(), pinned.to("pinion"), torch.empty(0)):
        assert not other.is_pinned()


def test_pinning_again_returns_the_tensor_itself():
    x = torch.ones(3).pin_memory()
    assert x.pin_memory() is x


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(3, 4).t(),
        lambda: torch.randn(6, 8)[1::2, 2::3],
        lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.empty(0, 3),
        lambda: torch.tensor(2),
    ],
)
def test_pinning_keeps_sizes_strides_and_values(make):
    x = make()
    pinned = x.pin_memory()
    assert pinned.is_pinned()
    assert pinned.stride() == x.stride()
    assert_same(pinned, x)


def test_only_cpu_tensors_can_be_pinned():
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        torch.ones(2, device="pinion").pin_memory()
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.empty(2, device="pinion", pin_memory=True)


def test_statistics_count_what_was_asked_for():
    before = pinion.pinned_stats()["requested_bytes"]
    x = torch.empty(1001, dtype=torch.uint8, pin_memory=True)
    stats = pinion.pinned_stats()
    assert stats["requested_bytes"] == before + 1001
    assert stats["peak_reserved_bytes"] >= stats["reserved_bytes"] >= stats["locked_bytes"]
    del x
    assert pinion.pinned_stats()["requested_bytes"] == before


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_loader_pins_its_batches(workers, method):
    data = torch.arange(40.0).view(20, 2)
    loader = DataLoader(
        TensorDataset(data),
        batch_size=6,
        pin_memory=True,
        num_workers=workers,
        multiprocessing_context=method,
    )
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert_same(torch.cat([batch.to("pinion", non_blocking=True) for batch in batches]), data)


def test_a_forked_child_reads_pinned_memory_and_is_refused_the_device(keep_busy):
    tensors = [torch.arange(4).pin_memory(), torch.ones(4, device="pinion")]
    keep_busy()
    event = torch.pinion.current_stream().record_event()

    def child():
        assert tensors[0].tolist() == [0, 1, 2, 3]
        assert not tensors[0].is_pinned()
        assert not torch.pinion.is_available()
        assert pinion.pinned_stats()["locked_bytes"] == 0
        for use in (tensors[1].cpu, event.synchronize, torch.ones(1).pin_memory):
            with pytest.raises(RuntimeError, match="forked process"):
                use()
        torch.manual_seed(1)
        tensors.clear()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.setups("host")
def test_beyond_the_lock_limit_there_is_one_warning_and_a_true_count():
    run_python(
        "pinion.register()",
        LIMIT_LOCKING,
        """
        with pytest.warns(UserWarning, match="could not lock.*ulimit -l") as caught:
            tensors = [torch.ones(3 << 20, dtype=torch.uint8, pin_memory=True) for _ in range(6)]
        assert len(caught) == 1
        assert all(tensor.is_pinned() for tensor in tensors)
        stats = pinion.pinned_stats()
        assert stats["reserved_bytes"] == 18 << 20
        assert stats["locked_bytes"] == locked_by_kernel() == limit // (3 << 20) * (3 << 20)
        """,
    )


@pytest.mark.setups("host")
def test_strict_lock_refuses_memory_beyond_the_lock_limit():
    run_python(
        "pinion.register(strict_lock=True)",
        LIMIT_LOCKING,
        """
        with pytest.raises(torch.OutOfMemoryError, match="strict_lock.*ulimit -l"):
            torch.empty(9 << 20, dtype=torch.uint8, pin_memory=True)
        assert pinion.pinned_stats()["reserved_bytes"] == locked_by_kernel() == 0
        """,
    )
