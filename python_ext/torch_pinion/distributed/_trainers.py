"""Lightning and Accelerate save what rank 0 has. This sends that rank the whole of each shard."""

import copy
import functools
from types import ModuleType
from typing import Any

from .. import _compat
from ..nn._parts import collected, is_part
from ..nn._sharing import shard_of


@functools.cache
def watch_trainers() -> None:
    for root in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        _compat.when_imported(f"{root}.strategies", patch_lightning)
    _compat.when_imported("accelerate.checkpointing", patch_accelerate)
    _compat.when_imported("accelerate.accelerator", patch_accelerates_save)


def _with_whole_shards(state: Any, rank: int | None) -> Any:
    """Copies only the containers that have a shard's entries."""
    if not isinstance(state, dict | list):
        whole = collected(state, rank)
        if whole is not state and whole.numel() == 0:  # Accelerate drops those that have no address
            whole = whole.new_empty(1, *whole.shape[1:])[:0]
        return whole
    result = state
    for key, entry in state.items() if isinstance(state, dict) else enumerate(state):
        if (own := _with_whole_shards(entry, rank)) is not entry:
            result = copy.copy(state) if result is state else result
            result[key] = own
    return result


def patch_lightning(strategies: ModuleType) -> None:
    """The strategies for FSDP override this, and save each rank's part."""
    if hasattr(strategies.Strategy, "_convert_stateful_objects_in_state"):  # Fabric's
        name = "_convert_stateful_objects_in_state"
        convert = getattr(strategies.Strategy, name)

        @functools.wraps(convert)
        def convert_and_collect(*args: Any, **kwargs: Any) -> Any:
            return _with_whole_shards(convert(*args, **kwargs), 0)

        setattr(strategies.Strategy, name, convert_and_collect)
        return
    save = strategies.Strategy.save_checkpoint

    @functools.wraps(save)
    def collect_and_save(strategy: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        save(strategy, _with_whole_shards(checkpoint, 0), *args, **kwargs)

    strategies.Strategy.save_checkpoint = collect_and_save


def patch_accelerates_save(module: Any) -> None:
    """Each of its modules that saves has imported the function by name."""
    save = module.save

    @functools.wraps(save)
    def collect_and_save(obj: Any, f: Any, save_on_each_node: bool = False, **kwargs: Any) -> None:
        save(
            _with_whole_shards(obj, None if save_on_each_node else 0),
            f,
            save_on_each_node,
            **kwargs,
        )

    module.save = collect_and_save


def patch_accelerate(checkpointing: Any) -> None:
    patch_accelerates_save(checkpointing)
    load_model = checkpointing.load_model

    @functools.wraps(load_model)
    def load_shards_too(model: Any, *args: Any, **kwargs: Any) -> Any:
        has_shards = any(shard_of(each) is not None for each in model.parameters())
        return load_model(_WithPlainEntries(model) if has_shards else model, *args, **kwargs)

    checkpointing.load_model = load_shards_too


class _WithPlainEntries:
    """safetensors looks for tied weights by the addresses of the entries, which DTensors lack."""

    def __init__(self, model: Any) -> None:
        self._model, self.load_state_dict = model, model.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        entries = self._model.state_dict().items()
        return {name: each.to_local() if is_part(each) else each for name, each in entries}
