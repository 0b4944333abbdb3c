"""Pinion: a PyTorch device backend with pinned memory and fast hash tensors.

Importing it does not register the device; `register()` does, or else PINION_DRIVER.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from . import _version_check  # noqa: F401  (must run before the extension loads)

# isort: split
from . import _C, _build_info, _saved, data, distributed, nn, optim, serving  # noqa: F401  (_saved is for torch.load)
from ._device.pinned import is_pinned, pin_, pinned_empty, pinned_stats, trim_pinned, unpin_
from ._device.races import RaceError, check_races, ignore_races
from ._device.register import fallback_counts, register
from ._device.syncs import SyncError, check_syncs
from ._keys.encoding import unique
from ._launch import as_cuda
from ._launch import follow_environment as _follow_environment
from ._tables.cached import CachedHashTensor
from ._tables.files import load_file, save_file
from ._tables.hash_map import HashMap
from ._tables.hash_tensor import HashTensor

__all__ = [
    "CachedHashTensor",
    "HashMap",
    "HashTensor",
    "RaceError",
    "SyncError",
    "as_cuda",
    "check_races",
    "check_syncs",
    "cmake_prefix_path",
    "data",
    "distributed",
    "fallback_counts",
    "ignore_races",
    "is_pinned",
    "load_file",
    "nn",
    "optim",
    "pin_",
    "pinned_empty",
    "pinned_stats",
    "register",
    "save_file",
    "serving",
    "trim_pinned",
    "unique",
    "unpin_",
]

__version__ = _build_info.VERSION

# For CMAKE_PREFIX_PATH. In an editable install, the built files are not beside this one.
cmake_prefix_path = os.path.dirname(_C.__file__)

if TYPE_CHECKING:
    from . import pyg as pyg
else:

    def __getattr__(name: str) -> Any:
        if name == "pyg":  # imports PyG, which is optional
            return importlib.import_module(".pyg", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_follow_environment()
