"""What `torch.compile` and `torch.export` need: result shapes, and the backend for the device."""

from collections.abc import Callable
from typing import Any

# Tests for a graph's nodes that must not run on CPU aliases. as_cuda() adds one, which must not
# import the compiler.
needs_the_device: list[Callable[[Any], bool]] = []
