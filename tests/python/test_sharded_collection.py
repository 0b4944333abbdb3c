"""A collection of sharded bags, against a local one that trains on the ranks' joined batches."""

import contextlib
import copy
import functools
import gc
import itertools
import math
import random
from unittest import mock

import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from key_kinds import KINDS, make_keys
from ranks import device, exchanges, gathered, group_like_nccl, run_ranks
from test_sharded_embedding import assert_same_rows, rows_by_id
from torch import nn
from torch.distributed import checkpoint
from torch.nn.utils import get_total_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recomputed
from torch_pinion.distributed import LoadPlanner, ShardedHashEmbeddingBag, exclude_shards
from torch_pinion.distributed._lookup import Lookup
from torch_pinion.nn import HashEmbeddingBag, HashEmbeddingBagCollection
from torchrec_like import Keyed

pytestmark = pytest.mark.setups("unregistered")

close = functools.partial(assert_close, rtol=1e-4, atol=1e-5, check_device=False)


def sharded_bag(group=None):
    return functools.partial(ShardedHashEmbeddingBag, group=group, device=device())


def own_part(whole):
    return whole.chunk(dist.get_world_size())[dist.get_rank()]


class Model(nn.Module):
    """Its tables and features are drawn from the seed."""

    def __init__(self, bag, seed, **options):
        super().__init__()
        rng = random.Random(seed)
        tables, self.kinds = {}, {}
        for name in "abcd"[: rng.randint(1, 4)]:
            self.kinds[name] = kind = rng.choice(list(KINDS))
            tables[name] = bag(
                rng.choice([1, 3, 40]),
                mode=rng.choice(["sum", "mean"]),
                sparse=True,
                seed=rng.randrange(99),
                min_count=rng.choice([1, 2, 4]),
                dtype=rng.choice([torch.float32, torch.float32, torch.float64]),
                padding_idx=rng.choice([None, make_keys(kind, [3])[0]]),
                **options,
            )
        names = [*tables, *rng.choices(list(tables), k=2)]
        rng.shuffle(names)
        self.features = {f"f{number}": name for number, name in enumerate(names)}
        self.sparse = HashEmbeddingBagCollection(tables, self.features)
        torch.manual_seed(seed)
        self.top = nn.Linear(sum(tables[name].embedding_dim for name in names), 1)
        self.to(tables["a"].weight.device)

    def forward(self, batch, recomputes=False):
        def predict():
            rows = self.sparse(batch).values()
            return rows, self.top(rows.float().tanh())

        return recomputed(predict, use_reentrant=False) if recomputes else predict()

    def batch(self, rng, examples):
        """Long bags get partial sums, and short ones rows."""

        def column(kind, longest):
            bags = [rng.choices(range(90), k=rng.randint(0, longest)) for _ in range(examples)]
            return [make_keys(kind, bag) + [None] * (rng.random() < 0.1) for bag in bags]

        return {
            feature: column(self.kinds[table], rng.choice([1, 20]))
            for feature, table in self.features.items()
        }

    def assert_same(self, local):
        for name, bag in self.sparse.tables.items():
            assert_same_rows(bag, local.sparse.tables[name])
        close(self.top.state_dict(), local.top.state_dict())
        assert len(set(map(str, gathered(self.top.weight.tolist())))) == 1


def joined(batches):
    return {name: [bag for batch in batches for bag in batch[name]] for name in batches[0]}


def optimizer_of(model, fused):
    return pinion.optim.Adagrad(model.parameters(), 0.1, 1e-3, row_wise=True, fused=fused)


def in_parallel(model):
    exclude_shards(model)
    return nn.parallel.DistributedDataParallel(model)


def clip(model, limit):
    """As `clip_grad_norm_`, which takes no local sparse gradient in PyTorch 2.11."""
    norm = math.hypot(*(float(p.grad.cpu().to_dense().norm()) for p in model.parameters()))
    for parameter in model.parameters() if math.isfinite(norm) else ():
        parameter.grad.mul_(min(1, limit / (norm + 1e-6)))
    return norm


