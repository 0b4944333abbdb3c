"""Saves an optimizer's state for a shard together with its ids, so that it follows its rows.

It may be loaded before or after the module or the table. Of those, this file uses `_channel`,
`_saver`, `_own_keys()` and `_state_by_row()`.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .. import _C, _compat
from .._tables.table import Table
from ..nn import _optimizer_state
from ..nn._checkpoints import KEY_FIELDS, lenders
from ..nn._parts import is_part
from ..nn._sharing import shard_of
from ..nn._weight import table_of
from ._misuse import check_optimizer, watch_modules
from ._trainers import watch_trainers

Entries = dict[str, Any]

_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class _State(NamedTuple):
    """One optimizer's state by row, for the ids that this rank owns."""

    ids: Table
    tensors: dict[str, Tensor]


class _User(NamedTuple):
    """An optimizer of a shard."""

    shard: Any
    optimizer: Optimizer
    parameter: Tensor
    group: dict[str, Any]


class OptimizerStates:
    """Those of one shard. Every rank must make the same calls."""

    def __init__(self) -> None:
        # What a LoadPlanner has read for the module (under `None`) or an optimizer, and nobody has
        # given to load_state_dict() yet.
        self.read: dict[Optimizer | None, Entries] = {}
        # By id, for as long as other ids may still be loaded. None for state that came without ids.
        self._loaded: dict[weakref.ref[Optimizer], _State | None] = {}
        _watch_optimizers()
        watch_modules()
        watch_trainers()

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimizerStates":
        return type(self)()

    def settle(self, shard: Any, changes: bool = False) -> None:
        """Applies `self.read`. With `changes`, drops the by-id copy of loaded optimizer state."""
        if self.read:
            if None in self.read:
                shard.load_state_dict(self.read.pop(None))
            while self.read:
                optimizer, entries = self.read.popitem()
                assert optimizer is not None
                user = next(each for each in _users(optimizer) if each.shard is shard)
                self._give(user, self.take(user, entries))
        if changes and self._loaded:
            self._loaded.clear()

    def state(self, user: _User) -> Entries:
        from ._columns import in_one_type, joined, key_columns, kind_entry

        shard = user.shard
        self.settle(shard)
        peers, tensors = shard._channel.ids(), shard._state_by_row(user.optimizer, user.group)
        lists = peers.gather(list(tensors))  # in a tiny shard, other state may seem to be by row
        if not (names := [name for name in lists[0] if all(name in each for each in lists)]):
            return {}
        keys, key_type = shard._own_keys()
        (keys,), key_type = in_one_type(peers, [keys], key_type)
        entries: Entries = {name: joined(peers, tensors[name]) for name in names}
        entries["keys"], entries["key_text"] = key_columns(peers, keys)
        entries["key_kind"] = kind_entry(key_type)
        lenders[entries["key_kind"]] = weakref.ref(shard), weakref.ref(user.optimizer)
        return entries

    def take(self, user: _User, saved: Entries) -> Entries:
        """Returns the state for the present rows."""
        from ._columns import kind_in, to_owners

        self.read.pop(user.optimizer, None)
        rest = {name: each for name, each in saved.items() if name not in KEY_FIELDS}
        columns = {
            name: each for name, each in rest.items() if isinstance(each, Tensor) and each.dim() > 0
        }
        if "keys" not in saved:
            self._loaded[weakref.ref(user.optimizer)] = None
            return rest | _by_position(user, columns)
        try:
            ids = kind_in(saved["key_kind"]), saved["keys"], saved["key_text"]
            keys, key_type, tensors = to_owners(user.shard._channel, *ids, columns)
        except ValueError as error:
            raise ValueError(f"cannot load the optimizer's state: {error}") from None
        state = _State(Table.build(keys, key_type.kind, torch.device("cpu")), tensors)
        self._loaded[weakref.ref(user.optimizer)] = state
        return rest | _for_rows(user, state)

    def keep_by_id(self, shard: Any) -> None:
        """Before a table takes other keys. An embedding moves its optimizers' state itself."""
        keys, key_type = shard._own_keys()
        for user in (each for optimizer in _hooked for each in _users(optimizer)):
            if user.shard is shard and weakref.ref(user.optimizer) not in self._loaded:
                ids = Table.build(keys, key_type.kind, torch.device("cpu"))
                own = shard._state_by_row(user.optimizer, user.group)
                self._loaded[weakref.ref(user.optimizer)] = _State(ids, own)

    def align(self, shard: Any) -> None:
        """After the shard has been loaded."""
        for reference, state in self._loaded.items():
            if (optimizer := reference()) is not None and state is not None:
                for user in _users(optimizer):
                    if user.shard is shard:
                        self._give(user, _for_rows(user, state))

    @staticmethod
    def _give(user: _User, tensors: Entries) -> None:
        state = user.optimizer.state[user.parameter]
        own = {name: each.to(state.get(name, each)) for name, each in tensors.items()}
        user.optimizer.state[user.parameter] = state | own
        if (table := table_of(user.parameter)) is not None:
            _optimizer_state.forget(user.optimizer, table)


