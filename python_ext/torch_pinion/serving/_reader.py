"""`Reader`: the Python face of libpinion_serving."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from .. import _C, _compat
from .._keys.bags import for_each_id, read_call
from .._keys.column import Column
from .._keys.containers import check_count, read_column
from .._keys.encoding import simple_column
from .._tables.files import FilePath, encoded_path


class ServedTable:
    """Called as its module was, it gives what that gave in eval mode, on the CPU.

    One from a reader follows each refresh. One from a snapshot keeps that version.
    """

    def __init__(self, tables: Snapshot, name: str) -> None:
        self._tables, self._name = tables, name

    def _now(self) -> _C.ServedTable:
        return self._tables._now().table(self._name)

    def _for_call(self) -> _C.ServedTable:
        if _compat.has_tracing_mode() or _compat.is_jit_tracing() or _compat.in_functorch():
            raise RuntimeError(
                "a reader cannot be traced, exported or used in torch.func. Look the ids up first, "
                "and pass the rows to the traced code"
            )
        return self._now()

    @_compat.never_traced
    def __call__(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        if (table := self._for_call()).mode:
            return _pool(table, ids, offsets, per_sample_weights, table.mode)
        if offsets is not None or per_sample_weights is not None:
            raise TypeError(f"{self._name!r} is no bag, so it takes only ids. Use pool()")
        return for_each_id(ids, lambda own: table.look_up(_read(table, own), None))

    @_compat.never_traced
    def pool(
        self, ids: Any, offsets: Any = None, per_sample_weights: Any = None, mode: str | None = None
    ) -> Tensor:
        """Returns a row for each bag, as a `HashEmbeddingBag` with this mode would.

        By default the mode is the published bag's, or else "mean".
        """
        if mode not in ("sum", "mean", None):
            raise ValueError(f"mode must be 'sum' or 'mean', not {mode!r}")
        table = self._for_call()
        return _pool(table, ids, offsets, per_sample_weights, mode or table.mode or "mean")

    @_compat.never_traced
    def find(self, ids: Any) -> Tensor:
        """Returns -1 for each id without a row, and for the others their rows in a saved file.

        For a published table, only the sign has a meaning.
        """
        table = self._for_call()
        return table.find(_read(table, ids))

    def __len__(self) -> int:
        return self._now().size


def _read(table: _C.ServedTable, ids: Any) -> Any:
    if type(ids) is Tensor:
        return ids
    if not isinstance(ids, Column):
        check_count(ids)
        ids = simple_column(ids, table.kind) or read_column(ids)
    return ids.native


def _pool(table: _C.ServedTable, ids: Any, offsets: Any, weights: Any, mode: str) -> Tensor:
    flat, bags = read_call(ids, offsets, weights, table.include_last_offset, mode == "mean")
    return table.look_up(_read(table, flat), bags)


class Snapshot(Mapping[str, ServedTable]):
    """All tables at one version, by name. It keeps that version's memory."""

    def __init__(self, now: Callable[[], _C.Snapshot]) -> None:
        self._now = now

    @property
    def version(self) -> int:
        """0 until anything has been published."""
        return self._now().version

    def __getitem__(self, name: str) -> ServedTable:
        if not isinstance(name, str):
            raise KeyError(name)
        self._now().table(name)
        return ServedTable(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._now().names())

    def __len__(self) -> int:
        return len(self._now().names())

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a snapshot cannot be pickled or copied. Pass its reader instead")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(version={self.version}, tables={list(self)})"


class Reader(Snapshot):
    """Serves a publisher's folder, from its newest complete version on. Any thread may use it.

    A file from `save_file` opens as version 1, with one table whose name is "".
    """

    def __init__(self, folder: FilePath) -> None:
        self._path = os.path.join(os.getcwdb(), encoded_path(folder))
        self._core = _C.Reader(self._path)
        super().__init__(self._core.snapshot)

    @property
    def newest(self) -> int:
        """The newest version of which the reader has last seen any file."""
        return self._core.newest

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the folder anew."""
        return Reader, (self._path,)

    @_compat.never_traced
    def refresh(self) -> int:
        """Moves to the newest complete version, and returns its number. Lookups go on meanwhile.

        A file that is missing or cut short is waited for. If a damaged or foreign one keeps the
        reader from moving at all, this raises `ValueError`, and the reader serves what it had.
        """
        return self._core.refresh()

    def snapshot(self) -> Snapshot:
        """Returns the present version, for several lookups that must all see the same one."""
        own = self._core.snapshot()
        return Snapshot(lambda: own)
