"""What libraries ask of an accelerator."""

import copy
import warnings

import pytest
import torch
import torch_pinion as pinion
from support import assert_same, run_python
from torch import nn
from torch.distributed import checkpoint

DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def test_the_device_module_initialises_and_describes_its_devices():
    torch.pinion.init()
    properties = torch.pinion.get_device_properties("pinion:0")
    assert properties.name == torch.pinion.get_device_name(0)
    assert properties.total_memory == torch.pinion.mem_get_info(0)[1] > 0
    with pytest.raises(ValueError, match="no device pinion:9"):
        torch.pinion.get_device_properties(9)


def test_storages_move_and_know_their_device():
    storage = torch.arange(4, dtype=torch.uint8).untyped_storage()
    for moved in (storage.pinion(), storage.to(device=torch.device("pinion"))):
        assert (moved.is_pinion, storage.is_pinion) == (True, False)
        assert moved.pinion() is moved
        assert moved.clone().cpu().tolist() == [0, 1, 2, 3]


def test_the_capability_lists_exactly_the_dtypes_that_convert():
    def converts(dtype):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return torch.ones(2).to(dtype).float().tolist() == [1, 1]
            except RuntimeError:
                return False

    listed = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert listed == set(filter(converts, DTYPES))
    for dtype in listed:
        assert torch.ones(2, device="pinion").to(dtype).cpu().float().tolist() == [1, 1]


def test_dynamo_has_an_interface_for_the_device():
    from torch._dynamo.device_interface import DeviceGuard, get_interface_for_device

    interface, last = get_interface_for_device("pinion"), torch.pinion.device_count() - 1
    assert interface.device_count() == last + 1
    assert interface.get_device_properties(0) == torch.pinion.get_device_properties(0)
    with DeviceGuard(interface, last):
        assert interface.current_stream().device == torch.device("pinion", last)
    assert interface.current_device() == 0


@pytest.mark.setups("unregistered")
def test_registering_imports_neither_the_compiler_nor_checkpoints():
    run_python("""
        import sys
        pinion.register()
        assert not {"torch._dynamo", "torch.distributed.checkpoint"} & set(sys.modules)
        from torch._dynamo.device_interface import get_interface_for_device
        assert get_interface_for_device("pinion").is_available()
    """)


@pytest.mark.two_devices
@pytest.mark.parametrize("source", ["cpu", "pinion"])
@pytest.mark.parametrize("rows", [1, 5])
def test_data_parallel_trains_as_one_device_does(source, rows, monkeypatch):
    start, inputs = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(rows, 3)
    used = set()

    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            batch.grad = None
            model(batch).square().sum().backward()
            optimizer.step()
        with torch.no_grad():
            return list(model.parameters()), batch.grad, model(batch)

    module = copy.deepcopy(start).to("pinion")
    module.register_forward_hook(lambda _, args, result: used.add(result.device.index))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        parallel = nn.DataParallel(module)
    with pinion.check_races():
        actual = train(parallel, inputs.to(source, copy=True).requires_grad_())
    torch.testing.assert_close(actual, train(start, inputs.requires_grad_()), check_device=False)
    assert used == ({0} if rows == 1 else {0, 1})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_saves_device_tensors_where_there_is_a_gpu(tmp_path, monkeypatch):
    last = torch.device("pinion", torch.pinion.device_count() - 1)
    state = {"a": torch.randn(3, device="pinion"), "b": torch.randn(9, device=last)[2:]}
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        checkpoint.save(state, checkpoint_id=tmp_path, no_dist=True)
    loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    checkpoint.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert_same(loaded, state)
