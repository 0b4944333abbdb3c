"""Shards publish into one folder, evict by use and expire, as a local module does."""

import random
import resource
import signal

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from key_kinds import KINDS, as_python, containers, make_keys
from ranks import device, exchanges, gathered, run_ranks
from support import assert_same
from test_publishing import in_eval_mode
from torch import nn
from torch.distributed import checkpoint
from torch_pinion.distributed import LoadPlanner, ShardedHashEmbedding, ShardedHashEmbeddingBag
from torch_pinion.nn import HashEmbedding
from torch_pinion.serving import Publisher, Reader

pytestmark = pytest.mark.setups("unregistered")


def a_reader_equals_the_shards(folder):
    rank = dist.get_rank()
    for kind in KINDS:
        rng, options = random.Random(rank), {"sparse": True, "device": device(), "max_rows": 600}
        everything = make_keys(kind, range(800))
        model = nn.ModuleDict(
            {
                "one": ShardedHashEmbedding(4, padding_idx=everything[1], **options),
                "bag": ShardedHashEmbeddingBag(8, eviction="lfu", **options),
                "local": HashEmbedding.from_pretrained([1, 2], [[1.0], [2.0]]),
            }
        )
        optimizer = pinion.optim.SGD(model.parameters(), 0.1, fused=True)
        with Publisher(model, own := folder / f"{device()}-{kind}") as publisher:
            reader, parts = Reader(own), set()
            for step in range(9):
                ids = rng.sample(everything, [0, int(rank == 0), 70, 70, 70, 70, 5, 5, 5][step])
                (model["one"](ids).sum() + model["bag"]([ids]).sum()).backward()
                optimizer.step()
                model["one"].erase(rng.sample(everything, 2))
                assert publisher.publish() == reader.refresh() == step + 1
                parts.add(max(own.glob("*.safetensors")).name.split(".")[1])
                ids = rng.choice(containers(kind))(everything)
                assert_same(reader["one"](ids), in_eval_mode(model["one"], ids))
                bags = [everything[:300], []]
                torch.testing.assert_close(reader["bag"](bags), in_eval_mode(model["bag"], bags))
                assert len(reader["bag"]) == sum(gathered(model["bag"].num_embeddings))
                assert reader["local"]([2, 3]).tolist() == [[2], [0]]
        assert parts == {"base", "delta"}


def shards_may_have_keys_of_different_types(folder):
    module = ShardedHashEmbedding(2)
    module(range(-20, 20))
    module([0.5])
    assert len(set(gathered(module.keys().dtype))) == 2
    Publisher(module, own := folder / f"types-{device()}").publish()
    for ids in ([*range(-22, 22), 0.5, 0.25], torch.arange(-22, 22), torch.arange(-9, 9) / 2):
        assert_same(Reader(own)[""](ids), in_eval_mode(module, ids))


def no_rows_are_gathered_and_one_ranks_failure_is_everyones(folder):
    rank, ids = dist.get_rank(), torch.arange(20_000)
    module, own = ShardedHashEmbedding(16, device=device()), folder / f"failing-{device()}"
    module(ids)
    publisher = Publisher(module, own)
    with exchanges() as sent:
        publisher.publish()
    assert sum(sent) < 2000
    with pytest.raises(RuntimeError, match="another publisher"):
        Publisher(module, own)
    with pytest.raises((ValueError, RuntimeError), match="one folder that they share"):
        Publisher(module, folder / f"own-{rank}")
    with pytest.raises(ValueError, match="every rank must publish the same"):
        Publisher(module, folder / "bits", 8 if rank else None).publish()

    reader, before = Reader(own), in_eval_mode(module, ids)
    module(ids + 19_000)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9999, limits[1]) if rank == 1 else limits)
    with pytest.raises(OSError if rank == 1 else RuntimeError, match="File too large"):
        publisher.publish()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert reader.refresh() == 1
    assert_same(reader[""](ids), before)
    assert publisher.publish() == reader.refresh() == 3
    assert_same(reader[""](2 * ids), in_eval_mode(module, 2 * ids))


