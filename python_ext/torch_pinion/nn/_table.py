"""The Python face of ops/embedding/table.h."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.key_types import Encoded, KeyType
from .._tables import table as hash_table
from ._guards import release_failed_steps

Entries = dict[str, Tensor]

SAME_IDS_ON_ALL_RANKS = (
    "Give every rank the same ids before wrapping the model, with from_pretrained(), a checkpoint "
    "or one training call, and set `growing = False`; or use a ShardedHashEmbedding"
)


class Settings(NamedTuple):
    width: int
    seed: int | None = None
    init_std: float = 1.0
    min_count: int = 1
    max_rows: int | None = None
    eviction: str = "lru"


class Table:
    """Belongs to one weight for life. All modules that have that weight share it."""

    # What an exported program holds in place of the handle: a copy of the ids, and `keep_rows()`.
    exported: tuple[list[Tensor], Tensor]

    def __init__(self, settings: Settings, weight: Tensor, entries: Entries | None) -> None:
        hash_table.checked_device(weight.device)
        self.settings = settings
        self.core = _C.EmbeddingTable(_C.EmbeddingSettings(*settings), weight, _HOOKS, entries)
        self.handle = self.core.handle()
        self.weight = weakref.ref(weight)
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # DDP's
        self.averages: weakref.WeakSet[Table] = weakref.WeakSet()  # they erase what this does
        # On request, and not just because a tensor with its rows was sent to another process.
        self.is_shared = _in_shared_memory(weight)
        self.load_in_progress: Any = None
        # A meta weight has no memory to free, and no other owner if the module has a stand-in.
        self._meta_weight = weight if weight.is_meta else None
        self._lookups_when_initialized = 0 if entries is None else None
        self._before_fill: tuple[_C.Initializer, int] | None = None  # with the ids' digest
        _tables[id(self)] = self
        self.note_type()

    def note_type(self) -> None:
        """Compiled code needs the type to encode constants."""
        self.key_type = KeyType.of(self.core.key_type())

    def note_rows_set(self) -> None:
        self._lookups_when_initialized = self._before_fill = None
        self.note_type()

    def keys(self) -> tuple[Encoded, KeyType]:
        keys, key_type = self.core.keys()
        return Encoded.of(keys), KeyType.of(key_type)

    def copy_of_ids(self, device: torch.device) -> hash_table.Table:
        keys, key_type = self.keys()
        # The handle is random, but does not change. torch.jit.trace compares two copies.
        return hash_table.Table.build(keys, key_type.kind, device, seed=int(self.handle))

    def load(self, entries: Entries) -> None:
        weight = cast(Tensor, self.weight())
        was_shared = self.is_shared and _in_shared_memory(weight)
        self.core.load(entries)
        self.note_rows_set()
        if was_shared:
            weight.share_memory_()

    def erase(self, ids: _C.Column) -> Tensor:
        present = self.core.erase(ids)
        for average in list(self.averages):
            average.core.erase(ids)
        return present

    def expire(self, idle_calls: int) -> int:
        count, ids = self.core.expire(idle_calls)
        for average in list(self.averages) if count > 0 else ():
            average.core.erase(ids)
        return count

    def follow(self, other: Table) -> None:
        self.core.follow(other.core)
        self.note_rows_set()

    def initialize(self, initializer: _C.Initializer, redraws: bool = True) -> None:
        old, stats = self.core.initializer(), self.core.stats()
        self.core.initialize(initializer, redraws)
        self._lookups_when_initialized = stats["lookups"]
        if initializer.scale != 0 or stats["rows"] == 0:
            self._before_fill = None
        elif old.scale != 0:
            self._before_fill = old, self.core.digest()

    def note_refill(self, is_sum: bool = False) -> None:
        """Rows that are zeroed and then restored or summed into were not being initialized."""
        if self._before_fill is None:
            return
        (old, digest), self._before_fill = self._before_fill, None
        is_step = is_sum and self._lookups_when_initialized != self.core.stats()["lookups"]
        if digest == self.core.digest() and not is_step:
            self.core.initialize(old, False)
            self._lookups_when_initialized = None

    def is_being_initialized(self) -> bool:
        """Whether nothing has used the rows since the constructor or an initializer."""
        lookups = self._lookups_when_initialized
        if lookups is not None and lookups != self.core.stats()["lookups"]:
            self._lookups_when_initialized = None
        weight = cast(Tensor, self.weight())
        return self._lookups_when_initialized is not None and weight.grad is None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """No other thread adds or moves a row meanwhile."""
        guard = self.core.read_guard()
        try:
            yield
        finally:
            guard.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.weight(), "_table")


_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


# These two take a table's `id`, as the compiler passes only constants.


@_compat.run_while_tracing
def prepare_compiling(identity: int) -> None:
    if (weight := _tables[identity].weight()) is not None:
        _compat.leave_length_open(weight)


@_compat.run_while_tracing
def prepare_export(identity: int, device: torch.device) -> None:
    table = _tables[identity]
    with _compat.outside_tracing():
        table.exported = table.copy_of_ids(device).parts, table.core.keep_rows()


def _in_shared_memory(weight: Tensor) -> bool:
    return not _C.is_private_memory(weight) and weight.is_shared()


def _check_no_ddp(weight: Any) -> None:
    table = getattr(weight, "_table", None)  # it has none while that is being made
    if table is not None and table.wrappers:
        gc.collect()  # the wrapper may be garbage
    if table is not None and table.wrappers:
        raise RuntimeError(
            "an embedding cannot admit, evict, erase or load other ids under "
            "DistributedDataParallel, as the ranks would give one row to different ids. "
            + SAME_IDS_ON_ALL_RANKS
        )


def _check_change(weight: Any, reassigns: bool) -> None:
    """Other ranks or processes have this weight's rows, but would not learn of its ids."""
    _check_no_ddp(weight)
    if weight._table.is_shared and _in_shared_memory(weight):
        raise RuntimeError(
            "an embedding in shared memory cannot admit, evict or erase ids, as the other "
            "processes would not learn of it. Admit the ids before sharing it and set "
            "`growing = False`, or work on a copy.deepcopy() of it"
        )


_HOOKS = _C.EmbeddingHooks(
    check_change=_check_change, check_load=_check_no_ddp, while_waiting=release_failed_steps
)
