"""`HashEmbedding`: an embedding that grows as it meets ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.key_types import Encoded, KeyArray, KeyType
from .._tables.hash_map import HashMap
from .._tables.table import Table
from ._growth import resized, set_rows, sparse_rows, watch


class HashEmbedding(torch.nn.Module):
    """An embedding indexed by raw ids of any kind that `HashMap` takes.

    In training, a new id gets a new row, drawn as in `torch.nn.Embedding`. In eval, it gives zeros.
    `weight` stays one parameter, whose row i belongs to `keys()[i]`.

    Args:
        embedding_dim: The width of a row.
        sparse: Give `weight` sparse gradients, so that a step costs only the rows it used.
        device: Where the weight and the keys live.
        dtype: The weight's dtype.
    """

    _version = 1  # of the entries in `state_dict`

    def __init__(
        self,
        embedding_dim: int,
        *,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if embedding_dim < 1:
            raise ValueError(f"embedding_dim must be at least 1, not {embedding_dim}")
        self.embedding_dim = embedding_dim
        self.sparse = sparse
        self.weight = torch.nn.Parameter(torch.empty(0, embedding_dim, device=device, dtype=dtype))
        self._map = HashMap(device="cpu" if self.weight.is_meta else self.weight.device)
        watch(self.weight)

    @property
    def num_embeddings(self) -> int:
        return len(self.weight)

    def keys(self) -> KeyArray:
        """Returns the ids met so far, in row order."""
        return self._map.keys()

    def forward(self, ids: Any) -> Tensor:
        """Returns a row for each id, in the ids' shape."""
        if self.training:
            return self._learn(ids)
        table, query = self._map._prepare(ids)
        if not (torch.is_grad_enabled() and self.weight.requires_grad) or (
            torch.compiler.is_dynamo_compiling() and not self.sparse
        ):
            return table.gather(query, self.weight, 0, None)
        rows = table.find(query)
        found = table.gather(query, self.weight.detach(), 0, None)
        return cast(Tensor, _Rows.apply(self.weight, found, rows, self))

    @_compat.never_traced
    def _learn(self, ids: Any) -> Tensor:
        column = self._map._read(ids)
        return self._map._locked(lambda: self._rows_at(self._map._insert_column(column)))

    def _rows_at(self, rows: Tensor) -> Tensor:
        # If this fails, the next call makes up for it. Until then the new ids are unknown ones.
        if (size := len(self._map)) > len(self.weight):
            with torch.inference_mode(False), torch.no_grad():
                grown = resized(self.weight.detach(), size)
                grown[len(self.weight) :].normal_()
                set_rows(self.weight, grown)
        found = torch.nn.functional.embedding(rows, self.weight.detach())
        return cast(Tensor, _Rows.apply(self.weight, found, rows, self))

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}" + (", sparse=True" if self.sparse else "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HashEmbedding:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not self.weight.is_meta:
            self._map = self._map.to(self.weight.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Plain tensors alone, so that any checkpoint format can hold them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        table = self._map._table
        keys = table.keys_at(slice(len(self.weight)))
        destination[prefix + "keys"] = keys.items
        destination[prefix + "key_text"] = _bytes_tensor(b"") if keys.text is None else keys.text
        destination[prefix + "key_kind"] = _bytes_tensor(table.kind.encode())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = [prefix + name for name in ("weight", "keys", "key_text", "key_kind")]
        if absent := [name for name in names if name not in state_dict]:
            missing_keys.extend(absent)  # rows without their keys would belong to other ids
            return
        weight, keys, text, kind = (state_dict[name] for name in names)
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            device = weight.device if assign else self._map.device
            table = self._saved_table(weight, keys, text, kind, device)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load '{prefix}keys': {error}")
            return
        with torch.inference_mode(False), torch.no_grad():
            if self.weight.shape != weight.shape:
                set_rows(self.weight, self.weight.new_empty(weight.shape))
        self._map = HashMap._of(_C.create_map((table, 0, None), False))
        others = {name: value for name, value in state_dict.items() if name not in names[1:]}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _saved_table(
        self, weight: Tensor, keys: Tensor, text: Tensor, name: Tensor, device: torch.device
    ) -> Table:
        kind = bytes(name.tolist()).decode()
        if keys.dim() != 1 or weight.shape != (len(keys), self.embedding_dim):
            raise ValueError(
                f"keys of shape {tuple(keys.shape)} and rows of {self.embedding_dim} "
                f"do not fit a weight of shape {tuple(weight.shape)}"
            )
        encoded = Encoded(keys.cpu(), text.cpu() if KeyType(kind).has_text else None)
        _C.check_kind(encoded, kind)
        return Table.build(encoded, kind, device)


def _bytes_tensor(data: bytes) -> Tensor:
    return torch.tensor(list(data), dtype=torch.uint8, device="cpu")


class _Rows(torch.autograd.Function):
    """Ties the rows found in a weight to it, with a gradient that fits it even if it has grown."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, found: Tensor, rows: Tensor, module: HashEmbedding
    ) -> Tensor:
        ctx.weight, ctx.sparse, ctx.has_misses = weight, module.sparse, not module.training
        ctx.save_for_backward(rows)
        return found.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        rows, shape = ctx.saved_tensors[0].reshape(-1), ctx.weight.shape
        values = gradients[0].reshape(len(rows), shape[1])
        if ctx.has_misses:
            rows, values = rows[rows >= 0], values[rows >= 0]
        if ctx.sparse:
            return sparse_rows(rows, values, shape), None, None, None
        return values.new_zeros(shape).index_add_(0, rows, values), None, None, None
