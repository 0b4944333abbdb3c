"""Loads a table from a `state_dict`, in which several modules may each have a part of it."""

import functools
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, _compat, _migrations
from ._parts import whole
from ._table import Entries, Table
from ._weight import load_weight, table_of

ID_ENTRIES = ("ids", "ids_checksum")
# The ids in separate entries, as shards save them and as format 1 has them. The empty ones may have
# been dropped, and the last eight come with `seed`.
KEY_FIELDS = ("keys", "key_text", "key_kind")
FIELDS = (
    *KEY_FIELDS,
    "seed",
    "ages",
    "waiting_keys",
    "waiting_text",
    "waiting_counts",
    "initializer",
    "clock",
    "carries",
)
ALL_ENTRIES = ("weight", *ID_ENTRIES, *FIELDS)

# Tells the LoadPlanner, by a tensor in a state_dict, which module or optimizer that is from.
lenders = WeakIdKeyDictionary()


def is_embedding(module: nn.Module) -> bool:
    """For the files that `EmbeddingModule` imports, which cannot name that class."""
    return hasattr(type(module), "ids_checksum")


def split(state_dict: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """An embedding's own entries, without their prefix, and all the others."""
    own = {prefix + name: name for name in ALL_ENTRIES}
    rest = {key: entry for key, entry in state_dict.items() if key not in own}
    return {own[key]: entry for key, entry in state_dict.items() if key in own}, rest


def complete(entries: dict[str, Any], width: int) -> tuple[Entries, list[str]]:
    """Adds an empty weight if a tool has dropped it. Also returns the names that are missing."""
    if others := [name for name, entry in entries.items() if not isinstance(entry, Tensor)]:
        raise TypeError(f"{others[0]!r} is not a tensor")
    needed: tuple[str, ...] = ID_ENTRIES
    if entries.keys().isdisjoint(ID_ENTRIES) and not entries.keys().isdisjoint(FIELDS):
        needed = ("keys", "key_kind", "seed")[: 2 + any(name in entries for name in FIELDS[3:])]
    if missing := [name for name in needed if name not in entries]:
        return entries, ["weight"] * ("weight" not in entries) + missing
    if "weight" in entries:
        return entries, []
    if len((_C.unpacked(entries["ids"]) if "ids" in entries else entries)["keys"]) > 0:
        return entries, ["weight"]
    return entries | {"weight": torch.empty(0, width, device="cpu")}, []


@dataclass
class _Load:
    """One call of `load_state_dict`, which is known by its list of errors."""

    errors: list[str]
    was_empty: bool
    entries: Entries = field(default_factory=dict)
    error: str | None = None  # stands in `errors` until the missing entries arrive
    is_done: bool = False
    absent: list[str] = field(default_factory=list)  # names of the weight that are reported missing


def _load_of(table: Table, errors: list[str]) -> _Load:
    if table.load_in_progress is None or table.load_in_progress.errors is not errors:
        table.load_in_progress = _Load(errors, was_empty=len(cast(Tensor, table.weight())) == 0)
    return cast(_Load, table.load_in_progress)


def _receive(
    table: Table, entries: Entries, name: str, missing_keys: list[str], errors: list[str]
) -> None:
    """Loads the table once it has been given both its rows and its ids."""
    load = _load_of(table, errors)
    if load.error is not None:
        errors.remove(load.error)
        load.error = None
    try:
        given, missing = complete(load.entries | entries, table.settings.width)
        load.entries = given if missing and not load.is_done else {}
        if not missing:
            load.is_done = True
            table.load(given)
            if load.was_empty:
                missing_keys[:] = [key for key in missing_keys if key not in load.absent]
        elif not load.is_done:
            load.error = (
                f"cannot load {name!r}: the checkpoint lacks the embedding's {missing}. Its rows "
                "and its ids can only be loaded together"
            )
            errors.append(load.error)
    except (TypeError, ValueError) as error:
        errors.append(f"cannot load {name!r}: {error}")


def _report_absent_weight(
    table: Table, name: str, missing_keys: list[str], errors: list[str]
) -> None:
    """safetensors saves a tied weight once, and excuses its other names unless it is empty now."""
    load = _load_of(table, errors)
    if not (load.was_empty and load.is_done):
        load.absent.append(name)
        missing_keys.append(name)


def load_module(
    module: Any,
    entries: Entries,
    prefix: str,
    metadata: dict[str, Any],
    missing_keys: list[str],
    errors: list[str],
) -> None:
    """Takes an embedding's own entries, and adds to the lists of `load_state_dict`."""
    table, weight, key = module._table, module._parameters.get("weight"), prefix + "weight"
    missing = ["weight", *ID_ENTRIES]
    try:
        if entries:
            entries = whole(entries)
            entries |= _migrations.embedding_seed(entries, metadata, table.settings.seed)
            entries, missing = complete(entries, module.embedding_dim)
            if metadata.get("assign_to_params_buffers") and not missing:
                _assign(module, entries)
            elif weight is None or table_of(weight) is table or missing:
                _receive(table, entries, key, missing_keys, errors)
            else:
                _load_stand_in(module, entries)
    except (TypeError, ValueError) as error:
        errors.append(f"cannot load {key!r}: {error}")
        return
    if "weight" in missing and weight is not None:
        _report_absent_weight(table, key, missing_keys, errors)
    missing_keys += [prefix + name for name in missing if name != "weight"]


def _assign(module: Any, entries: Entries) -> None:
    if "ids" not in entries:  # what format 1 may lack stays as it is
        fields = module._table.core.fields()
        entries = {name: fields[name] for name in ("seed", "initializer")} | entries
    if _compat.has_own_memory(entries["weight"]):
        module.weight = load_weight(module._table.settings, entries, module.weight.requires_grad)
    else:
        module.weight = nn.Parameter(entries["weight"], module.weight.requires_grad)
        module._table.load(_without_rows(entries))


def _load_stand_in(module: Any, entries: Entries) -> None:
    weight, rows = module.weight, entries["weight"].detach()
    if rows.shape != weight.shape:
        raise ValueError(f"a stand-in for the weight cannot take rows of shape {tuple(rows.shape)}")
    module.weight = weight  # in case it was put there directly
    module._table.load(_without_rows(entries))
    with torch.no_grad():
        weight.copy_(rows)


def _without_rows(entries: Entries) -> Entries:
    return entries | {"weight": torch.empty(entries["weight"].shape, device="meta")}


@functools.cache
def watch_tied_weights() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, parameter: Any) -> None:
    if table_of(parameter) is not None and not (name == "weight" and is_embedding(module)):
        module.register_load_state_dict_pre_hook(functools.partial(_load_tied_weight, name))


def _load_tied_weight(
    name: str, module: nn.Module, state_dict: Entries, prefix: str, metadata: Any, *lists: Any
) -> None:
    """Another layer must not copy rows in without their ids. Pickles name this function."""
    weight: Any = getattr(module, name, None)
    key = prefix + name
    if (table := table_of(weight)) is None or state_dict.get(key) is weight:
        return
    _, missing_keys, _, errors = lists
    if key not in state_dict:
        _report_absent_weight(table, key, missing_keys, errors)
    elif metadata.get("assign_to_params_buffers"):  # which unties it, and needs the shape to match
        setattr(module, name, nn.Parameter(state_dict[key].detach(), weight.requires_grad))
        return
    else:
        _receive(table, {"weight": state_dict[key]}, key, missing_keys, errors)
    state_dict[key] = weight
