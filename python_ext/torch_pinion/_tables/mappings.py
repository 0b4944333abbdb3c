"""Maps the files of tables, and hands them to other processes, which then share their pages."""

import os
import re
import weakref
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from .. import _C
from .table import Table


class _Source(NamedTuple):
    descriptor: int
    name: str
    layout: list[Any]


# Keyed by the storage of a table's `lines`. The file stays open, as its path may be replaced.
_sources: weakref.WeakKeyDictionary[UntypedStorage, _Source] = weakref.WeakKeyDictionary()


def read(descriptor: int, name: str, verify: bool) -> _C.TableFile:
    """Takes over the descriptor."""
    try:
        contents = _C.TableFile.read(descriptor, name, verify)
    except BaseException:
        os.close(descriptor)
        raise
    parts = Table.of(contents.table).parts
    if contents.values is not None and contents.values.stored is not None:
        parts.append(contents.values.stored)
    storage = parts[0].untyped_storage()
    _sources[storage] = _Source(descriptor, name, _layout(parts))
    weakref.finalize(storage, os.close, descriptor).atexit = False
    return contents


def file_of(parts: list[Tensor]) -> Any:
    """What `receive` takes, if these tensors are still exactly those of their file. Else None."""
    source = _sources.get(parts[0].untyped_storage())
    if source is None or source.layout != _layout(parts) or _was_written(parts):
        return None
    return DupFd(source.descriptor), source.name


def receive(file: Any) -> _C.TableFile:
    descriptor, name = file
    return read(descriptor.detach(), name, verify=False)


def _layout(parts: list[Tensor]) -> list[Any]:
    return [(part.data_ptr(), part.shape, part.stride(), part.dtype) for part in parts]


def _was_written(parts: list[Tensor]) -> bool:
    """Whether any mapped page was written, by any code: the kernel then counts it as anonymous."""
    try:
        regions = re.findall(
            r"^(\w+)-(\w+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)",
            Path("/proc/self/smaps").read_text(errors="replace"),
            re.MULTILINE | re.DOTALL,
        )
    except OSError:
        return True
    spans = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in parts]
    private = [
        int(anonymous) + int(swapped)
        for start, end, anonymous, swapped in regions
        if any(begin < int(end, 16) and int(start, 16) < stop for begin, stop in spans)
    ]
    return not private or any(private)
