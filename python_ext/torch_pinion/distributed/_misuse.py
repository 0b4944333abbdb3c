"""Refuses to treat a shard as if every rank had the same one."""

import functools
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer

from ..nn._checkpoints import is_embedding
from ..nn._sharing import split_shard_of, watch_ddp

# By their classes' names in any letter case, as most are not in every PyTorch, or are in none.
_NOT_BY_ROW = {"lbfgs", "adafactor", "muon", "zeroredundancyoptimizer"}
_NOT_BY_ROW |= {"lamb", "fusedlamb", "lars", "novograd", "shampoo"}


def check_optimizer(optimizer: Optimizer) -> None:
    classes = (each.__name__ for each in type(optimizer).__mro__)
    if names := [name for name in classes if name.lower() in _NOT_BY_ROW]:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if any(split_shard_of(each) is not None for each in parameters):
            raise ValueError(
                f"{names.pop()} needs the whole of each parameter, and a rank has only its shard. "
                "Give the shards another optimizer, and join the two with pinion.optim.Combined"
            )


@functools.cache
def watch_modules() -> None:
    watch_ddp()
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, parameter: Any) -> None:
    if parameter is not None and split_shard_of(parameter) is not None and not is_embedding(module):
        module.register_state_dict_pre_hook(functools.partial(_refuse_saving, name))


def _refuse_saving(name: str, module: nn.Module, prefix: str, keep_vars: bool) -> None:
    parameter = getattr(module, name, None)
    if parameter is not None and split_shard_of(parameter) is not None:
        raise RuntimeError(
            f"{prefix + name!r} is one rank's shard, whose rows would be saved without their keys. "
            "Do not make it an attribute of a module: give it to the optimizer, and save its table"
        )
