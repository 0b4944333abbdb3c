"""`Combined`: several optimizers as one."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer


class Combined(Optimizer):
    """One optimizer that steps several, for trainers and schedulers that take only one.

    Its parameter groups are theirs, in order, and its `state_dict` has the usual form.

    Args:
        optimizers: Each has other parameters.
    """

    _attaches_its_state = True  # its optimizers' own steps do

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        own = list(optimizers)
        if not own or not all(isinstance(each, Optimizer) for each in own):
            raise TypeError("Combined takes a list of one or more optimizers")
        if any(isinstance(each, torch.optim.LBFGS) for each in own):
            raise ValueError("LBFGS calls its closure many times, and so cannot be combined")
        parameters = [p for each in own for group in each.param_groups for p in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise ValueError("a parameter is in more than one of the optimizers")
        names = set.intersection(*(set(each.defaults) for each in own))
        defaults = {name: own[0].defaults[name] for name in names}
        self.__setstate__({"optimizers": own, "defaults": defaults, "_has_begun": False})

    optimizers: list[Optimizer]
    _has_begun: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optimizers", "defaults", "_has_begun")}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        return _State(self.optimizers, self._has_begun)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("add the group to one of this optimizer's `optimizers`")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls the closure once, and then steps each optimizer."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for each in self.optimizers:
            each.step()
        self._has_begun = True
        return loss

    def state_dict(self) -> dict[str, Any]:
        state: dict[int, Any] = {}
        groups: list[dict[str, Any]] = []
        for each in self.optimizers:
            saved, first = each.state_dict(), sum(len(group["params"]) for group in groups)
            state |= {first + key: value for key, value in saved["state"].items()}
            groups += [
                group | {"params": [first + key for key in group["params"]]}
                for group in saved["param_groups"]
            ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = list(state_dict["param_groups"])
        sizes = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, and these {sizes[1]}")
        for each in self.optimizers:
            own, groups = groups[: len(each.param_groups)], groups[len(each.param_groups) :]
            keys = {key for group in own for key in group["params"]}
            state = {key: value for key, value in state_dict["state"].items() if key in keys}
            each.load_state_dict({"state": state, "param_groups": own})


class _State(MutableMapping[Tensor, Any]):
    """The state of each parameter, which stays in its own optimizer."""

    def __init__(self, optimizers: list[Optimizer], has_begun: bool) -> None:
        self._optimizers, self._has_begun = optimizers, has_begun

    def _owner(self, parameter: Tensor) -> Any:
        for each in self._optimizers:
            if any(parameter is p for group in each.param_groups for p in group["params"]):
                return each.state
        raise KeyError(parameter)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._owner(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        self._owner(parameter)[parameter] = value

    def __delitem__(self, parameter: Tensor) -> None:
        del self._owner(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in each.state for each in self._optimizers)

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for each in self._optimizers for parameter in list(each.state))

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)

    def __bool__(self) -> bool:
        """torch.distributed.checkpoint takes an empty step to create state if this is false."""
        return self._has_begun or all(each.state for each in self._optimizers)
