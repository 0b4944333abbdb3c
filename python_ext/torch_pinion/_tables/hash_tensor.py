"""`HashTensor`: a tensor whose rows are reached by key.

Keys have a meaning only above autograd, in the methods and `__torch_function__`. Below it, in
`__torch_dispatch__`, every index is a position, as derivative formulas assume.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.column import NUMBER, first_true, shown
from .._keys.encoding import as_keys
from .._keys.key_types import Encoded, KeyArray
from .._keys.values import read_values
from . import mappings, quantized
from .indexing import element_indices, first_dimension_error, keeps_first_dimension, split_index
from .quantized import Values, read_only_error
from .saved_format import Reduced, class_of, fields, loader, reduced, require
from .table import Table, checked_device
from .values import Number, check_positions, checked_default, get_positions
from .wrapper import Wrap, Wrapper

_ALL = slice(None)
_copy = torch.ops.pinion.hash_copy.default


class HashTensor(Wrapper):
    """A tensor whose first dimension is indexed by keys. Slices there are positions.

    Operators that take no keys see the plain values.

    Args:
        key: Distinct numbers, strings, bytes, UUIDs or timestamps, one for each row.
        value: The rows, in any container that keys come in. A tensor is not copied, and gradients
            reach it. Without values, a key's value is its position.
        dtype: The values' dtype.
        device: Where the table and the values live. By default, where the values or keys are.
        sparse_grad: Give the values sparse gradients, so that a backward pass costs only the rows
            that were looked up.
    """

    @staticmethod
    def __new__(
        cls: type[HashTensor],
        key: Any,
        value: Any = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        sparse_grad: bool = False,
        _keys_of: HashTensor | None = None,
    ) -> HashTensor:
        if _keys_of is not None:  # torch.compile can create a subclass only by its constructor
            return cast(HashTensor, Wrap.apply(value, _keys_of._table, cls, False))
        if value is not None:
            value = read_values(value, dtype, device)
            device = value.device
        elif device is None:
            device = key.device if isinstance(key, Tensor) else torch.get_default_device()
        keys, key_type = as_keys(key)
        _check_shapes(cls.__name__, keys.items, value)
        table = Table.build(keys, key_type.kind, checked_device(device))
        if value is None:
            check_positions(keys.items.size(0), dtype or torch.int64)
            return cls._of_positions(table, keys.items.size(0), dtype or torch.int64)
        return cast(HashTensor, Wrap.apply(value, table, cls, bool(sparse_grad)))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)

    # Keys

    def find(self, query: Any) -> Tensor:
        """Returns int64 positions in the query's shape, with -1 for a missing key."""
        table = self._table
        return table.find(table.query(query))

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self.find(query) >= 0

    def __contains__(self, key: Any) -> bool:
        return self._table.row_of(key) is not None

    def keys(self) -> KeyArray:
        """Returns a copy of the keys in row order: a tensor of numbers, or else a NumPy array."""
        if self._kind == NUMBER:
            return cast(Tensor, _copy(self._keys[: self.size(0)], self.device, False))
        return self._table.decoded_keys()

    def get(self, query: Any, default: Number | None = None, out: Tensor | None = None) -> Tensor:
        """Returns the rows of the queried keys, finding and copying them in one pass.

        Args:
            query: Keys in any shape.
            default: Fills the row of a missing key. Without it that row is NaN or -1, or for bool
                and unsigned values a `KeyError`.
            out: Receives the rows, and may be pinned. It has the result's shape, or is empty.
        """
        table = self._table
        return self._get(table, table.query(query), default, out)

    def _get(
        self, table: Table, query: Encoded, default: Number | None, out: Tensor | None
    ) -> Tensor:
        if default is not None:
            default = checked_default(default, self.dtype)
        if self._stored is None:
            return get_positions(table, self.size(0), query, self.dtype, default, out)
        if self._bits:
            if self.requires_grad and torch.is_grad_enabled():
                raise read_only_error("get")
            return quantized.gather(table, query, self._as_stored, default, out)
        if self._sparse_grad and self.requires_grad and torch.is_grad_enabled():
            return _gather_untraced(self, query, default, out)
        return table.gather(query, self.as_tensor(), default, out)

    @_compat.never_traced
    def quantize(self, bits: int = 8) -> HashTensor:
        """Returns a read-only table that stores 8 or 4 bits an element. Its lookups give floats.

        Each row has its own scale and offset. A row that is not finite is a `ValueError`.
        """
        table = self._table

        def key_of(row: int) -> str:
            return shown(table.key_type.decode(table.keys_at(slice(row, row + 1)))[0])

        values = self._as_stored._replace(
            stored=self._plain() if self._stored is None else self._stored
        )
        packed = Values.of(values.native.quantize(operator.index(bits), key_of))
        return self._of_quantized(table, self.size(0), packed)

    def _with_values(self, values: Tensor) -> HashTensor:
        cls = HashTensor if torch.compiler.is_dynamo_compiling() else type(self)
        return cls(None, values, _keys_of=self)

    # Private attributes of PyG's `HashTensor`, for code that reads them

    @property
    def _value(self) -> Tensor | None:
        return None if self._stored is None else self.as_tensor()

    @property
    def _min_key(self) -> Any:
        return _extreme(self.keys(), largest=False)

    @property
    def _max_key(self) -> Any:
        return _extreme(self.keys(), largest=True)

    # Indexing

    def __getitem__(self, index: Any) -> Tensor:
        if type(index) in (Tensor, list, int, str):
            return self.get(index)
        first, rest = split_index(index, self.dim())
        if not isinstance(first, slice):
            rows = self.get(first)
            return rows[(_ALL,) * (rows.dim() - self.dim() + 1) + rest] if rest else rows
        sliced = self._slice(first)
        if all(isinstance(entry, slice) and entry == _ALL for entry in rest) and (
            len(rest) < self.dim()
        ):
            return sliced
        values = sliced.as_tensor()[(_ALL, *rest)]
        return sliced._with_values(values) if keeps_first_dimension(rest) else values

    @_compat.never_traced
    def _slice_quantized(self, positions: slice) -> HashTensor:
        stored = cast(Tensor, self._stored)[positions].contiguous()
        table = self._table
        if len(stored) < self.size(0):
            table = Table.build(table.keys_at(positions), self._kind, self.device)
        return self._of_quantized(table, len(stored), self._as_stored._replace(stored=stored))

    def _slice(self, positions: slice) -> HashTensor:
        if self._bits:
            return self._slice_quantized(positions)
        values = self.as_tensor()[positions]
        if values.size(0) == self.size(0):
            return (
                cast(HashTensor, self.detach())
                if self._stored is None
                else self._with_values(values)
            )
        if self._kind == NUMBER:
            cls = HashTensor if torch.compiler.is_dynamo_compiling() else type(self)
            return cls(self._keys[: self.size(0)][positions], values)
        table = Table.build(self._table.keys_at(positions), self._kind, self.device)
        return cast(HashTensor, Wrap.apply(values, table, type(self), False))

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._bits:
            raise read_only_error("assignment")
        first, rest = split_index(index, self.dim())
        if isinstance(first, slice):
            rows = torch.arange(self.size(0), device=self.device)[first]
        else:
            table = self._table
            rows = table.find(table.query(first), "only a key's row can be assigned to")
        value = read_values(value, self.dtype, self.device)
        picks = element_indices(rows, self.shape[1:], rest) if rest else [rows]
        if rest:
            spread = value.new_empty(picks[0].shape)
            spread[...] = value
            value = spread
        elif self._stored is not None and _compat.may_overlap(value, self._stored):
            value = value.clone()
        # An index of no dimensions would be read back to the host.
        self.index_put_(tuple(each.unsqueeze(0) for each in picks), value)

    def _is_first(self, dim: int) -> bool:
        return dim in (0, -self.dim())

    def index_select(self, dim: int, index: Any, *, out: Tensor | None = None) -> Tensor:
        """In the first dimension, `index` holds keys."""
        if not self._is_first(dim):
            values = torch.index_select(self.as_tensor(), dim, index, out=out)
            return values if out is not None else self._with_values(values)
        table = self._table
        items, text, valid = table.query(index)
        if items.dim() > 1:
            raise IndexError(f"index_select: expected a vector, not {items.dim()} dimensions")
        if items.dim() == 0:
            items, valid = items.view(1), None if valid is None else valid.view(1)
        return self._get(table, Encoded(items, text, valid), None, out)

    def select(self, dim: int, index: Any) -> Tensor:
        """In the first dimension, `index` is a key."""
        if self._is_first(dim):
            return self.get(index)
        return self._with_values(self.as_tensor().select(dim, index))

    def narrow(self, dim: int, start: Any, length: Any) -> HashTensor:
        """In the first dimension too, `start` is a position."""
        if not self._is_first(dim):
            return self._with_values(self.as_tensor().narrow(dim, start, length))
        self._keys[: self.size(0)].narrow(0, start, length)  # checks the range
        begin = int(start) + (self.size(0) if start < 0 else 0)
        return self._slice(slice(begin, begin + length))

    def squeeze(self, dim: int | Sequence[int] | None = None, *more: int) -> HashTensor:
        """Never removes the first dimension."""
        every = range(self.dim()) if dim is None else [dim, *more] if isinstance(dim, int) else dim
        if self._stored is None and all(self._is_first(each) for each in every):
            return cast(HashTensor, self.detach())
        dims = [each for each in every if not self._is_first(each)]
        return self._with_values(self.as_tensor().squeeze(dims))

    def unsqueeze(self, dim: int) -> HashTensor:
        """Inserting a new first dimension is an `IndexError`."""
        if dim in (0, -self.dim() - 1):
            raise first_dimension_error()
        return self._with_values(self.as_tensor().unsqueeze(dim))

    def _copy_by_key(self, other: Any, non_blocking: bool = False) -> HashTensor:
        """`copy_`, and so `load_state_dict`. Between two tables, it goes by key."""
        if isinstance(other, HashTensor):
            if self._stored is None and other._stored is None and self.shape == other.shape:
                self._set_fields(other._table.copy_to(self.device), None)
                return self
            if self._bits and (self._bits, self.shape) == (other._bits, other.shape):
                moved = cast(HashTensor, other.to(self.device, copy=True))
                self._set_fields(moved._table, moved._stored)
                return self
            other = other._in_order_of(self)
        with _compat.without_torch_function():
            return cast(HashTensor, Tensor.copy_(self, other, non_blocking))

    @_compat.never_traced
    def _in_order_of(self, other: HashTensor) -> Tensor:
        """This tensor's values, in the order of `other`'s keys. Both must have the same keys."""
        if self._lines is other._lines or other.is_meta:
            return self.as_tensor()
        own, table = self._table, other._table
        keys = table.keys_at()
        column = table.key_type.column(keys._replace(items=keys.items.cpu()))
        rows = own.find(own.encode(column))
        if len(self) != len(other) or first_true(rows < 0) is not None:
            raise ValueError(
                "copy_: the two HashTensors have different keys. Assign by key with "
                "`target[source.keys()] = source`, or use `load_state_dict(..., assign=True)`"
            )
        return self.as_tensor()[rows]

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        _C.check_mapped(self._parts())
        state: dict[str, Any] = {
            "table": self._table,
            "values": self._stored,
            "size": len(self),
            "dtype": self.dtype,
            "requires_grad": self.requires_grad,
            "attributes": self._attributes(),
        } | ({"sparse_grad": True} if self._sparse_grad else {})
        if self._bits:
            state |= {"bits": self._bits, "row_shape": self._row_shape}
        return reduced(load_tensor, state, self, HashTensor)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (override := _OVERRIDES.get(func)) is not None:
            rest = dict(kwargs)
            source, *others = args or (rest.pop("input"),)
            if isinstance(source, HashTensor):
                return override(source, *others, **rest)
        with _compat.without_torch_function():
            return func(*args, **kwargs)


