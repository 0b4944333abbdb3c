"""Lets a list of ids cross a graph break without being compiled into the frame.

Dynamo guards the length and the contents of every list that is an argument at a graph break, even
if nothing in the frame reads it. Each batch would compile the caller again, and after a few the
rest of the model would stop being compiled.
"""

import functools
import weakref
from types import CodeType
from typing import Any

from . import _graph_being_traced, run_while_tracing

_callers: weakref.WeakSet[CodeType] = weakref.WeakSet()


@run_while_tracing
def pass_lists_unread() -> None:
    """Applies this to the frame being compiled, before its graph break at an embedding."""
    _wrap_graph_breaks()
    _callers.add(_graph_being_traced().root_tx.f_code)


@run_while_tracing
def forbids_graph_breaks() -> bool:
    return bool(_graph_being_traced().root_tx.one_graph)


@functools.cache
def _wrap_graph_breaks() -> None:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import LazyVariableTracker, UserDefinedObjectVariable

    compile_subgraph = OutputGraph.compile_subgraph

    def unread_as_opaque(variable: Any) -> Any:
        """Makes an unread container opaque, so compiled code passes on its run-time value."""
        is_unread = type(variable) is LazyVariableTracker and not variable.is_realized()
        if is_unread and type(variable.peek_value()) in (list, tuple, dict):
            return UserDefinedObjectVariable(object(), source=variable.source)
        return variable

    @functools.wraps(compile_subgraph)
    def with_opaque_lists(graph: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stack_pops") and frame is graph.root_tx and frame.f_code in _callers:
            first = len(frame.stack) - kwargs["stack_pops"]
            frame.stack[first:] = map(unread_as_opaque, frame.stack[first:])
        return compile_subgraph(graph, frame, *args, **kwargs)

    OutputGraph.compile_subgraph = with_opaque_lists  # type: ignore[method-assign, assignment]
