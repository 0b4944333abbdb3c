"""`torch.compile(backend="pinion")`: Inductor's CPU kernels, run on the device's memory.

Inductor generates no code for a device that it does not know. So each forward and backward graph is
relabelled as the CPU's before it is compiled, and is called on aliases.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from .. import _C, _compat
from .._compat import inductor
from . import needs_the_device

Boxed = Callable[[list[Any]], Sequence[Any]]


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """The backend. `mode` and `options` are Inductor's."""
    if any(inductor.uses_streams(node) for part in _graphs(graph) for node in part.nodes):
        return inductor.run_on_streams(graph)
    if not all(_C.cpu_addressable(index) for index in range(_C.device_count())):
        return inductor.compile_unfused(graph, inputs)
    return inductor.compile_with(_compile_part, graph, inputs, mode, options)


def _is_ours(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == _compat.device_type()


def _values(nodes: Any) -> list[Any]:
    """The fake tensors and sizes that graph nodes stand for."""
    return [node.meta.get("val") if isinstance(node, fx.Node) else node for node in nodes]


def _compile_part(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Boxed:
    nodes = [node for graph in _graphs(module) for node in graph.nodes]
    devices = {value.device for value in _compat.leaves(_values(nodes)) if _is_ours(value)}
    if not devices:
        return cast(Boxed, inductor.compile_part(module, inputs, **settings))
    seeds = [node for node in module.graph.nodes if inductor.draws_seeds(node)]
    # Any other random operator would draw from the CPU's generator.
    draws = any(inductor.is_random(node) and node not in seeds for node in nodes)
    overlaps = any(_copies_with_host(node) and inductor.is_non_blocking(node) for node in nodes)
    is_special = any(test(node) for test in needs_the_device for node in nodes)
    if len(devices) > 1 or draws or overlaps or is_special:
        return inductor.boxed(lambda args: fx.Interpreter(module).boxed_run(args))

    (device,) = devices
    seeds = [node for node in seeds if _is_ours(node.meta["val"])]
    seed_counts = [node.args[0] for node in seeds]
    inputs = [*inputs, *_values(seeds)]
    module = _with_inputs(module, seeds)
    given = [i for i, value in enumerate(inputs) if _is_ours(value)]
    made = [i for i, v in enumerate(_values(module.graph.output_node().args[0])) if _is_ours(v)]
    placeholders = module.graph.find_nodes(op="placeholder")
    written = [n for n, i in enumerate(given) if inductor.is_written(placeholders[i])]
    waits = any(map(_waits, nodes))
    _relabel(module)
    compiled = inductor.compile_part(module, [_on_cpu(v) for v in inputs], **settings)

    def run(args: list[Any]) -> list[Any]:
        args.extend(inductor.draw_seeds(count, device) for count in seed_counts)
        results: list[Any] = []

        def on_cpu(aliases: list[Tensor]) -> list[Tensor]:
            for position, alias in zip(given, aliases, strict=True):
                args[position] = alias
            results.extend(compiled(args))
            return [results[position] for position in made]

        tensors = [args[position] for position in given]
        adopted = _C.call_on_cpu(device, tensors, written, waits, on_cpu)
        for position, tensor in zip(made, adopted, strict=True):
            results[position] = tensor
        return results

    return inductor.boxed(run)


def _tensors(nodes: list[fx.Node]) -> list[Tensor]:
    return [value for value in _compat.leaves(_values(nodes)) if isinstance(value, Tensor)]


def _copies_with_host(node: fx.Node) -> bool:
    sides = {_is_ours(tensor) for tensor in _tensors([node, *node.all_input_nodes])}
    return inductor.is_copy(node) and len(sides) == 2


def _waits(node: fx.Node) -> bool:
    """Whether the host would wait for the node on CUDA, for a value, a size or a copy."""
    tensors = _tensors(node.all_input_nodes)
    if node.target is torch.ops.aten.index.Tensor:
        return any(_is_ours(each) and each.dtype == torch.bool for each in tensors[1:])
    return _copies_with_host(node) or (
        any(map(_is_ours, tensors)) and inductor.depends_on_data(node)
    )


def _graphs(module: fx.GraphModule) -> list[fx.Graph]:
    """The module's graph, and the subgraphs of its branches and loops."""
    return [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]


def _with_inputs(module: fx.GraphModule, nodes: list[fx.Node]) -> fx.GraphModule:
    """A copy that takes the values of `nodes` as its last inputs. The original stays usable."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in [*module.graph.find_nodes(op="placeholder"), *nodes]:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in module.graph.nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    result = fx.GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in result.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(result, name, _with_inputs(child, []))
    return result


def _on_cpu(value: Any) -> Any:
    if not _is_ours(value):
        return value
    return inductor.as_cpu(value) if isinstance(value, Tensor) else torch.device("cpu")


def _relabel(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        node.args = fx.node.map_aggregate(node.args, _on_cpu)
        node.kwargs = fx.node.map_aggregate(node.kwargs, _on_cpu)
        if "val" in node.meta:
            node.meta["val"] = fx.node.map_aggregate(node.meta["val"], _on_cpu)
        if node.op == "get_attr" and _is_ours(constant := getattr(module, node.target, None)):
            setattr(module, node.target, _on_cpu(constant))
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            _relabel(child)
    module.recompile()
