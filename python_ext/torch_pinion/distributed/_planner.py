"""`LoadPlanner`: loads a distributed checkpoint into embeddings of any size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.tensor import DTensor

from ..nn import _followers, _registry
from ..nn._ids import ENTRIES, OPTION_ENTRIES
from ._checkpoint import empty_column
from ._saved_shards import ID_ENTRIES, lender_of


class LoadPlanner(DefaultLoadPlanner):
    """For `torch.distributed.checkpoint.load`, which otherwise needs each size to match already.

    It fits the entries of Pinion's embeddings, local or sharded, and of their optimizer state, to
    the saved sizes.
    It takes the arguments of `DefaultLoadPlanner`.
    """

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self._saved = metadata.state_dict_metadata if metadata is not None else {}
        self._loans: list[tuple[Any, dict[str, Tensor]]] = []
        self._replacements: list[tuple[Any, Any, Tensor]] = []
        self._shards: dict[tuple[Any, Any], dict[str, Any]] = {}  # by module and optimizer
        prefixes = [
            name.removesuffix("key_kind")
            for name in self.state_dict
            if name.rpartition(".")[2] == "key_kind"
        ]
        lenders = {prefix: lender_of(self.state_dict[prefix + "key_kind"]) for prefix in prefixes}
        for prefix in sorted(prefixes, key=lambda each: lenders[each][1] is not None):
            if lenders[prefix][0] is not None:
                self._fit_shard(prefix, *lenders[prefix])
            elif prefix + "key_kind" in self._saved:
                self._fit_embedding(prefix)
        states = {
            id(value)
            for module in _registry.modules()
            for optimizer, _ in _followers.optimizers_of(module.weight)
            for value in optimizer.state[module.weight].values()
        }
        for name, value in list(self.state_dict.items()):
            if type(value) is Tensor and id(value) in states and not self._fits(name):
                self._replace(name, value.dtype)

    def _fit_embedding(self, prefix: str) -> None:
        """Every entry gets new memory, so that a load that fails has not changed the module."""
        if any(type(self.state_dict.get(prefix + name)) is not Tensor for name in ENTRIES):
            return
        module = _registry.lender_of(self.state_dict[prefix + "key_kind"])
        entries = {}
        for name in ENTRIES + OPTION_ENTRIES:
            full_name = prefix + name
            if full_name in self.state_dict and full_name in self._saved:
                dtype = self.state_dict[full_name].dtype if name == "weight" else None
                entries[name] = self._replace(full_name, dtype)
            elif full_name in self.state_dict and name in OPTION_ENTRIES:  # saved without options
                self._drop(full_name)
        if module is not None:
            self._loans.append((module, entries))

    def _fit_shard(self, prefix: str, module: Any, optimizer: Any) -> None:
        """Each rank reads an even part of every column. `load_state_dict` sends rows to owners."""
        if prefix + "key_kind" not in self._saved and optimizer is None:
            return
        entries, of_module = {}, self._shards.get((module, None), {})
        for full_name in [each for each in self.state_dict if each.startswith(prefix)]:
            name, value = full_name.removeprefix(prefix), self.state_dict[full_name]
            if full_name in self._saved and (
                isinstance(value, DTensor) or name in ("key_kind", "seed")
            ):
                entries[name] = self._replace(full_name, None, module._channel.ids())
            elif full_name in self._saved:
                continue
            elif name in ID_ENTRIES and name in of_module:  # unsharded state uses the module's ids
                entries[name] = of_module[name]
                self._replacements.append((*self._drop(full_name), of_module[name]))
            elif name in OPTION_ENTRIES:
                self._drop(full_name)
        if entries.keys() >= {*ID_ENTRIES}:
            self._shards[module, optimizer] = entries

    def _drop(self, name: str) -> tuple[Any, Any]:
        parent, key = self._place_of(name)
        del self.state_dict[name]
        parent.pop(key, None)
        return parent, key

    def _fits(self, name: str) -> bool:
        saved = self._saved.get(name)
        return (
            not isinstance(saved, TensorStorageMetadata)
            or saved.size == self.state_dict[name].shape
        )

    def _replace(self, name: str, dtype: torch.dtype | None, peers: Any = None) -> Tensor:
        saved = self._saved[name]
        if not isinstance(saved, TensorStorageMetadata):
            raise ValueError(f"the checkpoint is damaged: {name!r} is not a tensor")
        if isinstance(old := self.state_dict[name], DTensor):
            tensor: Tensor = empty_column(peers, saved)
        else:
            tensor = torch.empty(
                saved.size, dtype=dtype or saved.properties.dtype, device=old.device
            )
        parent, key = self._place_of(name)
        self.state_dict[name] = tensor
        self._replacements.append((parent, key, tensor))
        return tensor

    def _place_of(self, name: str) -> tuple[Any, Any]:
        """The user's own container of an entry, and its key there."""
        parent: Any = [self.original_state_dict]
        key: Any = 0
        for step in self.mappings[name] if self.flatten_state_dict else (name,):
            parent, key = parent[key], step
            if isinstance(parent, Mapping) and step not in parent:  # a path has keys as strings
                key = next(each for each in parent if str(each) == step)
        return parent, key

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        plan = super().finish_plan(new_plan)
        self._unread = len(plan.items)
        return plan

    def load_bytes(self, read_item: ReadItem, value: Any) -> None:
        super().load_bytes(read_item, value)
        self._count_item()

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        super().commit_tensor(read_item, tensor)
        self._count_item()

    def _count_item(self) -> None:
        """After the last item, puts the loaded tensors into the modules and optimizers."""
        self._unread -= 1
        if self._unread == 0:
            for parent, key, tensor in self._replacements:
                parent[key] = tensor
            for module, entries in self._loans:
                module._ids.load(module.weight, entries)
            for (module, optimizer), entries in self._shards.items():
                module._saver.read[optimizer] = entries
