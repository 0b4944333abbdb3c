"""An embedding's ids: the Python face of ops/embedding/core.h."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._keys.key_types import Encoded, KeyType
from .._tables.table import Table, checked_device
from . import _followers, _sharing

# The names of a state_dict's entries: those that it always has, and those that options add.
ENTRIES = ("weight", "keys", "key_text", "key_kind")
OPTION_ENTRIES = ("seed", "ages", "waiting_keys", "waiting_text", "waiting_counts")


class Settings(NamedTuple):
    width: int
    seed: int | None = None
    init_std: float = 1.0
    min_count: int = 1
    max_rows: int | None = None


class Ids:
    """Shallow copies of a module share this, as they share the weight."""

    exported: Table  # an exported program holds a copy of the ids, in place of the handle

    def __init__(
        self, settings: Settings, device: torch.device, saved_seed: int | None = None
    ) -> None:
        self.settings = settings
        hooks = _C.EmbeddingHooks(prepare=_prepare_change, reloaded=_followers.follow_loaded_ids)
        native = _C.EmbeddingSettings(**settings._asdict())
        self.core = _C.Embedding(native, checked_device(device), hooks, saved_seed)
        self.handle = self.core.handle()
        self.note_type()

    def note_type(self) -> None:
        """Compiled code needs the type to encode constants."""
        self.key_type = KeyType.of(self.core.key_type())

    def keys(self) -> tuple[Encoded, KeyType]:
        keys, key_type = self.core.keys()
        return Encoded.of(keys), KeyType.of(key_type)

    def load(self, weight: Tensor, entries: dict[str, Tensor]) -> None:
        self.core.load(weight, list(entries.items()))
        self.note_type()

    def __reduce__(self) -> tuple[Any, ...]:
        _, *entries = self.core.save(torch.empty(0, device="meta"), False)
        return load_ids, (tuple(self.settings), dict(entries))


def load_ids(settings: tuple[Any, ...], entries: dict[str, Tensor]) -> Ids:
    """Pickles name this function."""
    own = Settings(*settings)
    ids = Ids(own, torch.device("cpu"), int(entries["seed"]) if "seed" in entries else None)
    weight = torch.empty(len(entries["keys"]), own.width, device="meta")
    ids.load(weight, {"weight": weight, **entries})
    return ids


def _prepare_change(weight: Tensor, rows: int, reassigns: bool) -> list[_C.Follower]:
    _sharing.check_change(weight, reassigns)
    if reassigns:
        _sharing.detach_aliases(weight)
    return [
        _C.Follower(tensor, fill, _sharing.shared_room(tensor, rows))
        for tensor, fill in [(weight, 0.0), *_followers.state_by_row(weight)]
    ]
