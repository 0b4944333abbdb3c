"""A PyG feature store whose indices are raw ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import FeatureStore, TensorAttr
from torch_geometric.loader.utils import index_select

from .._tables.hash_map import HashMap
from .._tables.hash_tensor import HashTensor

_UNSET = TensorAttr().index


@dataclass
class _Attr(TensorAttr):  # type: ignore[misc]
    group_name: Any = None  # a graph without types has no groups

    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _UNSET  # PyG's `!=` fails on arrays


class HashFeatureStore(FeatureStore):  # type: ignore[misc]
    """Holds a `HashTensor` for each group and attribute. `index` is keys, of any kind.

    `put_tensor` replaces the rows of known keys and adds the others. With `index=None` it replaces
    the attribute, by a `HashTensor` or by rows whose keys are their positions.
    """

    def __init__(self) -> None:
        super().__init__(tensor_attr_cls=_Attr)
        self._tables: dict[tuple[Any, str], HashTensor] = {}

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        name = attr.group_name, attr.attr_name
        if attr.index is None:
            whole = isinstance(tensor, HashTensor)
            table = tensor if whole else HashTensor(torch.arange(len(tensor)), tensor)
        else:
            table = HashTensor(attr.index, tensor)
            if name in self._tables:
                table = _merged(self._tables[name], table)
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
            return table
        if isinstance(keys, Tensor) and keys.dtype == torch.int64 and keys.dim() == 1:
            return index_select(table, keys)  # in a worker, straight into shared memory
        return table[keys]

    def _remove_tensor(self, attr: Any) -> bool:
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        if (attr.group_name, attr.attr_name) not in self._tables:
            return None
        return tuple(self._get_tensor(attr).shape)

    def get_all_tensor_attrs(self) -> list[Any]:
        return [_Attr(*name) for name in self._tables]


def _merged(old: HashTensor, new: HashTensor) -> HashTensor:
    """A new table, as `old` may share its values with the caller."""
    if (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype):
        raise ValueError(
            f"put_tensor: the attribute has {old.dtype} rows of shape {tuple(old.shape[1:])}, "
            f"but these are {new.dtype} of shape {tuple(new.shape[1:])}"
        )
    keys = HashMap(old.keys(), device=old.device)
    rows = keys.insert(new.keys())
    values = torch.cat([old.as_tensor(), old.new_empty(len(keys) - len(old), *old.shape[1:])])
    return HashTensor(keys.keys(), values.index_put_((rows,), new.as_tensor().to(old.device)))
