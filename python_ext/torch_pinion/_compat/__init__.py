"""Every use of PyTorch's private Python API, and every difference between its versions."""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

# What `__torch_function__` gets for an assignment to `.data`.
SET_DATA: Callable[..., None] = vars(torch._C.TensorBase)["data"].__set__

# The code in which `nn.init.trunc_normal_` writes its tensor.
TRUNCATED_NORMAL = torch.nn.init._no_grad_trunc_normal_.__code__

# The operators under `Tensor.to` and `Tensor.pin_memory`.
TO_COPY, PIN_MEMORY = torch.ops.aten._to_copy.default, torch.ops.aten._pin_memory.default


def device_type() -> str:
    """The PrivateUse1 device's name."""
    return torch._C._get_privateuse1_backend_name()


def register_device_module(name: str, module: ModuleType) -> None:
    torch._register_device_module(name, module)
    # This makes PyTorch mark the device as initialised. Until then it skips `synchronize()`.
    torch.accelerator.current_device_index()


def has_device_module(name: str) -> bool:
    return name in vars(torch) or f"torch.{name}" in sys.modules


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the module now, or else once something has imported it."""
    if name in sys.modules:
        action(importlib.import_module(name))  # waits if another thread is importing it
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        # Ask the later finders, which may watch the same module or find an editable install.
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in behind)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may load other modules too
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def is_data_loader_iterator(value: object) -> bool:
    return isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter)


def process_reducer(cls: type) -> Callable[[Any], Any]:
    """How `torch.multiprocessing` pickles the class for another process."""
    return cast(Callable[[Any], Any], ForkingPickler._extra_reducers[cls])  # type: ignore[attr-defined]


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """In the shared memory of the current sharing strategy."""
    return cast(torch.UntypedStorage, torch.UntypedStorage._new_shared(size))


def in_pinning_thread() -> bool:
    """Whether this is the thread of a DataLoader with `pin_memory=True`."""
    return torch.multiprocessing._get_thread_name() == "pt_data_pin"


def compute_alone_on_this_thread() -> None:
    """Like `torch.set_num_threads(1)`, but without affecting threads that start later."""
    torch.get_num_threads()  # initialises the count now, or the first operator would reset it
    if set_count := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
        set_count(1)


def make_wrapper(
    cls: type[T],
    like: Tensor,
    device: torch.device,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> T:
    """A tensor of class `cls` without memory, by default with the shape and strides of `like`."""
    return Tensor._make_wrapper_subclass(
        cls,
        like.shape if size is None else size,
        strides=like.stride() if stride is None else stride,
        storage_offset=like.storage_offset(),
        dtype=like.dtype,
        device=device,
    )


def make_dense_wrapper(
    cls: type[T], size: Sequence[int], dtype: torch.dtype, device: torch.device
) -> T:
    return Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=device)


def may_overlap(tensor: Tensor, other: Tensor) -> bool:
    """Whether they share storage. False in compiled code, which reads all before it writes."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


def has_own_memory(tensor: Tensor) -> bool:
    """False for subclasses that only wrap other tensors, and for tensors of zeros without data."""
    wraps = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not (wraps or tensor._is_zerotensor()) and torch._C._has_storage(tensor)


def without_torch_function() -> AbstractContextManager[Any]:
    """Calls inside it skip the `__torch_function__` of tensor subclasses."""
    return cast(AbstractContextManager[Any], torch._C.DisableTorchFunctionSubclass())


def functions_named(name: str) -> list[Callable[..., Any]]:
    """`torch.NAME` and `Tensor.NAME` as `__torch_function__` gets them, even if patched since."""
    return [getattr(torch._C._VariableFunctions, name), getattr(Tensor, name)]


def never_traced(function: F) -> F:
    """Like `torch.compiler.disable`, but without importing Dynamo, which takes a second."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # Skip the wrapper's frame, or Dynamo would compile it, with guards on its arguments.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(cast(Any, call).__code__, skip)
    return cast(F, call)


def run_while_tracing(function: F) -> F:
    """Like `torch.compiler.assume_constant_result`, but without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_exporting() -> bool:
    """PyTorch 2.11 traces `torch.compiler.is_exporting()` as true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _graph_being_traced() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def tracing_a_subgraph() -> bool:
    """Whether the compiler is inside `torch.cond`, a checkpoint or the like."""
    return not _graph_being_traced().is_root_tracer()


def notes_on_this_graph() -> set[str]:
    return cast(set[str], vars(_graph_being_traced()).setdefault("_pinion_notes", set()))


def as_plain_tangent(values: Tensor) -> Tensor:
    """Gives AOTAutograd a plain tensor as a subclass's gradient, which it tries to flatten."""
    tangent = values.detach()
    tangent.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
    return tangent


def describe_for_cache(tensors: Sequence[Tensor], context: str) -> str:
    """A cache key: everything about a subclass and its inner tensors that affects a graph."""
    facts = [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.requires_grad)
        for t in tensors
    ]
    return f"{context} {facts}"


def replace_tensors(cls: type[T], replace: Callable[[T], Tensor], tree: Any) -> Any:
    """Maps the instances of `cls` in nested lists, tuples and dicts."""
    return _pytree.tree_map_only(cls, replace, tree)


