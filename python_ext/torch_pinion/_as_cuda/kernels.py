"""Runs a function of CPU tensors as if it were one kernel on the current stream."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from .. import _C
from .capture import capture_on
from .recording import bytes_of


def launch(name: str, tensors: list[Tensor], run: Callable[[list[Tensor]], None]) -> None:
    """`run` gets copies of the tensors that share memory as they do, and may change those.

    A graph that is being captured calls it again at each replay.
    """
    if capture := capture_on():
        with _disable_current_modes():
            capture.record(name, lambda *each: _run(name, list(each), run), tensors, {}, tensors)
    else:
        _run(name, tensors, run)


def _run(name: str, tensors: list[Tensor], run: Callable[[list[Tensor]], None]) -> None:
    storages = [each.untyped_storage() for each in tensors]
    before: dict[UntypedStorage, Tensor] = {}
    after: dict[UntypedStorage, Tensor] = {}

    def views(copies: dict[UntypedStorage, Tensor]) -> list[Tensor]:
        return [
            torch.empty(0, dtype=each.dtype, device="cpu").set_(
                copies[storage].untyped_storage(), each.storage_offset(), each.shape, each.stride()
            )
            for each, storage in zip(tensors, storages, strict=True)
        ]

    def compute() -> None:
        before.update({each: bytes_of(each).to("cpu", copy=True) for each in set(storages)})
        after.update({storage: each.clone() for storage, each in before.items()})
        run(views(after))

    def write_back() -> None:
        for storage, contents in after.items():
            if not torch.equal(before[storage], contents):
                bytes_of(storage).copy_(contents)

    _C.run_as_kernel(name, tensors, False, compute)
    versions = zip(tensors, views(before), views(after), strict=True)
    changed = [each for each, old, new in versions if not _contents(old).equal(_contents(new))]
    _C.run_as_kernel(name, changed, True, write_back)


def _contents(tensor: Tensor) -> Tensor:
    """As bytes, in which NaN equals itself."""
    return tensor.unsqueeze(-1).view(torch.uint8)
