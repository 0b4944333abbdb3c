"""Sparse adjacency matrices, which PyG takes in place of an `edge_index`.

A matrix is one of PyTorch's sparse tensors, or torch-sparse's `SparseTensor`. Its edges are
numbered row by row, which is the order that `ToSparseTensor` gives the edges' other attributes.
"""

from typing import Any

import torch
from torch import Tensor

MATRICES = ("adj_t", "adj")  # a row of the first is a target's edges, and of the second a source's


def matrix_name(storage: Any) -> str | None:
    return next((name for name in MATRICES if _is_sparse(storage.get(name))), None)


def _is_sparse(value: Any) -> bool:
    return value.layout != torch.strided if isinstance(value, Tensor) else hasattr(value, "coo")


def entries(matrix: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows, the columns and the values."""
    if not isinstance(matrix, Tensor):
        return matrix.coo()  # type: ignore[no-any-return]
    if matrix.layout == torch.sparse_csr:
        rows = torch.repeat_interleave(matrix.crow_indices().diff())
        return rows, matrix.col_indices(), matrix.values()
    matrix = matrix.to_sparse_coo().coalesce()
    return matrix.indices()[0], matrix.indices()[1], matrix.values()


def values_of(matrix: Any) -> Tensor | None:
    is_csr = isinstance(matrix, Tensor) and matrix.layout == torch.sparse_csr
    return matrix.values() if is_csr else entries(matrix)[2]


def matrix_like(
    matrix: Any, rows: Tensor, columns: Tensor, values: Tensor | None, size: tuple[int, int]
) -> Any:
    """The entries are in order. Equal ones stay apart, so that each keeps its edge's attributes."""
    if not isinstance(matrix, Tensor):
        return type(matrix)(
            row=rows.to(matrix.device()),
            col=columns.to(matrix.device()),
            value=values,
            sparse_sizes=size,
            is_sorted=True,
        )
    values = torch.ones(len(rows), device=matrix.device) if values is None else values
    options: dict[str, Any] = {"device": matrix.device, "check_invariants": False}
    shape = (*size, *values.shape[1:])
    if matrix.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, **options)
    starts = torch.searchsorted(rows, torch.arange(size[0] + 1, device=rows.device))
    return torch.sparse_csr_tensor(starts, columns, values, shape, **options)