_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    _compat.SET_DATA: HashTensor._set_data,
    Tensor.copy_: HashTensor._copy_by_key,
    **{
        function: getattr(HashTensor, name)
        for name in ("index_select", "select", "narrow", "squeeze", "unsqueeze")
        for function in _compat.functions_named(name)
    },
}


@_compat.never_traced
def _gather_untraced(
    tensor: HashTensor, query: Encoded, default: Any, out: Tensor | None
) -> Tensor:
    """A compiled graph cannot give a sparse gradient."""
    return tensor._table.gather(query, tensor.as_tensor(), default, out, sparse=True)


def _send(tensor: HashTensor) -> Reduced:
    """Pickles for another process. PyTorch would move the memory without waiting for lookups."""
    file = mappings.file_of(tensor._parts())
    if file is not None and not tensor.requires_grad and not tensor._attributes():
        return _receive_file, (type(tensor), file)
    return tensor.share_memory_().__reduce_ex__(None)


def _receive_file(cls: type[HashTensor], file: Any) -> HashTensor:
    return of_file(cls, mappings.receive(file))


def of_file(cls: type[HashTensor], contents: _C.TableFile) -> HashTensor:
    table, values = Table.of(contents.table), Values.of(cast(_C.Values, contents.values))
    size = contents.table.size()
    if values.stored is None:
        return cls._of_positions(table, size, values.dtype)
    if values.bits:
        return cls._of_quantized(table, size, values)
    return cls._make(table, values.stored, False)


