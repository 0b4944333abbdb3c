"""The programs of docs/distributed.md on several ranks, each with a check of what it promises."""

import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from support import ROOT, run_script
from test_docs import programs
from test_sharded_embedding import rows_by_id
from torch.testing import assert_close
from torch_pinion.distributed import ShardedHashEmbedding, _trainers
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.setups("unregistered")
needs_libraries = pytest.mark.skipif(
    "not config.option.libraries", reason="make test-as-cuda runs it"
)


def recipe(word):
    (code,) = (each for each in programs(ROOT / "docs/distributed.md") if word in each)
    return "import torch; torch.manual_seed(0)\n" + code


def torchrun(code, ranks, folder):
    (folder / "program.py").write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_script(
        "-m", "torch.distributed.run", *launch, "program.py", cwd=folder, GLOO_SOCKET_IFNAME="lo"
    )


def test_uneven_batches_train_as_one_process_and_one_rank_evaluates(tmp_path):
    model = """
if rank == 0:
    torch.manual_seed(0)
    bags = {name: pinion.nn.HashEmbeddingBag(8) for name in bags}
    alone = Model(pinion.nn.HashEmbeddingBagCollection(bags), torch.nn.Linear(16, 1))
    optimizer = pinion.optim.Adagrad(alone.parameters(), lr=0.1)
    for step, active in enumerate([(0, 1), (0, 1), (1,)]):
        users = [name for each in active for name in (f"user {each}", "ann")]
        alone({"user": users, "tags": [[1, 2], [7]] * len(active)}).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0 if step == 0 else 1e9)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(scores, alone.eval()({"user": ["ann", "user 0"], "tags": [[7], []]}))
"""
    torchrun(recipe("ShardedHashEmbeddingBag") + model, 2, tmp_path)
    assert (tmp_path / "whole.pt").exists()


def trainers_get_whole_shards(folder):
    """With stand-ins for the functions that Pinion patches."""
    saved = []
    strategy = type("Strategy", (), {"save_checkpoint": lambda _, state, path: saved.append(state)})
    fabric = type("Strategy", (), {"_convert_stateful_objects_in_state": lambda _, state: state})
    checkpointing = SimpleNamespace(save=lambda state, *_, **__: saved.append(state), load_model=id)
    for each in (strategy, fabric):
        _trainers.patch_lightning(SimpleNamespace(Strategy=each))
    _trainers.patch_accelerate(checkpointing)
    module, local = (each(2, seed=0) for each in (ShardedHashEmbedding, HashEmbedding))
    module(list("abcdef")), local(list("abcdef"))
    state = {"models": [module.state_dict()]}
    checkpointing.save(state, "file", save_on_each_node=True)
    checkpointing.save(state, "file")
    strategy().save_checkpoint(state, "file")
    saved.append(fabric()._convert_stateful_objects_in_state(state))
    for each in saved if dist.get_rank() == 0 else saved[:1]:
        (loaded := HashEmbedding(2)).load_state_dict(each["models"][0])
        assert_close(rows_by_id(loaded), rows_by_id(local))


def test_the_patches_of_trainers_collect_each_shard(tmp_path):
    run_ranks(2, tmp_path, "", trainers_get_whole_shards)


def saving(layer):
    return f'torch.save({layer}.weight.tolist(), f"dense-{{torch.distributed.get_rank()}}")\n'


def assert_one_dense_layer(folder, ranks):
    first, *others = (torch.load(folder / f"dense-{rank}") for rank in range(ranks))
    assert all(each == first for each in others)


@needs_libraries
def test_lightning_clips_saves_and_resumes(tmp_path):
    checks = """
resumed, unbroken = trainer.lightning_module, fit(epochs=2).lightning_module
torch.testing.assert_close(*(each.top(each.users(range(48))) for each in (resumed, unbroken)))
"""
    torchrun(recipe("import lightning") + checks + saving("resumed.top"), 2, tmp_path)
    assert_one_dense_layer(tmp_path, 2)
    state = torch.load(tmp_path / "epoch-1.ckpt")
    assert len(state["state_dict"]["users.weight"]) == 48
    assert len(state["optimizer_states"][0]["state"][0]["sum"]) == 48


@needs_libraries
def test_accelerate_clips_saves_and_resumes_on_other_ranks(tmp_path):
    code = recipe("import accelerate")
    result = (
        'train_epoch()\ntorch.save(model(torch.arange(48)), f"{accelerator.process_index}.pt")\n'
    )
    alone = 'accelerator.save(accelerator.get_state_dict(model), "model.bin")\n'
    torchrun(code + "\n" + result + alone + saving("model.module[1]"), 3, tmp_path)
    assert len(torch.load(tmp_path / "model.bin")["0.weight"]) == 48
    assert_one_dense_layer(tmp_path, 3)
    unbroken = torch.load(tmp_path / "0.pt")
    resumed = code.replace('train_epoch()\naccelerator.save_state("epoch-1")\n', "")
    torchrun(resumed.replace("range(48), 4", "range(48), 6") + "\n" + result, 2, tmp_path)
    assert_close(torch.load(tmp_path / "0.pt"), unbroken)
