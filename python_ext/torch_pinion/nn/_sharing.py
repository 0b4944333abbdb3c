"""Keeps ranks from giving one row to different ids, as under `DistributedDataParallel`."""

import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from ._checkpoints import ALL_ENTRIES, is_embedding
from ._table import SAME_IDS_ON_ALL_RANKS, Table
from ._weight import table_of

# For each parameter that is one rank's part, a weak reference to its sharded module or table.
shards = WeakIdKeyDictionary()


def shard_of(parameter: torch.Tensor) -> Any:
    owner = shards.get(parameter)
    return owner and owner()


def split_shard_of(parameter: torch.Tensor) -> Any:
    """None too if its group has only one rank."""
    owner = shard_of(parameter)
    return owner if owner is not None and owner._channel.size > 1 else None


def check_tie(module: Any, weight: torch.Tensor) -> None:
    if (owner := split_shard_of(weight)) is not None and module._channel is not owner._channel:
        raise ValueError(
            "a shard's weight can be shared only with an embedding that is sharded over its group"
        )


@functools.cache
def watch_ddp() -> None:
    _compat.on_ddp_setup(_on_ddp)


def _on_ddp(wrapper: Any, is_new: bool) -> set[int]:
    embeddings = [each for each in wrapper.module.modules() if is_embedding(each)]
    sparse = {id(module.weight) for module in embeddings if module.sparse}
    for name, parameter in wrapper.module.named_parameters():
        if name in wrapper.parameters_to_ignore:
            continue
        if split_shard_of(parameter) is not None:
            raise RuntimeError(
                "DistributedDataParallel would overwrite each rank's shard with rank 0's. Call "
                "torch_pinion.distributed.exclude_shards(model) before wrapping the model"
            )
        if (table := table_of(parameter)) is not None:
            if id(parameter) in sparse and parameter.requires_grad:
                _check_sparse_backend(name, parameter.device, wrapper.process_group)
            if is_new:
                _check_same_ids(table, name, parameter.device, wrapper.process_group)
            table.wrappers.add(wrapper)
    if is_new and embeddings:
        wrapper.register_load_state_dict_pre_hook(_prefix_ids)
    return sparse


def _check_sparse_backend(name: str, device: torch.device, group: Any) -> None:
    if f"{device.type}:nccl" in torch.distributed.get_backend_config(group):
        raise RuntimeError(
            f"DistributedDataParallel: {name!r} has sparse gradients, which NCCL cannot reduce. "
            "Use a ShardedHashEmbedding or ShardedHashEmbeddingBag, which may be sparse; or pass "
            "sparse=False; or give DDP a process_group with the backend 'gloo'"
        )


def _prefix_ids(wrapper: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """`set_state_dict` gives DDP's prefix only to parameters and buffers. Pickles name this."""
    for path, module in wrapper.module.named_modules():
        bare = f"{path}." if path else ""
        own = f"{prefix}module.{bare}"
        if is_embedding(module) and own + "weight" in state_dict:
            for name in ALL_ENTRIES:
                if prefix + bare + name in state_dict:
                    state_dict.setdefault(own + name, state_dict.pop(prefix + bare + name))


def _check_same_ids(table: Table, name: str, device: torch.device, group: Any) -> None:
    """DDP is about to copy rank 0's rows to every rank, but not its ids."""
    own = table.core.digest() >> 1
    extremes = torch.tensor([own, -own], device=device)
    torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    if extremes.tolist() != [own, -own]:
        raise RuntimeError(
            f"DistributedDataParallel: the ranks have different ids in {name!r}, or have them in "
            f"different orders. {SAME_IDS_ON_ALL_RANKS}"
        )
