"""The `state_dict` of a sharded embedding, and its optimizers' state.

An optimizer's state carries its ids, so it may be loaded before or after the module.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, _compat
from .._keys.key_types import Encoded, KeyType
from .._tables.table import Table
from ..nn import _followers, _registry
from ..nn._ids import ENTRIES, OPTION_ENTRIES, load_ids
from ._checkpoint import joined
from ._columns import in_one_type, key_columns, kind_entry, spread, to_owners
from ._input_dist import Batch

ID_ENTRIES = ENTRIES[1:]

Entries = dict[str, Any]


class _State(NamedTuple):
    """One optimizer's loaded per-row state, for the ids that this rank owns."""

    ids: Table
    tensors: dict[str, Tensor]


class Saver:
    """Saves and loads one sharded module and its optimizer state. All methods are collective."""

    def __init__(self) -> None:
        # What a LoadPlanner has read for the module (under `None`) or an optimizer, and nobody has
        # given to load_state_dict() yet.
        self.read: dict[Optimizer | None, Entries] = {}
        self._states: weakref.WeakKeyDictionary[Optimizer, _State] = weakref.WeakKeyDictionary()
        _watch_optimizers()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Saver":
        return Saver()

    def settle(self, module: Any, changes: bool = False) -> None:
        """Applies `self.read`. With `changes`, drops the by-id copy of loaded optimizer state."""
        if None in self.read:
            module.load_state_dict(self.read.pop(None))
        while self.read:
            optimizer, entries = self.read.popitem()
            assert optimizer is not None
            self.take_state(module, optimizer, entries)
            self._align(module, optimizer)
        if changes and self._states:
            self._states.clear()

    # The module

    def entries(self, module: Any) -> Entries:
        self.settle(module)
        peers, own = (
            module._channel.ids(),
            dict(module._ids.core.save(module.weight, False)),
        )
        key_type = KeyType.of(module._ids.core.key_type())
        lists = [
            _keys_in(own, *names, key_type)
            for names in (("keys", "key_text"), ("waiting_keys", "waiting_text"))
        ]
        (keys, waiting), key_type = in_one_type(peers, lists, key_type)
        entries: Entries = {
            name: joined(peers, own[name]) for name in ("weight", "ages", "waiting_counts")
        }
        entries["keys"], entries["key_text"] = key_columns(peers, keys)
        entries["waiting_keys"], entries["waiting_text"] = key_columns(peers, waiting)
        entries |= {"key_kind": kind_entry(key_type), "seed": own["seed"]}
        _lenders[entries["key_kind"]] = weakref.ref(module), None
        return {name: entries[name] for name in ENTRIES + OPTION_ENTRIES}

    def load(
        self, module: Any, state_dict: Entries, prefix: str, load: Callable[[Entries], None]
    ) -> None:
        """`load` takes the same dict, with this rank's entries in place of the whole ones."""
        self.read.pop(None, None)
        given = {
            name: state_dict[prefix + name]
            for name in ENTRIES + OPTION_ENTRIES
            if prefix + name in state_dict
        }
        if len(given) != len(ENTRIES + OPTION_ENTRIES) and list(given) != list(ENTRIES):
            load(state_dict)  # which names the entries that are missing
            return
        peers = module._channel.ids()
        columns: Entries = {name: given[name] for name in ("weight", "ages") if name in given}
        keys, _, rows = to_owners(
            peers, given["key_kind"], given["keys"], given["key_text"], columns
        )
        keys, rows = _newest(keys, rows, module._ids.settings.max_rows)
        own = given | rows | _entries_of(keys, "keys", "key_text")
        if "ages" in given:
            names, counts = (
                ("waiting_keys", "waiting_text"),
                {"waiting_counts": given["waiting_counts"]},
            )
            waiting, _, counts = to_owners(
                peers, given["key_kind"], given[names[0]], given[names[1]], counts
            )
            own |= counts | _entries_of(waiting, *names)
        with peers.together():  # a trial, so that no rank loads unless all can
            if own["weight"].shape[1:] != module.weight.shape[1:]:
                raise ValueError(
                    f"its rows have the shape {tuple(own['weight'].shape[1:])}, "
                    f"not ({module.embedding_dim},)"
                )
            load_ids(
                module._ids.settings, {name: each for name, each in own.items() if name != "weight"}
            )
        load(state_dict | {prefix + name: each for name, each in own.items()})
        for optimizer in list(self._states):
            self._align(module, optimizer)

    def fill(self, module: Any, batch: Batch, weight: Tensor) -> None:
        peers = module._channel.ids()
        (keys,), key_type = in_one_type(
            peers, [batch.keys], KeyType(batch.kind, batch.keys.items.dtype)
        )
        keys, rows = spread(peers, keys, key_type.kind, {"weight": weight.cpu()})
        distinct, places = keys.unique()
        given = rows["weight"]
        own = given.new_empty(len(distinct.items), given.size(1)).index_copy_(0, places, given)
        with peers.together():
            if len(own) < len(given) and not own[places].view(torch.uint8).equal(
                given.view(torch.uint8)
            ):
                raise ValueError("from_pretrained: two ranks give one id different rows")
            module._ids.load(
                module.weight, dict(_C.entries_of(own, distinct.native, key_type.kind))
            )

    # Optimizers

    def state(self, module: Any, optimizer: Optimizer) -> Entries:
        self.settle(module)
        peers, (keys, key_type) = module._channel.ids(), module._ids.keys()
        tensors = _followers.row_state(optimizer, module.weight)
        names = _common(peers, tensors)
        if not names:
            return {}
        (keys,), key_type = in_one_type(peers, [keys], key_type)
        entries: Entries = {name: joined(peers, tensors[name]) for name in names}
        entries["keys"], entries["key_text"] = key_columns(peers, keys)
        entries["key_kind"] = kind_entry(key_type)
        _lenders[entries["key_kind"]] = weakref.ref(module), weakref.ref(optimizer)
        return entries

    def take_state(self, module: Any, optimizer: Optimizer, saved: Entries) -> Entries:
        """Returns the state for the module's present rows."""
        self.read.pop(optimizer, None)
        rest = {name: each for name, each in saved.items() if name not in ID_ENTRIES}
        columns = {
            name: each for name, each in rest.items() if isinstance(each, Tensor) and each.dim() > 0
        }
        if "keys" not in saved:
            if columns and module._is_shard:
                raise ValueError(
                    "this optimizer state has no ids, so it cannot be given to a shard. Load it "
                    "together with its model, by torch.distributed.checkpoint with a LoadPlanner"
                )
            return saved
        peers = module._channel.ids()
        keys, key_type, tensors = to_owners(
            peers, saved["key_kind"], saved["keys"], saved["key_text"], columns
        )
        self._states[optimizer] = _State(
            Table.build(keys, key_type.kind, torch.device("cpu")), tensors
        )
        return rest | self._for_rows(module, optimizer)

    def _for_rows(self, module: Any, optimizer: Optimizer) -> dict[str, Tensor]:
        (ids, tensors), (keys, key_type) = self._states[optimizer], module._ids.keys()
        rows = torch.full((len(keys.items),), -1, device="cpu")
        if key_type.kind.partition("[")[0] == ids.kind.partition("[")[0]:
            column = key_type.column(keys._replace(items=keys.items.cpu()))
            rows = ids.find(ids.encode(column))
        first = functools.partial(_followers.first_value, optimizer, module.weight)
        return {name: _C.reordered(each, rows, first(name)) for name, each in tensors.items()}

    def _align(self, module: Any, optimizer: Optimizer) -> None:
        state = optimizer.state[module.weight]
        loaded = {
            name: each.to(state.get(name, each))
            for name, each in self._for_rows(module, optimizer).items()
        }
        optimizer.state[module.weight] = state | loaded


