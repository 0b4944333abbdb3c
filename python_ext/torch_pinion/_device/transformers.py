"""Keeps the `Trainer` of transformers, which is optional, on the device that Accelerate has."""

import functools
from types import ModuleType
from typing import Any

import torch

from .. import _compat


def install() -> None:
    _compat.when_imported("transformers.training_args", _follow_accelerate)


def _follow_accelerate(arguments: ModuleType) -> None:
    """It chooses from a list of its own, and would keep batches on the CPU beside a moved model."""
    usual = getattr(getattr(arguments, "TrainingArguments", None), "device", None)
    if (choose := getattr(usual, "fget", None)) is None:  # another version must still import
        return

    @functools.wraps(choose)
    def device(self: Any) -> Any:
        own = choose(self)
        state = getattr(self, "distributed_state", None)
        theirs = getattr(state, "device", own)
        is_ours = isinstance(theirs, torch.device) and theirs.type == _compat.device_type()
        return theirs if is_ours and own.type == "cpu" and not self.use_cpu else own

    arguments.TrainingArguments.device = property(device)
