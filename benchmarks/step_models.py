"""Training steps of four models, for any device. The first two need timm and transformers."""

import importlib
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_pinion as pinion
from torch import Tensor, nn
from torch.nn import functional

# A model on the device, its optimizers, and the function that computes its loss.
Problem = tuple[nn.Module, list[Any], Callable[[], Tensor]]


def resnet(device: str, batch: int = 8, side: int = 128) -> Problem:
    model = importlib.import_module("timm").create_model("resnet18").to(device)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    images, labels = images.to(device), labels.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    return model, [optimizer], lambda: functional.cross_entropy(model(images), labels)


def distilgpt2(device: str, dropout: float = 0.1, length: int = 64, **sizes: int) -> Problem:
    transformers = importlib.import_module("transformers")
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**{"n_layer": 6, **sizes, **dropouts})
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    tokens = torch.randint(config.vocab_size, (2, length)).to(device)
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return model, [optimizer], lambda: model(tokens, attention_mask=mask, labels=tokens).loss


def lstm(device: str, dropout: float = 0.1, width: int = 256, length: int = 35) -> Problem:
    words, layers = nn.Embedding(2000, width), nn.LSTM(width, width, 2, dropout=dropout)
    head = nn.Linear(width, 2000)
    model = nn.ModuleList([words, layers, head]).to(device)
    tokens = torch.randint(2000, (length + 1, 20)).to(device)

    def loss() -> Tensor:
        scores = head(layers(words(tokens[:-1]))[0])
        return functional.cross_entropy(scores.flatten(0, 1), tokens[1:].flatten())

    return model, [torch.optim.Adam(model.parameters(), 1e-3)], loss


class _BagByBag(nn.ModuleDict):
    """Stands in for the collection in a release that has none."""

    def forward(self, batch: Any) -> Any:
        pooled = torch.cat([bag(batch[name]) for name, bag in self.items()], 1)
        return type("Pooled", (), {"values": staticmethod(lambda: pooled)})


def dlrm(device: str) -> Problem:
    """The model, data and optimizers of examples/train_dlrm.py."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_dlrm.py"))
    with tempfile.TemporaryDirectory() as folder:
        example["write_made_up_clicks"](path := Path(folder, "clicks.parquet"), example["BATCH"])
        file = example["pq"].ParquetFile(path)
        dense, sparse = example["split_columns"](file, "clicked")
        batch = next(file.iter_batches())
    fused = {"fused": True}
    if vars(pinion.nn).setdefault("HashEmbeddingBagCollection", _BagByBag) is _BagByBag:
        fused = {}
        lists = example["pa"].array
        batch = {
            name: batch[name]
            if name in ("tags", "clicked", *dense)
            else lists([[each] for each in batch[name].to_pylist()])
            for name in batch.schema.names
        }
    model = example["DLRM"](len(dense), sparse).to(device)
    columns = [torch.tensor(batch[name].to_pylist()).float() for name in (*dense, "clicked")]
    *features, clicks = (column.to(device) for column in columns)
    optimizers = [
        pinion.optim.Adagrad(model.sparse.parameters(), lr=0.05, row_wise=True, **fused),
        torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=3e-3),
    ]

    def loss() -> Tensor:
        logits = model(torch.stack(features, 1).asinh(), batch)
        return functional.binary_cross_entropy_with_logits(logits, clicks)

    return model, optimizers, loss


def stepper(
    problem: Problem, device: str, dtype: torch.dtype | None = None
) -> Callable[[], Tensor]:
    """With a dtype the loss is computed under autocast, and with float16 it is also scaled."""
    _, optimizers, loss_of = problem
    scaler = torch.amp.GradScaler(device, 2.0**10, enabled=dtype == torch.float16)

    def step() -> Tensor:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = loss_of()
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        return loss.detach()

    return step