def trains_as_one_process(folder, group=None, seeds=range(12)):
    rank, size = dist.get_rank(), dist.get_world_size()
    for seed in seeds:
        rng = random.Random(seed)
        model, local = Model(sharded_bag(group), seed), Model(HashEmbeddingBag, seed)
        parallel, optimizers = in_parallel(model), [optimizer_of(model, seed % 2 == 0)]
        optimizers.append(optimizer_of(local, False))
        scalers = [torch.GradScaler(each, 8.0, enabled=seed % 3 == 0) for each in (device(), "cpu")]
        steps = [[model.batch(rng, 4) for _ in range(size)] for _ in range(7)]
        for step, (batches, following) in enumerate(itertools.pairwise(steps)):
            if seed % 4 < 2:
                model.sparse.prefetch(following[rank])
            factors = torch.ones(4 * size, 1)
            factors[0] = math.inf if step == 2 and seed % 3 == 0 else 1
            rows, out = parallel(batches[rank], recomputes=step == 1)
            whole, expected = local(joined(batches))
            close(rows, own_part(whole))
            outs = out * own_part(factors).to(out.device), expected * factors
            for scaler, optimizer, each in zip(scalers, optimizers, outs, strict=True):
                scaler.scale((each - 1).square().mean()).backward()
                scaler.unscale_(optimizer)
            if step % 2:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                assert float(norm) == pytest.approx(clip(local, 0.3), rel=1e-4)
            for scaler, optimizer in zip(scalers, optimizers, strict=True):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert scalers[0].get_scale() == scalers[1].get_scale() == (4 if seed % 3 == 0 else 1)
        model.assert_same(local)
        with torch.no_grad():
            close(model.eval()(steps[-1][rank])[0], own_part(local.eval()(joined(steps[-1]))[0]))


def trains_as_one_process_with_rows_sent_from_the_device(folder):
    trains_as_one_process(folder, group_like_nccl(), range(4))


def collection_of(count, bag, width=8, **options):
    options = {"mode": "sum", "sparse": True} | options
    return HashEmbeddingBagCollection(
        {f"t{n}": bag(width, seed=n, **options) for n in range(count)}
    )


def a_step_has_four_exchanges(folder):
    for count, prefetches in itertools.product([2, 26], [False, True]):
        collection = collection_of(count, sharded_bag(), mode="mean", min_count=2, max_rows=500)
        optimizer = optimizer_of(collection, fused=True)
        batches = [{name: torch.randint(99, (8, 3)) for name in collection.tables} for _ in "abc"]
        with exchanges() as sent:
            collection.prefetch(batches[0]) if prefetches else None
            for batch, following in itertools.zip_longest(batches, batches[1:]):
                collection.prefetch(following) if prefetches and following else None
                collection(batch).values().sum().backward()
                assert collection.tables["t0"].weight.grad is None
                optimizer.step()
        assert len(sent) == 3 * 4


def a_step_leaves_nothing_for_the_garbage_collector(folder):
    collection = collection_of(2, sharded_bag())
    gc.collect()
    gc.disable()
    collection({"t0": [1], "t1": [2]}).values().sum().backward()
    with contextlib.suppress(TypeError):
        collection({"t0": [1], "t1": ["text"]})
    assert not [each for each in gc.get_objects() if type(each) is Lookup]
    gc.enable()


def an_admitting_call_gives_the_bits_of_the_next(folder):
    for dtype, mode in itertools.product([torch.bfloat16, torch.float32], ["sum", "mean"]):
        collection = collection_of(2, sharded_bag(), 32, dtype=dtype, mode=mode, max_rows=600)
        for first in range(0, 1200, 150):
            ids = torch.randint(first, first + 300, (8, 30))
            batch = {"t0": ids, "t1": ids[:, 0]}
            assert collection(batch).values().equal(collection(batch).values())
        assert collection.tables["t0"].stats()["evicted"] > 0


def a_mean_of_halves_does_not_overflow(folder):
    rows = torch.full((400, 16), 60000, dtype=torch.float16, device=device())
    bag = ShardedHashEmbeddingBag.from_pretrained(range(400), rows)
    close(bag(torch.arange(400).view(1, -1)), rows[:1], rtol=2e-3)


def a_refused_call_admits_nothing(folder):
    rank = dist.get_rank()
    tables = {name: sharded_bag()(2, max_rows=30, min_count=2) for name in "ab"}
    collection = HashEmbeddingBagCollection(tables, {"x": "a", "y": "b", "z": "b"})
    collection({"x": [1, 1], "y": ["k", "k"], "z": ["l", None]})

    def contents():
        return {name: each.tolist() for name, each in pinion_fields(collection).items()}

    before, good = contents(), {"x": [[5, 5]], "y": [["m", "m"]], "z": [["n"]]}
    for (bad, error, message), prefetches in itertools.product(
        [
            ({"x": [1], "y": ["k"]}, KeyError, "no column 'z'"),
            (good | {"z": ["a", "b"]}, ValueError, "one length"),
            (good | {"z": [7]}, TypeError, "strings"),
            (good | {"x": ["s"]}, TypeError, "strings"),
            (good | {"z": [[f"{n}" for n in range(99)] * 2]}, ValueError, "Raise max_rows"),
        ],
        [False, True],
    ):
        batch = bad if rank == 1 else good
        collection.prefetch(batch) if prefetches else None
        with pytest.raises(error, match=message):
            collection(batch)
        assert contents() == before
    assert collection(good)["x"].ne(0).all()


