"""`Publisher`: writes versions of a model's embeddings into a folder."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from numbers import Integral
from typing import Any, NoReturn

from torch import nn

from .. import _C, _compat
from .._tables.files import FilePath, encoded_path
from ..nn import HashEmbeddingBag
from ..nn._module import EmbeddingModule

# By folder.
_latest: weakref.WeakValueDictionary[bytes, Publisher] = weakref.WeakValueDictionary()


class Publisher:
    """Publishes every embedding of a model, by its name in `named_modules()`.

    If some are sharded, every rank makes the same calls, and rank 0 publishes the others.

    Args:
        model: Any module.
        folder: It is made if need be. Versions go on from those that it has.
        bits: With 8 or 4, rows are quantised to so many bits for each element.
    """

    def __init__(self, model: nn.Module, folder: FilePath, bits: int | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"a publisher takes a module, not {type(model).__name__}")
        if bits is not None and not (isinstance(bits, Integral) and bits in (8, 4)):
            raise ValueError(f"bits must be 8, 4 or None, not {bits!r}")
        self._model, self._process, self._lock = model, os.getpid(), threading.Lock()
        self._channel = channel = _channel_of(_embeddings_in(model))
        rank, ranks = (0, 1) if channel is None else (channel.rank, channel.size)
        if (path := encoded_path(folder)) in _latest:
            gc.collect()  # it may be garbage, as in a model that has been deleted
        self._core: _C.Publisher | None = _C.Publisher(
            path, int(bits or 0), rank, ranks, lambda own: channel.ids().gather(own)
        )
        _latest[path] = self

    @_compat.never_traced
    def publish(self, *, whole: bool = False) -> int:
        """Writes what has changed since the last time, and returns the new version's number.

        With `whole`, it starts a new base, and so deletes all earlier files.
        """
        if os.getpid() != self._process:
            raise RuntimeError("only the process that has made a publisher can publish with it")
        with self._lock:
            if self._core is None:
                raise RuntimeError("this publisher is closed")
            return self._core.publish(self._modules, bool(whole))

    def _modules(self) -> list[_C.PublishedModule]:
        modules = _embeddings_in(self._model)
        if _channel_of(modules) is not self._channel:
            raise RuntimeError("the model's shards have been replaced; make a new publisher")
        return [_described(name, module) for name, module in modules.items()]

    def close(self) -> None:
        """Leaves the folder to another publisher. Deleting this one does the same."""
        with self._lock:
            self._core = None

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a publisher cannot be pickled or copied. Keep it outside the model")


def _embeddings_in(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    found = {name: module for name, module in modules if isinstance(module, EmbeddingModule)}
    if not found:
        raise ValueError("the model has no HashEmbedding or HashEmbeddingBag to publish")
    return found


def _channel_of(modules: dict[str, Any]) -> Any:
    channels = {module._channel for module in modules.values()} - {None}
    if len(channels) > 1:
        raise ValueError("a publisher's sharded embeddings must all have one group")
    return next(iter(channels), None)


def _described(name: str, module: Any) -> _C.PublishedModule:
    table = module._table
    if module.weight is not table.weight() or module.weight.is_meta:
        raise RuntimeError(
            f"the embedding {name!r} cannot be published while it is on the meta device or has a "
            "stand-in for its weight, as under FSDP, pruning or a parametrization. Load its "
            "state_dict into a plain module, and publish that"
        )
    is_bag = isinstance(module, HashEmbeddingBag)
    return _C.PublishedModule(
        name,
        table.core,
        module._channel is not None,
        module._native_padding(),
        ("mean" if module._is_mean() else "sum") if is_bag else "",
        is_bag and bool(module.include_last_offset),
    )
