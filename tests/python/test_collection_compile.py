import copy

import pytest
import torch
import torch_pinion as pinion
from support import assert_same, run_python
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch_pinion.nn import HashEmbeddingBag, HashEmbeddingBagCollection
from torchrec_like import Keyed

pytestmark = pytest.mark.setups("unregistered")

T = torch.tensor
FEATURES = {"user": "type", "seen": "a.b", "item": "a.b"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        bags = {"type": HashEmbeddingBag(2, **options), "a.b": HashEmbeddingBag(3, **options)}
        self.sparse = HashEmbeddingBagCollection(bags, FEATURES)
        self.bottom, self.top = nn.Linear(1, 2), nn.Linear(10, 1)

    def forward(self, dense, batch):
        bottom = self.bottom(dense).relu()
        out = self.sparse(batch)
        return self.top(torch.cat([bottom * out["user"], out.values()], 1)) + out.to_dict()["item"]


def tensors(step, examples=3):
    ids = torch.arange(examples) + step
    return {"user": ids, "seen": torch.stack([ids, ids * 2], 1), "item": ids % 4}


def strings(step):
    return {name: [[f"id {step}"] * (1 + step % 3), None, [f"{name}"]] for name in FEATURES}


def keyed(step, weights=None):
    columns = {
        name: [[step] * (2 + step % 3), [], [place, 5]] for place, name in enumerate(FEATURES)
    }
    batch = Keyed.of({"other": [[1], [2], [3]]} | columns)
    batch._weights = torch.rand(len(batch.values())).requires_grad_() if weights else None
    return batch


@pytest.mark.parametrize("batch_of", [tensors, strings, keyed])
def test_training_has_one_graph_break_and_compiles_once(batch_of):
    model = Model(sparse=True, max_rows=12)
    expected, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter)
    optimizers = [
        pinion.optim.SGD(each.parameters(), 0.001, fused=True) for each in (model, expected)
    ]
    for step in range(12):
        for module, optimizer in zip((compiled, expected), optimizers, strict=True):
            module(torch.ones(3, 1), batch_of(step)).sum().backward()
            assert model.sparse.tables["type"].weight.grad is None
            optimizer.step()
            optimizer.zero_grad()
    assert counter.frame_count == 2
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("batch_of", [tensors, keyed, lambda step: keyed(step, True)])
def test_eval_mode_is_one_graph_with_the_right_gradients(batch_of):
    weighted = getattr(batch_of(0), "_weights", None) is not None
    model, counter = (
        Model(mode="sum" if weighted else "mean"),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for step in range(6):
        batch = batch_of(step)
        model.train()(torch.ones(3, 1), batch_of(step // 2))
        inputs = [*model.eval().parameters(), *([batch._weights] if weighted else [])]
        results = [module(torch.ones(3, 1), batch) for module in (compiled, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in results))
    assert counter.frame_count <= 3


def test_sparse_tables_in_eval_mode_cause_no_break_without_gradients():
    model, counter = Model(sparse=True), CompileCounterWithBackend("eager")
    model(torch.ones(3, 1), tensors(0))
    with torch.no_grad():
        found = torch.compile(model.eval(), backend=counter)(torch.ones(3, 1), tensors(1))
        assert_same(found, model(torch.ones(3, 1), tensors(1)))
    assert counter.frame_count == 1


def test_a_bad_batch_is_named_in_eval_mode_too():
    compiled = torch.compile(Model().eval(), backend="eager")
    with pytest.raises(KeyError, match="no column 'seen'"):
        compiled(torch.ones(1, 1), {"user": T([1])})
    with pytest.raises(ValueError, match="'item'"):
        compiled(torch.ones(3, 1), tensors(0) | {"item": T([1])})
    model = Model().eval()
    assert torch.compile(model, backend="eager", fullgraph=True)(
        torch.ones(3, 1), keyed(0)
    ).shape == (3, 3)


def test_exporting_in_training_mode_is_refused():
    with pytest.raises(RuntimeError, match="eval"):
        torch.export.export(Model().sparse, (tensors(0),), strict=False)


@pytest.mark.parametrize("strict", [False, True])
def test_a_collection_exports_for_any_batch_size_and_loads_elsewhere(strict, tmp_path):
    collection = Model(sparse=True).sparse
    collection(tensors(0))
    examples = torch.export.Dim("examples")
    shapes = [{name: {0: examples} for name in FEATURES}]
    program = torch.export.export(
        collection.eval(), (tensors(0),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((tensors(1, 5), collection(tensors(1, 5)).to_dict()), tmp_path / "case.pt")
    run_python(
        f"""
        batch, expected = torch.load({str(tmp_path / "case.pt")!r})
        out = torch.export.load({str(tmp_path / "program.pt2")!r}).module()(batch)
        torch.testing.assert_close(out.to_dict(), expected, rtol=0, atol=0)
        """
    )
