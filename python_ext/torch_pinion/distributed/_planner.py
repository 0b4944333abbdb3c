"""`LoadPlanner`: loads a distributed checkpoint into embeddings of any size."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.tensor import DTensor

from .. import _C
from ..nn import _optimizer_state
from ..nn._checkpoints import ALL_ENTRIES, KEY_FIELDS, is_embedding, lenders
from ..nn._weight import EmbeddingWeight, table_of
from ._columns import empty_column

_STATE = re.compile(r"(.*\.|)state\.(\d+)\.")  # an optimizer's prefix, and a parameter's number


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
        if not self.allow_partial_load:
            self._refuse_dropped_state()
        self._replacements: list[tuple[Any, Any, Tensor]] = []
        self._loads: list[Callable[[], None]] = []
        self._modules: dict[Any, dict[str, Tensor]] = {}
        # The modules come first, as a shard's optimizer may need its module's ids.
        given = sorted(self.state_dict.items(), key=lambda item: "state" in item[0].split("."))
        for name, value in given:
            lender = lenders.get(value) if isinstance(value, Tensor) else None
            last = name.rpartition(".")[2]
            prefix = name.removesuffix(last)
            if last == "ids" and prefix + "ids_checksum" in self.state_dict:
                self._fit_module(prefix, lender and lender())
            elif last == "key_kind" and lender is not None:
                module, optimizer = (each and each() for each in lender)
                if optimizer:
                    self._fit_shard_state(prefix, module, optimizer)
                else:
                    self._fit_module(prefix, module)
            elif self.state_dict.get(name) is value and name in self._saved:
                self._fit_rows(name, value, lender)

    def _refuse_dropped_state(self) -> None:
        """Only the target's entries are loaded, and a new optimizer may have none yet."""
        optimizers = {
            name.partition("param_groups.")[0]
            for name in self.state_dict
            if "param_groups." in name
        }
        saved, own = (
            {match.groups() for match in map(_STATE.match, names) if match}
            for names in (self._saved, self.state_dict)
        )
        if lost := sorted(each for each in saved - own if each[0] in optimizers):
            raise ValueError(
                f"the checkpoint's '{lost[0][0]}state.{lost[0][1]}' would not be loaded, as the "
                "optimizer has no state for that parameter yet. Use get_state_dict and "
                "set_state_dict of torch.distributed.checkpoint.state_dict"
            )

    def _fit_module(self, prefix: str, module: Any) -> None:
        """Every entry gets new memory, so that a load that fails has not changed the module.

        Each rank of a sharded one reads an even part of every column, and sends rows to owners.
        """
        if not any(prefix + name in self._saved for name in ("ids", "key_kind")):
            return
        peers = module._channel.ids() if hasattr(module, "_saver") else None
        entries = self._modules[module] = {}
        known = "ids" if prefix + "ids" in self.state_dict else "key_kind"
        *path, key = self._path_of(prefix + known)
        for name in ALL_ENTRIES:
            old = self.state_dict.get(prefix + name)
            if self.flatten_state_dict:  # the checkpoint may have its ids in the other format
                self.mappings.setdefault(prefix + name, (*path, key.removesuffix(known) + name))
            if name == "weight" and peers is None and isinstance(old, DTensor):  # FSDP's
                entries[name] = torch.empty(old.shape, device="meta")
            elif prefix + name in self._saved:
                dtype = old.dtype if name == "weight" and old is not None else None
                entries[name] = self._replace(prefix + name, dtype, peers)
            elif old is not None:
                self._drop(prefix + name)
        if peers is not None:
            self._loads.append(lambda: module._saver.read.update({None: entries}))
        elif module is not None:
            self._loads.append(lambda: module._table.load(entries))

    def _fit_rows(self, name: str, value: Any, lender: Any) -> None:
        """A tied weight, or optimizer state. An optimizer shows itself only with its first step."""
        if type(value) is EmbeddingWeight:
            self._replace(name, value.dtype)
        elif lender is not None:
            optimizer, weight, key = lender[0](), lender[1](), lender[2]
            tensor = self._replace(name, value.dtype)
            if optimizer is not None:
                self._loads.append(lambda: optimizer.state[weight].update({key: tensor}))
                self._loads.append(lambda: _optimizer_state.forget(optimizer, table_of(weight)))
        elif type(value) is Tensor and self._modules and "state" in name.split("."):
            size = getattr(self._saved[name], "size", value.shape)
            if size != value.shape and size[1:] == value.shape[1:]:
                self._replace(name, value.dtype)

    def _fit_shard_state(self, prefix: str, module: Any, optimizer: Any) -> None:
        entries, parent = {}, self._place_of(prefix + "key_kind")[0]
        for name in parent:
            if prefix + name in self._saved and (
                isinstance(parent[name], DTensor) or name == "key_kind"
            ):
                entries[name] = self._replace(prefix + name, None, module._channel.ids())
        if "key_kind" not in entries:  # unsharded state is in the order of its module's ids
            if is_embedding(module) and module not in self._modules:
                return
            for name in KEY_FIELDS:
                self._drop(prefix + name)

        def load() -> None:
            if "key_kind" not in entries and module in self._modules:
                own = self._modules[module]
                fields = _C.unpacked(own["ids"]) if "ids" in own else own
                entries.update({name: fields[name] for name in KEY_FIELDS})
                parent.update(entries)
            module._saver.read[optimizer] = entries

        self._loads.append(load)

    def _drop(self, name: str) -> None:
        parent, key = self._place_of(name)
        del self.state_dict[name]
        parent.pop(key, None)

    def _replace(self, name: str, dtype: torch.dtype | None, peers: Any = None) -> Tensor:
        saved, old = self._saved[name], self.state_dict.get(name)
        if not isinstance(saved, TensorStorageMetadata):
            raise ValueError(f"the checkpoint is damaged: {name!r} is not a tensor")
        if isinstance(old, DTensor):
            tensor: Tensor = empty_column(peers, saved)
        else:
            device = "cpu" if old is None else old.device
            tensor = torch.empty(saved.size, dtype=dtype or saved.properties.dtype, device=device)
        self.state_dict[name] = tensor
        self._replacements.append((*self._place_of(name), tensor))
        return tensor

    def _path_of(self, name: str) -> tuple[Any, ...]:
        return self.mappings[name] if self.flatten_state_dict else (name,)

    def _place_of(self, name: str) -> tuple[Any, Any]:
        """The user's own container of an entry, and its key there."""
        parent: Any = self.original_state_dict
        *steps, last = self._path_of(name)
        for step in steps:
            parent = parent[_key_in(parent, step)]
        return parent, _key_in(parent, last)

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
            for load in self._loads:
                load()


def _key_in(container: Any, step: Any) -> Any:
    """A path has keys as strings."""
    if not isinstance(container, Mapping) or step in container:
        return step
    return next((key for key in container if str(key) == step), step)