def pinion_fields(collection):
    state = collection.state_dict()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in state.items()}


def weights_are_used_and_learn(folder):
    size = dist.get_world_size()
    for learns, length in itertools.product([False, True], [2, 40]):
        ids = torch.randint(200, (size, 2, 3 * length))
        weights = torch.rand(ids.shape, requires_grad=learns)

        def run(bag, ids, weights, examples, length=length):
            collection = collection_of(2, bag, 32)
            offsets = torch.arange(2 * examples + 1) * length
            batch = Keyed(["t0", "t1"], ids.flatten(), offsets, weights.flatten())
            with exchanges() as sent:
                out = collection(batch).values()
                out.square().sum().backward()
            return out, collection.tables["t1"], sent

        rank = dist.get_rank()
        out, bag, sent = run(sharded_bag(), ids[rank], weights[rank], 3)
        own, weights.grad = weights.grad, None
        whole, local, _ = run(
            HashEmbeddingBag, ids.transpose(0, 1), weights.transpose(0, 1), 3 * size
        )
        assert len(sent) == 4
        close(out, own_part(whole))
        close(
            bag.weight.grad.cpu().to_dense() * size,
            local.weight.grad.to_dense()[local.find(bag.keys().cpu())],
            atol=1e-4,
        )
        if learns:
            close(own[rank], weights.grad[rank], atol=1e-3)


def local_hooked_and_tied_bags_may_be_among_them(folder):
    def make(bag):
        tables = {name: bag(2 + n % 2, seed=n, mode="sum") for n, name in enumerate("abcde")}
        tables["b"] = HashEmbeddingBag(3, seed=1, device=tables["a"].weight.device)
        tables["c"].register_forward_hook(lambda module, args, out: out * 2)
        tables["e"].mode, tables["e"].weight = "mean", tables["a"].weight
        return HashEmbeddingBagCollection(tables)

    collection, local = make(sharded_bag()), make(HashEmbeddingBag)
    frame = pd.DataFrame({name: [[dist.get_rank(), 7], [9]] for name in "abcde"})
    collection.prefetch(frame)
    close(collection(frame).values(), local(frame).values())
    with pytest.raises(TypeError, match="strings"):
        collection(frame.assign(a=[55, 56], b=["x", "y"] if dist.get_rank() else [1, 2]))
    assert collection.tables["a"].find([55, 56]).eq(-1).all()


def gather_gives_one_rank_a_local_copy(folder):
    rank, rng = dist.get_rank(), random.Random(0)
    model, local = (Model(bag, 5, max_rows=999) for bag in (sharded_bag(), HashEmbeddingBag))
    batches = [model.batch(rng, 3) for _ in range(dist.get_world_size() + 1)]
    model(batches[rank]), local(joined(batches[:-1]))
    state = torch.get_rng_state()
    whole = model.sparse.gather(rank=1)
    assert torch.get_rng_state().equal(state)
    assert (whole is None) == (rank != 1)
    if whole is not None:
        assert {type(bag) for bag in whole.tables.values()} == {HashEmbeddingBag}
        torch.save(whole, folder / "whole")
        whole = torch.load(folder / "whole", weights_only=False)
        close(whole(batches[-1]).values(), local.sparse(batches[-1]).values())  # admits alike
        for name, bag in whole.tables.items():
            close(rows_by_id(bag), rows_by_id(local.sparse.tables[name]))
    for wrong in (9, rank):
        with pytest.raises(ValueError, match="must name the same one"):
            model.sparse.gather(wrong)


