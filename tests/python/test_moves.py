"""`Module.to` and `.data =`, which must keep parameters as they do between `cpu` and `cuda`."""

import copy
import itertools

import pytest
import torch
import torch_pinion as pinion
from support import assert_same
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PLACES = ["cpu", "pinion:0", "pinion:1"]
each_direction = pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations(PLACES, 2))
)


def tied_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("route", [["pinion"], ["pinion", "cpu"], ["cpu", "pinion:1", "pinion:0"]])
def test_tied_weights_train_under_an_optimizer_made_before_the_moves(route):
    start, words = tied_model(), torch.randint(7, (20,))

    def train(devices):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for device in devices:
            model.to(device)
            for _ in range(3):
                optimizer.step()  # with the gradients from before the move
                optimizer.zero_grad()
                given = words.to(device)
                functional.cross_entropy(model(given), given.roll(1)).backward()
        assert model[2].weight is model[0].weight
        return model.state_dict()

    expected = train(["cpu"] * len(route))
    assert not expected["0.weight"].equal(start[0].weight)
    torch.testing.assert_close(train(route), expected, check_device=False)


@each_direction
def test_a_parameter_keeps_its_identity_gradient_hooks_and_attributes(source, target):
    model, seen = nn.Linear(2, 1).to(source), []
    weight = model.weight
    weight.label = "kept"
    weight.register_hook(lambda gradient: seen.append(gradient.device))
    old_graph = model(torch.ones(2, device=source))
    old_graph.backward(retain_graph=True)
    gradient = weight.grad
    model.to(target, torch.float64)
    model(torch.ones(2, device=target, dtype=torch.float64)).backward()
    assert (model.weight is weight, weight.grad is gradient, weight.label) == (True, True, "kept")
    assert seen == [torch.device(source), torch.device(target)]
    assert weight.grad.tolist() == [[2, 2]]


@each_direction
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_parameter_is_kept_too(source, target, layout):
    model, dense = nn.Module(), torch.tensor([[0.0, 2], [3, 0]])
    model.a = model.b = parameter = nn.Parameter(dense.to_sparse(layout=layout).to(source))
    model.to(target)
    assert model.a is model.b is parameter
    assert parameter.device == parameter.values().device == torch.device(target)
    assert_same(parameter.detach() @ torch.eye(2, device=target), dense)


def test_a_sparse_gradient_moves_with_its_parameter():
    table = nn.Embedding(3, 1, sparse=True)
    for device in ("cpu", "pinion", "cpu"):
        table.to(device)(torch.tensor([1], device=device)).sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[0], [3], [0]]


@pytest.mark.parametrize("move", [nn.Module.cpu, lambda model: model.pinion()])
def test_lazy_modules_and_recurrent_layers_move_before_their_first_call(move):
    model = move(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.GRU(3, 2)).to("pinion"))
    parameters = list(model.parameters())
    model(torch.randn(5, 4, device=parameters[0].device))[0].sum().backward()
    assert parameters[0].shape == (3, 4)
    assert all(parameter.grad is not None for parameter in parameters)


def test_tables_among_the_parameters_train_after_a_move():
    model = nn.ModuleDict({"grown": pinion.nn.HashEmbedding(1)})
    model.fixed = nn.Parameter(pinion.HashTensor([70, 80], torch.zeros(2, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    before = model.grown([70]).item()
    model.to("pinion")
    (model.grown([70, 90]).sum() + model.fixed[[80]].sum()).backward()
    optimizer.step()
    assert model.grown([70]).item() == pytest.approx(before - 1)
    assert model.fixed[[70, 80]].tolist() == [[0], [-1]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_data_can_be_assigned_across_devices_but_not_across_kinds(mode):
    with mode():
        x = torch.zeros(2)
        x.data = torch.ones(3, device="pinion")
        assert (x.device.type, (x + x).tolist()) == ("pinion", [2, 2, 2])
        for other in (torch.ones(3, device="meta"), torch.ones(3).to_sparse()):
            with pytest.raises(RuntimeError, match="incompatible tensor type"):
                x.data = other


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@each_direction
def test_a_nested_tensor_moves(layout, source, target):
    parts = [torch.randn(2, 2), torch.randn(3, 2)]
    moved = torch.nested.nested_tensor(parts, layout=layout, device=source).to(target)
    assert {part.device for part in moved.unbind()} == {torch.device(target)}
    assert_same((moved * 2).unbind(), [part * 2 for part in parts])
