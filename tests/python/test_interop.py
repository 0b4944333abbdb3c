"""Device tensors outside operators: files, DLPack, the profiler and other processes."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, run_python, run_script
from torch.profiler import ProfilerActivity


@pytest.mark.parametrize(
    ("source", "map_location", "expected"),
    [
        ("pinion:1", None, "pinion:1"),
        ("pinion:1", "cpu", "cpu"),
        ("pinion:1", {"pinion:1": "pinion:0"}, "pinion:0"),
        ("cpu", "pinion", "pinion:0"),
        pytest.param("cpu", "pinion:1", "pinion:1", marks=pytest.mark.two_devices),
    ],
    ids=str,
)
def test_saved_tensors_load_where_asked_and_still_share(source, map_location, expected):
    whole = torch.arange(6.0, device=source)
    file = io.BytesIO()
    torch.save([whole, whole[1::2]], file)
    file.seek(0)
    whole, part = torch.load(file, map_location=map_location)
    assert whole.device == part.device == torch.device(expected)
    part.zero_()
    assert whole.tolist() == [0, 0, 2, 0, 4, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_a_model_are_separate(clone):
    model = torch.nn.Linear(2, 2).to("pinion:1")
    other = clone(model)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    other.weight.data.zero_()
    assert model.weight.all()


@pytest.mark.setups("host")
def test_dlpack_shares_addressable_memory_after_the_stream(keep_busy):
    x = torch.zeros(2, 3, device="pinion")
    keep_busy()
    x.copy_(torch.ones(2, 3).pin_memory(), non_blocking=True)
    array, alias = np.from_dlpack(x.t()), torch.from_dlpack(x)
    assert array.tolist() == [[1, 1]] * 3
    alias[0, 1] = 5
    assert x[0, 1] == array[1, 0] == 5
    del x, alias
    torch.zeros(2, 3, device="pinion")
    assert array[1, 0] == 5
    with pytest.raises(BufferError, match="require gradient"):
        np.from_dlpack(torch.ones(1, device="pinion", requires_grad=True))


@pytest.mark.setups("sim")
def test_dlpack_gives_opaque_memory_to_torch_alone():
    x = torch.ones(3, device="pinion:1")
    assert torch.from_dlpack(x).data_ptr() == x.data_ptr()
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(x)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 1, 1]


def test_a_capsule_comes_back_on_the_device():
    x = torch.arange(3, device="pinion:1")
    back = torch.from_dlpack(torch.to_dlpack(x))
    assert (back.device, back.data_ptr()) == (x.device, x.data_ptr())
    assert_same(back, x)


@pytest.mark.parametrize("with_device", [False, True])
def test_a_profile_shows_copies_and_memory(with_device, tmp_path):
    source = torch.ones(1024).pin_memory()
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.PrivateUse1] * with_device
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        x = source.to("pinion", non_blocking=True)
        x.clone().cpu()
        del x
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["name"].startswith("Memcpy")] == [
        "Memcpy HtoD (Pinned -> Device)",
        "Memcpy DtoD (Device -> Device)",
        "Memcpy DtoH (Device -> Pageable)",
    ]
    device_type = torch.pinion.current_stream().device_type
    changes = [event["args"] for event in events if event["name"] == "[memory]"]
    sizes = [change["Bytes"] for change in changes if change["Device Type"] == device_type]
    assert sizes == [4096, 4096, -4096, -4096]
    assert "aten::clone" in profile.key_averages().table()


@pytest.mark.setups("unregistered")
def test_registering_after_a_backward_says_what_to_do():
    run_python(
        """
        torch.ones(1, requires_grad=True).sum().backward()
        with pytest.warns(UserWarning, match=r"Register before the first backward"):
            pinion.register("sim")
        x = torch.ones(2, device="pinion:1", requires_grad=True)
        (3 * x).sum().backward()
        assert x.grad.tolist() == [3, 3]
        """
    )


WORKERS = """
import pytest, torch, torch_pinion as pinion
from torch.utils.data import DataLoader

pinion.register()
inherited = torch.ones(2, device="pinion")

class Items:
    def __init__(self, make_new, held=None):
        self.make_new, self.held = make_new, held
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return {"x": torch.ones(2).to("pinion") if self.make_new else inherited}

def fails(message, items, start, **options):
    loader = DataLoader(items, num_workers=1, multiprocessing_context=start, timeout=60, **options)
    with pytest.raises(RuntimeError, match=message):
        list(loader)

if __name__ == "__main__":
    fails("cannot be used in a forked process", Items(True), "fork")
    fails("cannot be used in a forked process", Items(False), "fork")
    for pin in (False, True):
        fails("return CPU tensors", Items(False), "fork", batch_size=None, pin_memory=pin)
    fails("return CPU tensors", Items(True), "spawn")
    fails("return CPU tensors", Items(True, inherited), "spawn")
"""


@pytest.mark.setups("unregistered")
def test_device_tensors_in_loader_workers_say_what_to_do(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    run_script(tmp_path / "workers.py")


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("first", ["torch", "torch_pinion"])
def test_the_environment_registers_for_an_unchanged_program(first):
    code = f"""
import {first}, torch
loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1, pin_memory=True)
assert [batch.is_pinned() for batch in loader] == [True, True]
assert torch.accelerator.current_accelerator().type == "pinion"
"""
    run_script("-c", code, PINION_DRIVER="host")


@pytest.mark.setups("unregistered")
def test_without_the_variable_torch_does_not_load_pinion_and_a_wrong_one_is_named():
    run_script("-c", "import sys, torch; assert 'torch_pinion' not in sys.modules", WARM_PYTHON="")
    with pytest.raises(AssertionError, match="PINION_DRIVER=hots: "):
        run_script("-c", "import torch", PINION_DRIVER="hots")
