"""Pickles of version 0.1 name this module and its function, so those are part of their format."""

from typing import Any

from torch import Tensor


def load_ids(settings: tuple[Any, ...], entries: dict[str, Tensor]) -> Any:
    """The embedding makes its table from these once its weight has been unpickled too."""
    return settings, entries
