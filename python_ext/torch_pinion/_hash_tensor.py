"""`HashTensor`: a tensor whose rows are reached by key.

The tensor is a wrapper without memory of its own, and it is the wrapper that autograd follows.
Keys have a meaning only above autograd, in the methods and `__torch_function__`. Below it, in
`__torch_dispatch__`, every index is a position, as derivative formulas assume.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from . import _compat
from ._hash_dispatch import dispatch
from ._hash_map import HashMap
from ._keys import as_query, integer_range

_Number = bool | int | float | complex


class HashTensor(Tensor):
    """A tensor whose first dimension is indexed by integer keys.

    Operators that take no keys see the plain values.

    Args:
        key: Distinct integers, one for each row.
        value: The rows. They are not copied, and gradients reach them. Without values, a key's
            value is its position.
        dtype: The values' dtype.
        device: Where the table and the values live. By default, where the values or keys are.
    """

    _map: HashMap
    _value: Tensor | None

    @staticmethod
    def __new__(
        cls: type[HashTensor],
        key: Any,
        value: Any = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> HashTensor:
        if value is None:
            return cls._make(HashMap(key, device=device), None, dtype or torch.int64)
        if isinstance(value, HashTensor):
            value = value.as_tensor()
        value = torch.as_tensor(value, dtype=dtype, device=device)
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise ValueError("HashTensor: the values must be a dense tensor")
        table = HashMap(key, device=value.device)
        if value.dim() == 0 or value.size(0) != len(table):
            raise ValueError(
                f"HashTensor: {len(table)} keys need as many rows of values, "
                f"not the shape {tuple(value.shape)}"
            )
        return cast(HashTensor, _Wrap.apply(value, table, cls))

    @classmethod
    def _make(cls, table: HashMap, value: Tensor | None, dtype: torch.dtype) -> HashTensor:
        like = torch.empty(len(table), dtype=dtype, device="meta") if value is None else value
        wrapper = _compat.make_wrapper(cls, like, table.device)
        wrapper._map = table
        wrapper._value = value
        return wrapper

    # Keys

    def find(self, query: Any) -> Tensor:
        """Returns int64 positions in the query's shape, with -1 for a missing key."""
        return self._map.find(query)

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self._map.contains(query)

    def keys(self) -> Tensor:
        """Returns a copy of the keys, in row order."""
        return self._map.keys()

    def get(self, query: Any, default: _Number | None = None, out: Tensor | None = None) -> Tensor:
        """Returns the rows of the queried keys, finding and copying them in one pass.

        Args:
            query: Keys in any shape.
            default: Fills the row of a missing key. Without it that row is NaN or -1, or for bool
                and unsigned values a `KeyError`.
            out: Receives the rows, and may be pinned. It has the result's shape, or is empty.
        """
        if default is not None:
            default = _checked_default(default, self.dtype)
        if self._value is not None:
            return self._map._gather(self.as_tensor(), query, default, out)
        rows = self._map.find(query)
        if self.dtype == torch.int64 and default is None and out is None:
            return rows
        return _positions_as(self.dtype, rows, default, out)

    def as_tensor(self) -> Tensor:
        """Returns the plain values, without copying."""
        with _compat.without_torch_function():
            if self.requires_grad and torch.is_grad_enabled():
                return cast(Tensor, _Unwrap.apply(self))
        return self._plain()

    def _plain(self) -> Tensor:
        if self._value is not None:
            return self._value
        return torch.arange(len(self._map), device=self.device).to(self.dtype)

    def __getitem__(self, query: Any) -> Tensor:
        return self.get(_only_keys(query))

    def __setitem__(self, query: Any, value: Any) -> None:
        rows = self.find(_only_keys(query))
        _require_found(rows, "only a key's row can be assigned to")
        value = torch.as_tensor(value, dtype=self.dtype, device=self.device)
        self.index_put_((rows.unsqueeze(0),), value)

    def __contains__(self, key: Any) -> bool:
        return key in self._map

    def index_select(self, dim: int, index: Any, *, out: Tensor | None = None) -> Tensor:
        """In the first dimension, `index` holds keys."""
        if dim in (0, -self.dim()):
            query, _ = as_query(index, self._map.dtype)
            if query.dim() > 1:
                raise IndexError(f"index_select: expected a vector, not {query.dim()} dimensions")
            if query.dim() == 0:
                index = index.view(1) if isinstance(index, Tensor) else [index]
            return self.get(index, out=out)
        value = torch.index_select(self.as_tensor(), dim, index, out=out)
        return value if out is not None else self._with_values(value)

    def select(self, dim: int, index: Any) -> Tensor:
        """In the first dimension, `index` is a key."""
        if dim in (0, -self.dim()):
            return self.get(index)
        return self._with_values(self.as_tensor().select(dim, index))

    def _with_values(self, value: Tensor) -> HashTensor:
        return cast(HashTensor, _Wrap.apply(value, self._map, type(self)))

    # Methods that need real memory

    def _parts(self) -> list[Tensor]:
        return self._map._parts() + ([] if self._value is None else [self._value])

    def share_memory_(self) -> HashTensor:
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def _set_data(self, other: Tensor) -> None:
        """`self.data = other`, which is how `nn.Module` converts its parameters."""
        if not isinstance(other, HashTensor):
            raise TypeError("the data of a HashTensor must be a HashTensor; use copy_() for values")
        with _compat.without_torch_function():
            self.data = other
        self._map, self._value = other._map, other._value

    def tolist(self) -> list[Any]:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.as_tensor().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return _compat.format_wrapper(self, self._plain())

    # Operators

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

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return dispatch(cls, func, args, kwargs or {})


