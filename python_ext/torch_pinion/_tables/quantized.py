"""Rows with 8 or 4 bits an element."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _C
from .._keys.key_types import Encoded
from .table import Table

_gather = torch.ops.pinion.hash_gather_quantized.default
_gather_into = torch.ops.pinion.hash_gather_quantized_into.default
_expand = torch.ops.pinion.hash_expand.default

EXPANDED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Values(NamedTuple):
    """As in ops/hash/values.h."""

    stored: Tensor | None
    dtype: torch.dtype
    bits: int
    row_shape: tuple[int, ...]

    @staticmethod
    def of(values: _C.Values) -> "Values":
        return Values(values.stored, values.dtype, values.bits, tuple(values.row_shape))

    @property
    def native(self) -> _C.Values:
        return _C.Values(self.stored, self.dtype, self.bits, self.row_shape)


def gather(table: Table, query: Encoded, values: Values, fill: Any, out: Tensor | None) -> Tensor:
    if out is None:
        return cast(Tensor, _gather(table.parts, *query, *values, fill))
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("get: `out=` does not support gradients, but `out` requires them")
    _gather_into(table.parts, *query, *values, fill, out)
    return out


def expand(values: Values) -> Tensor:
    return cast(Tensor, _expand(*values))


def read_only_error(action: object) -> RuntimeError:
    return RuntimeError(
        f"{action}: a quantised HashTensor is read-only and has no gradients. Change the table "
        "that it was made from, and call quantize() again"
    )
