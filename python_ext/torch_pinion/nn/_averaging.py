"""Gives an averaged model's embeddings the model's ids, before anything combines their rows.

No operator shows which of two weights is the average, so this wraps the methods that know.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from .. import _compat
from ._checkpoints import is_embedding
from ._table import Table
from ._weight import table_of


@functools.cache
def watch_averages() -> None:
    AveragedModel.__init__ = _link_after(AveragedModel.__init__)  # type: ignore[method-assign]
    _follow_before(AveragedModel, "update_parameters", lambda average: average.module)
    for root in ("lightning.pytorch", "pytorch_lightning"):
        _compat.when_imported(f"{root}.callbacks", _watch_callbacks)


def _watch_callbacks(callbacks: ModuleType) -> None:
    for name in ("_swap_models", "_copy_average_to_current"):
        _follow_before(
            getattr(callbacks, "WeightAveraging", None),
            name,
            lambda each: each._average_model.module,
        )
    for name in ("update_parameters", "transfer_weights"):
        _follow_before(
            getattr(callbacks, "StochasticWeightAveraging", None), name, lambda average: average
        )


def _follow_before(cls: Any, name: str, average_in: Callable[[Any], nn.Module]) -> None:
    """For a function whose first argument has the average, and whose second is the model."""
    if (function := getattr(cls, name, None)) is None:  # in another version of the library
        return

    @functools.wraps(function)
    def follow_and_call(*args: Any, **kwargs: Any) -> Any:
        first, model, *_ = (*args, *kwargs.values())
        _follow(average_in(first), model)
        return function(*args, **kwargs)

    is_static = isinstance(vars(cls).get(name), staticmethod)
    setattr(cls, name, staticmethod(follow_and_call) if is_static else follow_and_call)


def _link_after(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def construct_and_link(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        construct(self, model, *args, **kwargs)
        _link(self.module, model)

    return construct_and_link


def _link(average: nn.Module, model: nn.Module) -> list[tuple[Table, Table]]:
    """Pairs their tables. An id that the model erases then leaves the average's checkpoints too."""
    pairs = []
    for own, other in zip(average.parameters(), model.parameters(), strict=False):
        if (table := table_of(own)) is not None and (source := table_of(other)) is not None:
            source.averages.add(table)
            pairs.append((table, source))
    return pairs


def _follow(average: nn.Module, model: nn.Module) -> None:
    for table, source in _link(average, model):
        table.follow(source)
    for module in average.modules():
        if is_embedding(module):
            vars(module)["growing"] = False  # update_bn runs it in training mode
