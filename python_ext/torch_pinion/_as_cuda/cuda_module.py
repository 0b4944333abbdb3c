"""Replaces the functions and classes of `torch.cuda`. Any that it does not know is refused."""

import contextlib
import enum
import functools
import inspect
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._device import module
from . import graphs, memory, streams
from .names import NAME, for_the_program, refusing, translate, translating, true_type, wrap

# Libraries check the compute capability to decide whether to use bfloat16.
CAPABILITY = 8, 0

# PyTorch calls these before it uses CUDA itself, so it must still get the real results.
_QUESTIONS = ("is_available", "is_initialized", "device_count")

# PyTorch's own work as they are, through the names that are replaced.
_KEPT = ("cudaStatus", "execute_on_streams", "make_graphed_callables", "memory_summary")

# In a forked worker, where CUDA cannot start, these do nothing. The values make their results.
_IDLE_IN_A_FORK: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all"), type(None)),
    **dict.fromkeys(("set_rng_state", "set_rng_state_all", "empty_cache"), type(None)),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated"), int),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), int),
    **dict.fromkeys(("memory_stats", "memory_stats_as_nested_dict"), dict),
}

_REFUSED_MODULES = ("gds", "green_contexts", "graph_annotations", "nccl", "profiler", "tunable")


@dataclass(frozen=True)
class Properties:
    """The limits are those of capability 8.0."""

    name: str
    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = 108
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    L2_cache_size: int = 40 << 20
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    xcc_count: int = 1

    @property
    def gcnArchName(self) -> str:
        return self.name


def _properties(device: Any = None) -> Properties:
    if isinstance(device, int) and not 0 <= device < module.device_count():
        raise AssertionError("Invalid device id")
    index = module._index(device)
    name = module.get_device_name(index)
    return Properties(name, memory.total_memory(index), uuid.UUID(int=index + 1), index)


class _Device:
    def __init__(self, device: Any) -> None:
        is_number = isinstance(device, int)
        self.idx, self.prev_idx = device if is_number else module._index(translate(device)), -1

    def __enter__(self) -> None:
        self.prev_idx = module.current_device()
        _set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        _set_device(self.prev_idx)


class _DeviceOf(_Device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if true_type(obj.device) == NAME else -1)


class _StreamContext(contextlib.ExitStack):
    def __init__(self, stream: torch.Stream | None) -> None:
        super().__init__()
        self.stream = stream

    def __enter__(self) -> Any:
        self.enter_context(module.stream(self.stream))


def _set_device(device: Any) -> None:
    if isinstance(device, int) and device >= module.device_count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    if not isinstance(device, int) or device >= 0:
        module.set_device(translate(device))


def _set_rng_state(new_state: Tensor, device: Any = None) -> None:
    _C.generator(module._index(device)).set_state(new_state)


def _set_rng_state_all(new_states: Any) -> None:
    for index, state in enumerate(new_states):
        _set_rng_state(state, index)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _unless_forked(function: Callable[..., Any], result: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if module.is_initialized() else result()

    return call


def _replacements() -> dict[str, Any]:
    own: dict[str, Any] = {name: getattr(module, name) for name in module.__all__}
    del own["get_amp_supported_dtype"]
    own |= {
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: _properties(device) and CAPABILITY,
        "get_arch_list": lambda: ["sm_{}{}".format(*CAPABILITY)],
        "is_tf32_supported": lambda: True,
        "can_device_access_peer": lambda device, peer_device: False,
        "device": _Device,
        "device_of": _DeviceOf,
        "set_device": _set_device,
        "StreamContext": _StreamContext,
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": _set_rng_state_all,
        "_sleep": module._sleep,
        "ipc_collect": _nothing,
    }
    own |= streams.NAMES | graphs.NAMES | memory.NAMES
    return own | {name: _unless_forked(own[name], make) for name, make in _IDLE_IN_A_FORK.items()}


def _refuse_missing_members(ours: type, original: type) -> None:
    for name in dir(original):
        if not name.startswith("_") and not hasattr(ours, name) and name != "priority":
            setattr(ours, name, staticmethod(refusing(f"torch.cuda.{original.__name__}.{name}")))


def _refuse_the_rest(home: Any, known: set[str]) -> None:
    for name, value in list(vars(home).items()):
        is_torchs = str(getattr(value, "__module__", "")).startswith("torch.cuda")
        if name.startswith("_") or name in known or not (is_torchs and callable(value)):
            continue
        refuse = for_the_program(refusing(f"{home.__name__}.{name}"))
        if inspect.isfunction(inspect.unwrap(value)) and not isinstance(value, type):
            wrap(name, refuse, home)
        elif isinstance(value, type) and not (
            issubclass(value, enum.Enum | BaseException) or name.endswith(("Storage", "Tensor"))
        ):
            value.__new__ = staticmethod(refusing(f"torch.cuda.{name}"))  # type: ignore[method-assign]


def install() -> None:
    cuda, own = torch.cuda, _replacements()
    for name in ("Stream", "Event", "CUDAGraph"):
        _refuse_missing_members(own[name], getattr(cuda, name))
    homes = cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs
    for name, value in own.items():
        if name in _QUESTIONS:
            wrap(name, for_the_program(value), cuda)
        elif owners := [home for home in homes if hasattr(home, name)]:
            replacement: Callable[..., Any] = (
                value if isinstance(value, type) else translating(value)
            )
            wrap(name, lambda _: replacement, *owners)  # noqa: B023
    cuda.default_generators = tuple(map(_C.generator, range(module.device_count())))  # type: ignore[assignment]
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        wrap(name, lambda _: _nothing, cuda.nvtx)
    for name in ("start", "stop"):
        wrap(name, lambda _: _nothing, cuda.profiler)
    for name in ("_cuda_clearCublasWorkspaces", "_host_emptyCache"):  # libraries call them
        wrap(name, lambda _: _nothing, torch._C)
    others = (sys.modules.get(f"torch.cuda.{name}") for name in _REFUSED_MODULES)
    for home in (*homes, *filter(None, others)):
        _refuse_the_rest(home, {*own, *_KEPT} if home in homes else {"profile", "version"})
    for name in filter(lambda name: name.endswith("Tensor"), dir(cuda.sparse)):
        setattr(cuda.sparse, name, refusing(f"torch.cuda.sparse.{name}"))
    streams.install()