def _by_position(user: _User, columns: dict[str, Any]) -> dict[str, Tensor]:
    """State without ids is whole on one rank. A table's may also be from each rank's own file."""
    peers = user.shard._channel.ids()
    with peers.together():
        is_own = table_of(user.parameter) is None and all(
            not is_part(each) and len(each) == len(user.parameter) for each in columns.values()
        )
        if columns and peers.size > 1 and not is_own:
            raise ValueError(
                "this optimizer state has no ids, so it cannot be given to a shard. Load it "
                "together with its model, by torch.distributed.checkpoint with a LoadPlanner"
            )
    return {name: each.to_local() if is_part(each) else each for name, each in columns.items()}


def _for_rows(user: _User, state: _State) -> dict[str, Tensor]:
    (ids, tensors), (keys, key_type) = state, user.shard._own_keys()
    rows = torch.full((len(keys.items),), -1, device="cpu")
    if key_type.kind.partition("[")[0] == ids.kind.partition("[")[0]:
        rows = ids.find(ids.encode(key_type.column(keys._replace(items=keys.items.cpu()))))
    own = user.optimizer.state[user.parameter]
    return {
        name: _C.reordered(
            _C.RowColumn(each, _optimizer_state.fill_of(user.group, own, name)),
            rows,
            user.parameter,
        )
        for name, each in tensors.items()
    }


def _users(optimizer: Optimizer) -> Iterator[_User]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (shard := shard_of(parameter)) is not None:
                yield _User(shard, optimizer, parameter, group)


def _saved_users(optimizer: Optimizer, saved: Entries) -> list[tuple[_User, Any]]:
    """Those that have saved state, with its key in `saved["state"]`."""
    keys = _optimizer_state.saved_keys(optimizer, saved)
    users = ((user, keys.get(user.parameter)) for user in _users(optimizer))
    return [(user, key) for user, key in users if key in saved["state"]]


def _after_state_dict(optimizer: Optimizer, saved: Entries) -> None:
    for user, key in _saved_users(optimizer, saved):
        saved["state"][key] = saved["state"][key] | user.shard._saver.state(user)


def _before_loading(optimizer: Optimizer, saved: Entries) -> Entries:
    own = {
        key: user.shard._saver.take(user, saved["state"][key])
        for user, key in _saved_users(optimizer, saved)
    }
    return saved | {"state": saved["state"] | own}


@functools.cache
def _watch_optimizers() -> None:
    """A new optimizer needs its hooks before it loads a shard's state, and so before its step."""
    add_param_group = Optimizer.add_param_group

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not _compat.takes_state_dict_hooks(optimizer):
            return
        if optimizer not in _hooked:
            _hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(_after_state_dict)
            optimizer.register_load_state_dict_pre_hook(_before_loading)

    @functools.wraps(add_param_group)
    def add_and_hook(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        try:
            check_optimizer(optimizer)
        except ValueError:
            optimizer.param_groups.pop()
            raise
        hook(optimizer)

    Optimizer.add_param_group = add_and_hook  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(hook)  # for one that was unpickled