def _common(peers: Any, tensors: dict[str, Tensor]) -> list[str]:
    """The per-row state names that all ranks have. In a tiny shard, others may look per-row."""
    lists = peers.gather(list(tensors))
    return [name for name in lists[0] if all(name in each for each in lists)]


def _keys_in(entries: Entries, items: str, text: str, key_type: KeyType) -> Encoded:
    return Encoded(entries[items], entries[text] if key_type.has_text else None)


def _entries_of(keys: Encoded, items: str, text: str) -> Entries:
    no_text = keys.items.new_empty(0, dtype=torch.uint8)
    return {items: keys.items, text: no_text if keys.text is None else keys.text}


def _newest(
    keys: Encoded, rows: dict[str, Tensor], capacity: int | None
) -> tuple[Encoded, dict[str, Tensor]]:
    count = len(keys.items)
    if capacity is None or count <= capacity:
        return keys, rows
    warnings.warn(
        f"this rank's shard of the checkpoint has {count} rows, and its share of max_rows is "
        f"{capacity}. The oldest {count - capacity} are evicted",
        stacklevel=1,
    )
    ages = rows.get("ages", torch.zeros(count, device="cpu"))
    kept = ages.argsort(stable=True)[-capacity:].sort().values
    return keys.take(kept), {name: each[kept] for name, each in rows.items()}


_lenders = WeakIdKeyDictionary()


def lender_of(key_kind: Tensor) -> tuple[Any, Optimizer | None]:
    """The sharded module whose `state_dict`, or whose optimizer's, has this entry."""
    module, optimizer = _lenders.get(key_kind, (None, None))
    return module and module(), optimizer and optimizer()


def _shards_in(optimizer: Optimizer, saved: Entries) -> Iterator[tuple[Any, Any]]:
    """Yields each sharded module that has saved state, with its key in `saved["state"]`."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    modules = {id(module.weight): module for module in _registry.owners_of(parameters)}
    for key, parameter in zip(keys, parameters, strict=False):  # PyTorch checks the lengths
        if hasattr(module := modules.get(id(parameter)), "_saver") and key in saved["state"]:
            yield module, key


def _after_state_dict(optimizer: Optimizer, saved: Entries) -> None:
    for module, key in _shards_in(optimizer, saved):
        saved["state"][key] = saved["state"][key] | module._saver.state(module, optimizer)


def _before_loading(optimizer: Optimizer, saved: Entries) -> Entries:
    own = {
        key: module._saver.take_state(module, optimizer, saved["state"][key])
        for module, key in _shards_in(optimizer, saved)
    }
    return saved | {"state": saved["state"] | own}


@functools.cache
def _watch_optimizers() -> None:
    hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and optimizer not in hooked:
            hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(_after_state_dict)
            optimizer.register_load_state_dict_pre_hook(_before_loading)

    _compat.after_optimizer_is_made_or_loaded(hook)
    register_optimizer_step_pre_hook(hook)  # an existing optimizer may be given a shard later
