"""Trains a DLRM-style click model straight from a Parquet file, with no vocabulary.

    python examples/train_dlrm.py [clicks.parquet] [--label clicked] [--device cpu]

Float columns are dense features. Each other column gets a table, and may hold strings, integers,
lists of them and nulls. Without a file, it first writes one of made-up clicks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch_pinion as pinion
from torch import Tensor, nn

WIDTH = 16
BATCH = 512


class DLRM(nn.Module):
    """The top layers get the dense features' vector, and each pair of vectors' dot product."""

    def __init__(self, dense_features: int, sparse_names: list[str]) -> None:
        super().__init__()
        self.sparse = pinion.nn.HashEmbeddingBagCollection(
            {
                name: pinion.nn.HashEmbeddingBag(WIDTH, sparse=True, init_std=0.1, max_rows=10**7)
                for name in sparse_names
            }
        )
        self.bottom = nn.Sequential(nn.Linear(dense_features, WIDTH), nn.ReLU())
        vectors = 1 + len(sparse_names)
        pairs = vectors * (vectors - 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, batch: pa.RecordBatch) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.sparse(batch).values()], 1).unflatten(1, (-1, WIDTH))
        first, second = torch.triu_indices(vectors.size(1), vectors.size(1), 1)
        products = (vectors @ vectors.mT)[:, first, second]
        logits: Tensor = self.top(torch.cat([bottom, products], 1))
        return logits.squeeze(1)


def write_made_up_clicks(path: Path, count: int = 60_000) -> None:
    """A click depends on the user, the item, the first tag and the price."""
    random = np.random.default_rng(0)
    user, item, tag = (random.zipf(1.2, count) % size for size in (2000, 1000, 50))
    price = random.normal(size=count)
    odds = sum(random.normal(size=2000)[each] for each in (user, item, tag)) - price
    columns = {
        "user": [f"user-{each}" for each in user],
        "item": item * 2**40 + 7,
        "campaign": pa.array(item % 13, mask=random.random(count) < 0.5),
        "tags": [
            [f"tag-{each + i}" for i in range(1 + each % 3)] if each else None for each in tag
        ],
        "price": price,
        "clicked": random.random(count) < 1 / (1 + np.exp(-odds)),
    }
    pq.write_table(pa.table(columns), path)


def numbers(batch: pa.RecordBatch, names: list[str], device: str) -> Tensor:
    """A matrix of those columns, with zeros for nulls."""
    columns = [batch[name].cast(pa.float32(), safe=False).fill_null(0) for name in names]
    matrix = torch.tensor(np.array(columns, np.float32)).view(len(names), len(batch))
    return matrix.T.nan_to_num().to(device)


def split_columns(file: pq.ParquetFile, label: str) -> tuple[list[str], list[str]]:
    """The names of the dense features and of the sparse ones."""
    schema = file.schema_arrow
    if label not in schema.names or not pa.types.is_primitive(schema.field(label).type):
        raise SystemExit(
            f"the label {label!r} must be a column of 0 and 1. The file has:\n{schema}"
        )
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = [field for field in schema if field.name not in (label, *index)]
    for field in fields:
        if hasattr(field.type, "value_type") and pa.types.is_floating(field.type.value_type):
            raise SystemExit(f"the column {field.name!r} has vectors. Give a column for each float")
    dense = [field.name for field in fields if pa.types.is_floating(field.type)]
    sparse = [field.name for field in fields if field.name not in dense]
    if not sparse or file.metadata.num_rows == 0:
        raise SystemExit("the file needs at least one row, and one column of ids")
    return dense, sparse


def train(path: Path, label: str, epochs: int, device: str) -> None:
    file = pq.ParquetFile(path)
    dense, sparse = split_columns(file, label)
    model = DLRM(len(dense), sparse).to(device)
    optimizer = pinion.optim.Combined(
        [
            pinion.optim.Adagrad(model.sparse.parameters(), lr=0.05, row_wise=True, fused=True),
            torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=3e-3),
        ]
    )
    for epoch in range(1, epochs + 1):
        total = torch.zeros((), device=device)
        for batch in file.iter_batches(BATCH):
            logits = model(numbers(batch, dense, device).asinh(), batch)
            clicks = numbers(batch, [label], device)[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach() * len(batch)
        print(f"epoch {epoch}: log loss {total.item() / file.metadata.num_rows:.4f}")
    print({name: bag.num_embeddings for name, bag in model.sparse.tables.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--label", default="clicked")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.device.startswith("pinion"):
        pinion.register()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if args.file is None:
            write_made_up_clicks(Path(folder, "clicks.parquet"))
        train(args.file or Path(folder, "clicks.parquet"), args.label, args.epochs, args.device)


if __name__ == "__main__":
    main()
