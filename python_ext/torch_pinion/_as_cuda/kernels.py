"""Runs a function of CPU tensors as if it were one kernel on the current stream."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _C


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def launch(name: str, tensors: list[Tensor], run: Callable[[list[Tensor]], None]) -> None:
    """`run` gets copies of the tensors that share memory as they do, and may change those.

    A graph that is being captured calls it again at each replay.
    """

    def on_copies() -> list[int]:
        storages = {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors}
        before = {key: _bytes_of(each).to("cpu", copy=True) for key, each in storages.items()}
        after = {key: each.clone() for key, each in before.items()}

        def views(copies: dict[int, Tensor]) -> list[Tensor]:
            return [
                torch.empty(0, dtype=each.dtype, device="cpu").set_(
                    copies[each.untyped_storage()._cdata].untyped_storage(),
                    each.storage_offset(),
                    each.shape,
                    each.stride(),
                )
                for each in tensors
            ]

        run(views(after))
        for key, storage in storages.items():
            if not torch.equal(before[key], after[key]):
                _bytes_of(storage).copy_(after[key])
        pairs = zip(map(_contents, views(before)), map(_contents, views(after)), strict=True)
        return [position for position, pair in enumerate(pairs) if not torch.equal(*pair)]

    _C.run_as_kernel(name, tensors, on_copies)


def _contents(tensor: Tensor) -> Tensor:
    """As bytes, in which NaN equals itself."""
    return tensor.unsqueeze(-1).view(torch.uint8)
