import inspect
import pickle
import re
import threading

import pytest
import torch
import torch_pinion as pinion
from race_programs import PROGRAMS, Scene
from support import IN_CHILD, run_python, run_script
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.setups("host", "sim")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_race_is_caught_every_time_and_its_fixed_version_never(name):
    program, message = PROGRAMS[name]
    for _ in range(20):
        racy, fixed = Scene(), Scene()
        with pytest.raises(pinion.RaceError, match=message), pinion.check_races():
            program(racy, False)
        torch.pinion.synchronize()
        with pinion.check_races():
            program(fixed, True)


def test_the_message_has_both_stacks_and_streams_and_the_fix():
    scene = Scene()
    side = torch.pinion.Stream()

    def program():
        with side:
            scene.x.add_(1)
        torch.nn.functional.relu(scene.x)

    with pytest.raises(pinion.RaceError) as caught, pinion.check_races():
        program()
    line, name = inspect.getsourcelines(program)[1], f"stream {side.stream_id} of pinion:0"
    caller = f"      {__file__}:{line + 6} in {inspect.currentframe().f_code.co_name}"
    assert re.sub(r"\S*/torch/(\S*):\d+", r"\1", str(caught.value)).splitlines()[1:] == [
        f"  {__file__}:{line + 2}: aten::add_ writes it on {name}",
        caller,
        f"      {__file__}:{line + 2} in program",
        f"  {__file__}:{line + 3}: aten::relu reads it on the default stream of pinion:0",
        caller,
        f"      {__file__}:{line + 3} in program",
        "      nn/functional.py in relu",
        f"  {name} was created at {__file__}:{line - 2}",
        "  Fix: between the two, call wait_stream() or wait_event() on the default stream of "
        f"pinion:0, to wait for {name}",
    ]


def test_an_access_without_an_operator_and_one_in_a_backward_pass_have_their_lines():
    scene = Scene()

    def program():
        scene.download()
        pickle.dumps(scene.host)
        scene.x.requires_grad_().exp().sum().backward()
        with scene.side:
            scene.x.grad.zero_()

    with pytest.raises(pinion.RaceError) as caught, pinion.check_races():
        program()
    line = inspect.getsourcelines(program)[1]
    assert f"{__file__}:{line + 2}: the host uses it without an operator" in str(caught.value)
    assert re.search(
        rf"(?s):{line + 3}: aten::mul writes.*autograd's ExpBackward", str(caught.value)
    )


def test_ignore_races_hides_the_accesses_inside_it_and_keeps_its_waits():
    scene = Scene()
    with pinion.check_races():
        for name in ("numpy", "numpy_write", "write", "gradient", "free_without_record_stream"):
            with pinion.ignore_races():
                PROGRAMS[name][0](Scene(), False)
        scene.upload()
        with pinion.ignore_races():
            scene.host.numpy()[0] = 7
            with scene.side:
                scene.x.zero_()
            scene.main.synchronize()
        scene.host.zero_(), scene.x.zero_()

    def program():
        scene.download()
        with pinion.ignore_races():
            scene.host.numpy().sum()
        scene.host.numpy().sum()

    with pytest.raises(pinion.RaceError), pinion.check_races():
        program()


@pytest.mark.setups("host")
def test_a_compiled_graph_writes_the_inputs_that_it_changes_and_reads_a_maps_table():
    ids = pinion.HashMap([1, 2]).to("pinion")
    ids.reserve(8)
    changed, kept = (torch.ones(4, dtype=torch.long, device="pinion") for _ in range(2))
    compiled = torch.compile(lambda x, y: ids.find(x.add_(y)), backend="pinion", fullgraph=True)
    compiled(changed, kept)

    def program(use):
        torch.pinion.synchronize()
        with pinion.check_races():
            with torch.pinion.Stream():
                compiled(changed, kept)
            use()

    program(kept.sum)
    for use in (changed.sum, kept.zero_, lambda: ids.insert([3])):
        with pytest.raises(pinion.RaceError):
            program(use)


def test_compiled_streams_waits_and_copies_give_the_verdicts_of_eager_ones():
    scene = Scene()

    def on_the_side(x, waits):
        with scene.side:
            x.add_(1)
        if waits:
            torch.accelerator.current_stream().wait_stream(scene.side)
        return x * 2

    def synchronized(x, waits):
        copy = (x + 1).to("cpu", non_blocking=True)
        if waits:
            torch.accelerator.synchronize()
        return copy

    for function, total in ((on_the_side, 64), (synchronized, 32)):
        compiled = torch.compile(function, backend="pinion", fullgraph=True)
        with pinion.check_races():
            assert compiled(torch.ones(4, 4).to("pinion"), True).sum().item() == total
        with pytest.raises(pinion.RaceError), pinion.check_races():
            compiled(scene.x, False).sum()
        torch.pinion.synchronize()


@pytest.mark.setups("unregistered")
def test_a_watched_page_is_safe_for_a_forked_child_and_after_the_check():
    run_python(
        IN_CHILD,
        """
        pinion.register()
        with pinion.check_races():
            view = torch.ones(4, device="pinion").to("cpu", non_blocking=True).numpy()
            assert succeeds_in_child(lambda: 1 / (view.tolist() == [1] * 4))
        assert view.sum() == 4
        """,
    )


@pytest.mark.setups("unregistered")
def test_a_real_fault_still_reaches_faulthandler():
    program = """
import ctypes, faulthandler, torch, torch_pinion as pinion
pinion.register()
with pinion.check_races():
    for _ in range(2):
        faulthandler.enable()
        copy = torch.ones(1, device="pinion").to("cpu", non_blocking=True)
    ctypes.string_at(8)
"""
    with pytest.raises(AssertionError, match=r"(?s)Segmentation fault.*in string_at"):
        run_script("-c", program)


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
