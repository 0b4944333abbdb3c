"""Makes `AveragedModel` give its embeddings the model's ids before it averages their rows."""

import functools
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from ._weight import table_of


@functools.cache
def watch_averages() -> None:
    """No operator shows which of two weights is the average, so this wraps the public method."""
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def follow_and_update(average: Any, model: nn.Module) -> None:
        for own, other in zip(average.module.parameters(), model.parameters(), strict=False):
            if (table := table_of(own)) is not None and (source := table_of(other)) is not None:
                table.follow(source)
        update(average, model)

    AveragedModel.update_parameters = follow_and_update  # type: ignore[method-assign, assignment]
