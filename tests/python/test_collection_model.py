"""Random training runs of a collection, fused or not, against its bags called one by one."""

import copy
import random

import pytest
import torch
import torch_pinion as pinion
from support import ROOT, assert_same, built_library, run_python
from torch_pinion.nn import HashEmbeddingBag, HashEmbeddingBagCollection
from torchrec_like import Keyed

pytestmark = pytest.mark.tables

OPTIMIZERS = [
    (pinion.optim.SGD, {"weight_decay": 0.1}),
    (pinion.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    (pinion.optim.Adagrad, {"row_wise": True, "eps": 1e-3}),
    (pinion.optim.Adam, {"eps": 1e-3}),
]


def random_bag(draw, device, dtype, only_sums):
    return HashEmbeddingBag(
        draw.choice([1, 5, 16, 32]),
        mode="sum" if only_sums else draw.choice(["sum", "mean"]),
        sparse=True,
        seed=draw.randrange(100),
        device=device,
        dtype=dtype,
        min_count=draw.choice([1, 1, 2]),
        max_rows=draw.choice([None, 18]),
        padding_idx=draw.choice([None, None, 3]),
    )


def random_bags(draw, examples):
    ids = draw.sample(range(40), 15)
    return [draw.choices(ids, k=draw.choice([0, 1, 2, 5, 5, 300])) for _ in range(examples)]


def in_a_container(draw, bags, device, as_text):
    """The column, and the same ids as a list of bags."""
    if as_text:
        bags = [[f"id {key}" for key in bag] for bag in bags]
    form = draw.choice(["bags", "singles"] if as_text else ["bags", "singles", "vector", "matrix"])
    if form == "bags":
        return [bag or draw.choice([None, []]) for bag in bags], bags
    if form == "singles":
        return [bag[0] if bag else None for bag in bags], [bag[:1] or [None] for bag in bags]
    bags = [[*bag, 3, 4][: 1 if form == "vector" else 2] for bag in bags]
    matrix = torch.tensor(bags).to(draw.choice(["cpu", device]))
    return matrix[:, 0] if form == "vector" else matrix, bags


def counts_of(bag):
    """A column of nulls alone is as many null ids, or as many empty bags."""
    stats = bag.stats()
    return stats["lookups"] - stats["misses"], stats["admitted"], stats["evicted"]


@pytest.mark.parametrize("threads", [3], indirect=True)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_collection_trains_as_its_bags_do_in_turn(device, seed, fused, threads):
    draw = random.Random(seed)
    keyed, weighted = seed % 3 == 0, seed % 6 == 0
    names = ["a", "b.c", "items"][: draw.randint(1, 3)]
    # With one lookup of a table, the order of the sums is the same, and so are all bits.
    is_exact = seed % 2 == 1
    dtypes = [torch.float32, torch.bfloat16, torch.float16] if is_exact else [torch.float32]
    bags = {name: random_bag(draw, device, draw.choice(dtypes), weighted) for name in names}
    texts = {name for name in names if not keyed and draw.random() < 0.4}
    for name in texts:
        bags[name].padding_idx = None
    features = {f"f{i}": name for i, name in enumerate(names + ([] if is_exact else names[:2]))}
    collection = HashEmbeddingBagCollection(copy.deepcopy(bags), features)
    cls, options = OPTIMIZERS[seed % 4 if is_exact else seed // 2 % 4]
    ours = cls(collection.parameters(), 0.1, fused=fused, **options)
    theirs = cls([bag.weight for bag in bags.values()], 0.1, **options)
    check = assert_same if is_exact else torch.testing.assert_close

    for _ in range(8):
        for _ in range(1 if is_exact else draw.randint(1, 2)):
            examples = draw.choice([1, 6])
            lists = {name: random_bags(draw, examples) for name in [*features, "unused"]}
            weights = dict.fromkeys(lists)
            if keyed:
                lists = dict(draw.sample(list(lists.items()), len(lists)))
                if weighted:
                    weights = {name: torch.rand(sum(map(len, own))) for name, own in lists.items()}
                joined = torch.cat(list(weights.values())).to(device) if weighted else None
                batch = Keyed.of(lists, device, joined)
            else:
                batch = {"unused": object()}
                for name, table in features.items():
                    batch[name], lists[name] = in_a_container(
                        draw, lists[name], device, table in texts
                    )
            parts = [
                bags[table](lists[name], None, weights[name]) for name, table in features.items()
            ]
            found, expected = collection(batch).values(), torch.cat([p.cpu() for p in parts], 1)
            check(found.cpu(), expected)
            gradient = torch.randn(expected.shape, dtype=expected.dtype) / 64
            found.backward(gradient.to(device))
            expected.backward(gradient)
            assert all((weight.grad is None) == fused for weight in collection.parameters())
        if (name := draw.choice(names)) not in texts and draw.random() < 0.4:
            erased = draw.sample(range(40), 8)
            assert_same(collection.tables[name].erase(erased), bags[name].erase(erased))
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        for name, bag in bags.items():
            own = collection.tables[name]
            assert own.keys().tolist() == bag.keys().tolist()
            assert counts_of(own) == counts_of(bag)
            check(own.weight.detach(), bag.weight.detach())
            check(ours.state[own.weight], theirs.state[bag.weight])


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("driver", ["older", "declining"])
def test_so_it_does_on_a_driver_without_batches(driver):
    run_python(
        f"""
        import sys
        sys.path.append({str(ROOT / "tests/python")!r})
        from test_collection_model import test_a_collection_trains_as_its_bags_do_in_turn as check

        pinion.register({built_library("test_driver_" + driver)!r})
        for seed in range(6):
            check("pinion", seed, seed != 4, None)
        """
    )
