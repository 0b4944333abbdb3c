"""Makes the per-row state of any optimizer columns of the table, through PyTorch's step hooks."""

import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers
from torch.optim.optimizer import Optimizer

from .. import _C, _compat
from ._checkpoints import KEY_FIELDS, lenders
from ._guards import GuardedArguments
from ._parts import whole
from ._sharing import shard_of
from ._table import Table
from ._weight import EmbeddingWeight, forget_ids, table_of

# The option that gives a new row's state, where that is not zero.
_STARTS_AT = {"sum": "initial_accumulator_value", "step_size": "lr"}
# Marks state that was made as a copy of the weight. It is in the state, so checkpoints keep it.
_STARTS_AS_ROW = "_starts_as_row"


@dataclass
class Tracked:
    """What is known of one optimizer's state for one table."""

    state: _C.OptimizerState = field(default_factory=_C.OptimizerState)
    not_by_row: set[Any] = field(default_factory=set)  # the names of state that has other lengths
    digest: int | None = None  # of the ids at the last step, for state that cannot follow them
    # The state's tensors when it was last looked at, and those of them that are by row.
    tensors: list[Tensor] = field(default_factory=list)
    by_row: dict[str, Tensor] = field(default_factory=dict)
    columns: list[_C.RowColumn] = field(default_factory=list)

    def has_other_tensors(self, state: dict[Any, Any]) -> bool:
        return list(map(id, _tensors_in(state))) != list(map(id, self.tensors))


