"""The part of `_compat` that needs the compiler, which takes seconds to import."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._functorch import config as aot_config
from torch._inductor import inductor_prims, list_mode_options
from torch._inductor.codegen.common import DeviceOpOverrides, register_device_op_overrides
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses.fake_tensor import (
    FakeTensor,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)

from .. import _C
from . import device_type, leaves, replace_tensors

compile_part: Callable[..., Any] = compile_fx_inner


class _Refusal:
    supports_caching = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"Inductor has no code generator for the device '{device_type()}'. "
            'Use torch.compile(..., backend="pinion")'
        )

    create = classmethod(__new__)


def refusing_code_generator() -> type:
    """A class that raises, for each code generator that Inductor creates for device tensors."""
    register_device_op_overrides(device_type(), DeviceOpOverrides())
    return _Refusal


def compile_with(
    compile_part: Callable[..., Any],
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any] | None,
) -> Any:
    """Inductor, with `compile_part` for each graph that AOTAutograd makes."""
    settings = {**list_mode_options(mode or "default"), **(options or {})}
    # AOTAutograd's cache can store only Inductor's own results. The kernel cache still works.
    with aot_config.patch(enable_autograd_cache=False):
        return compile_fx(graph, inputs, inner_compile=compile_part, config_patches=settings)


def compile_unfused(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    backend: Callable[..., Any] = lookup_backend("aot_eager")
    return backend(graph, list(inputs), fw_compiler=_as_traced, bw_compiler=_as_traced)


def _as_traced(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Tracing expects the device's convolutions to be contiguous, and the graph's views rely on it.

    The real ones keep `channels_last`, as on the CPU.
    """
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        for node in module.graph.find_nodes(op="call_function", target=op):
            if all(each is None or each.is_contiguous() for each in leaves(node.meta["val"])):
                node.target, node.args = _call_contiguous, (op, *node.args)
    module.recompile()
    return boxed_nop(module, list(inputs))


def _call_contiguous(op: Callable[..., Any], *args: Any) -> Any:
    return replace_tensors(Tensor, Tensor.contiguous, op(*args))


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that the function takes its arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def as_cpu(tensor: Tensor) -> Tensor:
    """A fake tensor keeps its storage and symbolic sizes. A constant is copied."""
    if not isinstance(tensor, FakeTensor):
        with unset_fake_temporarily():
            return tensor.cpu()
    with in_kernel_invocation_manager(tensor.fake_mode), torch.no_grad():
        shape = tensor.detach()
    return FakeTensor(tensor.fake_mode, shape, torch.device("cpu"))


def draws_seeds(node: fx.Node) -> bool:
    """Inductor turns dropout, `rand`, `randn` and `randint` into functions of seeds."""
    return node.target is inductor_prims.seeds


def draw_seeds(count: Any, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (count,), device=device)


def is_random(node: fx.Node) -> bool:
    # This kernel is tagged as random, but it rejects dropout, so it draws no random numbers.
    if node.target is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        return False
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_written(placeholder: fx.Node) -> bool:
    """AOTAutograd ends a graph with a copy into each input that it changes."""
    return any(
        user.target is torch.ops.aten.copy_.default and user.args[0] is placeholder
        for user in placeholder.users
    )


def is_copy(node: fx.Node) -> bool:
    aten = torch.ops.aten
    copies = torch.ops.prims.device_put, aten._to_copy, aten.copy, aten.copy_
    return getattr(node.target, "overloadpacket", None) in copies


def is_non_blocking(copy: fx.Node) -> bool:
    return bool(copy.kwargs.get("non_blocking")) or any(each is True for each in copy.args)


def depends_on_data(node: fx.Node) -> bool:
    """Whether the host needs to know something of its tensors' contents."""
    op = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
    if isinstance(op, torch._ops.OpOverload) and _C.always_waits(op._schema.name):
        return True
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    is_told = node.kwargs.get("output_size") is not None
    return not is_told and not tags.isdisjoint(getattr(node.target, "tags", ()))


def _stream_of(node: fx.Node) -> int | None:
    """Dynamo leaves no trace of a `with` block on a stream but this number on the nodes in it."""
    return cast(int | None, node.meta.get("custom", {}).get("stream"))


def uses_streams(node: fx.Node) -> bool:
    """For a node of Dynamo's graph, before AOTAutograd has dropped or wrapped such calls."""
    values = [each.meta.get("example_value") for each in node.all_input_nodes]
    return (
        _stream_of(node) is not None
        or str(node.target).startswith("streams.")
        or node.target is torch.accelerator.synchronize
        or any(isinstance(value, torch.Stream | torch.Event) for value in values)
    )


def run_on_streams(graph: fx.GraphModule) -> Callable[..., Any]:
    """Runs each of the graph's operators by itself, on the stream that the program gave it."""

    class OnStreams(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if (index := _stream_of(node)) is None:
                return super().run_node(node)
            with cast(torch.Stream, get_external_object_by_index(index)):
                return super().run_node(node)

    return lambda *args: OnStreams(graph).run(*args)
