"""Sharded embeddings on several ranks, against a local module that trains on the joined batches."""

import contextlib
import copy
import datetime
import itertools
import logging
import os
import random
import signal
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from key_kinds import KINDS, as_python, containers, make_keys
from ranks import device, exchanges, gathered, run_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_pinion.distributed import (
    ShardedHashEmbedding,
    ShardedHashEmbeddingBag,
    _exchange,
    exclude_shards,
)
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.setups("unregistered")

OPTIMIZERS = [
    lambda parameters: pinion.optim.SGD(parameters, 0.1, weight_decay=0.1),
    lambda parameters: pinion.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.1),
    lambda parameters: pinion.optim.Adagrad(parameters, 0.1, 1e-3, row_wise=True),
    lambda parameters: pinion.optim.Adam(parameters, 0.1, eps=1e-3),
]


def rows_by_id(module):
    return dict(zip(as_python(module.keys()), module.weight.detach().cpu(), strict=True))


def assert_same_rows(sharded, local):
    shards = gathered(rows_by_id(sharded))
    assert sum(map(len, shards)) == local.num_embeddings
    assert_close(
        {key: row for shard in shards for key, row in shard.items()},
        rows_by_id(local),
        rtol=1e-4,
        atol=1e-5,
    )


def training_matches_one_process(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    cases = itertools.product(OPTIMIZERS, [1, 3], [None, "mean", "sum"])
    for seed, (make_optimizer, min_count, mode) in enumerate(cases):
        rng, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
        options = {"sparse": seed % 5 > 0, "seed": seed, "min_count": min_count}
        options |= {"mode": mode} if mode else {}
        sharded = (ShardedHashEmbeddingBag if mode else ShardedHashEmbedding)(
            3, device=device(), **options
        )
        local = (HashEmbeddingBag if mode else HashEmbedding)(3, **options)
        optimizers = [make_optimizer(each.parameters()) for each in (sharded, local)]
        for step in range(5):
            sharded.growing = local.growing = step != 3
            batches = [
                make_keys(kind, rng.choices(range(30), k=rng.choice([0, 8, 8])))
                for _ in range(size)
            ]
            holders = [rng.choice(containers(kind)) for _ in range(size)]
            if step == 2:
                batches[0], batches[-1], holders = (
                    [None] * 8,
                    [None, *batches[-1][1:]] * bool(batches[-1]),
                    [list] * size,
                )
            weights = [torch.rand(len(each), requires_grad=step == 1) for each in batches]

            def loss_of(module, ids, weights, mode=mode):
                bags = [range(0, len(ids), 4), weights if mode == "sum" else None] if mode else []
                out = module(ids, *bags)
                return out, (out - 1).square().sum()

            own = holders[rank](batches[rank])
            if rng.random() < 0.5:
                sharded.prefetch(own)
            out, loss = loss_of(sharded, own, weights[rank])
            loss.backward()
            own_gradient, weights[rank].grad = weights[rank].grad, None
            whole, loss = loss_of(local, list(itertools.chain(*batches)), torch.cat(weights))
            (loss / size).backward()
            assert_close(
                out.cpu(),
                whole.split([len(each) // (4 if mode else 1) for each in batches])[rank],
                rtol=1e-4,
                atol=1e-5,
            )
            if own_gradient is not None:
                assert_close(own_gradient / size, weights[rank].grad, rtol=1e-4, atol=1e-5)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        doomed = [make_keys(kind, rng.sample(range(30), 3)) for _ in range(size)]
        assert sharded.erase(doomed[rank]).tolist() == local.erase(doomed)[rank].tolist()
        assert_same_rows(sharded, local)


def ids_have_one_owner_in_any_dtype(folder):
    rank = dist.get_rank()
    numbers, times = ShardedHashEmbedding(2), ShardedHashEmbedding(2)
    rows = numbers(torch.arange(9).to([torch.int8, torch.bfloat16, torch.uint64][rank]).view(3, 3))
    stamps = times(np.arange(9).astype("M8[s]").astype(["M8[s]", "M8[ns]", "M8[ms]"][rank]))
    assert all(each.equal(rows) for each in gathered(rows.detach()))
    assert all(each.equal(stamps) for each in gathered(stamps.detach()))
    assert sum(gathered(numbers.num_embeddings)) == sum(gathered(times.num_embeddings)) == 9


def a_step_has_four_exchanges_of_distinct_ids(folder):
    module, ids = ShardedHashEmbedding(64, sparse=True), torch.arange(3000).repeat(5)
    with exchanges() as sent:
        module(ids).sum().backward()
    assert len(sent) == 4
    assert (
        1 <= sum(gathered(sum(sent))) / ((dist.get_world_size() - 1) * 3000 * (8 + 2 * 256)) < 1.01
    )


def a_bag_sends_whichever_is_fewer_bytes(folder):
    others = dist.get_world_size() - 1
    for mode in ("sum", "mean"):
        module = ShardedHashEmbeddingBag(64, mode=mode, sparse=True)
        for ids, rows in [(torch.arange(6000), 100 * (others + 1)), (torch.arange(6000) % 60, 60)]:
            with exchanges() as sent:
                module(ids.view(100, 60)).sum().backward()
            assert 1 <= sum(gathered(sent[2])) / (others * rows * 256) < 1.05


def a_prefetch_changes_nothing_and_serves_only_its_own_ids(folder):
    rank, module, local = dist.get_rank(), ShardedHashEmbedding(2, seed=0), HashEmbedding(2, seed=0)
    ids = torch.tensor([rank, 7])
    module.prefetch(ids)
    module.prefetch([[1], 2] if rank == 0 else [3])
    module.prefetch([8])
    assert sum(gathered(module.num_embeddings)) == 0
    ids[0] += 10 * (rank == 1)
    assert module(ids).equal(local(ids))
    with exchanges() as sent:
        assert module([8]).equal(local([8]))
    assert len(sent) == 2  # to agree on the prefetch, and the rows


def errors_reach_every_rank_and_change_nothing(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    module = ShardedHashEmbeddingBag(2, max_rows=4 * size, device=device())
    module([[1, 2]])
    before = rows_by_id(module)
    full = gathered(ShardedHashEmbedding.from_pretrained(range(99), torch.ones(99, 1)).keys())[0]
    for bad, error in [
        (([[1, "a"]],), TypeError),
        (([["a"]],), TypeError),
        (([1], [5]), ValueError),
        (([full[:5].tolist()],), ValueError),
    ]:
        with pytest.raises(error):
            module(*bad) if rank == 1 else module([list(range(50, 53))])
        assert_close(rows_by_id(module), before)
    module.train(rank > 0)
    with pytest.raises(RuntimeError, match="different calls"):
        module([[1]])
    with pytest.raises(ValueError, match="same options"):
        ShardedHashEmbedding(2 + rank)
    with pytest.raises(ValueError, match="different rows"):
        ShardedHashEmbedding.from_pretrained([1], [[float(rank)]])
    assert module.eval()([[1]]).shape == (1, 2)
    table = HashEmbedding.from_pretrained([2, 0, 1], [[2.0], [0.0], [1.0]]).table()
    module = ShardedHashEmbedding.from_pretrained(table.keys(), table)
    assert module([0, 1, 2]).tolist() == [[0], [1], [2]]


def an_empty_shard_takes_no_other_kind_of_id(folder):
    for first, others in (("a", range(9)), (1, "abcdefghi")):
        module = ShardedHashEmbedding(2)
        module([first])
        for other in others:
            with pytest.raises(TypeError, match="cannot query"):
                module([other])
        assert sum(gathered(module.num_embeddings)) == 1


def odd_ids_rows_and_gradients_are_as_in_a_local_module(folder):
    cases = [
        ([["", ""], ["", None]], torch.float32, torch.sgn),  # whose gradient has no memory
        ([[0.1, 2], [2**70, float("nan")]], torch.complex64, torch.conj),
        (torch.arange(12).view(3, 4).t(), torch.bfloat16, lambda rows: rows[..., ::2]),
        (5, torch.float64, torch.neg),
        (torch.empty(0, 3), torch.float32, torch.sum),
    ]
    for ids, dtype, function in cases:
        sharded, local = (
            each(3, dtype=dtype, seed=0) for each in (ShardedHashEmbedding, HashEmbedding)
        )
        for module in (sharded, local):
            function(module(ids)).abs().sum().backward()
            torch.optim.SGD(module.parameters(), 1).step()
        assert_close(sharded(ids), local(ids))


def a_slow_rank_is_waited_for(folder):
    module = ShardedHashEmbedding(2, seed=0)
    with mock.patch.object(_exchange, "PATIENCE", datetime.timedelta(seconds=0.05)):
        time.sleep(0.3 * (dist.get_rank() == 0))
        assert module([1]).equal(HashEmbedding(2, seed=0)([1]))


def max_rows_is_the_total(folder):
    module = ShardedHashEmbedding(2, max_rows=31)
    for first in range(0, 200, 5):
        module(range(first, first + 5))
    assert sum(gathered(module.num_embeddings)) == 31
    assert module.eval()(range(195, 200)).ne(0).all()


def a_full_device_on_one_rank_raises_on_all(folder):
    """The device is filled, and then freed a little at a time."""
    module, ids = ShardedHashEmbedding(256, sparse=True, device="pinion"), torch.arange(2000)
    optimizer = pinion.optim.Adagrad(module.parameters(), 0.1)
    ballast, failures = [], 0
    with contextlib.suppress(torch.OutOfMemoryError):
        while dist.get_rank() == 1:
            ballast.append(torch.empty(1 << 19, dtype=torch.uint8, device="pinion"))
    while True:
        try:
            out = module(ids)
            out.backward(out.detach())
            break
        except torch.OutOfMemoryError:
            failures += 1
            assert sum(gathered(module.num_embeddings)) in (0, 2000)
            out = None
            del ballast[-1:]
    ballast.clear()
    optimizer.step()
    assert failures > 3
    assert len(set(gathered(failures))) == 1


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.ids, self.top = embedding(4, sparse=True, seed=0, min_count=2), nn.Linear(4, 1)

    def forward(self, ids):
        return checkpoint(lambda: self.top(self.ids(ids)).tanh(), use_reentrant=False).mean()


def clip_by_hand(model, shards, limit):
    """As the manual of version 0.1.0 says."""
    dense = [p for p in model.parameters() if p not in shards]
    squares = sum(p.grad.coalesce().values().square().sum() for p in shards)
    dist.all_reduce(squares)
    norm = nn.utils.get_total_norm([p.grad for p in dense])
    norm = (squares + getattr(norm, "full_tensor", lambda: norm)().square()).sqrt()
    for parameter in model.parameters():
        parameter.grad.mul_((limit / (norm + 1e-6)).clamp(max=1).item())


def inside_ddp_and_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    rank, size = dist.get_rank(), dist.get_world_size()
    with pytest.raises(RuntimeError, match="exclude_shards"):
        nn.parallel.DistributedDataParallel(Model(ShardedHashEmbedding))
    if device() == "cpu":
        with pytest.raises(RuntimeError, match="exclude_shards"):
            fully_shard(Model(ShardedHashEmbedding), mesh=dist.init_device_mesh("cpu", (size,)))(
                [1]
            )
    for wrapper in ["ddp", "compiled"] + ["fsdp"] * (device() == "cpu"):
        model, local = Model(ShardedHashEmbedding).to(device()), Model(HashEmbedding)
        shards = exclude_shards(model)
        if wrapper == "fsdp":
            parallel = fully_shard(
                model, mesh=dist.init_device_mesh("cpu", (size,)), ignored_params=shards
            )
        else:
            parallel = nn.parallel.DistributedDataParallel(model)
        parallel = (
            torch.compile(parallel, backend="eager")
            if wrapper == "compiled" and device() == "cpu"
            else parallel
        )
        optimizers = [
            torch.optim.SGD(each.parameters(), 1, foreach=False) for each in (model, local)
        ]
        for step, ids in enumerate(torch.randint(40, (4, size, 10))):
            parallel(ids[rank]).backward()
            own = nn.utils.clip_grad_norm_(model.parameters(), 0.5) if step else None
            step or clip_by_hand(model, shards, 0.5)
            local(ids).backward()
            norm = torch.cat([p.grad.to_dense().view(-1) for p in local.parameters()]).norm()
            assert own is None or float(own) == pytest.approx(float(norm), rel=1e-5)
            for parameter in local.parameters():
                parameter.grad.mul_(min(1, 0.5 / (float(norm) + 1e-6)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_rows(model.ids, local.ids)


def an_overflow_in_one_shard_makes_every_rank_skip(folder):
    module = ShardedHashEmbedding(2, sparse=True, device=device())
    optimizer, scaler = pinion.optim.SGD(module.parameters(), 1), torch.GradScaler(device(), 4.0)
    for ids, factors in [(range(20), [1e38] + [1.0] * 19), ([0], [1e38]), (range(20), [1.0] * 20)]:
        out = module(ids)
        before = copy.deepcopy(module).weight
        scaler.scale((out * out.new_tensor(factors).view(-1, 1) * 4).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert module.weight.equal(before) == (factors[0] > 1)
    assert scaler.get_scale() == 1


def a_subgroup_leaves_the_other_ranks_alone(folder):
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        assert ShardedHashEmbedding(2, pair, seed=0)(range(9)).equal(
            HashEmbedding(2, seed=0)(range(9))
        )
    dist.barrier(dist.new_group())


def a_rank_that_stops_is_an_error_within_the_timeout(folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    module = ShardedHashEmbedding(2, group)
    out, others = module([1, 2, 3]), gathered(os.getpid())
    if dist.get_rank() == 1:
        time.sleep(60)
    start = time.monotonic()
    with (
        mock.patch.object(_exchange, "PATIENCE", datetime.timedelta(seconds=0.5)),
        mock.patch.object(logging.getLogger("torch_pinion"), "warning") as log,
        pytest.raises(RuntimeError, match=r"waited in vain.*Every rank.*Timed out"),
    ):
        out.sum().backward()
    assert 1.5 < time.monotonic() - start < 30
    assert "one rank alone" in log.call_args.args[-1]
    os.kill(others[1], signal.SIGKILL)
    with pytest.raises(RuntimeError):
        module([4])
    os._exit(0)


def pads_initializes_and_averages_as_a_local_module(folder):
    modules = [
        cls(2, padding_idx=0, seed=1, device=device())
        for cls in (ShardedHashEmbedding, HashEmbedding)
    ]
    average = torch.optim.swa_utils.AveragedModel(sharded := modules[0])
    ids = torch.nested.nested_tensor_from_jagged(torch.arange(9), torch.tensor([0, 2, 9]))
    for module in modules:
        nn.init.uniform_(module.weight, 3, 4)
    assert_close(*(module(ids).values() for module in modules))
    assert sum(gathered(sharded.find(range(10)).ge(0).cpu())).tolist() == [0] + [1] * 8 + [0]
    average.update_parameters(sharded)
    assert_same_rows(average.module, modules[1])
    fresh = ShardedHashEmbedding(2, device=device())
    fresh.load_state_dict(sharded.state_dict())
    assert_close(fresh([3, 50]), modules[1]([3, 50]))
    sharded.reset_parameters()
    assert not sharded.eval()(range(9)).any()


COMMON = [
    pads_initializes_and_averages_as_a_local_module,
    training_matches_one_process,
    errors_reach_every_rank_and_change_nothing,
    inside_ddp_and_fsdp,
    an_overflow_in_one_shard_makes_every_rank_skip,
]


def test_three_ranks_on_the_cpu(tmp_path):
    others = [
        ids_have_one_owner_in_any_dtype,
        a_step_has_four_exchanges_of_distinct_ids,
        a_bag_sends_whichever_is_fewer_bytes,
        max_rows_is_the_total,
        an_empty_shard_takes_no_other_kind_of_id,
        odd_ids_rows_and_gradients_are_as_in_a_local_module,
        a_slow_rank_is_waited_for,
        a_prefetch_changes_nothing_and_serves_only_its_own_ids,
        a_subgroup_leaves_the_other_ranks_alone,
    ]
    run_ranks(3, tmp_path, "", *COMMON, *others)


def test_two_ranks_on_a_device(tmp_path):
    last = a_rank_that_stops_is_an_error_within_the_timeout
    run_ranks(
        2, tmp_path, "sim", *COMMON, a_full_device_on_one_rank_raises_on_all, last, killed=[1]
    )
