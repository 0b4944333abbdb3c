"""Captures a CUDA graph, and refuses what CUDA's capture does.

Each call does run, as only the kernel knows its results' shapes. The end of the capture takes all
effects back, so that the program sees none.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C
from .._device import syncs
from .names import NAME, refuse
from .recording import Call, Memory, Recording, View, address_of, bytes_of

_aten = torch.ops.aten
_NOT_PERMITTED = "operation not permitted when stream is capturing"

_StreamKey = tuple[int, int]
_captures: list["Capture"] = []
# Graphs that share a pool use each other's memory, as a backward pass does that of its forward.
_graph_memory: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()


def _key(stream: torch.Stream) -> _StreamKey:
    return stream.device_index, stream.stream_id


def capture_on(stream: torch.Stream | None = None) -> "Capture | None":
    """The capture that the stream, or else the current one, takes part in."""
    for capture in _captures:
        if _key(stream or torch.accelerator.current_stream()) in capture.clocks:
            return capture
    return None


def _on_hidden_wait(cause: str) -> None:
    if capture := capture_on():
        capture.fail(f"{_NOT_PERMITTED}: {cause} makes the host wait")


def _on_stream_call(call: str, stream: torch.Stream | None, event: int) -> None:
    if call == "pinion":
        if capture_on():
            refuse("a capture of Pinion's own calls, other than lookups in tables")
        return
    for capture in _captures:
        capture.hear(call, _key(stream) if stream else None, event)


def _unobserved(action: Callable[[], None]) -> None:
    with _disable_current_modes():
        _C.run_as_kernel("a capture", [], False, action)


def _is_ours(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == NAME


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class Capture(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.origin = _key(torch.accelerator.current_stream())
        # For each stream in the capture, how many calls of each stream it has waited for.
        self.clocks: dict[_StreamKey, Counter[_StreamKey]] = {self.origin: Counter()}
        self.recording = Recording()
        self._events: dict[int, Counter[_StreamKey] | None] = {}  # None if outside the capture
        self._memory: weakref.WeakKeyDictionary[UntypedStorage, Memory] = (
            weakref.WeakKeyDictionary()
        )
        self._before: dict[Memory, Tensor | None] = {}  # None for what it has allocated
        self._generators: dict[int, tuple[torch.Generator, Tensor, int]] = {}
        self._thread, self._has_failed = threading.get_ident(), False
        self._entered = contextlib.ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would otherwise import the compiler."""
        return False

    def begin(self) -> None:
        _unobserved(torch.accelerator.synchronize)
        self._mark = _C.mark_accesses()
        self._offset_in(_C.generator(self.origin[0]))
        if "torch._dynamo" in sys.modules:  # a compiled kernel would pass by the dispatcher
            self._entered.enter_context(torch.compiler.set_stance("force_eager"))
        self._entered.enter_context(syncs.watching(_on_hidden_wait))
        self._entered.enter_context(self)
        _captures.append(self)
        _C.listen_to_streams(_on_stream_call)

    def end(self) -> Recording:
        _captures.remove(self)
        _C.listen_to_streams(_on_stream_call if _captures else None)
        self._entered.close()
        torch.accelerator.synchronize()
        _C.forget_accesses_since(self._mark)
        _unobserved(self._take_back)
        if self._has_failed:
            self.fail("operation failed due to a previous error during capture")
        if any(clock[key] > self.clocks[self.origin][key] for key, clock in self.clocks.items()):
            self.fail("capturing stream has unjoined work")
        return self.recording

    def _take_back(self) -> None:
        for generator, state, _ in self._generators.values():
            generator.set_state(state)
        for memory, before in self._before.items():
            if (storage := memory.get()) is None or storage.nbytes() != memory.size:
                continue
            if before is not None:
                bytes_of(storage).copy_(before)
            else:
                memory.hidden = bytes_of(storage).to("cpu", copy=True)
                bytes_of(storage).copy_(torch.full_like(memory.hidden, 255))

    def fail(self, message: str) -> NoReturn:
        self._has_failed = True
        raise torch.AcceleratorError(f"CUDA error: {message}")

    def hear(self, call: str, stream: _StreamKey | None, event: int) -> None:
        clock, recorded = self.clocks.get(stream or (-1, -1)), self._events.get(event)
        if call == "record":
            self._events[event] = None if clock is None else clock.copy()
            if clock is None and threading.get_ident() != self._thread:
                del self._events[event]  # a backend's thread, whose work a GPU would capture too
        elif call != "wait":
            if recorded is not None:
                self.fail("operation not permitted on an event last recorded in a capturing stream")
            if clock is not None or not (stream or event):
                self.fail(f"{_NOT_PERMITTED}: {call}()")
        elif stream and recorded is not None:
            if stream[1] == 0:
                self.fail(
                    "operation would make the legacy stream depend on a capturing blocking stream"
                )
            self.clocks[stream] = (clock or Counter()) | recorded
        elif clock is not None and event in self._events:
            self.fail("dependency created on uncaptured work in another stream")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(each is not Tensor for each in types):
            return NotImplemented  # a subclass calls operators on its inner tensors
        if not any(map(_is_ours, tree_leaves((args, kwargs)))) or capture_on() is not self:
            return op(*args, **kwargs)
        if op is _aten.lift_fresh.default:
            self.fail(f"{_NOT_PERMITTED}: a copy of Python's values makes the host wait")
        if _launches_through_operators(op):
            with self:
                return op.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *args, **kwargs
                )
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = _tensors([named.get(name) for name in _written_arguments(op)])
        function, generator = op, None
        if op.namespace == "c10d":
            if op.name().startswith(("c10d::send", "c10d::recv")):
                refuse(f"{op.name()} in a CUDA graph")
            function = functools.partial(_finished, op)
        elif op is _aten.copy_.default and any(t.is_cpu and not t.is_pinned() for t in args[:2]):
            _refuse_pageable_copy()
        elif op is _aten._to_copy.default and _is_ours(args[0]) != _is_ours(
            device := kwargs.get("device", args[0].device)
        ):
            is_async = kwargs.get("non_blocking", False)
            dtype, pinned = kwargs.get("dtype"), is_async and _is_ours(args[0])
            with self:
                target = torch.empty_like(args[0], device=device, dtype=dtype, pin_memory=pinned)
                return _aten.copy_.default(target, args[0], is_async)
        elif torch.Tag.nondeterministic_seeded in op.tags:
            generator = named.get("generator") or _C.generator(self.origin[0])
        return self.record(op.name(), function, args, kwargs, written, generator)

    def record(
        self,
        name: str,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        written: list[Tensor],
        generator: torch.Generator | None = None,
    ) -> Any:
        """Calls the function, which may change only `written`. Replays call it again."""
        inputs = _tensors((args, kwargs))
        if any(each.layout != torch.strided or each.is_nested for each in inputs):
            refuse(f"{name} on sparse or nested tensors in a CUDA graph")
        _unobserved(lambda: self._prepare(name, inputs, written))
        draws = (generator, self._offset_in(generator)) if generator else None
        result = _run(function, args, kwargs)
        if generator:
            _, count = self.recording.draws.get(address_of(generator), (generator, 0))
            count = max(count, self._offset_in(generator))
            self.recording.draws[address_of(generator)] = generator, count
        made = {
            position: View(each, self._allocated(each))
            for position, each in enumerate(tree_leaves(result))
            if isinstance(each, Tensor) and _has_memory(each) and self._find(each) is None
        }
        for memory, storage in ((self._find(each), each.untyped_storage()) for each in written):
            if memory and not memory.size:  # the kernel has resized its out= argument
                memory.address, memory.size = storage.data_ptr(), storage.nbytes()
        if _launches(name, bool(made or written), result):
            arguments = tree_map_only(Tensor, self._described, (args, kwargs))
            self.recording.add(Call(function, arguments, made, torch.is_grad_enabled(), draws))
            stream = _key(torch.accelerator.current_stream())
            self.clocks[stream][stream] += 1
        return result

    def _prepare(self, name: str, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in inputs:
            if tensor._is_zerotensor() or self._find(tensor):
                continue
            storage = tensor.untyped_storage()
            if (memory := _graph_memory.get(storage)) is not None:
                self._memory[storage], memory.kept = memory, storage
                if memory.hidden is not None:  # a kernel may not survive the indices -1
                    self._save(tensor)
                    bytes_of(storage).copy_(memory.hidden)
            elif not tensor.is_cpu or tensor.is_pinned():
                self._memory[storage] = Memory(tensor, name, is_graphs=False)
        for tensor in written:
            self._save(tensor)

    def _save(self, tensor: Tensor) -> None:
        if (memory := self._find(tensor)) and memory not in self._before:
            self._before[memory] = bytes_of(tensor.untyped_storage()).to("cpu", copy=True)

    def _find(self, tensor: Tensor) -> Memory | None:
        return None if tensor._is_zerotensor() else self._memory.get(tensor.untyped_storage())

    def _allocated(self, tensor: Tensor) -> Memory:
        memory, storage = Memory(tensor, "", is_graphs=True), tensor.untyped_storage()
        self._memory[storage] = _graph_memory[storage] = memory
        self._before[memory] = None
        return memory

    def _described(self, tensor: Tensor) -> View | Tensor:
        """A kernel gets a CPU scalar by value, so a replay does not see a later change of it."""
        return View(tensor, memory) if (memory := self._find(tensor)) else tensor.detach().clone()

    def _offset_in(self, generator: torch.Generator) -> int:
        start = generator, generator.get_state(), generator.get_offset()
        *_, first = self._generators.setdefault(address_of(generator), start)
        return generator.get_offset() - first


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor._is_zerotensor()


def _refuse_pageable_copy() -> NoReturn:
    raise RuntimeError(
        "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor "
        "is pinned. Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
    )


@functools.cache
def _written_arguments(op: Any) -> list[str]:
    """Schemas mark neither the outputs of collectives nor batch norm's running statistics."""
    if torch.Tag.inplace_view in op.tags or op is _aten.record_stream.default:
        return []
    return [
        each.name
        for each in op._schema.arguments
        if each.is_write or each.name.startswith("running_") or op.namespace == "c10d"
    ]


def _launches(name: str, writes: bool, result: Any) -> bool:
    """Whether a GPU would get work. A call that neither writes nor returns is an assertion."""
    if name.startswith(("aten::empty", "aten::new_empty", "aten::record_stream")):
        return False
    return writes or result is None


def _launches_through_operators(op: Any) -> bool:
    """Whether its own code runs only once, at the capture, as that of a custom operator does."""

    def has(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    if op.namespace in ("aten", "c10d", "pinion"):
        return has("CompositeImplicitAutograd") and not (has("CPU") or has("PrivateUse1"))
    return has("PrivateUse1") or not has("CPU")


def _finished(collective: Any, *args: Any, **kwargs: Any) -> Any:
    result = collective(*args, **kwargs)
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject) and (work := torch.distributed.Work.unbox(each)):
            work.wait()
    return result


def _run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The inputs' values do not matter yet, so an error that is due to them must wait too."""
    try:
        return function(*args, **kwargs)
    except (NotImplementedError, torch.AcceleratorError, torch.OutOfMemoryError):
        raise
    except (IndexError, RuntimeError) as error:
        originals: dict[int, Tensor] = {}

        def without_values(tensor: Tensor) -> Tensor:
            empty = torch.empty_like(tensor, device="meta") if _is_ours(tensor) else tensor
            originals[id(empty)] = tensor
            return empty

        try:
            meta_args, meta_kwargs = tree_map_only(Tensor, without_values, (args, kwargs))
            shapes = function(*meta_args, **meta_kwargs)
        except Exception:
            raise error from None
        return tree_map_only(
            Tensor,
            lambda each: originals.get(id(each), torch.zeros_like(each, device=NAME)),
            shapes,
        )
