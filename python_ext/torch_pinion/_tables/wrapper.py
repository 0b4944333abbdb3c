"""The tensor subclass under `HashTensor`: a table and its values behind one tensor.

It has no memory of its own, and it is what autograd follows. Nothing here takes a key.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from .. import _compat
from .._device.storages import share
from .dispatch import dispatch
from .table import Table
from .values import check_positions

if TYPE_CHECKING:
    from typing_extensions import Self

_INNER = ("_lines", "_keys", "_text", "_stored")
_FIELDS = (*_INNER, "_kind", "_sparse_grad")
_Context = tuple[str, torch.dtype, bool]


class Wrapper(Tensor):
    # The fields of a Table, which torch.compile needs to see one by one. They never change.
    # Exported programs read the tensors by these names.
    _lines: Tensor
    _keys: Tensor
    _text: Tensor | None
    _kind: str
    _stored: Tensor | None
    _sparse_grad = False

    @classmethod
    def _make(cls, table: Table, values: Tensor, sparse_grad: bool) -> Self:
        wrapper = _compat.make_wrapper(cls, values, table.device)
        wrapper._set_fields(table, values, sparse_grad)
        return wrapper

    @classmethod
    def _of_positions(cls, table: Table, size: int, dtype: torch.dtype) -> Self:
        wrapper = _compat.make_vector_wrapper(cls, size, dtype, table.device)
        wrapper._set_fields(table, None)
        return wrapper

    def _remake(self, table: Table, values: Tensor | None, dtype: torch.dtype) -> Self:
        """Outside autograd, a tensor with as many rows as this one."""
        if values is None:
            return self._of_positions(table, self.size(0), dtype)
        return self._make(table, values, self._sparse_grad)

    def _set_fields(self, table: Table, values: Tensor | None, sparse_grad: bool = False) -> None:
        self._lines, self._keys, self._text, self._kind, _ = table
        self._stored, self._sparse_grad = values, sparse_grad

    @property
    def _table(self) -> Table:
        return Table(self._lines, self._keys, self._text, self._kind)

    # Values

    def as_tensor(self) -> Tensor:
        """Returns the plain values, without copying."""
        with _compat.without_torch_function():
            if torch.compiler.is_dynamo_compiling() and self._stored is not None:
                return self.view(self.shape)
            if self.requires_grad and torch.is_grad_enabled():
                return cast(Tensor, Unwrap.apply(self))
        return self._plain()

    def _plain(self) -> Tensor:
        if self._stored is not None:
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

    def tolist(self) -> list[Any]:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.as_tensor().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return _compat.format_wrapper(self, self._plain())

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this tensor, such as the mark of a parameter."""
        return {name: v for name, v in vars(self).items() if name not in _FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied; use clone()")
        table = self._table.transform(lambda part: copy.deepcopy(part, memo))
        result = memo[id(self)] = self._remake(table, copy.deepcopy(self._stored, memo), self.dtype)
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

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        names = [name for name in _INNER if getattr(self, name) is not None]
        return names, (self._kind, self.dtype, self._sparse_grad)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: _Context, size: Any, stride: Any
    ) -> Self:
        kind, dtype, sparse_grad = context
        table = Table(inner["_lines"], inner["_keys"], inner.get("_text"), kind)
        if "_stored" not in inner:
            return cls._of_positions(table, size[0], dtype)
        wrapper = _compat.make_wrapper(cls, inner["_stored"], table.device, size, stride)
        wrapper._set_fields(table, inner["_stored"], sparse_grad)
        return wrapper

    def __coerce_tangent_metadata__(self) -> Tensor:
        return _compat.as_plain_tangent(self._plain())

    def _stable_hash_for_caching(self) -> str:
        return _compat.describe_for_cache(
            [self, *self._parts()], f"{self._kind} {self._sparse_grad}"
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
