"""Makes errors and printed storages say `cuda`, where PyTorch writes the device's own name."""

import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .names import NAME, wrap

# Only forms that must mean the device, as its name may be an ordinary word.
_REWORDINGS = {
    rf"\b{NAME}(?=:\d)|(?<=torch\.){NAME}(?=\.)|(?<=type ){NAME}\b|(?<='){NAME}(?=')": "cuda",
    rf"PrivateUse1(?=' backend)|\b(?i:PrivateUse1|{NAME})(?=[A-Z]\w+Type)": "CUDA",
    r"^there is no device": r"CUDA error: invalid device ordinal: \g<0>",
    r"^Pinion device (\d+) is out of memory: asked for ([^,]+), with": (
        r"CUDA out of memory. Tried to allocate \2. GPU \1 has"
    ),
    r"^graphsafe_\w+": r"as_cuda() cannot stand in for Generator.\g<0>, which",
}


def _reworded(text: str) -> str:
    for pattern, replacement in _REWORDINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _rewording(original: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: _reworded(original(value))


def install() -> None:
    _C.reword_errors(_reworded)
    for cls in (torch.UntypedStorage, torch.TypedStorage):
        wrap("__repr__", _rewording, cls)
    wrap("__str__", _rewording, torch.TypedStorage)
