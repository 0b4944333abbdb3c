"""From training to a live server: a publisher writes what has changed, and readers follow it."""

from ._publisher import Publisher
from ._reader import Reader, ServedTable, Snapshot

__all__ = ["Publisher", "Reader", "ServedTable", "Snapshot"]
