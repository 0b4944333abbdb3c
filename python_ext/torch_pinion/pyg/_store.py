"""A PyG feature store whose indices are raw ids."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch_geometric.data import FeatureStore, TensorAttr

from .._tables.hash_map import HashMap
from .._tables.hash_tensor import HashTensor
from .._tables.wrapper import Wrap
from ._nodes import Keyed, rows_by_key

_UNSET = TensorAttr().index


@dataclass
class _Attr(TensorAttr):  # type: ignore[misc]
    group_name: Any = None  # a graph without types has no groups

    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _UNSET  # PyG's `!=` fails on arrays


class HashFeatureStore(FeatureStore):  # type: ignore[misc]
    """Holds a `HashTensor` for each group and attribute. `index` is keys, of any kind.

    `put_tensor` replaces the rows of known keys and adds the others, at the cost of those rows.
    With `index=None` it replaces the attribute, by a `HashTensor`, a `CachedHashTensor`, or rows
    whose keys are their positions.
    """

    def __init__(self) -> None:
        super().__init__(tensor_attr_cls=_Attr)
        self._tables: dict[tuple[Any, str], Keyed] = {}
        # Growth buffers, only for tables that no caller references, as they change in place.
        self._growing: dict[tuple[Any, str], _Growing] = {}

    def __getstate__(self) -> dict[str, Any]:
        self._growing.clear()
        return vars(self) | {"_tables": dict(self._tables), "_growing": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_growing": {}}

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        name = attr.group_name, attr.attr_name
        if attr.index is None:
            self._growing.pop(name, None)
            whole = isinstance(tensor, Keyed)
            table = tensor if whole else HashTensor(torch.arange(len(tensor)), tensor)
        else:
            table = HashTensor(attr.index, tensor)
            if (old := self._tables.get(name)) is not None:
                _check_fit(old, table)
                growing = self._growing.get(name) or _Growing(old)
                table = growing.put(table)
                self._growing[name] = growing
            else:  # the caller may reuse its buffer
                table = cast(HashTensor, table.clone())
        self._tables[name] = table
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`. PyG's would drop the rows that are not given."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: Any) -> Any:
        table, keys = self._tables.get((attr.group_name, attr.attr_name)), attr.index
        if table is None:
            raise KeyError(f"there is no attribute {attr.attr_name!r} in group {attr.group_name!r}")
        if keys is None:
            self._growing.pop((attr.group_name, attr.attr_name), None)
            return table
        return rows_by_key(table, keys)

    def _remove_tensor(self, attr: Any) -> bool:
        self._growing.pop((attr.group_name, attr.attr_name), None)
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        if (table := self._tables.get((attr.group_name, attr.attr_name))) is None:
            return None
        return tuple((table if attr.index is None else self._get_tensor(attr)).shape)

    def get_all_tensor_attrs(self) -> list[Any]:
        return [_Attr(*name) for name in self._tables]


def _check_fit(old: Keyed, new: HashTensor) -> None:
    if not isinstance(old, HashTensor):
        raise TypeError("put_tensor: the attribute is a CachedHashTensor; assign to that instead")
    if (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype):
        raise ValueError(
            f"put_tensor: the attribute has {old.dtype} rows of shape {tuple(old.shape[1:])}, "
            f"but these are {new.dtype} of shape {tuple(new.shape[1:])}"
        )


class _Growing:
    """A copy of a table, with spare capacity for more rows."""

    def __init__(self, table: Any) -> None:
        self._keys = HashMap(table.keys(), device=table.device)
        self._values: Tensor = table.as_tensor()
        self._is_own = False

    def put(self, new: HashTensor) -> HashTensor:
        count, values = len(self._keys), self._values
        tracked = torch.is_grad_enabled() and (values.requires_grad or new.requires_grad)
        if count + len(new) > len(values) or tracked or not self._is_own:
            capacity = count + max(len(new), 0 if tracked else count // 2)
            with torch.inference_mode(False):  # or a later call could not write to it
                values = values.new_zeros(capacity, *values.shape[1:])
            values[:count] = self._values[:count]
        added = new.as_tensor().to(values.device)
        values.index_put_((self._keys.insert(new.keys()),), added)
        self._values, self._is_own = values, not tracked
        return cast(
            HashTensor, Wrap.apply(values[: len(self._keys)], self._keys._table, HashTensor, False)
        )
