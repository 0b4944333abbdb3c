"""Checkpoints of sharded embeddings, between any numbers of ranks and a local module."""

import copy
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from ranks import device, gathered, run_ranks
from support import ROOT, fields_of, run_command, run_script
from test_sharded_embedding import OPTIMIZERS, assert_same_rows, rows_by_id
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch_pinion.distributed import LoadPlanner, ShardedHashEmbedding, exclude_shards
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.setups("unregistered")

FIXTURE = ROOT / "tests/fixtures/sharded_embedding_1"
STEPS = torch.randint(60, (6, 6, 5), generator=torch.Generator().manual_seed(0))


class Job(nn.Module):
    def __init__(self, embedding, make_optimizer, **options):
        super().__init__()
        torch.manual_seed(0)
        self.is_local = embedding is HashEmbedding
        self.numbers = embedding(3, sparse=True, seed=1, min_count=2, **options)
        self.names = embedding(3, sparse=True, seed=2, **options)
        self.rare = embedding(3, sparse=True, seed=3)  # some shards stay empty
        self.scale = nn.Parameter(torch.ones(3))
        self.to("cpu" if self.is_local else device())
        vars(self)["optimizer"] = make_optimizer(self.parameters())
        vars(self)["parallel"] = self
        if not self.is_local:
            exclude_shards(self)
            vars(self)["parallel"] = nn.parallel.DistributedDataParallel(self)

    def forward(self, ids):
        rows = self.numbers(ids) + self.names([[f"é{n}" for n in row] for row in ids.tolist()])
        return (rows * self.scale - self.rare([b"only"])).square().mean()

    def run(self, steps):
        for ids in steps:
            self.parallel(
                ids if self.is_local else ids[dist.get_rank() :: dist.get_world_size()]
            ).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, optimizer="optimizer"):
        return {"model": self, optimizer: self.optimizer}

    def assert_goes_on_unbroken(self, make_optimizer):
        unbroken = Job(HashEmbedding, make_optimizer).run(STEPS)
        self.run(STEPS[3:])
        for name in ("numbers", "names", "rare"):
            if self.is_local:
                assert_close(rows_by_id(getattr(self, name)), rows_by_id(getattr(unbroken, name)))
            else:
                assert_same_rows(getattr(self, name), getattr(unbroken, name))


def save(folder):
    for number, make_optimizer in enumerate(OPTIMIZERS):
        job = Job(ShardedHashEmbedding, make_optimizer).run(STEPS[:3])
        if number == 1:
            saved = checkpoint.async_save(
                job.state("adagrad"), checkpoint_id=folder / "1", process_group=dist.new_group()
            )
            job.run(STEPS)
            saved.result()
        elif number == 2:
            model, optimizer = get_state_dict(job.parallel, job.optimizer)
            checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "2")
        else:
            checkpoint.save(job.state(), checkpoint_id=folder / str(number))
    if dist.get_rank() == 0:
        job = Job(HashEmbedding, OPTIMIZERS[3]).run(STEPS[:3])
        checkpoint.save(job.state(), checkpoint_id=folder / "local", no_dist=True)


