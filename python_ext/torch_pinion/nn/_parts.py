"""The entries of a sharded `state_dict`, of which each rank has only a part."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

ONE_PART = (
    "torch.save writes only one rank's part of a sharded embedding or table. Save with "
    "torch.distributed.checkpoint, or save the module that gather() returns"
)

# The ranks of each `DeviceMesh` that this process has made for such entries. One from a file is
# another object.
live_meshes = WeakIdKeyDictionary()


def is_part(entry: Any) -> bool:
    return isinstance(entry, Tensor) and hasattr(type(entry), "device_mesh")


def collected(entry: Any, rank: int | None) -> Any:
    """Every rank must call it. The entry is whole on that rank of its group, or on all with None.

    It is empty on the others. Anything but a part from this process is returned as it is.
    """
    if not is_part(entry) or (peers := live_meshes.get(entry.device_mesh)) is None:
        return entry
    own = entry.to_local()
    if rank is None:
        return peers.send(own.repeat(peers.size, *[1] * (own.dim() - 1)), [len(own)] * peers.size)
    return peers.send(own, [len(own) * (each == rank) for each in range(peers.size)])


def whole(entries: dict[str, Any]) -> dict[str, Any]:
    """For a local module or its optimizer, which may be given a sharded one's entries."""
    if not is_part(keys := entries.get("keys")):
        return entries
    if keys.device_mesh.size() == 1:  # type: ignore[union-attr]
        return {name: each.to_local() if is_part(each) else each for name, each in entries.items()}
    if keys.device_mesh not in live_meshes:  # type: ignore[union-attr]
        raise ValueError(f"it is a copy of one rank's part. {ONE_PART}")
    return {name: collected(each, None) for name, each in entries.items()}