def a_job_of_another_size_goes_on_in_the_folder(folder):
    module = ShardedHashEmbedding(2)
    module(range(99))
    (own := folder / "resized").mkdir(exist_ok=True)
    reader = Reader(own)
    before = reader.version
    assert Publisher(module, own).publish() == reader.refresh() == before + 1
    assert_same(reader[""](range(120)), in_eval_mode(module, range(120)))


def shards_expire_as_a_local_module_and_resume_exactly(folder):
    rank, size, rng = dist.get_rank(), dist.get_world_size(), random.Random(0)
    limited = {"max_rows": 40, "eviction": "lfu"}
    sharded, local = ShardedHashEmbedding(1, device=device()), HashEmbedding(1)
    unbroken, resumed = (ShardedHashEmbedding(1, **limited) for _ in range(2))
    for step in range(120):
        batches = [[int(90 * rng.random() ** 3) for _ in range(3)] for _ in range(size)]
        for module in (sharded, unbroken, resumed):
            module(batches[rank])
        local(batches)
        if step % 25 == 12:
            assert sharded.expire(9) == local.expire(9) > 0
            checkpoint.save({"m": resumed}, checkpoint_id=folder / f"{size}-{step}")
            resumed = ShardedHashEmbedding(1, **limited)
            checkpoint.load(
                {"m": resumed}, checkpoint_id=folder / f"{size}-{step}", planner=LoadPlanner()
            )
    assert {key for own in gathered(as_python(sharded.keys())) for key in own} == set(
        as_python(local.keys())
    )
    assert resumed.keys().equal(unbroken.keys())
    for first in range(1000, 1100, 5):
        unbroken(range(first, first + 5) if first < 1020 else [])
    assert sum(gathered(int(unbroken.find(0) >= 0))) == 1
    with pytest.raises(ValueError, match="same idle_calls"):
        sharded.expire(rank)


def updates_before_sharding_are_no_training_calls(folder):
    local, first, second = HashEmbedding(1), ShardedHashEmbedding(1), ShardedHashEmbedding(1)
    local(range(10))
    for _ in range(1100):
        local.update([10], [[1.0]])
    first.load_state_dict(local.state_dict())
    second.load_state_dict(first.state_dict())
    assert second.expire(1) == 0
    second([0])
    assert [second.expire(2), second.expire(1)] == [0, 10]


def a_shard_whose_share_grows_again_gets_more_rows(folder):
    for kind in ("int", "str"):
        full, module = (each(4, max_rows=900) for each in (HashEmbedding, ShardedHashEmbedding))
        full(make_keys(kind, range(900)))
        module.load_state_dict(full.state_dict())
        assert len(set(gathered(module.num_embeddings))) > 1
        module(make_keys(kind, range(1000, 1060)))
        module.erase(module.keys()[:2])
        for first in range(2000, 4000, 100):
            ids = make_keys(kind, range(first, first + 100))
            assert_same(module(ids), in_eval_mode(module, ids))
            assert module.find(module.keys()).equal(torch.arange(module.num_embeddings))
        assert sum(gathered(module.num_embeddings)) == 900


def test_three_ranks_on_the_cpu_and_then_two_on_a_device(tmp_path):
    checks = [
        a_reader_equals_the_shards,
        shards_may_have_keys_of_different_types,
        no_rows_are_gathered_and_one_ranks_failure_is_everyones,
        a_job_of_another_size_goes_on_in_the_folder,
        shards_expire_as_a_local_module_and_resume_exactly,
        updates_before_sharding_are_no_training_calls,
        a_shard_whose_share_grows_again_gets_more_rows,
    ]
    run_ranks(3, tmp_path, "", *checks)
    run_ranks(2, tmp_path, "sim", *checks)
