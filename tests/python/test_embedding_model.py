"""Random training runs, against a model made of dicts, nn.EmbeddingBag and PyTorch's optimizers."""

import random
from collections import Counter

import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, as_python, containers, make_keys
from support import assert_same, fields_of
from test_saving import saved_and_loaded
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables

ROWS, WIDTH = 64, 5

OPTIMIZERS = {
    "SGD": (pinion.optim.SGD, torch.optim.SGD, {}),
    "Adagrad": (pinion.optim.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.2}),
    "Adam": (pinion.optim.Adam, torch.optim.SparseAdam, {"eps": 1e-3}),
    "stock Adagrad": (torch.optim.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.2}),
    "stock SparseAdam": (torch.optim.SparseAdam, torch.optim.SparseAdam, {"eps": 1e-3}),
}


class Model:
    def __init__(self, mode, optimizer, options, min_count, max_rows):
        self.bag = torch.nn.EmbeddingBag(ROWS, WIDTH, mode=mode, sparse=True)
        self.optimizer = optimizer(self.bag.parameters(), lr=0.1, **options)
        self.first_sum = options.get("initial_accumulator_value", 0)
        self.min_count, self.max_rows = min_count, max_rows or ROWS
        self.keys, self.ages, self.waiting = [], [], {}
        self.clock = self.admitted = self.evicted = 0

    def by_row(self):
        state = self.optimizer.state[self.bag.weight].values()
        return [value for value in state if isinstance(value, torch.Tensor) and value.dim() == 2]

    def renumber_gradient(self, move):
        if self.bag.weight.grad is not None:
            gradient = self.bag.weight.grad.coalesce()
            rows = torch.tensor(
                [move.get(row, row) for row in gradient.indices()[0].tolist()]
            ).long()
            self.bag.weight.grad = torch.sparse_coo_tensor(
                rows[rows >= 0][None], gradient.values()[rows >= 0], gradient.shape
            )

    def admit(self, ids):
        """Returns False, having changed nothing, if the ids need too many rows."""
        counts = Counter(key for key in ids if key is not None and key not in self.keys)
        new = [key for key in counts if counts[key] + self.waiting.get(key, 0) >= self.min_count]
        if len(new) + len(set(ids) & set(self.keys)) > self.max_rows:
            return False
        self.clock += 1
        self.ages = [
            self.clock if k in ids else age for k, age in zip(self.keys, self.ages, strict=True)
        ]
        for key in new:
            self.waiting.pop(key, None)
            row = (
                len(self.keys)
                if len(self.keys) < self.max_rows
                else self.ages.index(min(self.ages))
            )
            self.admitted, self.evicted = self.admitted + 1, self.evicted + (row < len(self.keys))
            self.keys[row : row + 1], self.ages[row : row + 1] = [key], [self.clock]
            self.bag.weight.data[row] = HashEmbedding(WIDTH, seed=7)([key])[0]
            self.renumber_gradient({row: -1})
            for state in self.by_row():
                state[row] = self.first_sum
        for key in ids:
            if key in counts and key not in new:
                self.waiting[key] = self.waiting.pop(key, 0) + 1
        self.waiting = dict(list(self.waiting.items())[-self.max_rows :])
        return True

    def erase(self, ids):
        present = [key in self.keys for key in ids]
        erased = sorted({self.keys.index(key) for key in ids if key in self.keys})
        size = len(self.keys) - len(erased)
        moves = dict(
            zip(
                [row for row in range(size, len(self.keys)) if row not in erased],
                erased,
                strict=False,
            )
        )
        for row, gap in moves.items():
            for column in (self.keys, self.ages, self.bag.weight.data, *self.by_row()):
                column[gap] = column[row]
        self.renumber_gradient(dict.fromkeys(erased, -1) | moves)
        del self.keys[size:], self.ages[size:]
        self.waiting = {key: count for key, count in self.waiting.items() if key not in ids}
        return present

    def pool(self, bags, weights):
        flat = [key for bag in bags for key in bag]
        rows = torch.tensor([self.keys.index(key) for key in flat if key in self.keys]).long()
        sizes = torch.tensor([0] + [sum(key in self.keys for key in bag) for bag in bags])
        known = torch.tensor([key in self.keys for key in flat], dtype=torch.bool)
        return self.bag(rows, sizes.cumsum(0)[:-1], None if weights is None else weights[known])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("min_count", "max_rows"), [(1, None), (1, 9), (3, None), (2, 7)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_agrees_with_the_model(device, name, min_count, max_rows, seed):
    rng = random.Random(f"{name}{min_count}{max_rows}{seed}")
    kind, mode = rng.choice(list(KINDS)), rng.choice(["sum", "mean", "single"])
    ours, theirs, options = OPTIMIZERS[name]
    model = Model("mean" if mode == "mean" else "sum", theirs, options, min_count, max_rows)

    def create():
        settings = {"min_count": min_count, "max_rows": max_rows, "seed": 7, "sparse": True}
        module = (
            HashEmbedding(WIDTH, **settings)
            if mode == "single"
            else HashEmbeddingBag(WIDTH, mode, **settings)
        )
        return module.to(device), ours(module.parameters(), lr=0.1, **options)

    def draw(count):
        return make_keys(kind, [int(40 * rng.random() ** 2) for _ in range(count)])

    module, optimizer = create()
    for _ in range(60):
        action = rng.random()
        if action < 0.1:
            ids = draw(4)
            assert module.erase(ids).tolist() == model.erase(ids)
        elif action < 0.2 and module.weight.grad is None:
            saved = saved_and_loaded([module.state_dict(), optimizer.state_dict()])
            stats = module.stats()
            assert (stats["admitted"], stats["evicted"]) == (model.admitted, model.evicted)
            model.admitted = model.evicted = 0
            module, optimizer = create()
            for target, state in rng.sample(list(zip((module, optimizer), saved, strict=True)), 2):
                target.load_state_dict(state)
        else:
            bags = [
                draw(1 if mode == "single" else rng.randrange(4)) for _ in range(rng.randint(1, 8))
            ]
            container = rng.choice(containers(kind))
            if rng.random() < 0.2 and bags[0]:
                bags[0][0], container = None, list
            flat = [key for bag in bags for key in bag]
            weights = torch.rand(len(flat)) if mode == "sum" and rng.random() < 0.5 else None
            offsets = torch.tensor([0] + [len(bag) for bag in bags]).cumsum(0)[:-1]
            arguments = [container(flat)] + ([] if mode == "single" else [offsets, weights])
            module.train(rng.random() < 0.85)
            if module.training and not model.admit(flat):
                with pytest.raises(ValueError, match=f"max_rows={max_rows}"):
                    module(*arguments)
                continue
            out, expected = module(*arguments), model.pool(bags, weights)
            torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-4)
            upstream = torch.randn(expected.shape)
            out.backward(upstream.to(device))
            expected.backward(upstream)
            if rng.random() < 0.7:
                for each in (optimizer, model.optimizer):
                    each.step()
                    each.zero_grad()
        assert as_python(module.keys()) == model.keys
        counts = fields_of(module.state_dict())["waiting_counts"]
        assert_same(counts.tolist(), list(model.waiting.values()))
    torch.testing.assert_close(
        module.weight.cpu(), model.bag.weight[: len(model.keys)], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("text", [False, True])
def test_a_long_stream_evicts_in_order_and_in_bounded_memory(text, threads):
    rows = 6000
    module, ages, keys = HashEmbedding(1, max_rows=rows), torch.zeros(rows).long(), {}
    owners, sizes = [], []
    for call in range(1, 41):
        ids = torch.cat([torch.randint(8000, (9000,)) // 3, torch.randint(2**40, (call * 50,))])
        with torch.no_grad():
            module([f"{key:016}" for key in ids.tolist()] if text else ids)
        ages[[keys[key] for key in ids.tolist() if key in keys]] = call
        ages[len(owners) :] = -1
        new = [key for key in dict.fromkeys(ids.tolist()) if key not in keys]
        for key, row in zip(new, ages.sort(stable=True).indices.tolist(), strict=False):
            keys.pop(owners[row] if row < len(owners) else None, None)
            owners[row : row + 1], keys[key], ages[row] = [key], row, call
        sizes.append(module.stats()["nbytes"])
    assert list(map(int, module.keys())) == owners
    assert max(sizes[10:]) <= rows * (4 + 64 + 16 * text)
