import pytest
import torch
from support import assert_same, run_python

MIB = 1 << 20


def test_statistics_follow_tensors_and_the_cache():
    torch.pinion.empty_cache()
    torch.pinion.reset_peak_memory_stats(1)
    live, reserved = torch.pinion.memory_allocated(1), torch.pinion.memory_reserved(1)
    x = torch.empty(5 * MIB, dtype=torch.uint8, device="pinion:1")
    address = x.data_ptr()
    assert torch.pinion.memory_allocated("pinion:1") == live + 5 * MIB
    del x
    assert torch.pinion.memory_allocated(1) == live
    assert torch.pinion.max_memory_allocated(1) == live + 5 * MIB
    assert torch.pinion.memory_reserved(1) == reserved + 5 * MIB
    assert torch.empty(5 * MIB, dtype=torch.uint8, device="pinion:1").data_ptr() == address
    torch.pinion.empty_cache()
    assert torch.pinion.memory_reserved(1) == reserved


@pytest.mark.setups("host")
def test_limits_raise_out_of_memory_and_the_process_goes_on():
    run_python("""
        MIB = 1 << 20
        pinion.register(device_memory_limit=16 * MIB, pinned_memory_limit=4 * MIB)
        x = torch.ones(10 * MIB, dtype=torch.uint8, device="pinion")
        small = x.new_ones(4)
        for attempt in [
            lambda: x.clone(),
            lambda: x + 1,
            lambda: torch.add(x, 1, out=small.resize_(0)),
            lambda: x.resize_(12 * MIB),
            lambda: pinion.HashMap(torch.arange(MIB), device="pinion"),
        ]:
            with pytest.raises(torch.OutOfMemoryError, match="16.00 MiB allowed"):
                attempt()
        assert x.shape == (10 * MIB,) and x.min().item() == 1 and small.shape == (0,)
        with pytest.raises(torch.OutOfMemoryError, match="pinned.*5.00 MiB.*4.00 MiB allowed"):
            torch.empty(5 * MIB, dtype=torch.uint8, pin_memory=True)

        del x, small
        assert torch.pinion.memory_allocated() == 0
        assert torch.empty(16 * MIB, dtype=torch.uint8, device="pinion").numel() == 16 * MIB
        assert torch.pinion.mem_get_info() == (0, 16 * MIB)
        assert torch.empty(4 * MIB, dtype=torch.uint8, pin_memory=True).is_pinned()
    """)


def test_more_than_any_machine_has_is_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match="no limit set"):
        torch.empty(1 << 60, dtype=torch.uint8, device="pinion")


@pytest.mark.setups("sim", "cuda", "cuda-stand-in")
@pytest.mark.parametrize("options", [{"device": "pinion"}, {"pin_memory": True}], ids=str)
def test_out_of_memory_has_the_drivers_message(options):
    with pytest.raises(torch.OutOfMemoryError, match=r"asked for .*\(driver '\w+'.*allocate.*: \w"):
        torch.empty(1 << 58, dtype=torch.uint8, **options)


def test_resizing_keeps_the_contents_and_views_follow():
    x = torch.arange(4, device="pinion:1")
    view = x[1:]
    x.resize_(100_000)[1] = 9
    assert view.tolist() == [9, 2, 3]
    assert x.untyped_storage().device == x.device == torch.device("pinion:1")
    x.untyped_storage().resize_(32)
    assert view.tolist() == [9, 2, 3]
    x.resize_(2, 3, 4, 5, memory_format=torch.channels_last)
    assert x.is_contiguous(memory_format=torch.channels_last)


def test_set_shares_a_storage_on_the_same_device_only():
    x = torch.arange(6.0, device="pinion")
    y = x.new_empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2))
    assert_same(y, torch.tensor([[1.0, 3], [2, 4]]))
    assert y.set_(x).is_set_to(x)
    with pytest.raises(RuntimeError, match="devices must match"):
        y.set_(torch.ones(2).untyped_storage())
    assert y.set_().shape == (0,)


@pytest.mark.setups("host")
@pytest.mark.parametrize("driver", ["host", "sim"])
def test_exit_with_live_tensors_and_pending_copies_is_clean(driver):
    result = run_python(f"""
        pinion.register({driver!r})
        sources = [torch.ones(1 << 20, pin_memory=True), pinion.pin_(torch.ones(1 << 20))]
        sources.append(pinion.pin_(torch.ones(1 << 20).share_memory_()))
        copies = [sources[i % 3].to("pinion", non_blocking=True) for i in range(100)]
        print(len(copies))
    """)
    assert result.stdout == "100\n"
