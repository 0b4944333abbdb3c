"""`save_file` and `load_file`: tables as safetensors files, which are mapped rather than read."""

import os
from typing import cast

import torch

from .. import _C, _compat
from . import mappings
from .hash_map import HashMap
from .hash_tensor import HashTensor, of_file
from .table import checked_device

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def encoded_path(path: FilePath) -> bytes:
    if not (name := os.fsencode(path)) or b"\0" in name:
        raise ValueError("the path is empty, or has a null byte")
    return name


@_compat.never_traced
def save_file(table: HashMap | HashTensor, path: FilePath) -> None:
    """Writes a table as a safetensors file. If this fails or is killed, the old file stays whole.

    The file holds the keys, the hash table and the values, but no gradients or attributes.
    """
    if isinstance(table, HashMap):
        saved = table._core.for_saving()
        contents = _C.TableFile(saved.table, saved.reserved, None)
    elif isinstance(table, HashTensor):
        contents = _C.TableFile(table._table.native, 0, table._as_stored.native)
    else:
        raise TypeError(
            f"save_file takes a HashMap or a HashTensor, not {type(table).__name__}. "
            "For an embedding, save its table()"
        )
    contents.write(encoded_path(path))


@_compat.never_traced
def load_file(
    path: FilePath, device: torch.device | str | int | None = None, verify: bool = True
) -> HashMap | HashTensor:
    """Maps a file from `save_file`. Nothing is rebuilt, and no change reaches the file.

    Args:
        path: The file, which may be replaced or deleted while the table is in use.
        device: Copies the table there. By default it stays in the file, and is a CPU table.
        verify: Reads the whole file, and raises `ValueError` if anything is damaged. Otherwise only
            the header is read and checked.
    """
    target = checked_device("cpu" if device is None else device)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
    contents = mappings.read(descriptor, repr(os.fsdecode(path)), bool(verify))
    if contents.values is None:
        return HashMap._of(contents.map()).to(target)
    return cast(HashTensor, of_file(HashTensor, contents).to(target))
