"""Trains a DLRM-style click model straight from a Parquet file, with no vocabulary.

    python examples/train_dlrm.py [clicks.parquet] [--label clicked] [--device cpu]
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_dlrm.py --checkpoints run

Float columns are dense features. Each other column gets a table, and may hold strings, integers,
lists of them and nulls. Without a file, it first writes one of made-up clicks.

Under torchrun the tables are sharded, and each rank takes a part of each batch. With --checkpoints,
a job that is started again, on any number of ranks, resumes after the last complete epoch.
"""

import argparse
import datetime
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch_pinion as pinion
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

WIDTH = 16
BATCH = 512  # over all ranks


class DLRM(nn.Module):
    """The top layers get the dense features' vector, and each pair of vectors' dot product."""

    def __init__(self, dense_features: int, sparse_names: list[str]) -> None:
        super().__init__()
        is_sharded = dist.is_initialized()
        bag = (
            pinion.distributed.ShardedHashEmbeddingBag if is_sharded else pinion.nn.HashEmbeddingBag
        )
        self.sparse = pinion.nn.HashEmbeddingBagCollection(
            {name: bag(WIDTH, sparse=True, init_std=0.1, max_rows=10**7) for name in sparse_names}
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


def total_of(values: Tensor) -> Tensor:
    """The sum over the ranks."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def state_of(model: DLRM, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(folder: Path, model: DLRM, optimizer: torch.optim.Optimizer) -> int:
    """Returns the last complete epoch. PyTorch writes `.metadata` after all ranks' parts."""
    saved = (path.parent.name.removeprefix("epoch-") for path in folder.glob("epoch-*/.metadata"))
    if done := max(map(int, saved), default=0):
        state = state_of(model, optimizer)
        load(
            state, checkpoint_id=folder / f"epoch-{done}", planner=pinion.distributed.LoadPlanner()
        )
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return done


def train(path: Path, label: str, epochs: int, device: str, checkpoints: Path | None) -> None:
    file = pq.ParquetFile(path)
    dense, sparse = split_columns(file, label)
    model = DLRM(len(dense), sparse).to(device)
    optimizer = pinion.optim.Combined(
        [
            pinion.optim.Adagrad(model.sparse.parameters(), lr=0.05, row_wise=True, fused=True),
            torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=3e-3),
        ]
    )
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    parallel: nn.Module = model
    if dist.is_initialized():
        pinion.distributed.exclude_shards(model)
        parallel = nn.parallel.DistributedDataParallel(model)

    def say(text: object) -> None:
        if rank == 0:
            print(text, flush=True)

    if done := resume(checkpoints, model, optimizer) if checkpoints else 0:
        say(f"resumed after epoch {done}")
    for epoch in range(done + 1, epochs + 1):
        total = torch.zeros((), device=device)
        for whole in file.iter_batches(BATCH):
            batch = whole[len(whole) * rank // ranks : len(whole) * (rank + 1) // ranks]
            logits = parallel(numbers(batch, dense, device).asinh(), batch)
            clicks = numbers(batch, [label], device)[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")
            (loss * ranks / len(whole)).backward()  # the ranks' gradients are averaged
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
        if checkpoints:
            save(state_of(model, optimizer), checkpoint_id=checkpoints / f"epoch-{epoch}")
        say(f"epoch {epoch}: log loss {total_of(total).item() / file.metadata.num_rows:.4f}")
    rows = torch.tensor([bag.num_embeddings for bag in model.sparse.tables.values()])
    say(dict(zip(sparse, total_of(rows).tolist(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--label", default="clicked")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoints", type=Path, help="a folder that all ranks share")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a rank")
    args = parser.parse_args()
    if args.device.startswith("pinion"):
        pinion.register()
    if dist.is_torchelastic_launched():
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl" if args.device == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=args.timeout))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or Path(folder, "clicks.parquet")
        if args.file is None:
            write_made_up_clicks(path)
        train(path, args.label, args.epochs, args.device, args.checkpoints)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
