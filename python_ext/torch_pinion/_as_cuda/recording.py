"""What a CUDA graph holds: calls, and the memory that they used. A replay repeats them there."""

import linecache
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from .names import program_frame


def address_of(generator: Any) -> int:
    """The same for all of Python's objects for one generator."""
    return int(generator._cdata)


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Memory:
    """A storage that a graph uses. Like CUDA's, a graph does not keep the program's alive."""

    def __init__(self, tensor: Tensor, user: str, *, is_graphs: bool) -> None:
        storage = tensor.untyped_storage()
        self.get = weakref.ref(storage)
        self.address, self.size, self.device = storage.data_ptr(), storage.nbytes(), storage.device
        self.is_graphs = is_graphs  # it was allocated during a capture
        self.kept = storage if tensor.is_cpu else None
        # What a capture computed here. Until a replay, the storage itself holds NaN.
        self.hidden: Tensor | None = None
        if not is_graphs:
            frame = program_frame()
            file, line = frame.f_code.co_filename, frame.f_lineno
            self.name = (
                f"the {tensor.dtype} tensor of shape {list(tensor.shape)} that {user} used at "
                f"{file}:{line} ({linecache.getline(file, line).strip()})"
            )

    def check(self) -> None:
        storage = self.get()
        if not self.is_graphs and (storage is None or storage.data_ptr() != self.address):
            raise RuntimeError(
                f"CUDAGraph.replay: {self.name} has been freed since the capture. A GPU would "
                "silently use whatever is at its address now. Keep the tensor, and give it new "
                "values with copy_()"
            )


Storages = dict[Memory, UntypedStorage]


class View:
    """A tensor's place in a `Memory`."""

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self.memory, self.dtype, self.requires_grad = memory, tensor.dtype, tensor.requires_grad
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()

    def within(self, storages: Storages) -> Tensor:
        memory = self.memory
        if memory not in storages:
            storage = memory.get()  # a temporary is gone, and any memory will do for it
            storages[memory] = (
                UntypedStorage(memory.size, device=memory.device) if storage is None else storage
            )
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        tensor.set_(storages[memory], *self.layout)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor.requires_grad_(self.requires_grad)


@dataclass
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]  # the positional and the named ones, with views for tensors
    results: dict[int, View]  # those that it allocates, by their position among all
    has_grad_mode: bool
    draws: tuple[torch.Generator, int] | None  # the offset is from the start of the replay

    def memories(self) -> list[Memory]:
        values = tree_leaves((self.arguments, self.results))
        return [each.memory for each in values if isinstance(each, View)]


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    last_users: dict[Memory, Call] = field(default_factory=dict)
    # By the generator's address, how far a replay advances it.
    draws: dict[int, tuple[torch.Generator, int]] = field(default_factory=dict)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.last_users.update(dict.fromkeys(call.memories(), call))

    def replay(self) -> None:
        for memory in self.last_users:
            memory.check()
        for memory in self.last_users:
            memory.hidden = None
            # A graph's own memory is not the capturing stream's to reuse.
            if memory.is_graphs and memory.device.type != "cpu" and (storage := memory.get()):
                bytes_of(storage).record_stream(torch.accelerator.current_stream(memory.device))
        starts = {key: generator.get_offset() for key, (generator, _) in self.draws.items()}
        storages: Storages = {}
        with (
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            for call in self.calls:
                if call.draws:
                    generator, offset = call.draws
                    generator.set_offset(starts[address_of(generator)] + offset)
                self._repeat(call, storages)
        for key, (generator, count) in self.draws.items():
            generator.set_offset(starts[key] + count)

    def _repeat(self, call: Call, storages: Storages) -> None:
        args, kwargs = tree_map_only(View, lambda view: view.within(storages), call.arguments)
        with torch.set_grad_enabled(call.has_grad_mode):  # some kernels save more for a backward
            results = tree_leaves(call.function(*args, **kwargs))
        for position, view in call.results.items():
            view.within(storages).copy_(results[position])
        for memory in call.memories():
            if self.last_users[memory] is call:
                storages.pop(memory, None)