def norms_of_any_order_are_the_whole_models(folder):
    bag, local = sharded_bag()(3, seed=0), HashEmbeddingBag(3, seed=0)
    for module in (bag, local):
        (module([[4, 4, 5]]) * torch.arange(3.0).to(module.weight.device)).sum().backward()
    dense = torch.ones(2, device=device())
    for order in (1, 2, 3.5, math.inf):
        expected = get_total_norm([local.weight.grad, dense.cpu()], order)
        close(get_total_norm([bag.weight.grad, dense], order), expected)
    bag.weight.grad.fill_(math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(bag.parameters(), 1, error_if_nonfinite=True)


def ranks_that_disagree_about_their_tables_are_refused(folder):
    rank, bag = dist.get_rank(), sharded_bag()
    names = ["user", "item"][:: 1 if rank else -1]
    batch = {"user": [[1]], "item": [[2]]}
    with pytest.raises(RuntimeError, match="tables in the same order"):
        HashEmbeddingBagCollection({name: bag(2) for name in names})(batch)
    exclude_shards(model := nn.ModuleDict([(name, bag(2)) for name in names]))
    with pytest.raises(RuntimeError, match="tables in the same order"):
        model[names[0]](batch[names[0]])
    module = bag(2)
    with pytest.raises(RuntimeError, match="different calls"):
        (copy.deepcopy(module) if rank else module)([[1]])
    if rank == 0:
        nn.init.zeros_(module.weight)
    for call in (lambda: module([[1]]), module.state_dict):
        with pytest.raises(RuntimeError, match="different distributions"):
            call()
    assert sum(gathered(module.num_embeddings)) == 0


def what_needs_a_whole_weight_refuses_a_shard(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    module = sharded_bag()(2)
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
    others = [type(name, (torch.optim.SGD,), {}) for name in ("Lamb", "LARS")]
    for optimizer in (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon, zero, *others):
        with pytest.raises(ValueError, match="needs the whole of each parameter"):
            optimizer([module.weight])
    with pytest.raises(ValueError, match="sharded over its group"):
        HashEmbeddingBag(2).weight = module.weight
    with pytest.raises(RuntimeError, match="what gather"):
        torch.export.export(module.eval(), (torch.ones(1, 1),), strict=False)


def run_steps(model, optimizer, steps, rank=None):
    module = model if rank is None else in_parallel(model)
    for step in steps:
        batch = model.batch(random.Random(step), 6)
        if rank is not None:
            batch = {name: bags[rank :: dist.get_world_size()] for name, bags in batch.items()}
        (module(batch)[1] - 1).square().mean().backward()
        clip(model, 0.3) if rank is None else nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()


def save(folder):
    model = Model(sharded_bag(), 9, max_rows=999)
    run_steps(model, optimizer := optimizer_of(model, True), range(3), dist.get_rank())
    checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "saved")


def resume(folder):
    model, unbroken = Model(sharded_bag(), 9, max_rows=999), Model(HashEmbeddingBag, 9)
    state = {"model": model, "optimizer": optimizer_of(model, True)}
    checkpoint.load(state, checkpoint_id=folder / "saved", planner=LoadPlanner())
    run_steps(model, state["optimizer"], range(3, 6), dist.get_rank())
    run_steps(unbroken, optimizer_of(unbroken, False), range(6))
    copy.deepcopy(model).assert_same(unbroken)


def nccl_is_not_asked_for_what_it_lacks(folder):
    from torch.distributed import distributed_c10d

    config = mock.patch.object(dist, "get_backend_config", return_value=f"{device()}:nccl")
    bag = HashEmbeddingBag.from_pretrained([1], [[1.0]], False, sparse=True, device=device())
    with config, pytest.raises(RuntimeError, match=r"NCCL cannot reduce.*sparse=False"):
        nn.parallel.DistributedDataParallel(bag)

    group, world = dist.new_group(), dist.group.WORLD
    world.bound_device_id = torch.device("cuda", 0)
    with mock.patch.object(distributed_c10d, "_get_split_source", side_effect=AssertionError):
        assert sharded_bag(group)(2)([[1]]).shape == (1, 2)
    assert world.bound_device_id == torch.device("cuda", 0)
    world.bound_device_id = None


COMMON = [
    trains_as_one_process,
    a_step_has_four_exchanges,
    a_step_leaves_nothing_for_the_garbage_collector,
    an_admitting_call_gives_the_bits_of_the_next,
    a_mean_of_halves_does_not_overflow,
    a_refused_call_admits_nothing,
    weights_are_used_and_learn,
    local_hooked_and_tied_bags_may_be_among_them,
    gather_gives_one_rank_a_local_copy,
    norms_of_any_order_are_the_whole_models,
    nccl_is_not_asked_for_what_it_lacks,
    ranks_that_disagree_about_their_tables_are_refused,
    what_needs_a_whole_weight_refuses_a_shard,
]


def test_three_ranks_on_the_cpu_and_then_two_on_a_device(tmp_path):
    run_ranks(3, tmp_path, "", *COMMON, save)
    run_ranks(
        2, tmp_path, "sim", resume, *COMMON, trains_as_one_process_with_rows_sent_from_the_device
    )
