"""`torch.cuda.CUDAGraph` and `torch.cuda.graph`."""

import contextlib
import itertools
import warnings
from typing import Any

import torch

from .capture import Capture, capture_on
from .names import refuse
from .recording import Recording
from .streams import Stream

_pool_numbers = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return capture_on() is not None


def _refuse_options(call: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value and name != "check_input_liveness":  # which is always checked
            refuse(f"{call} with {name}")


class CUDAGraph:
    def __init__(self, keep_graph: bool = False, num_rng_states: int | None = None) -> None:
        self._capture: Capture | None = None
        self._recording: Recording | None = None

    def capture_begin(
        self, pool: Any = None, capture_error_mode: str = "global", **options: Any
    ) -> None:
        _refuse_options("CUDAGraph.capture_begin", options)
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        if self._capture or self._recording:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if torch.accelerator.current_stream().stream_id == 0:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        if outer := capture_on():
            outer.fail("operation not permitted when stream is capturing: capture_begin()")
        self._pool, capture = pool or (next(_pool_numbers), 0), Capture()
        capture.begin()
        self._capture = capture

    def capture_end(self) -> None:
        stream = torch.accelerator.current_stream()
        if not self._capture or self._capture.origin != (stream.device_index, stream.stream_id):
            raise RuntimeError("Capture must end on the same stream it began on.")
        capture, self._capture = self._capture, None
        self._recording = capture.end()
        if not self._recording.calls:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )

    def _captured(self, call: str) -> Recording:
        if self._recording is None:
            raise RuntimeError(f"Called CUDAGraph::{call} without a preceding successful capture.")
        return self._recording

    def replay(self) -> None:
        recording = self._captured("replay")
        if outer := capture_on():
            outer.fail("operation not permitted when stream is capturing: replay()")
        recording.replay()

    def instantiate(self) -> None:
        self._captured("instantiate")

    def pool(self) -> tuple[int, int]:
        self._captured("pool()")
        return self._pool

    def reset(self) -> None:
        self._recording = None

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A capture finds its generators by itself."""


class graph:
    default_capture_stream: Stream | None = None

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: Any = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
        **options: Any,
    ) -> None:
        _refuse_options("torch.cuda.graph", options)
        if stream is None and graph.default_capture_stream is None:
            graph.default_capture_stream = Stream()
        self.capture_stream = stream or graph.default_capture_stream
        self.cuda_graph, self.pool, self.capture_error_mode = cuda_graph, pool, capture_error_mode

    def __enter__(self) -> None:
        torch.cuda.synchronize()
        with contextlib.ExitStack() as entered:
            entered.enter_context(torch.cuda.stream(self.capture_stream))  # type: ignore[arg-type]
            self.cuda_graph.capture_begin(self.pool, self.capture_error_mode)
            self._entered = entered.pop_all()

    def __exit__(self, *_: object) -> None:
        # An ExitStack would put the errors in a cycle. Their frames may hold PyTorch's guards of
        # thread-local state, which the collector would then release at any later time.
        try:
            self.cuda_graph.capture_end()
        finally:
            self._entered.close()


NAMES = {
    each.__name__: each
    for each in (CUDAGraph, graph, graph_pool_handle, is_current_stream_capturing)
}