def resume(folder):
    for embedding in (ShardedHashEmbedding, HashEmbedding):
        options = {"no_dist": embedding is HashEmbedding}
        for name, make_optimizer in [*enumerate(OPTIMIZERS), ("local", OPTIMIZERS[3])]:
            job = Job(embedding, make_optimizer).run(STEPS[5:] + 30 if name in (1, 3) else [])
            state = job.state("adagrad" if name == 1 else "optimizer")  # before "model", or after
            if name == 2:
                state = dict(zip(state, get_state_dict(job.parallel, job.optimizer), strict=True))
            elif name == 3:  # in place, with no load_state_dict()
                state = {key: each.state_dict() for key, each in state.items()}
            checkpoint.load(
                state, checkpoint_id=folder / str(name), planner=LoadPlanner(), **options
            )
            if name == 2:
                set_state_dict(
                    job.parallel,
                    job.optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
            job.assert_goes_on_unbroken(make_optimizer)


def eviction_goes_on_exactly(folder):
    jobs = [Job(ShardedHashEmbedding, OPTIMIZERS[3], max_rows=48) for _ in range(2)]
    checkpoint.save(jobs[0].run(STEPS).state(), checkpoint_id=folder / "full")
    checkpoint.load(jobs[1].state(), checkpoint_id=folder / "full", planner=LoadPlanner())
    jobs[1].optimizer.load_state_dict(jobs[1].optimizer.state_dict())
    for job in jobs:
        job.run(STEPS + 25)
    assert jobs[0].names.stats()["evicted"] > 0
    for name in ("numbers", "names"):
        assert_close(*(rows_by_id(getattr(job, name)) for job in jobs), rtol=0, atol=0)


def a_full_table_loads_whole_however_its_ids_fall(folder):
    rank = dist.get_rank()
    owned = gathered(ShardedHashEmbedding.from_pretrained(range(200), torch.ones(200, 1)).keys())
    ids, waiting = (torch.cat([owned[0][at : at + 16], owned[1][at : at + 4]]) for at in (0, 30))
    whole = HashEmbedding(2, max_rows=20, min_count=2)
    whole(ids.repeat(2)), whole(waiting)
    module = ShardedHashEmbedding(2, max_rows=20, min_count=2)
    module.load_state_dict(whole.state_dict())
    module = copy.deepcopy(module)
    assert module(ids).equal(whole(ids))
    assert module(waiting if rank == 0 else []).ne(0).all()
    assert gathered(module.num_embeddings) == [16, 4]
    for empty in (lambda each: each.erase(range(200)), ShardedHashEmbedding.reset_parameters):
        empty(emptied := copy.deepcopy(module))
        for first in range(0, 200, 4):
            emptied(range(first, first + 4))
        assert gathered(emptied.num_embeddings) == [10, 10]
    assert ShardedHashEmbedding.from_pretrained(ids, whole.weight, max_rows=20)(ids).equal(
        whole.weight
    )
    with pytest.raises(RuntimeError, match="20 rows are more than max_rows=19"):
        ShardedHashEmbedding(2, max_rows=19).load_state_dict(whole.state_dict())


def write_each_ranks_part(folder):
    job = Job(ShardedHashEmbedding, OPTIMIZERS[3]).run(STEPS[:3])
    state = {name: each.state_dict() for name, each in job.state().items()}
    torch.save(state, folder / f"part-{dist.get_rank()}")
    dist.barrier()


def one_ranks_part_is_refused(folder):
    state = torch.load(folder / "part-0", "cpu")
    for embedding in (ShardedHashEmbedding, HashEmbedding):
        for name, target in Job(embedding, OPTIMIZERS[3]).state().items():
            with pytest.raises((RuntimeError, ValueError), match=r"only one rank's part.*gather"):
                target.load_state_dict(state[name])


def each_rank_loads_its_own_part_and_a_local_module_all(folder):
    job, local = Job(ShardedHashEmbedding, OPTIMIZERS[3]), Job(HashEmbedding, OPTIMIZERS[3])
    state = torch.load(folder / f"part-{dist.get_rank()}", weights_only=False)
    for name, target in job.state().items():
        target.load_state_dict(state[name])
    for name, target in local.state().items():
        target.load_state_dict(job.state()[name].state_dict())
    for each in (job, local):
        each.assert_goes_on_unbroken(OPTIMIZERS[3])


def a_damaged_state_changes_no_rank(folder):
    module = ShardedHashEmbedding.from_pretrained(range(9), torch.ones(9, 2))
    whole = HashEmbedding.from_pretrained(range(20), torch.zeros(20, 2)).state_dict()
    for damage in (
        {"keys": torch.arange(20).clamp(max=18)},
        {"weight": torch.ones(19, 2)},
        {"weight": torch.ones(20, 3)},
    ):
        with pytest.raises(RuntimeError, match="cannot load"):
            module.load_state_dict(fields_of(whole) | damage)
        assert sum(gathered(float(module.weight.sum()))) == 18
    module.load_state_dict(whole)
    assert sum(gathered(module.num_embeddings)) == 20


def the_fixture_opens(folder):
    module = ShardedHashEmbedding(1, sparse=True, init_std=0, min_count=2, max_rows=100)
    optimizer = pinion.optim.Adagrad(module.parameters(), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        checkpoint.load(
            {"module": module, "optimizer": optimizer}, checkpoint_id=FIXTURE, planner=LoadPlanner()
        )
    module(["a", "c"] if dist.get_rank() == 0 else []).sum().mul(
        4 * dist.get_world_size()
    ).backward()
    optimizer.step()
    assert_close(module.eval()(["a", "bb", "c"]).view(-1), torch.tensor([-1.8, -1, -1]))


def test_a_run_from_three_ranks_resumes_on_two_and_on_one(tmp_path):
    run_ranks(3, tmp_path, "", save)
    others = (
        eviction_goes_on_exactly,
        a_full_table_loads_whole_however_its_ids_fall,
        write_each_ranks_part,
        one_ranks_part_is_refused,
        each_rank_loads_its_own_part_and_a_local_module_all,
        a_damaged_state_changes_no_rank,
    )
    run_ranks(2, tmp_path, "sim", resume, *others, the_fixture_opens)
    run_ranks(1, tmp_path, "", resume, the_fixture_opens, one_ranks_part_is_refused)
    with pytest.raises(RuntimeError, match="only one rank's part"):  # with no process group
        Job(HashEmbedding, OPTIMIZERS[3]).load_state_dict(
            torch.load(tmp_path / "part-0", "cpu")["model"]
        )


def killed_and_resumed(example, *arguments):
    """The output of an example on two machines."""
    isolated = ["unshare", "--map-root-user", "--net"]
    probe = [
        *isolated,
        *["ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"],
    ]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip")
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("no right to make network namespaces")
    script = ROOT / "tests/python/two_machines.py"
    return run_command(*isolated, sys.executable, script, example, *arguments).stdout


def test_a_job_on_two_machines_resumes_after_a_rank_is_killed(tmp_path):
    movielens = ROOT.parent / "shared/data/ml-latest-small.zip"
    data = ["--data", movielens] if movielens.exists() else []
    output = killed_and_resumed(ROOT / "examples/train_sharded.py", tmp_path, "--epochs=3", *data)
    assert re.search(r"resumed after epoch [12]\n(epoch 2/3\n)?epoch 3/3\n", output), output
    assert float(output.split()[-1]) < 0.88


def test_the_dlrm_example_survives_a_killed_rank_and_ends_as_one_process_does(tmp_path):
    example = ROOT / "examples/train_dlrm.py"
    output = killed_and_resumed(example, tmp_path)
    assert re.search("resumed after epoch [12]", output), output
    (loss, rows), (expected_loss, expected_rows) = (
        each.splitlines()[-2:] for each in (output, run_script(example).stdout)
    )
    assert rows == expected_rows
    assert float(loss.split()[-1]) == pytest.approx(float(expected_loss.split()[-1]), abs=0.003)
