"""The saved format: what pickle and `torch.save` write for a table, and what reads it back.

Files name this module and its three `load_` functions, so those names are part of the format. Each
takes the format's version and a dict, and trusts neither. ops/hash/saved.cpp reads and writes the
same files for C++.
"""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from . import _C
from ._keys.column import NUMBER
from ._keys.key_types import BITS, KINDS, KeyType
from ._tables.hash_map import HashMap
from ._tables.hash_tensor import HashTensor
from ._tables.table import Table

VERSION = _C.FORMAT_VERSION

_Reduced = tuple[Any, tuple[int, dict[str, Any]]]


def reduce_table(table: Table) -> _Reduced:
    lines, keys, *text = (part.detach() for part in table.parts)
    parts = [lines, keys.view(BITS[keys.itemsize]), *text]  # pickle cannot load every dtype
    state = {"parts": parts, "kind": table.kind, "dtype": keys.dtype, "fixed": table.fixed}
    return load_table, (VERSION, state)


def reduce_map(table: HashMap) -> _Reduced:
    state = {"table": table._table, "reserved": table._reserved}
    return load_map, (VERSION, state | _subclass(table, HashMap))


def reduce_tensor(tensor: HashTensor) -> _Reduced:
    state = {
        "table": tensor._table,
        "values": tensor._stored,
        "size": len(tensor),
        "dtype": tensor.dtype,
        "requires_grad": tensor.requires_grad,
        "attributes": tensor._attributes(),
    }
    return load_tensor, (VERSION, state | _subclass(tensor, HashTensor))


def _subclass(instance: Any, base: type) -> dict[str, Any]:
    return {} if type(instance) is base else {"class": type(instance)}


def load_table(version: int, state: dict[str, Any]) -> Table:
    parts, kind, dtype, fixed = _fields(
        version, state, parts=list, kind=str, dtype=torch.dtype, fixed=bool
    )
    _require(kind in KINDS, f"its keys are of the unknown kind {kind!r}")
    _require(
        len(parts) == (3 if KeyType(kind).has_text else 2)
        and all(type(part) is Tensor and not part.requires_grad for part in parts)
        and parts[1].dtype == BITS[dtype.itemsize]
        and (kind == NUMBER or dtype == torch.int64),
        "its tensors are not those of its kind of key",
    )
    parts = [parts[0], parts[1].view(dtype), *parts[2:]]
    table = Table(parts, kind, fixed)
    if not all(part.is_meta for part in parts):
        try:
            _C.validate(parts, kind)
        except (TypeError, ValueError) as error:
            _require(False, str(error))
    return table


def load_map(version: int, state: dict[str, Any]) -> HashMap:
    table, reserved = _fields(version, state, table=Table, reserved=int)
    _require(0 <= reserved <= len(table.parts[1]), "it reserves more than it has room for")
    return _class_of(state, HashMap)._of(table, reserved)  # type: ignore[no-any-return]


def load_tensor(version: int, state: dict[str, Any]) -> HashTensor:
    table, values, size, dtype, requires_grad, attributes = _fields(
        version,
        state,
        table=Table,
        values=Tensor | None,
        size=int,
        dtype=torch.dtype,
        requires_grad=bool,
        attributes=dict,
    )
    _require(
        table.device.type == "meta" or _C.counts(table.parts) == (size, size),
        "its keys and rows differ in number",
    )
    _require(
        values is None
        or (
            type(values) is Tensor
            and (values.layout, values.device, values.dtype) == (torch.strided, table.device, dtype)
            and values.shape[:1] == (size,)
        ),
        "its values do not fit its keys",
    )
    _require(not requires_grad or dtype.is_floating_point or dtype.is_complex, "it has no gradient")
    cls = _class_of(state, HashTensor)
    if values is None:
        tensor = cls._of_positions(table, size, dtype)
    else:
        tensor = cls._make(table, values.detach(), values)
    for name, attribute in attributes.items():
        _require(isinstance(name, str) and not hasattr(tensor, name), f"it sets {name!r}")
        setattr(tensor, name, attribute)
    return tensor.requires_grad_(requires_grad)  # type: ignore[no-any-return]


def _fields(version: int, state: dict[str, Any], **types: Any) -> list[Any]:
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"this table was saved in format version {version!r}, and this Pinion reads version "
            f"{VERSION}; upgrade torch-pinion"
        )
    for name, kind in types.items():
        present = isinstance(state, dict) and name in state and isinstance(state[name], kind)
        _require(present, f"its field {name!r} is missing or of the wrong type")
    return [state[name] for name in types]


def _class_of(state: dict[str, Any], base: type) -> Any:
    cls = state.get("class", base)
    _require(isinstance(cls, type) and issubclass(cls, base), f"it is not a {base.__name__}")
    return cls


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"this saved table is damaged: {fault}") from None


torch.serialization.add_safe_globals([load_table, load_map, load_tensor])

# A worker gets the very memory that its parent has. Checking it would read all of it in every
# worker, and could meet an insert half way.
ForkingPickler.register(Table, lambda table: (Table, tuple(table.transform(Tensor.detach))))
