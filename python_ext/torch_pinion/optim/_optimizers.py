"""Each takes any parameter whose first dimension is rows, with a sparse or a dense gradient.

`weight_decay` is decoupled: a step multiplies the rows that it uses by `1 - lr * weight_decay`.
State is float32, or float64 for such a parameter.

With `fused`, a backward pass leaves an embedding's `weight.grad` as None, and `step()` sums the
gradient and applies it in one pass. The numbers are those of `sparse=True` without it.
"""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._C import StepOptions
from ._base import RowOptimizer, Rule


class SGD(RowOptimizer):
    """Stochastic gradient descent, without momentum."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor, weight_decay: float = 0, *, fused: bool = False
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "fused": fused})

    def _options(self, group: dict[str, Any]) -> StepOptions:
        return StepOptions(
            Rule.SGD, float(group["lr"]), group["weight_decay"], fused=self._is_fused
        )


class Adagrad(RowOptimizer):
    """The arithmetic of `torch.optim.Adagrad`.

    With `row_wise`, it keeps one sum for each row: that of the mean of its squared gradient.
    """

    _state_names = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0,
        row_wise: bool = False,
        weight_decay: float = 0,
        *,
        fused: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "initial_accumulator_value": initial_accumulator_value,
            "row_wise": row_wise,
            "weight_decay": weight_decay,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _options(self, group: dict[str, Any]) -> StepOptions:
        return StepOptions(
            Rule.ROW_WISE_ADAGRAD if group["row_wise"] else Rule.ADAGRAD,
            float(group["lr"]),
            group["weight_decay"],
            group["eps"],
            initial_accumulator_value=group["initial_accumulator_value"],
            fused=self._is_fused,
        )


class Adam(RowOptimizer):
    """The arithmetic of `torch.optim.SparseAdam`: a row's moments change only when it is used."""

    _state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        fused: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _options(self, group: dict[str, Any]) -> StepOptions:
        first, second = group["betas"]
        return StepOptions(
            Rule.ADAM,
            float(group["lr"]),
            group["weight_decay"],
            group["eps"],
            first,
            second,
            fused=self._is_fused,
        )
