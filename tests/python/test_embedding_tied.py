"""Weights that several modules share, and stand-ins that other tools put in their place."""

import copy
import pickle

import pytest
import torch
import torch_pinion as pinion
from safetensors.torch import load_model, save_model
from support import assert_same
from torch import nn
from torch.nn.utils import parametrize, prune
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables

T = torch.tensor


def tied(order, device="cpu", **options):
    layers = {
        "item": HashEmbedding(2, device=device, **options),
        "history": HashEmbeddingBag(2, "sum", padding_idx=0),
        "head": nn.Linear(2, 1, bias=False),
    }
    layers["history"].weight = layers["head"].weight = layers["item"].weight
    return nn.ModuleDict({name: layers[name] for name in order})


ORDERS = [("item", "history", "head"), ("head", "history", "item"), ("history", "head", "item")]


@pytest.mark.parametrize("way", ["state_dict", "assign", "safetensors", "deepcopy", "pickle"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("earlier", [[], [6, 5, 4]])
def test_a_tied_model_comes_back_with_its_rows(tmp_path, earlier, order, way):
    model, other = tied(order), tied(order)
    model.item([5, 6]), other.item(earlier)
    if way == "safetensors":
        save_model(model, tmp_path / "file")
        load_model(other, tmp_path / "file")
    elif way in ("deepcopy", "pickle"):
        other = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    else:
        other.load_state_dict(copy.deepcopy(model.state_dict()), assign=way == "assign")
    assert_same(other.head(other.history([[5, 0]])), model.head(model.item([5])))
    if way != "assign":  # which unties any model
        other.history([[7]])
        assert other.item.keys().tolist() == [5, 6, 7]
        assert (len(other.head.weight), len(model.head.weight)) == (3, 2)


def test_a_tied_model_trains_as_one_with_fixed_rows(device):
    model, batches = tied(ORDERS[0], device, seed=1), [[1, 2], [2, 3], [4, 1]]
    weight = nn.Parameter(HashEmbedding(2, seed=1)([1, 2, 3, 4]).detach())
    optimizers = [torch.optim.Adagrad(each, 0.1) for each in (model.parameters(), [weight])]
    for first, second in batches:
        logits = model.head(model.history([[first, 0]]))
        known = logits.size(1)
        (logits.logsumexp(1).sum() + model.item([second]).sum()).backward()
        ((weight[:known] @ weight[first - 1]).logsumexp(0) + weight[second - 1].sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.item.weight.cpu(), weight.detach())


def test_a_gradient_of_the_whole_weight_is_dropped_for_an_evicted_id(device):
    module = HashEmbedding(1, max_rows=2, device=device)
    module.update([1, 2], [[1.0], [2.0]])
    penalty = module.weight.square().sum()
    module([3])
    penalty.backward()
    assert module.weight.grad.tolist() == [[0], [4]]


def test_function_transforms_take_the_weight():
    module, queries = HashEmbedding(2), torch.randn(3, 2)
    module([1, 2])
    scores = torch.vmap(lambda query: module.weight @ query)(queries)
    torch.testing.assert_close(scores, queries @ module.weight.T)
    assert_same(
        torch.func.grad(lambda w: w.square().sum())(module.weight), 2 * module.weight.detach()
    )


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    ("replace", "row"),
    [
        (lambda module: prune.l1_unstructured(module, "weight", 1), [0, 2]),
        (lambda module: parametrize.register_parametrization(module, "weight", Doubled()), [2, 4]),
    ],
)
def test_a_stand_in_trains_and_loads_known_ids_and_admits_none(replace, row):
    module = HashEmbedding.from_pretrained(["a"], T([[1.0, 2.0]]), freeze=False)
    replace(module)
    for change in (module, module.erase):
        with pytest.raises(RuntimeError, match="stand-in"):
            change(["b", "a"])
    module.growing = False
    saved = copy.deepcopy(module.state_dict())
    module(["a", "b"]).sum().backward()
    pinion.optim.SGD(module.parameters(), 1).step()
    assert module(["a"]).tolist() != [row]
    module.load_state_dict(saved)
    assert module(["a", "b"]).tolist() == [row, [0, 0]]
