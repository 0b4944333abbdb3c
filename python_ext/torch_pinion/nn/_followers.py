"""Finds the optimizer state that has a row for each of an embedding's, and so must follow them."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers
from torch.optim.optimizer import Optimizer

from .. import _C, _compat
from . import _registry

# The option that gives a state's first value, where that is not zero.
_STARTS_AT = {"sum": "initial_accumulator_value", "step_size": "lr"}


@dataclass
class _Notes:
    """About one optimizer. A weight is named by its `id`."""

    # Its state is from a checkpoint and still unused, so the model's may be yet to come.
    loaded: bool = False
    # The state that has been seen with another length than its weight.
    fixed: set[tuple[int, str]] = field(default_factory=set)
    # The state's write counts at the model's last `state_dict()`, which a loader may fill in place.
    write_counts: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[Optimizer, _Notes] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    def note(optimizer: Optimizer) -> None:
        _known[optimizer] = _Notes(loaded=bool(vars(optimizer).get("state")))

    _compat.after_optimizer_is_made_or_loaded(note)
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)


def optimizers_of(weight: Tensor) -> list[tuple[Optimizer, _Notes]]:
    known = [optimizer for ref in _known.keyrefs() if (optimizer := ref()) is not None]
    return [(each, _known[each]) for each in known if weight in vars(each).get("state", ())]


def row_state(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    return _by_row(optimizer, _known.setdefault(optimizer, _Notes()), weight, len(weight))


def state_by_row(weight: Tensor) -> list[tuple[Tensor, float]]:
    """Each tensor, and the value of a row that starts afresh."""
    found = {}
    for optimizer, notes in optimizers_of(weight):
        notes.loaded = False
        notes.write_counts.pop(id(weight), None)
        for name, value in _by_row(optimizer, notes, weight, len(weight)).items():
            found[id(value)] = value, first_value(optimizer, weight, name)
    return list(found.values())


def note_state(weight: Tensor) -> None:
    for optimizer, notes in optimizers_of(weight):
        notes.write_counts[id(weight)] = _write_counts(optimizer, weight)


def follow_loaded_ids(weight: Tensor, old_rows: Tensor, old_count: int) -> None:
    """State stays with its id, unless it is from a checkpoint itself."""
    for optimizer, notes in optimizers_of(weight):
        state, counts = optimizer.state[weight], _write_counts(optimizer, weight)
        loaded = notes.loaded or notes.write_counts.pop(id(weight), counts) != counts
        if loaded and any(_has_rows(value, len(weight)) for value in state.values()):
            continue
        # A new dict and new tensors, as a state_dict that is about to be loaded may have the old.
        optimizer.state[weight] = state | {
            name: _C.reordered(value, old_rows, first_value(optimizer, weight, name))
            for name, value in _by_row(optimizer, notes, weight, old_count).items()
        }


def _has_rows(value: Any, rows: int) -> bool:
    return type(value) is Tensor and value.dim() > 0 and value.shape[0] == rows


def _by_row(optimizer: Optimizer, notes: _Notes, weight: Tensor, rows: int) -> dict[str, Tensor]:
    """Only shapes and names tell, as any optimizer may keep anything."""
    found = {}
    for name, value in optimizer.state[weight].items():
        if not _has_rows(value, rows):
            notes.fixed.add((id(weight), name))
            continue
        is_square = value.shape == (rows, rows) and rows not in (1, weight.shape[1])
        by_column = {"col", "column"} & set(str(name).split("_"))  # as Adafactor's col_var
        if not (is_square or by_column or (id(weight), name) in notes.fixed):
            found[name] = value
    return found


def first_value(optimizer: Optimizer, weight: Tensor, name: str) -> float:
    if name in _STARTS_AT:
        for group in optimizer.param_groups:
            if id(weight) in map(id, group["params"]):
                return float(group.get(_STARTS_AT[name], 0))
    return 0.0


def _write_counts(optimizer: Optimizer, weight: Tensor) -> list[tuple[int, int]]:
    state = optimizer.state[weight].values()
    return [(id(value), _compat.write_count(value)) for value in state if isinstance(value, Tensor)]


class _Holding(dict[str, Any]):
    """A step's keyword arguments, which release its read guards even if the step raises."""

    guards: list[_C.ReadGuard]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, _Holding] | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    modules = _registry.owners_of(p for group in optimizer.param_groups for p in group["params"])
    if not modules:
        return None
    holding = _Holding(kwargs)
    holding.guards = [module._ids.core.read_guard() for module in sorted(modules, key=id)]
    notes = _known.setdefault(optimizer, _Notes())
    notes.loaded = False
    notes.write_counts.clear()
    if _is_pytorchs(optimizer):
        for module in modules:
            _fit_loaded_state(optimizer, notes, module.weight)
    return args, holding


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if isinstance(kwargs, _Holding):
        for guard in kwargs.guards:
            guard.release()


def _is_pytorchs(optimizer: Optimizer) -> bool:
    bases = (base for base in type(optimizer).__mro__ if base is not Optimizer)
    return any(base.__module__.startswith("torch.optim.") for base in bases)


def _fit_loaded_state(optimizer: Optimizer, notes: _Notes, weight: Tensor) -> None:
    """State that was loaded after the weight had grown belongs to its first rows."""
    state = optimizer.state.get(weight, {})
    for name, value in state.items():
        is_matrix = isinstance(value, Tensor) and value.dim() == 2 and name != "col_var"
        if is_matrix and len(value) != len(weight):
            rows = torch.arange(len(weight), device="cpu")
            first = first_value(optimizer, weight, name)
            state[name] = _C.reordered(value, rows.where(rows < len(value), -1), first)
            notes.fixed.discard((id(weight), name))
