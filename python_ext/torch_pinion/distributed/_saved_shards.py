"""The `state_dict` of a sharded embedding, and its optimizers' state.

An optimizer's state carries its ids, so it may be loaded before or after the module.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .. import _C, _compat
from .._keys.key_types import Encoded, KeyType
from .._tables.table import Table
from ..nn import _optimizer_state
from ..nn._checkpoints import FIELDS, KEY_FIELDS, complete, lenders, split
from ..nn._table import Settings
from ..nn._weight import load_weight
from ._checkpoint import joined
from ._columns import in_one_type, key_columns, kind_entry, spread, to_owners
from ._input_dist import Batch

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
        _watch_lightning()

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
        peers, own = module._channel.ids(), module._table.core.fields()
        own["weight"] = module._table.core.rows(differentiable=False)[0]
        if module._table.settings.max_rows is None:
            own["ages"] = own["ages"].new_zeros(len(own["keys"]))
        key_type = KeyType.of(module._table.core.key_type())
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
        entries |= {"key_kind": kind_entry(key_type)}
        lenders[entries["key_kind"]] = weakref.ref(module), None
        return {name: entries.get(name, own[name]) for name in ("weight", *FIELDS)}

    def load(
        self, module: Any, state_dict: Entries, prefix: str, load: Callable[[Entries], None]
    ) -> None:
        """`load` takes the same dict, with this rank's entries in place of the whole ones."""
        self.read.pop(None, None)
        given, rest = split(state_dict, prefix)
        given, missing = complete(given, module.embedding_dim)
        if missing:
            load(state_dict)  # which names them
            return
        peers = module._channel.ids()
        with peers.together():
            given = as_fields(given)
        columns: Entries = {name: given[name] for name in ("weight", "ages") if name in given}
        keys, _, rows = to_owners(
            peers, given["key_kind"], given["keys"], given["key_text"], columns
        )
        keys, rows = _newest(keys, rows, module._table.settings.max_rows)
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
            _trial_load(module._table.settings, own)
        load(rest | {prefix + name: each for name, each in own.items()})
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
            module._table.load(_C.fields_of(distinct.native, key_type.kind) | {"weight": own})

    # Optimizers

    def state(self, module: Any, optimizer: Optimizer) -> Entries:
        self.settle(module)
        peers, (keys, key_type) = module._channel.ids(), module._table.keys()
        with module._table.held():
            tensors = _optimizer_state.attach(
                optimizer,
                module.weight,
                module._table,
                _group_of(optimizer, module),
                _C.Arrival.FIRST_ROWS,
            )
        names = _common(peers, tensors)
        if not names:
            return {}
        (keys,), key_type = in_one_type(peers, [keys], key_type)
        entries: Entries = {name: joined(peers, tensors[name]) for name in names}
        entries["keys"], entries["key_text"] = key_columns(peers, keys)
        entries["key_kind"] = kind_entry(key_type)
        lenders[entries["key_kind"]] = weakref.ref(module), weakref.ref(optimizer)
        return entries

    def take_state(self, module: Any, optimizer: Optimizer, saved: Entries) -> Entries:
        """Returns the state for the module's present rows."""
        self.read.pop(optimizer, None)
        rest = {name: each for name, each in saved.items() if name not in KEY_FIELDS}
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
        (ids, tensors), (keys, key_type) = self._states[optimizer], module._table.keys()
        rows = torch.full((len(keys.items),), -1, device="cpu")
        if key_type.kind.partition("[")[0] == ids.kind.partition("[")[0]:
            column = key_type.column(keys._replace(items=keys.items.cpu()))
            rows = ids.find(ids.encode(column))
        module._table.core.mark_checkpoint()
        fill_of = functools.partial(
            _optimizer_state.fill_of, _group_of(optimizer, module), optimizer.state[module.weight]
        )
        return {
            name: _C.reordered(_C.RowColumn(each, fill_of(name)), rows, module.weight)
            for name, each in tensors.items()
        }

    def _align(self, module: Any, optimizer: Optimizer) -> None:
        state = optimizer.state[module.weight]
        loaded = {
            name: each.to(state.get(name, each))
            for name, each in self._for_rows(module, optimizer).items()
        }
        optimizer.state[module.weight] = state | loaded
        _optimizer_state.forget(optimizer, module._table)


def as_fields(entries: Entries) -> Entries:
    """A local module's entries, with the ids in separate ones."""
    if "ids" not in entries:
        return {"key_text": torch.empty(0, dtype=torch.uint8, device="cpu")} | entries
    without_limits = Settings(entries["weight"].size(-1), min_count=2, max_rows=2**31 - 1)
    return _trial_load(without_limits, entries) | {"weight": entries["weight"]}


def _trial_load(settings: Settings, entries: Entries) -> Entries:
    rows = torch.empty(entries["weight"].shape, device="meta")
    weight: Any = load_weight(
        settings, {"seed": torch.tensor(0, device="cpu")} | entries | {"weight": rows}, False
    )
    return dict(weight._table.core.fields())


def _group_of(optimizer: Optimizer, module: Any) -> dict[str, Any]:
    return next(
        group
        for weight, _, group in _optimizer_state.tables_in(optimizer)
        if weight is module.weight
    )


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


def _shards_in(optimizer: Optimizer, saved: Entries) -> Iterator[tuple[Any, Any]]:
    """Yields each sharded module that has saved state, with its key in `saved["state"]`."""
    keys = _optimizer_state.saved_keys(optimizer, saved)
    for weight, table, _ in _optimizer_state.tables_in(optimizer):
        if (module := table.shard and table.shard()) and keys.get(weight) in saved["state"]:
            yield module, keys[weight]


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
    """A new optimizer needs its hooks before it loads a shard's state, and so before its step."""
    hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    add_param_group = Optimizer.add_param_group

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not _compat.takes_state_dict_hooks(optimizer):
            return
        if optimizer not in hooked:
            hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(_after_state_dict)
            optimizer.register_load_state_dict_pre_hook(_before_loading)

    @functools.wraps(add_param_group)
    def add_and_hook(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        hook(optimizer)

    Optimizer.add_param_group = add_and_hook  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(hook)  # for one that was unpickled


@functools.cache
def _watch_lightning() -> None:
    for root in ("lightning.pytorch", "pytorch_lightning"):
        _compat.when_imported(f"{root}.strategies", refuse_saving_one_rank)


def refuse_saving_one_rank(strategies: ModuleType) -> None:
    """Lightning's base strategy writes only rank 0's tensors. Those for FSDP override this."""
    save = strategies.Strategy.save_checkpoint

    @functools.wraps(save)
    def check_and_save(strategy: Any, checkpoint: Entries, *args: Any, **kwargs: Any) -> None:
        for name, entry in checkpoint.get("state_dict", {}).items():
            lender = lenders.get(entry) if name.endswith("key_kind") else None
            if lender is not None and getattr(lender[0](), "_is_shard", False):
                raise RuntimeError(
                    "this Lightning strategy would save only rank 0's part of a sharded embedding. "
                    "Pass enable_checkpointing=False, and save with torch.distributed.checkpoint"
                )
        save(strategy, checkpoint, *args, **kwargs)

    strategies.Strategy.save_checkpoint = check_and_save
