"""Makes the `Trainer` of transformers, which is optional, train and resume on the device."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import _compat
from . import module


def install() -> None:
    _compat.when_imported("transformers.training_args", _follow_accelerate)
    _compat.when_imported("transformers.trainer", _checkpoint_the_generator)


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
    vars(arguments)["is_torch_bf16_gpu_available"] = module.is_bf16_supported


def _checkpoint_the_generator(trainers: ModuleType) -> None:
    """`Trainer` would resume with other dropout masks, as it saves only known devices' states."""
    trainer: Any = getattr(trainers, "Trainer", None)
    save, load = (getattr(trainer, f"_{verb}_rng_state", None) for verb in ("save", "load"))
    if save is None or load is None:
        return

    def file_in(folder: str, self: Any) -> Path:
        return Path(folder, f"rng_state_{_compat.device_type()}_{self.args.process_index}.pth")

    @functools.wraps(save)
    def save_state(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        torch.save(module.get_rng_state(), file_in(output_dir, self))

    @functools.wraps(load)
    def load_state(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint is not None and (file := file_in(checkpoint, self)).exists():
            module.set_rng_state(torch.load(file, weights_only=True))

    trainer._save_rng_state, trainer._load_rng_state = save_state, load_state
