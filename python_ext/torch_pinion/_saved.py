"""Saved files name this module and these functions, so the names are part of the format.

ops/hash/saved.cpp reads and writes the same files for C++.
"""

from ._tables.hash_map import load_map
from ._tables.hash_tensor import load_tensor
from ._tables.saved_format import VERSION
from ._tables.table import load_table
from .nn._weight import load_weight

__all__ = ["VERSION", "load_map", "load_table", "load_tensor", "load_weight"]
