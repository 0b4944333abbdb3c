"""Sparse tensors on the device, against the CPU."""

import copy
import functools
import io
import random

import pytest
import torch
import torch_pinion as pinion
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

assert_close = functools.partial(torch.testing.assert_close, check_device=False)
COO, CSR = torch.sparse_coo, torch.sparse_csr


def thinned(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.4)


def parts(x):
    return (x._indices(), x._values()) if x.is_sparse else (x.values(),)


@pytest.mark.parametrize("where", ["pinion:0", "pinion:1"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dense_dim": 1}, {"layout": CSR}, {"layout": torch.sparse_csc}]
    + [{"layout": layout, "blocksize": (2, 2)} for layout in (torch.sparse_bsr, torch.sparse_bsc)],
    ids=str,
)
def test_every_layout_moves_converts_and_is_saved(options, where):
    dense = thinned(4, 6)
    expected = dense.to_sparse(**options)
    for x in (expected.to(where), dense.to(where).to_sparse(**options)):
        torch.save(x, file := io.BytesIO())
        file.seek(0)
        for same in (x, x.clone(), x.detach(), x.double().float(), torch.load(file)):
            assert {part.device for part in (same, *parts(same))} == {torch.device(where)}
            assert_close(same.cpu(), expected)
        assert_close(x.to_dense(), dense)
        assert "nnz=" in repr(x)


CASES = {
    "times dense": lambda a, b, dense: a @ dense,
    "times sparse": lambda a, b, dense: (a @ b).to_dense(),
    "vector": lambda a, b, dense: a @ dense[0],
    "sum": lambda a, b, dense: (a + b).to_dense(),
    "added to dense": lambda a, b, dense: dense.add_(a, alpha=2),
    "product": lambda a, b, dense: (a * b).to_dense(),
    "mask": lambda a, b, dense: dense.sparse_mask(a),
    "unary": lambda a, b, dense: a.sin(),
    "transposed": lambda a, b, dense: a.t().to_dense(),
    "out": lambda a, b, dense: torch.add(a, b, out=torch.zeros_like(a)),
    "values are a view": lambda a, b, dense: (a.values().mul_(3), a),
    "empty": lambda a, b, dense: torch.zeros_like(a) @ dense,
}


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_operators_match(name, layout):
    a, b = (thinned(5, 5).to_sparse(layout=layout) for _ in range(2))
    dense = torch.randn(5, 5)
    with pinion.check_races():
        actual = CASES[name](a.to("pinion"), b.to("pinion"), dense.to("pinion"))
    assert_close(actual, CASES[name](a, b, dense))


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_changes_in_place_agree_with_a_dense_model(layout):
    rng, model = random.Random(0), thinned(6, 4)
    x = model.to_sparse(layout=layout).to("pinion")
    for _ in range(40):
        other = thinned(6, 4)
        change = rng.choice(["add_", "add_", "mul_", "neg_", "zero_"])
        given = {"add_": [other], "mul_": [0.5]}.get(change, [])
        getattr(model, change)(*given)
        if change == "add_":
            given = [other.to_sparse(layout=layout).to("pinion")]
        assert getattr(x, change)(*given) is x
        assert_close(x.to_dense(), model)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_a_kernel_knows_that_its_input_requires_a_gradient(reduce):
    a, b = thinned(4, 4).to_sparse_csr(), torch.randn(4, 2)

    def gradient(device):
        leaf = b.to(device, copy=True).requires_grad_()
        return torch.autograd.grad(torch.sparse.mm(a.to(device), leaf, reduce).sum(), leaf)

    assert_close(gradient("pinion"), gradient("cpu"))


def test_factories_check_their_indices_and_keep_duplicates():
    x = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2, 3], (4,), device="pinion")
    assert not x.is_coalesced()
    assert x.coalesce().values().tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="size is inconsistent"):
        torch.sparse_coo_tensor([[9]], [1.0], (4,), device="pinion", check_invariants=True)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4).add_(x)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("SparseAdam", {}), ("Adagrad", {})],
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_train_with_stock_optimizers(kind, name, options):
    start, batches = kind(30, 3, sparse=True), torch.randint(30, (4, 2, 5, 2))

    def train(device):
        table = copy.deepcopy(start).to(device)
        optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1, **options)
        scaler = torch.amp.GradScaler(device, init_scale=4)
        for step in batches.to(device):
            optimizer.zero_grad()
            for ids in step:
                scaler.scale(table(ids).sin().sum()).backward()
            assert table.weight.grad.is_sparse
            scaler.step(optimizer)
            scaler.update()
        return table.weight

    assert_close(train("pinion"), train("cpu"))


def test_a_growing_embedding_trains_with_sparse_gradients():
    def train(device):
        torch.manual_seed(1)
        table = pinion.nn.HashEmbedding(2, sparse=True, device=device)
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for ids in (["a", "b", "a"], ["c", "a"], ["d"]):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
        return optimizer.state[table.weight]["exp_avg"]

    assert_close(train("pinion"), train("cpu"))


@pytest.mark.setups("host", "sim")
def test_the_race_checker_sees_a_sparse_tensors_parts():
    x, side = thinned(3, 3).to_sparse().to("pinion"), torch.pinion.Stream()

    def program(waits):
        with side:
            x.values().mul_(2)
        assert x._nnz() >= 0  # which reads no data
        if waits:
            torch.pinion.current_stream().wait_stream(side)
        x @ torch.ones(3, 3, device="pinion")

    with pytest.raises(pinion.RaceError), pinion.check_races():
        program(waits=False)
    torch.pinion.synchronize()
    with pinion.check_races():
        program(waits=True)