_known: weakref.WeakKeyDictionary[Optimizer, defaultdict[Table, Tracked]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_optimizers() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    _compat.allow_foreach(EmbeddingWeight)


def tracked(optimizer: Optimizer, table: Table) -> Tracked:
    return tracked_tables(optimizer)[table]


def tracked_tables(optimizer: Optimizer) -> defaultdict[Table, Tracked]:
    if (tables := _known.get(optimizer)) is None:
        tables = _known[optimizer] = defaultdict(Tracked)
        if _compat.takes_state_dict_hooks(optimizer):
            optimizer.register_state_dict_post_hook(_after_state_dict, prepend=True)
            optimizer.register_load_state_dict_pre_hook(_before_loading, prepend=True)
            optimizer.register_load_state_dict_post_hook(forget, prepend=True)
    return tables


def forget(optimizer: Optimizer, table: Table | None = None) -> None:
    """Its state, for one table or all, is now a checkpoint's. The model may be yet to come."""
    tables = _known.get(optimizer) or defaultdict()
    for each in list(tables) if table is None else [table]:
        tables.pop(each, None)


def tables_in(optimizer: Optimizer) -> Iterator[tuple[Tensor, Table, dict[str, Any]]]:
    """Each embedding weight, its table and its parameter group."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (table := table_of(parameter)) is not None:
                yield parameter, table, group


def saved_keys(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Tensor, Any]:
    """Each parameter's key in `saved["state"]`."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return dict(zip(parameters, keys, strict=False))  # PyTorch checks the lengths


def fill_of(group: dict[str, Any], state: dict[str, Any], name: str) -> float | None:
    """A new row's state, as if that row had existed unused. None if that is the row itself."""
    is_row = name == "ax" or f"{name}{_STARTS_AS_ROW}" in state
    return None if is_row else float(group.get(_STARTS_AT.get(name, ""), 0))


def attach(
    optimizer: Optimizer, weight: Tensor, table: Table, group: dict[str, Any], arrival: _C.Arrival
) -> dict[str, Tensor]:
    """Returns the state that is by row. The caller holds the table."""
    notes, state = tracked(optimizer, table), optimizer.state.get(weight, {})
    if notes.has_other_tensors(state):
        notes.by_row = _find_by_row(optimizer, weight, table, arrival)
        state = optimizer.state.get(weight, {})
        notes.columns = [
            _C.RowColumn(value, fill_of(group, state, name)) for name, value in notes.by_row.items()
        ]
        notes.tensors = _tensors_in(state)
    table.core.attach(notes.state, notes.columns, arrival)
    return notes.by_row


def _tensors_in(state: dict[Any, Any]) -> list[Tensor]:
    return [value for value in state.values() if isinstance(value, Tensor)]


def _find_by_row(
    optimizer: Optimizer, weight: Tensor, table: Table, arrival: _C.Arrival
) -> dict[str, Tensor]:
    notes, (rows, width), found = tracked(optimizer, table), weight.shape, {}
    is_known = _is_of_known_class(cast(type, type(optimizer)))
    lengths = (rows,) if arrival == _C.Arrival.CURRENT else (0, rows, table.core.checkpoint_rows())
    state = optimizer.state.get(weight, {})
    if "key_kind" in state:  # loaded before the optimizer had hooks
        state = optimizer.state[weight] = _as_local(state)
    for name, value in list(state.items()):
        if forget_ids(value) and not is_known and isinstance(name, str):
            state[name + _STARTS_AS_ROW] = torch.ones((), device="cpu")
        if (
            type(value) is not Tensor
            or value.dim() == 0
            or {"col", "column"} & {*str(name).split("_")}
        ):
            continue
        # Any other optimizer may keep anything, so only shapes tell.
        if not is_known and (value.size(0) not in lengths or _is_square(value, rows, width)):
            notes.not_by_row.add(name)
        if name not in notes.not_by_row and not isinstance(optimizer, torch.optim.LBFGS):
            found[name] = value
    return found


def _is_square(value: Any, rows: int, width: int) -> bool:
    return isinstance(value, Tensor) and value.shape == (rows, rows) and rows not in (1, width)


def _refuse_stale_squares(optimizer: Optimizer, weight: Tensor, table: Table) -> None:
    """State for pairs of rows, as Shampoo's, would be applied to the ids that have them now."""
    notes, digest = tracked(optimizer, table), table.core.digest()
    if notes.digest not in (None, digest):
        rows, width = weight.shape
        for name, value in optimizer.state.get(weight, {}).items():
            parts = value if isinstance(value, list | tuple) else (value,)
            if any(_is_square(part, rows, width) for part in parts):
                raise RuntimeError(
                    f"the state {name!r} of {type(optimizer).__name__} is by pairs of "
                    "rows, and cannot follow ids that were evicted or moved. Admit the ids first "
                    "and set `growing = False`, or use another optimizer for the embedding"
                )
    notes.digest = digest


@functools.cache
def _is_of_known_class(cls: type) -> bool:
    modules = (base.__module__ for base in cls.__mro__ if base is not Optimizer)
    return any(name.startswith(("torch.optim.", "torch_pinion.")) for name in modules)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """The compiler traces this for every optimizer, so it must not break the graph of others."""
    if getattr(optimizer, "_attaches_its_state", False):
        return None
    groups = optimizer.param_groups
    if not any(isinstance(p, EmbeddingWeight) for group in groups for p in group["params"]):
        return None
    return _guard_and_catch_up(optimizer, args, kwargs)


@_compat.never_traced
def _guard_and_catch_up(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    guards: list[_C.ReadGuard] = []
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_locals.get("self") is not optimizer:
        frame = frame.f_back
    guarded = GuardedArguments(kwargs, guards, frame)
    for weight, table, group in tables_in(optimizer):
        guards.append(table.core.read_guard(urgent=bool(guards)))
        table.core.fuse(None)  # a fused optimizer that has been replaced may still be alive
        table.core.settle_gradient(is_sparse=False)
        if not _compat.takes_state_dict_hooks(optimizer):  # so other tensors tell of a load
            state, attached = optimizer.state.get(weight, {}), tracked(optimizer, table).by_row
            if any(state.get(name) is not tensor for name, tensor in attached.items()):
                forget(optimizer, table)
        if not _is_of_known_class(cast(type, type(optimizer))):
            _refuse_stale_squares(optimizer, weight, table)
        attach(optimizer, weight, table, group, _C.Arrival.FIRST_ROWS)
    if isinstance(optimizer, torch.optim.LBFGS):
        closure = args[1] if len(args) > 1 else guarded["closure"]
        args, guarded["closure"] = args[:1], functools.partial(_restarting, optimizer, closure)
    return args, guarded


def _restarting(optimizer: torch.optim.LBFGS, closure: Any) -> Any:
    """Its history is of all parameters at once, so it starts afresh when the ids have changed."""
    loss = closure()
    for _, table, _ in tables_in(optimizer):
        notes, digest = tracked(optimizer, table), table.core.digest()
        if notes.digest != digest:
            notes.digest = digest
            _compat.restart_lbfgs(optimizer)
    return loss


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if isinstance(kwargs, GuardedArguments):
        _attach_and_release(optimizer, kwargs)


@_compat.never_traced
def _attach_and_release(optimizer: Optimizer, guarded: GuardedArguments) -> None:
    for weight, table, group in tables_in(optimizer):
        with table.held():  # a closure that admits ids ends the step's guard
            attach(optimizer, weight, table, group, _C.Arrival.CURRENT)
    guarded.release()


def _after_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Puts aliases in place of the optimizer's own dicts and tensors, which change shape later."""
    keys = saved_keys(optimizer, saved)
    for weight, table, group in tables_in(optimizer):
        if keys.get(weight) in saved["state"]:
            with table.held():
                by_row = attach(optimizer, weight, table, group, _C.Arrival.UNSURE)
                if tracked(optimizer, table).state.is_attached():
                    table.core.mark_checkpoint()
                aliases = {name: value.detach() for name, value in by_row.items()}
            saved["state"][keys[weight]] = saved["state"][keys[weight]] | aliases
            for name, alias in aliases.items():
                lenders[alias] = weakref.ref(optimizer), weakref.ref(weight), name


def _as_local(state: dict[Any, Any]) -> dict[Any, Any]:
    """A shard's state has ids of its own, which are in the order of its module's."""
    return {name: each for name, each in whole(state).items() if name not in KEY_FIELDS}


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys, states = saved_keys(optimizer, saved), dict(saved["state"])
    for weight, _, _ in tables_in(optimizer):
        if "key_kind" in states.get(keys.get(weight), ()) and shard_of(weight) is None:
            states[keys[weight]] = _as_local(states[keys[weight]])
    return saved | {"state": states}
