"""The shards' checks on `cuda` tensors, over NCCL. The two ranks may share one GPU."""

import pytest
import test_sharded as tables
import test_sharded_collection as collections
import test_sharded_embedding as embeddings
import torch
from ranks import run_ranks

pytestmark = [
    pytest.mark.setups("unregistered"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

CHECKS = {
    "tables": [tables.queries, tables.numbers_by_value, tables.gradients],
    "embeddings": [
        embeddings.training_matches_one_process,
        embeddings.errors_reach_every_rank_and_change_nothing,
        embeddings.an_overflow_in_one_shard_makes_every_rank_skip,
        embeddings.inside_ddp_and_fsdp,
        embeddings.pads_initializes_and_averages_as_a_local_module,
    ],
    "collections": [
        collections.a_step_has_four_exchanges,
        collections.an_admitting_call_gives_the_bits_of_the_next,
        collections.a_refused_call_admits_nothing,
        collections.weights_are_used_and_learn,
        collections.gather_gives_one_rank_a_local_copy,
        collections.norms_of_any_order_are_the_whole_models,
    ],
    "checkpoints": [collections.save, collections.resume],
}


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(name, tmp_path):
    run_ranks(2, tmp_path, "", *CHECKS[name], backend="cpu:gloo,cuda:nccl")


def test_two_ranks_whose_group_is_only_nccl(tmp_path):
    run_ranks(2, tmp_path, "", collections.trains_as_one_process, backend="nccl")
