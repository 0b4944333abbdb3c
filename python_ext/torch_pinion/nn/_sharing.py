"""Keeps other modules, processes and ranks from giving one row to different ids."""

import functools
import gc
import hashlib
import multiprocessing
import os
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C, _compat
from .._keys.column import NUMBER
from . import _registry

_wrappers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

_PREFILL = (
    "Give every rank the same ids before wrapping the model, with from_pretrained(), a checkpoint "
    "or one training call, and set `growing = False`; or use a ShardedHashEmbedding"
)


@functools.cache
def watch_ddp() -> None:
    _compat.on_ddp_setup(_on_ddp)


def _on_ddp(wrapper: Any, is_new: bool) -> set[int]:
    modules = _synchronised(wrapper)
    if any(module._is_shard for module in modules):
        raise RuntimeError(
            "DistributedDataParallel would overwrite each rank's shard with rank 0's. Call "
            "torch_pinion.distributed.exclude_shards(model) before wrapping the model"
        )
    for module in modules if is_new else ():
        _check_same_ids(module, wrapper.process_group)
    if is_new and _registry.owners_of(wrapper.module.parameters()):
        wrapper.register_load_state_dict_pre_hook(_prefix_ids)
    _wrappers[id(wrapper)] = wrapper
    return {id(module.weight) for module in modules if module.sparse}


def _prefix_ids(wrapper: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """`set_state_dict` gives DDP's prefix only to parameters and buffers. Pickles name this."""
    for path, module in wrapper.module.named_modules():
        own = f"{prefix}module.{path}." if path else f"{prefix}module."
        bare = prefix + own.removeprefix(f"{prefix}module.")
        if hasattr(module, "key_kind") and own + "weight" in state_dict:
            for name in [each.removeprefix(bare) for each in state_dict if each.startswith(bare)]:
                if "." not in name:
                    state_dict.setdefault(own + name, state_dict.pop(bare + name))


def _synchronised(wrapper: Any) -> list[Any]:
    named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
    return _registry.owners_of(p for name, p in named if name not in ignored)


def _check_same_ids(module: Any, group: Any) -> None:
    """DDP is about to copy rank 0's rows to every rank, but not its ids."""
    keys, key_type = module._ids.keys()
    words = _C.value_words(keys.items, key_type.kind) if key_type.kind == NUMBER else keys.items
    digest = hashlib.blake2b(key_type.kind.encode(), digest_size=7)
    for part in (words, keys.text):
        if part is not None:
            digest.update(part.cpu().numpy().tobytes())
    own = int.from_bytes(digest.digest(), "little")
    extremes = torch.tensor([own, -own], device=module.weight.device)
    torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    if extremes.tolist() != [own, -own]:
        raise RuntimeError(
            f"DistributedDataParallel: the ranks' {type(module).__name__}s have different ids, or "
            f"have them in different orders. {_PREFILL}"
        )


def _is_under_ddp(weight: Tensor) -> bool:
    wrappers = [wrapper for ref in _wrappers.valuerefs() if (wrapper := ref()) is not None]
    return any(m.weight is weight for each in wrappers for m in _synchronised(each))


def check_change(weight: Tensor, reassigns: bool) -> None:
    """Raises unless the weight may gain rows or, with `reassigns`, lose some to other ids."""
    if not isinstance(weight, nn.Parameter):
        raise RuntimeError(
            "an embedding cannot admit or erase ids through a stand-in for its weight, as under "
            "DataParallel or functional_call. Admit them first, and set `growing = False`"
        )
    if _wrappers and _is_under_ddp(weight):
        gc.collect()  # the wrapper may be garbage
        if _is_under_ddp(weight):
            raise RuntimeError(
                "an embedding cannot admit, evict or erase ids under DistributedDataParallel, as "
                f"the ranks would give one row to different ids. {_PREFILL}"
            )
    if reassigns and is_shared(weight):
        raise RuntimeError(
            "an embedding in shared memory cannot evict or erase ids, as other processes would "
            "still use their rows. Set `growing = False`, or work on a copy.deepcopy() of it"
        )


def detach_aliases(weight: Tensor) -> None:
    """Other embeddings may have its memory, as after `assign=True`, but not its ids."""
    for module in _registry.modules():
        other = module._parameters.get("weight")
        is_plain = type(other) is nn.Parameter and other is not weight
        if is_plain and other.data_ptr() == weight.data_ptr():
            other.data = other.data.clone()


def is_shared(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not (
        tensor.is_sparse or _C.is_private_memory(tensor) or not tensor.is_shared()
    )


def shared_room(tensor: Tensor, rows: int) -> Tensor | None:
    """Shared memory for the tensor to grow into, if it is in some. It starts with the same rows."""
    if rows <= len(tensor) or not is_shared(tensor):
        return None
    # Only the process that made the spare room may take it.
    storage, shape = tensor.untyped_storage(), tensor.shape[1:]
    is_own = getattr(storage, "_pinion_room", None) == (os.getpid(), len(tensor))
    room = tensor.new_empty(0).set_(storage).view(-1, *shape) if is_own else None
    if room is None or len(room) < rows:
        if not is_own and multiprocessing.parent_process() is not None:
            warnings.warn(
                "this process has admitted ids to a shared embedding, and so now trains a copy of "
                "its own. To keep sharing it, admit the ids first and set `growing = False`",
                stacklevel=1,
            )
        room = tensor.new_zeros(max(rows, len(tensor) * 3 // 2), *shape).share_memory_()
        room[: len(tensor)] = tensor.detach()
    vars(room.untyped_storage())["_pinion_room"] = os.getpid(), rows
    return room
