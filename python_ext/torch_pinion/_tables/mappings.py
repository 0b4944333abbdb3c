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
    name: str
    layout: list[Any]


# Keyed by the storage of a table's `lines`.
_sources: weakref.WeakKeyDictionary[UntypedStorage, _Source] = weakref.WeakKeyDictionary()


def read(descriptor: int, name: str, verify: bool) -> _C.TableFile:
    """Closes the descriptor. The mapping has one of its own, as the path may be replaced."""
    try:
        contents = _C.TableFile.read(descriptor, name, verify)
    finally:
        os.close(descriptor)
    parts = Table.of(contents.table).parts
    if contents.values is not None and contents.values.stored is not None:
        parts.append(contents.values.stored)
    _sources[parts[0].untyped_storage()] = _Source(name, _layout(parts))
    return contents


def file_of(parts: list[Tensor]) -> Any:
    """What `receive` takes, if these tensors are still exactly those of their file. Else None."""
    source = _sources.get(parts[0].untyped_storage())
    descriptor = _C.mapped_descriptor(parts[0])
    if descriptor is None or source is None or source.layout != _layout(parts):
        return None
    stamp = _stamp(descriptor)
    _C.check_mapped(parts)
    return None if _was_written(parts) else (DupFd(descriptor), source.name, stamp)


def receive(file: Any) -> _C.TableFile:
    sent, name, stamp = file
    descriptor = sent.detach()
    if _stamp(descriptor) != stamp:
        os.close(descriptor)
        raise RuntimeError(f"the file {name} was overwritten while its table was being sent")
    return read(descriptor, name, verify=False)


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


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