_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    function: override
    for functions, override in (
        ([_compat.SET_DATA], HashTensor._set_data),
        (_compat.functions_named("index_select"), HashTensor.index_select),
        (_compat.functions_named("select"), HashTensor.select),
    )
    for function in functions
}


class _Wrap(torch.autograd.Function):
    """Values to a `HashTensor`, through which gradients pass unchanged."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, table: HashMap, cls: type[HashTensor]) -> HashTensor:
        return cls._make(table, value.detach(), value.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None


class _Unwrap(torch.autograd.Function):
    """The reverse of `_Wrap`."""

    @staticmethod
    def forward(ctx: Any, wrapper: HashTensor) -> Tensor:
        return wrapper._plain().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _only_keys(index: Any) -> Any:
    if index is None or index is ... or isinstance(index, slice | tuple):
        raise TypeError(
            f"a HashTensor is indexed with keys alone, not with {index!r}; "
            "index the result further, or use as_tensor() for positions"
        )
    return index


def _checked_default(default: Any, dtype: torch.dtype) -> _Number:
    number = default.item() if isinstance(default, np.generic) else default
    if not isinstance(number, _Number):
        raise TypeError(f"get: default must be a number, not {type(default).__name__}")
    if not (dtype.is_floating_point or dtype.is_complex):
        whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
        if not (whole and int(number.real) in integer_range(dtype)):
            raise ValueError(f"get: the default {default} does not fit {dtype}")
        return int(number.real)
    return number


def _require_found(rows: Tensor, advice: str) -> None:
    missing = (rows < 0).flatten().nonzero()
    if missing.numel() > 0:
        raise KeyError(f"the key at position {int(missing[0])} of the query is missing; {advice}")


def _positions_as(
    dtype: torch.dtype, rows: Tensor, default: _Number | None, out: Tensor | None
) -> Tensor:
    """The result of `get` for a table without values."""
    if default is None:
        if not dtype.is_signed:
            _require_found(rows, f"{dtype} has no marker for that, so give a default")
        result = rows.to(dtype)
    elif dtype.is_signed:
        result = rows.to(dtype).masked_fill(rows < 0, default)
    else:  # PyTorch has few kernels for unsigned dtypes, so the default goes in as int64 bits
        result = rows.masked_fill(rows < 0, (int(default.real) + 2**63) % 2**64 - 2**63).to(dtype)
    if out is None:
        return result
    if (out.dtype, out.device) != (dtype, rows.device) or (out.numel() and out.shape != rows.shape):
        raise ValueError(
            f"get: `out` must be a {dtype} tensor on {rows.device}, "
            f"empty or of shape {tuple(rows.shape)}"
        )
    return out.resize_(rows.shape).copy_(result)
