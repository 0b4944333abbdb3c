"""The tensor subclass under `HashTensor`: a table and its values behind one tensor.

It has no memory of its own. Autograd tracks it, not the inner values. Nothing here takes a key.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._device.storages import share
from .dispatch import dispatch
from .quantized import Values, expand
from .table import Table
from .values import check_positions

if TYPE_CHECKING:
    from typing_extensions import Self

_INNER = ("_lines", "_keys", "_text", "_stored")
_FIELDS = (*_INNER, "_kind", "_sparse_grad", "_bits", "_row_shape")


class Wrapper(Tensor):
    # The fields of a Table, which torch.compile needs to see one by one. They never change.
    # Exported programs read the tensors by these names.
    _lines: Tensor
    _keys: Tensor
    _text: Tensor | None
    _kind: str
    _stored: Tensor | None
    _sparse_grad = False
    # For quantised rows, which `_stored` holds as bytes. The shape is a constant in compiled code.
    _bits = 0
    _row_shape: tuple[int, ...] = ()

    @classmethod
    def _make(cls, table: Table, values: Tensor, sparse_grad: bool) -> Self:
        wrapper = _compat.make_wrapper(cls, values, table.device)
        wrapper._set_fields(table, values, sparse_grad)
        return wrapper

    @classmethod
    def _of_positions(cls, table: Table, size: int, dtype: torch.dtype) -> Self:
        wrapper = _compat.make_dense_wrapper(cls, (size,), dtype, table.device)
        wrapper._set_fields(table, None)
        return wrapper

    @classmethod
    def _of_quantized(cls, table: Table, size: int, values: Values) -> Self:
        shape = (size, *values.row_shape)
        wrapper = _compat.make_dense_wrapper(cls, shape, values.dtype, table.device)
        wrapper._set_fields(table, values.stored)
        wrapper._bits, wrapper._row_shape = values.bits, tuple(values.row_shape)
        return wrapper

    def _remake(self, table: Table, values: Tensor | None, dtype: torch.dtype) -> Self:
        """A wrapper of `table` and `values` with as many rows as this one, unseen by autograd."""
        if values is None:
            return self._of_positions(table, self.size(0), dtype)
        if self._bits:
            packed = Values(values, dtype, self._bits, self._row_shape)
            return self._of_quantized(table, self.size(0), packed)
        return self._make(table, values, self._sparse_grad)

    def _set_fields(self, table: Table, values: Tensor | None, sparse_grad: bool = False) -> None:
        self._lines, self._keys, self._text, self._kind, _ = table
        self._stored, self._sparse_grad = values, sparse_grad

    @property
    def _table(self) -> Table:
        return Table(self._lines, self._keys, self._text, self._kind)

    # Values

    @property
    def _as_stored(self) -> Values:
        shape = self._row_shape if self._bits else tuple(self.shape[1:])
        return Values(self._stored, self.dtype, self._bits, shape)

    def as_tensor(self) -> Tensor:
        """Returns the plain values, without copying. Quantised rows are all expanded."""
        if self._bits:
            return self._plain()
        with _compat.without_torch_function():
            if torch.compiler.is_dynamo_compiling() and self._stored is not None:
                return self.view(self.shape)
            if self.requires_grad and torch.is_grad_enabled():
                return cast(Tensor, Unwrap.apply(self))
        return self._plain()

    def _plain(self) -> Tensor:
        if self._bits:
            return expand(self._as_stored)
        if self._stored is not None:
            _C.check_mapped([self._stored])
            return self._stored
        check_positions(self.size(0), self.dtype)
        return torch.arange(self.size(0), device=self.device).to(self.dtype)

    # Methods that need real memory

    def _parts(self) -> list[Tensor]:
        return self._table.parts + ([] if self._stored is None else [self._stored])

    def share_memory_(self) -> Self:
        for part in self._parts():
            share(part.untyped_storage())
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def _set_data(self, other: Tensor) -> None:
        """`self.data = other`, which is how `nn.Module` converts its parameters."""
        if not isinstance(other, Wrapper):
            raise TypeError("the data of a HashTensor must be a HashTensor; use copy_() for values")
        with _compat.without_torch_function():
            self.data = other
        self._set_fields(other._table, other._stored, other._sparse_grad)
        self._bits, self._row_shape = other._bits, other._row_shape

    def tolist(self) -> list[Any]:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.as_tensor().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._bits:
            facts = f"size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
            return f"{type(self).__name__}({self._bits}-bit rows, {facts})"
        return _compat.format_wrapper(self, self._plain())

    def _attributes(self) -> dict[str, Any]:
        """Attributes that other code has set on this tensor, such as `nn.Parameter`'s marker."""
        return {name: v for name, v in vars(self).items() if name not in _FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied; use clone()")
        _C.check_mapped(self._parts())
        table = self._table.transform(lambda part: copy.deepcopy(part, memo))
        result = memo[id(self)] = self._remake(table, copy.deepcopy(self._stored, memo), self.dtype)
        _C.check_mapped(self._parts())
        vars(result).update(copy.deepcopy(self._attributes(), memo))
        result.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return result

    # The protocols of tensor subclasses

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with _compat.without_torch_function():
            return dispatch(Wrapper, func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        _C.check_mapped(self._parts())  # compiled code calls this, and then reads the parts itself
        names = [name for name in _INNER if getattr(self, name) is not None]
        packing = (self._bits, self._row_shape) if self._bits else ()
        return names, (self._kind, self.dtype, self._sparse_grad, *packing)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> Self:
        kind, dtype, sparse_grad, *packing = context
        table = Table(inner["_lines"], inner["_keys"], inner.get("_text"), kind)
        if "_stored" not in inner:
            return cls._of_positions(table, size[0], dtype)
        if packing:
            return cls._of_quantized(table, size[0], Values(inner["_stored"], dtype, *packing))
        wrapper = _compat.make_wrapper(cls, inner["_stored"], table.device, size, stride)
        wrapper._set_fields(table, inner["_stored"], sparse_grad)
        return wrapper

    def __coerce_tangent_metadata__(self) -> Tensor:
        return _compat.as_plain_tangent(self._plain())

    def _stable_hash_for_caching(self) -> str:
        return _compat.describe_for_cache(
            [self, *self._parts()], f"{self._kind} {self._sparse_grad} {self._bits}"
        )


class Wrap(torch.autograd.Function):
    """Values to a `HashTensor`, through which gradients pass unchanged."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, table: Table, cls: type[Wrapper], sparse_grad: bool
    ) -> Wrapper:
        return cls._make(table, values.detach(), sparse_grad)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return gradients[0], None, None, None


class Unwrap(torch.autograd.Function):
    """The reverse of `Wrap`."""

    @staticmethod
    def forward(ctx: Any, wrapper: Wrapper) -> Tensor:
        return wrapper._plain().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
