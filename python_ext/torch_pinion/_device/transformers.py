"""Makes the `Trainer` of transformers, which is optional, use the device that Accelerate chose."""

import functools
from types import ModuleType
from typing import Any

import torch

from .. import _compat


def install() -> None:
    _compat.when_imported("transformers.training_args", _follow_accelerate)


def _follow_accelerate(arguments: ModuleType) -> None:
    """`Trainer` knows a fixed list of devices, and would move the model but not its batches."""
    usual = getattr(getattr(arguments, "TrainingArguments", None), "device", None)
    if (choose := getattr(usual, "fget", None)) is None:  # other versions must still import
        return

    @functools.wraps(choose)
    def device(self: Any) -> Any:
        own = choose(self)
        state = getattr(self, "distributed_state", None)
        theirs = getattr(state, "device", own)
        is_ours = isinstance(theirs, torch.device) and theirs.type == _compat.device_type()
        return theirs if is_ours and own.type == "cpu" and not self.use_cpu else own

    arguments.TrainingArguments.device = property(device)
