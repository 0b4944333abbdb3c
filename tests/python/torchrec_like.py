"""Stand-ins with the methods and attributes of TorchRec's classes, which the tests may lack."""

import enum
from dataclasses import dataclass, field

import torch

Pooling = enum.Enum("Pooling", {name: name for name in ("SUM", "MEAN", "NONE")})
DataType = enum.Enum("DataType", {name: name for name in ("FP32", "FP16", "INT8")})


@dataclass
class Config:
    name: str
    embedding_dim: int = 4
    num_embeddings: int = 100
    feature_names: list = field(default_factory=list)
    pooling: Pooling = Pooling.SUM
    data_type: DataType = DataType.FP32
    weight_init_min: float | None = None
    weight_init_max: float | None = None
    init_fn: object = None


class Keyed:
    def __init__(self, keys, values, offsets, weights=None, length_per_key=None):
        self._keys, self._values, self._offsets, self._weights = keys, values, offsets, weights
        self._length_per_key = length_per_key

    @classmethod
    def of(cls, columns, device="cpu", weights=None, dtype=torch.int64):
        bags = [bag for column in columns.values() for bag in column]
        values = torch.tensor([key for bag in bags for key in bag], dtype=dtype)
        offsets = torch.tensor([0, *map(len, bags)]).cumsum(0).int()
        lengths = [sum(map(len, column)) for column in columns.values()]
        return cls(list(columns), values.to(device), offsets.to(device), weights, lengths)

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def offsets(self):
        return self._offsets

    def weights_or_none(self):
        return self._weights

    def length_per_key(self):
        return self._length_per_key