def base_name(name: str) -> str:
    """The "add" of "aten::add.Tensor"."""
    return name.removeprefix("aten::").partition(".")[0]


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of an ATen operator writes to."""
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return leaves(written)


def has_out_arguments(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator's composite kernel, as autograd would have outside inference mode."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def format_wrapper(wrapper: Tensor, values: Tensor) -> str:
    """The repr of a tensor that has no memory of its own, showing `values`."""
    if values.is_meta or type(values) is not Tensor:  # the compiler logs tensors that have no data
        return f"{type(wrapper).__name__}(..., size={tuple(values.shape)}, dtype={values.dtype})"
    contents = torch._tensor_str._tensor_str(values, len(type(wrapper).__name__) + 1)
    return cast(str, torch._tensor_str._str(wrapper, tensor_contents=contents))


def write_count(tensor: Tensor) -> int:
    """How often the tensor or a view of it has been written."""
    return 0 if tensor.is_inference() else tensor._version


def traced_only_inline(function: F) -> F:
    """Dynamo may trace it as a part of its caller, but never compiles it or its callees alone."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(cast(Any, function).__code__, skip)
    return function


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes an instance of a subclass count as an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


def leave_length_open(tensor: Tensor) -> None:
    """Compiled code then takes the tensor with any number of rows above 1."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def guard_shapes_in_optimizers(cls: type[Tensor]) -> None:
    """A compiled optimizer step marks its parameters, and then checks only their identity."""
    cls._dynamo_static_input_type = property(lambda _: "unguarded", lambda *_: None)  # type: ignore[attr-defined]


def takes_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """One that wraps another may never have called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_load_state_dict_post_hooks")


def allow_foreach(cls: type[Tensor]) -> None:
    """One parameter of a class that is not listed costs its whole group the faster default."""
    from torch.optim.optimizer import _foreach_supported_types

    _foreach_supported_types.append(cls)


def restart_lbfgs(optimizer: torch.optim.LBFGS) -> None:
    """Its step reads this state after the first call of its closure."""
    state = optimizer.state[optimizer._params[0]]
    state["n_iter"], optimizer._numel_cache = 0, None
    state.pop("prev_flat_grad", None)


@contextlib.contextmanager
def without_swapping() -> Iterator[None]:
    """`Module._apply` keeps each parameter object, whatever `torch.__future__` says."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recording_a_program() -> bool:
    """Whether torch.export, make_fx or torch.jit.trace is recording the operators that run."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch.compiler.is_compiling() or proxy is not None or is_jit_tracing()


def is_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def in_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def break_graph() -> None:
    torch._dynamo.graph_break()


def has_tracing_mode() -> bool:
    """Whether operators go to fake tensors or to make_fx."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def is_jit_tracing() -> bool:
    return _jit_trace() is not None


def _jit_trace() -> Any:
    return getattr(torch._C, "_get_tracing_state", lambda: None)()


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Operators inside it run on real tensors, unrecorded by export, make_fx and jit.trace."""
    from torch.utils._python_dispatch import _disable_current_modes

    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        if (trace := _jit_trace()) is not None:
            set_trace = vars(torch._C)["_set_tracing_state"]
            set_trace(None)
            stack.callback(set_trace, trace)
        yield


def on_ddp_setup(action: Callable[[Any, bool], set[int]]) -> None:
    """Calls action(wrapper, is_new) as DDP is made or unpickled, before it sends anything.

    `action` returns the `id`s of parameters with sparse gradients, which DDP otherwise expects only
    from PyTorch's own embedding classes.
    """
    cls: Any = torch.nn.parallel.DistributedDataParallel
    list_parameters = cls._build_params_for_reducer

    @functools.wraps(list_parameters)
    def list_and_act(wrapper: Any) -> tuple[list[Tensor], list[bool]]:
        parameters, known = list_parameters(wrapper)
        sparse = action(wrapper, "_has_rebuilt_buckets" not in vars(wrapper))
        return parameters, [
            was or id(p) in sparse for p, was in zip(parameters, known, strict=True)
        ]

    cls._build_params_for_reducer = list_and_act


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether a call does more than the class's `forward`. Global hooks do not count."""
    own = module.__dict__  # attributes of a module are slow
    return bool(
        own["_forward_pre_hooks"]
        or own["_forward_hooks"]
        or own["_backward_pre_hooks"]
        or own["_backward_hooks"]
        or "forward" in own
    )


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    """By name. Reading them as attributes takes several times as long."""
    return module._modules


def register_container(
    cls: type, name: str, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Lets export, DDP and others find the tensors in a class. `flatten` returns them with a
    context that JSON can hold, and `name` stands for the class in saved programs."""

    def with_keys(container: Any) -> Any:
        tensors, context = flatten(container)
        return [(_pytree.SequenceKey(i), each) for i, each in enumerate(tensors)], context

    _pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def whole_writes(function: Callable[[Tensor], Any], tensor: Tensor) -> list[tuple[str, Any]] | None:
    """The name and the other arguments of each in-place operator that `function` applies.

    None unless each writes all of `tensor`, and takes only numbers.
    """
    writes: list[tuple[str, Any]] = []
    are_whole = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func._schema.is_mutable:
                target, *others = args
                writes.append((func._opname, others))
                are_whole.append(
                    target.untyped_storage() is tensor.untyped_storage()
                    and target.shape == tensor.shape
                    and set(kwargs or ()) <= {"generator"}
                    and all(isinstance(each, int | float) for each in others)
                )
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Recorder():  # type: ignore[no-untyped-call]
        function(tensor)
    return writes if all(are_whole) else None
