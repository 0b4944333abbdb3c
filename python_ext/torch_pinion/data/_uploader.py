"""Copies batches to an accelerator through pinned memory, on a stream of its own."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _C, _compat
from .._device.pinned import is_pinned
from .._tables.hash_map import HashMap
from .._tables.hash_tensor import HashTensor
from ._batches import Leaf, map_batch


class Upload(NamedTuple):
    batch: Any
    tensors: list[Tensor]  # those that the copy stream allocated
    done: torch.Event

    def hand_over(self, device: torch.device) -> Any:
        """The batch, safe to use on the calling thread's current stream."""
        self.done.synchronize()
        stream = torch.accelerator.current_stream(device)
        for tensor in self.tensors:
            tensor.record_stream(stream)
        return self.batch


class Uploader:
    def __init__(self, device: torch.device, cores: list[int]) -> None:
        self._device, self._cores = device, cores
        # One stream for all epochs, because the allocator caches blocks per stream.
        self._stream = torch.Stream(device)

    def start(self, batch: Any) -> Upload:
        made: list[Tensor] = []
        borrowed = False

        def send(leaf: Leaf) -> Leaf:
            nonlocal borrowed
            if leaf.device.type != "cpu" or (isinstance(leaf, Tensor) and not _is_dense(leaf)):
                with source_stream:  # so the copy is ordered after the tensor's producer
                    return _copy_to(self._device, leaf)
            pinned = leaf if is_pinned(leaf) else _staged(leaf)
            borrowed |= pinned is leaf
            result = pinned.to(self._device, non_blocking=True)
            made.extend(result._parts() if isinstance(result, HashMap) else [result])
            return result

        def move(batch: Any) -> Any:
            with source_stream, _UploadsOn(self._stream, made):
                return _moved_by_itself(self._device, batch)

        source_stream = torch.accelerator.current_stream(self._device)
        with _on_cores(self._cores), self._stream:
            batch = map_batch(batch, send, move)
        upload = Upload(batch, made, self._stream.record_event())
        if borrowed:  # the loader may fill the same buffer again
            upload.done.synchronize()
        return upload

    @contextlib.contextmanager
    def placed(self) -> Iterator[None]:
        """Sets the CPU affinity of the driver's thread for the copy stream, if it has one."""
        if not self._cores or self._device.type != _compat.device_type():
            yield
            return
        _C.place_stream(self._device.index, self._stream.stream_id, self._cores)
        try:
            yield
        finally:
            _C.place_stream(self._device.index, self._stream.stream_id, [])
            self._stream.synchronize()


class _UploadsOn(TorchFunctionMode):
    """Runs the uploads in a batch's own `to` on the copy stream, to overlap the consumer's work."""

    def __init__(self, stream: torch.Stream, made: list[Tensor]) -> None:
        super().__init__()
        self._stream, self._made = stream, made

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not Tensor.to or not (args[0].is_cpu and _is_dense(args[0])):
            return func(*args, **(kwargs or {}))
        with self._stream:
            result = func(*args, **(kwargs or {}))
        if result.device == self._stream.device:
            self._stream.synchronize()  # the method may use the result next
            self._made.append(result)
        return result


def copy_on_cpu(batch: Any) -> Any:
    """Copies a batch on the CPU, so that the loader may reuse its buffers, as after an upload."""
    cpu = torch.device("cpu")
    return map_batch(
        batch, functools.partial(_copy_to, cpu), functools.partial(_moved_by_itself, cpu)
    )


def _copy_to(device: torch.device, leaf: Leaf) -> Leaf:
    """Copies a leaf. A table already on `device` is not copied, as loaders do not refill tables."""
    if isinstance(leaf, HashMap | HashTensor) or leaf.device != device:
        return leaf.to(device)
    stays_pinned = type(leaf) is Tensor and _is_dense(leaf) and leaf.is_pinned()
    return _staged(leaf) if stays_pinned else leaf.clone()


def _moved_by_itself(device: torch.device, batch: Any) -> Any:
    """Calls `to` on a copy: it may work in place, and would not copy tensors already there."""
    copied = map_batch(
        batch, lambda leaf: _copy_to(device, leaf) if leaf.device == device else leaf
    )
    moved = copied.to(device)
    return copied if moved is None else moved


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _staged(leaf: Leaf) -> Leaf:
    if type(leaf) is not Tensor:
        return leaf.pin_memory()
    pinned = torch.empty_like(leaf, pin_memory=True)
    lazy = leaf.is_conj() or leaf.is_neg() or not _compat.has_own_memory(leaf)
    if lazy or leaf.stride() != pinned.stride() or leaf.requires_grad:
        return pinned.copy_(leaf)
    # copy_() would start a second OpenMP pool, which would compete with the consumer's for cores.
    _C.copy_bytes(pinned, leaf)
    return pinned


@contextlib.contextmanager
def _on_cores(cores: list[int]) -> Iterator[None]:
    """Sets CPU affinity only temporarily, so the loader's threads and workers do not inherit it."""
    if not cores:
        yield
        return
    previous = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # a container may forbid it
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, previous)
