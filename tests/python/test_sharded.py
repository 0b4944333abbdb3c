"""ShardedHashTensor on several ranks, against one HashTensor that every rank also has."""

import os
import random
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from key_kinds import KINDS, as_python, containers, make_keys
from ranks import device, exchanges, gathered, group_like_nccl, run_ranks
from support import ROOT, assert_same
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch_pinion.distributed import LoadPlanner, ShardedHashTensor

pytestmark = pytest.mark.setups("unregistered")

FIXTURES = [ROOT / f"tests/fixtures/sharded_{version}" for version in (1, 2)]


def shard(keys, values):
    """Uneven parts: rank 0 gives nothing, not even types."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank == 0 and size > 1:
        return ShardedHashTensor([], torch.empty(0, device=device()))
    part = slice(rank - 1, None, size - 1) if size > 1 else slice(None)
    return ShardedHashTensor(keys[part], values[part].to(device()))


def queries(folder):
    rng = random.Random(dist.get_rank())
    for kind in KINDS:
        for count in (1, 40):
            keys, values = make_keys(kind, range(count)), torch.randn(count, 2)
            table, whole = shard(keys, values), pinion.HashTensor(keys, values)
            assert len(table) == count
            assert_same(table.local_values, whole[as_python(table.local_keys())])
            for size in (0, 3 * dist.get_rank(), 30):
                query = rng.choice(containers(kind))(
                    make_keys(kind, rng.choices(range(60), k=size))
                )
                assert_same(table[query], whole[query])
                assert_same(table.contains(query), whole.contains(query))
                default = 7 if dist.get_rank() else None
                assert_same(table.get(query, default), whole.get(query, default))
            for query in (keys[0], [[keys[0], None]]):
                assert_same(table[query], whole[query])


def numbers_by_value(folder):
    keys, values = [0.0, float("nan"), 1.5, 2.0], torch.arange(4)
    query = torch.tensor([-0.0, -float("nan"), 1.5, 2, 0.1], dtype=torch.float16)
    assert shard(keys, values)[query].tolist() == [0, 1, 2, 3, -1]
    table = shard([5, 6, 7, 8], values > 1)
    assert table.get(torch.tensor([8.0, 5.0, 5.5]), True).tolist() == [True, False, True]
    if dist.get_rank() == 1:
        with pytest.raises(KeyError, match="give a default"):
            table[[5, 9]]
    else:
        assert table[[7]].item()


def every_rank_sends_from_the_same_kind_of_device(folder):
    if device() == "cpu":
        return
    rank, group = dist.get_rank(), group_like_nccl()
    own, wires = ("pinion" if rank else "cpu"), []
    for home in ("pinion", own):
        table = ShardedHashTensor([rank], torch.tensor([1.0 * rank], device=home), group)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            assert table[torch.tensor([1, 0], device=own)].tolist() == [1, 0]
        wires.append([call.args[1].device.type for call in exchange.call_args_list])
    assert wires == [["cpu", "cpu", "pinion"], ["cpu"] * 3]


def balance_and_one_request_for_each_key(folder):
    keys = torch.arange(30_000) << 20
    table = shard(keys, torch.ones(len(keys), 8))
    assert len(table.local_values) < 1.05 * len(keys) / dist.get_world_size()
    sizes = []
    for query in (keys[:0], keys[:5].repeat(1000)):
        with exchanges() as sent:
            table[query]
        sizes.append(sum(gathered(torch.tensor(sent))))
    others = dist.get_world_size() - 1
    assert (sizes[1] - sizes[0]).tolist() == [0, others * 5 * 8, others * 5 * (32 + 4)]


def gradients(folder):
    keys, values = torch.arange(9) * 11, torch.randn(9, 2, requires_grad=True)
    table, whole = shard(keys, values), pinion.HashTensor(keys, values)
    queries = [keys[torch.randint(9, (6 * rank,))] + rank % 2 * 11 for rank in range(3)]
    table.get(queries[dist.get_rank()], 0).square().sum().backward()
    whole.get(torch.cat(queries[: dist.get_world_size()]), 0).square().sum().backward()
    expected = values.grad[whole.find(table.local_keys().cpu())]
    torch.testing.assert_close(table.local_values.grad.cpu(), expected)


def errors_reach_every_rank(folder):
    rank = dist.get_rank()
    for keys, shown in (([rank + 10, 7], "7"), ([f"r{rank}", "both"], "'both'")):
        with pytest.raises(ValueError, match=f"but {shown} is repeated"):
            ShardedHashTensor(keys, torch.ones(2))
    with pytest.raises(ValueError, match="a row for each"):
        ShardedHashTensor([rank], torch.ones(1 + rank))
    with pytest.raises(ValueError, match="must be alike"):
        ShardedHashTensor([rank], torch.ones(1, 1 + rank))
    table = ShardedHashTensor([rank], [rank])
    with pytest.raises(TypeError, match=r"strings|on rank 1"):
        table[["text"] if rank == 1 else [0]]
    with pytest.raises(RuntimeError, match=r"query on pinion|on rank 1"):
        table[torch.zeros(1, device="pinion" if rank == 1 else "cpu")]
    assert table[[1, 0]].tolist() == [1, 0]
    assert (table[[0]] if rank else table.contains([0, -1])).tolist() == ([0] if rank else [1, 0])


def subgroup(folder):
    group = dist.new_group([1])
    if dist.get_rank() == 1:
        assert ShardedHashTensor([4], [5], group)[4] == 5
    else:
        with pytest.raises(ValueError, match="not a member"):
            ShardedHashTensor([4], [5], group)


@pytest.mark.parametrize(("driver", "count"), [("host", 2), ("sim", 3)])
def test_a_sharded_table_answers_as_a_whole_one(driver, count, tmp_path):
    checks = [queries, numbers_by_value, balance_and_one_request_for_each_key, gradients]
    checks = *checks, every_rank_sends_from_the_same_kind_of_device
    run_ranks(count, tmp_path, driver, *checks, errors_reach_every_rank, subgroup)


def saved_contents():
    sizes = {"int": 20, "str": 7, "timestamp": 1, "bytes": 0}
    return {
        kind: (make_keys(kind, range(size)), torch.arange(2.0 * size).view(size, 2))
        for kind, size in sizes.items()
    }


def save(folder):
    tables = {name: shard(*contents) for name, contents in saved_contents().items()}
    checkpoint.save(tables, checkpoint_id=folder / "saved")


def load(folder):
    for path in (folder / "saved", *FIXTURES):
        for name, (keys, values) in saved_contents().items():
            table = ShardedHashTensor.load(path, name, device=device())
            assert len(table) == len(keys)
            assert set(as_python(table.local_keys())) <= set(keys)
            assert table[keys].tolist() == values.tolist()

    assert not table.local_values.requires_grad
    assert ShardedHashTensor.load(FIXTURES[1], "trainable").local_values.requires_grad

    keys, values = saved_contents()["int"]
    for placeholders in (keys[::-1], list(range(len(keys)))):
        table = shard(placeholders, torch.zeros_like(values, requires_grad=True))
        parameter, order = table.local_values, table.local_keys().tolist()
        checkpoint.load({"int": table}, checkpoint_id=folder / "saved")
        assert table.local_values is parameter
        assert placeholders[0] == 0 or table.local_keys().tolist() == order
        assert_same(table[keys], values)
        table[keys].sum().backward()
        assert parameter.grad.eq(dist.get_world_size()).all()

    with pytest.raises(KeyError, match="has no table 'other'"):
        ShardedHashTensor.load(folder / "saved", "other")
    for damage, message in (({"version": 3}, "format 3"), ({"kind": "x"}, "damaged")):
        with pytest.raises(ValueError, match=message):
            table.load_state_dict(table.state_dict() | damage)
    assert_same(table[keys], values)


class Training:
    """Each rank looks up all the keys, so the gradient does not depend on the number of ranks."""

    KEYS = tuple(f"key {n}" for n in range(10, 30))

    def __init__(self, keys=KEYS):
        self.table = shard(list(keys), torch.zeros(20, 2, requires_grad=True))
        self.optimizer = torch.optim.Adagrad([self.table.local_values], 0.1)

    def run(self, steps):
        for step in steps:
            target = torch.arange(20.0, device=device()).view(-1, 1) + step
            loss = (self.table[list(self.KEYS)] - target).square().sum() / dist.get_world_size()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, optimizer_first):
        parts = [("table", self.table), ("a" if optimizer_first else "z", self.optimizer)]
        return dict(parts[::-1] if optimizer_first else parts)


def save_with_an_optimizer(folder):
    training = Training().run(range(2))
    for first in (False, True):
        checkpoint.save(training.state(first), checkpoint_id=folder / f"trained-{first}")


def optimizer_state_follows_its_rows(folder):
    unbroken = Training().run(range(4)).table[list(Training.KEYS)]
    for keys in (Training.KEYS[::-1], [key.upper() for key in Training.KEYS]):
        for first in (False, True):
            training = Training(keys)
            checkpoint.load(training.state(first), checkpoint_id=folder / f"trained-{first}")
            torch.testing.assert_close(
                training.run(range(2, 4)).table[list(Training.KEYS)], unbroken
            )

    # Without a checkpoint of its own, it keeps the state of the keys that stay.
    training = Training().run(range(2))
    others = shard(
        ["new", *Training.KEYS[::-1]], training.table.get(["new", *Training.KEYS[::-1]], 0)
    )
    training.table.load_state_dict(others.state_dict())
    torch.testing.assert_close(training.run(range(2, 4)).table[list(Training.KEYS)], unbroken)

    without_ids = training.optimizer.state_dict()
    without_ids["state"][0] = {"step": torch.tensor(1.0), "sum": torch.ones(99, 2)}
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="has no ids"):
            training.optimizer.load_state_dict(without_ids)


def a_loaded_table_trains_on_with_adam(folder):
    def state_of(training):
        return get_optimizer_state_dict(holder(training), training.optimizer)

    def holder(training):
        return nn.ParameterList([training.table.local_values])

    first, resumed = Training(), Training()
    first.optimizer = torch.optim.Adam([first.table.local_values], 0.1)
    state = {"table": first.run(range(2)).table, "optimizer": state_of(first)}
    checkpoint.save(state, checkpoint_id=folder / "adam")
    resumed.table = ShardedHashTensor.load(folder / "adam", "table", device=device())
    resumed.optimizer = torch.optim.Adam([resumed.table.local_values], 0.1)
    checkpoint.load(state := {"optimizer": state_of(resumed)}, checkpoint_id=folder / "adam")
    set_optimizer_state_dict(holder(resumed), resumed.optimizer, state["optimizer"])
    torch.testing.assert_close(
        *(each.run(range(2, 4)).table[list(Training.KEYS)] for each in (resumed, first))
    )
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="without their keys"):
            holder(first).state_dict()
        with pytest.raises(RuntimeError, match="exclude_shards"):
            nn.parallel.DistributedDataParallel(holder(first))
        assert pinion.distributed.exclude_shards(holder(first)) == {first.table.local_values}


def state_that_was_saved_by_position_loads_where_it_is_whole(folder):
    """As version 0.1.0 saved it: in each rank's own file, or in a checkpoint from one rank."""
    unbroken = Training().run(range(4)).table[list(Training.KEYS)]
    training, resumed = Training().run(range(2)), Training()
    state = {0: dict(training.optimizer.state[training.table.local_values])}
    old = training.optimizer.state_dict() | {"state": state}
    if dist.get_world_size() == 1:
        checkpoint.save({"table": training.table, "a": old}, checkpoint_id=folder / "old")
        resumed = Training([key.upper() for key in Training.KEYS])
        checkpoint.load(resumed.state(True), checkpoint_id=folder / "old", planner=LoadPlanner())
    else:
        resumed.table.load_state_dict(training.table.state_dict())
        resumed.optimizer.load_state_dict(old)
    torch.testing.assert_close(resumed.run(range(2, 4)).table[list(Training.KEYS)], unbroken)


def test_a_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    run_ranks(2, tmp_path, "", save, save_with_an_optimizer)
    states = (
        optimizer_state_follows_its_rows,
        a_loaded_table_trains_on_with_adam,
        state_that_was_saved_by_position_loads_where_it_is_whole,
    )
    run_ranks(3, tmp_path, "sim", load, *states)
    run_ranks(1, tmp_path, "", load, *states)


def lose_a_rank(folder):
    table = ShardedHashTensor([dist.get_rank()], [1.0])
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        table[[0, 1, 2]]


def test_a_killed_rank_is_an_error_on_the_others(tmp_path):
    run_ranks(3, tmp_path, "", lose_a_rank, killed=[1])
