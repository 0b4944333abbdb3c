"""Pinion: a PyTorch device backend with pinned memory and fast hash tensors.

Importing it does not register the device; `register()` does.
"""

from . import _version_check  # noqa: F401  (must run before the extension loads)

# isort: split
from ._hash_map import HashMap
from ._hash_tensor import HashTensor
from ._pinned import pinned_stats
from ._register import register

__all__ = ["HashMap", "HashTensor", "pinned_stats", "register"]