ForkingPickler.register(HashTensor, _send)


@loader
def load_tensor(version: int, state: dict[str, Any]) -> HashTensor:
    types = {"table": Table, "values": Tensor | None, "size": int, "dtype": torch.dtype}
    table, values, size, dtype, requires_grad, attributes = fields(
        version, state, **types, requires_grad=bool, attributes=dict
    )
    require(
        table.device.type == "meta" or table.native.size() == table.native.rows() == size,
        "its keys and rows differ in number",
    )
    packed = None
    if "bits" in state:
        packed = Values(values, dtype, *fields(version, state, bits=int, row_shape=tuple))
        try:
            packed.native.check_quantized()
        except (TypeError, ValueError, RuntimeError):
            require(False, "its quantised rows do not fit their shape")
    stored_dtype = dtype if packed is None else torch.uint8
    require(
        values is None
        or (
            type(values) is Tensor
            and (values.layout, values.device, values.dtype)
            == (torch.strided, table.device, stored_dtype)
            and values.shape[:1] == (size,)
        ),
        "its values do not fit its keys",
    )
    require(not requires_grad or dtype.is_floating_point or dtype.is_complex, "it has no gradient")
    cls: type[HashTensor] = class_of(state, HashTensor)
    if values is None:
        tensor = cls._of_positions(table, size, dtype)
    elif packed is not None:
        tensor = cls._of_quantized(table, size, packed)
    else:
        tensor = cls._make(table, values.detach(), state.get("sparse_grad") is True)
    for name, attribute in attributes.items():
        require(isinstance(name, str) and not hasattr(tensor, name), f"it sets {name!r}")
        setattr(tensor, name, attribute)
    return cast(HashTensor, tensor.requires_grad_(requires_grad))


def _check_shapes(name: str, keys: Tensor, values: Tensor | None) -> None:
    if keys.dim() != 1:
        raise ValueError(
            f"'key' data in '{name}' needs to be one-dimensional (got {keys.dim()} dimensions)"
        )
    if values is None:
        return
    if values.layout != torch.strided or values.is_quantized or values.is_nested:
        raise ValueError(f"'value' data in '{name}' needs to be a dense tensor")
    if values.dim() == 0 or values.size(0) != keys.size(0):
        raise ValueError(
            f"'key' and 'value' data in '{name}' are expected to have the same size in the first "
            f"dimension: {keys.size(0)} keys need as many rows, not the shape {tuple(values.shape)}"
        )


def _extreme(keys: KeyArray, largest: bool) -> Any:
    if len(keys) == 0:
        return keys.new_zeros(()) if isinstance(keys, Tensor) else None
    array = keys
    if isinstance(keys, Tensor):  # PyTorch cannot order every dtype
        array = (keys.double() if keys.is_floating_point() else keys).numpy(force=True)
    return keys[int(array.argmax() if largest else array.argmin())]
