"""Reads TorchRec's `EmbeddingBagConfig`s by their attributes, without importing TorchRec."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from ._bag import HashEmbeddingBag

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
_REPEATED = {"uniform_", "normal_", "fill_", "zero_", "mul_", "div_", "add_", "sub_"}
_MODES = {"SUM": "sum", "MEAN": "mean"}


def bags_of(
    configs: Sequence[Any], bag_class: Callable[..., HashEmbeddingBag], options: dict[str, Any]
) -> dict[str, HashEmbeddingBag]:
    bags: dict[str, HashEmbeddingBag] = {}
    for place, config in enumerate(configs):
        if config.name in bags:
            raise ValueError(f"two tables are named {config.name!r}")
        own = {"mode": _choice(config, "pooling", _MODES)} | options
        if "dtype" not in own:
            own["dtype"] = _choice(config, "data_type", _DTYPES)
        if own.get("seed") is not None:  # or an id would start from the same row in every table
            own["seed"] = (own["seed"] + place) % 2**64
        bag = bags[config.name] = bag_class(config.embedding_dim, **own)
        if "init_std" not in options:
            _initialize(bag, config)
    return bags


def features_of(configs: Sequence[Any]) -> list[tuple[str, str, str]]:
    """The key in the result, the column and the table of each. A column may feed several tables."""
    pairs = [(name, each.name) for each in configs for name in each.feature_names or [each.name]]
    counts = collections.Counter(name for name, _ in pairs)
    return [(f"{name}@{table}" if counts[name] > 1 else name, name, table) for name, table in pairs]


def _choice(config: Any, field: str, choices: dict[str, Any]) -> Any:
    """The first choice is TorchRec's default."""
    given = getattr(config, field, next(iter(choices)))
    name = str(getattr(given, "name", given)).upper()
    if name not in choices:
        raise ValueError(
            f"the {field} of the table {config.name!r} must be one of {list(choices)}, not {name}"
        )
    return choices[name]


def _initialize(bag: HashEmbeddingBag, config: Any) -> None:
    if (function := getattr(config, "init_fn", None)) is not None:
        _apply(function, bag.weight, config.num_embeddings)
        return
    bound = config.num_embeddings**-0.5
    low, high = (getattr(config, f"weight_init_{end}", None) for end in ("min", "max"))
    torch.nn.init.uniform_(
        bag.weight, -bound if low is None else low, bound if high is None else high
    )


def _apply(function: Callable[[torch.Tensor], Any], weight: torch.Tensor, rows: int) -> None:
    """Its scale may depend on the number of rows, as Xavier's does, and the weight has none yet."""
    like = torch.empty(rows, weight.size(1), dtype=weight.dtype, device="meta")
    try:
        writes = _compat.whole_writes(function, like)
    except RuntimeError:  # it needs values
        writes = None
    if not writes or any(name not in _REPEATED for name, _ in writes):
        function(weight)
        return
    for name, arguments in writes:
        getattr(weight.data, name)(*arguments)
