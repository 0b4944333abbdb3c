import pytest
from support import IN_CHILD, run_python

pytestmark = pytest.mark.setups("host")


def test_forks_during_allocation_never_hang():
    run_python(
        IN_CHILD,
        """
        import threading
        pinion.register()
        torch.set_num_threads(1)
        stop = threading.Event()

        def churn():
            while not stop.is_set():
                parts = torch.ones(300, 100).pin_memory().unbind()
                torch._foreach_add([part.to("pinion", non_blocking=True) for part in parts], 1)
                pinion.pin_(torch.ones(5000))
                pinion.trim_pinned()

        def use_the_pools():
            assert pinion.pinned_stats()["locked_bytes"] == 0
            assert not any(tensor.is_pinned() for tensor in tensors)
            tensors.clear()
            torch.conv2d(torch.ones(2, 2, 9, 9), torch.ones(2, 2, 3, 3))  # frees raw pointers

        tensors = [torch.ones(9, device="pinion"), torch.ones(9).pin_memory()]
        tensors.append(pinion.pin_(torch.ones(9)))
        threads = [threading.Thread(target=churn, daemon=True) for _ in range(2)]
        for thread in threads:
            thread.start()
        assert all(succeeds_in_child(use_the_pools) for _ in range(200))
        assert all(thread.is_alive() for thread in threads)
        stop.set()
        for thread in threads:
            thread.join()
        """,
    )


def test_each_public_call_works_as_a_processs_first(tmp_path):
    run_python(
        IN_CHILD,
        f"path = {str(tmp_path / 'table')!r}",
        """
        from torch_pinion._device import module as device_module

        def enter(context):
            with context:
                pass

        x = torch.ones(2)
        calls = {name: () for name in pinion.__all__ if callable(getattr(pinion, name))} | {
            "HashTensor": ([1, 2], x), "is_pinned": (x,), "pin_": (x,), "unpin_": (x,),
            "pinned_empty": (3,), "unique": (x,),
        }
        del calls["CachedHashTensor"], calls["save_file"]  # these two need a table
        calls["load_file"] = (path,)
        assert succeeds_in_child(lambda: pinion.save_file(pinion.HashMap([1]), path))
        assert succeeds_in_child(
            lambda: pinion.CachedHashTensor(pinion.HashTensor([1, 2], x), "cpu", 1)
        )
        for name, arguments in calls.items():
            assert succeeds_in_child(lambda: getattr(pinion, name)(*arguments)), name
        assert succeeds_in_child(lambda: pinion.nn.HashEmbedding(2)(x))

        calls = {name: lambda call: call() for name in device_module.__all__} | {
            "device": lambda call: enter(call(0)),
            "manual_seed": lambda call: call(1),
            "manual_seed_all": lambda call: call(1),
            "set_device": lambda call: call(0),
            "set_rng_state": lambda call: call(torch.get_rng_state()),
            "set_rng_state_all": lambda call: call([torch.get_rng_state()]),
            "set_stream": lambda call: call(torch.pinion.Stream()),
            "set_sync_debug_mode": lambda call: call("warn"),
            "stream": lambda call: enter(call(torch.pinion.Stream())),
        }
        for name, use in calls.items():
            assert succeeds_in_child(
                lambda: (pinion.register(), use(getattr(torch.pinion, name)))
            ), name

        def first_pin_is_seen():
            early = pinion.pinned_empty(1)
            pinion.register()
            assert early.is_pinned()

        def first_synchronize_waits():
            pinion.register()
            table = pinion.HashMap(torch.arange(4_000_000)).pin_memory()
            # Reaches the device without any call that PyTorch takes for its first use.
            table._copy_to(torch.device("pinion", 0), True)
            torch.pinion.synchronize(0)
            assert torch.pinion.default_stream(0).query()

        assert succeeds_in_child(first_pin_is_seen) and succeeds_in_child(first_synchronize_waits)
        """,
    )


def test_a_program_may_end_while_autograds_thread_still_drops_its_state():
    result = run_python("""
        import os, threading, time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that it falls behind
        pinion.register("sim")
        held = []

        class SlowToDrop:
            def __init__(self):
                held.append(True)

            def __call__(self, tensor):
                return tensor

            def __del__(self):
                if threading.get_ident() != threading.main_thread().ident:
                    end = time.monotonic() + 0.1
                    while time.monotonic() < end:
                        pass
                    print("dropped", flush=True)
                held.pop()

        leaf = torch.ones(1, device="pinion", requires_grad=True)
        while not held:
            loss = leaf.sum()
            with torch.autograd.graph.saved_tensors_hooks(SlowToDrop(), torch.clone):
                loss.backward()
    """)
    assert result.stdout.endswith("dropped\n")
