"""The Python face of ops/embedding/step.h."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._C import StepOptions
from .._tables.hash_tensor import HashTensor
from ..nn._optimizer_state import attach, saved_keys, tables_in, tracked, tracked_tables
from ..nn._weight import table_of


class Rule(enum.IntEnum):
    """As in embedding_extension.h."""

    SGD = 0
    ADAGRAD = 1
    ROW_WISE_ADAGRAD = 2
    ADAM = 3


class RowOptimizer(torch.optim.Optimizer):
    _state_names: tuple[str, ...] = ()
    _attaches_its_state = True  # in the kernel's call, so the step hooks leave it alone

    def _options(self, group: dict[str, Any]) -> StepOptions:
        raise NotImplementedError

    @property
    def _is_fused(self) -> bool:
        """No group has it: it changes no number, and checkpoints hold the groups."""
        return bool(self.defaults.get("fused"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """State exists from the start, so that no checkpointer takes a step to create it."""
        self._options(self.defaults | param_group).check()
        if bool(param_group.get("fused", self._is_fused)) != self._is_fused:
            raise ValueError(
                "fused is an option of the whole optimizer, not of a group. Join a fused optimizer "
                "and another with pinion.optim.Combined"
            )
        super().add_param_group(param_group)
        self.param_groups[-1].pop("fused", None)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.requires_grad and not parameter.is_meta:
                self._state_of(parameter, self.param_groups[-1])
        self._claim_tables()

    def _claim_tables(self) -> None:
        """Tells each whether backward passes are to leave its gradient for a fused step."""
        for _, table, _ in tables_in(self):
            table.core.fuse(tracked(self, table).state if self._is_fused else None)

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        if not self.state.get(parameter):
            tensors = _C.initial_state(_values(parameter), self._options(group))
            named = zip(self._state_names, tensors, strict=True)
            self.state[parameter] = {"step": _counter(0), **dict(named)}
            if (table := table_of(parameter)) is not None:
                with table.held():
                    attach(self, parameter, table, group, _C.Arrival.CURRENT)
        state: dict[str, Any] = self.state[parameter]
        return state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that each gradient has. A dense gradient has every row."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_compat.never_traced
    def _step(self) -> None:
        jobs: list[Any] = []
        states, names, tables = self.state, self._state_names, tracked_tables(self)
        with _compat.without_torch_function():
            for group in self.param_groups:
                options = self._options(group)
                for parameter in group["params"]:
                    table, state = table_of(parameter), states.get(parameter)
                    # A table may have a deferred gradient.
                    if (
                        table is None or not (state or parameter.requires_grad)
                    ) and parameter.grad is None:
                        continue
                    state = state or self._state_of(parameter, group)
                    own, steps = list(map(state.__getitem__, names)), state["step"]
                    if table is None:
                        values = _values(parameter), _values(parameter.grad)
                        jobs.append((*values, own, steps, options, None, None))
                    else:
                        jobs.append(
                            (parameter, None, own, steps, options, table.core, tables[table].state)
                        )
        _C.step(jobs)

    @_compat.never_traced
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        with _compat.without_torch_function():  # which would take longer than a small table's step
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
                    if (table := table_of(parameter)) is not None:
                        table.core.drop_gradient()

    def state_dict(self) -> dict[str, Any]:
        for _, table, _ in tables_in(self):
            tracked(self, table)  # an unpickled optimizer has no hooks yet
        return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # those of PyTorch's optimizers lack some options
            group.update(self.defaults | group)
            group.pop("fused", None)
        for own in filter(None, self.state.values()):
            own["step"] = _counter(int(own["step"]))
        self._claim_tables()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, this does not round the state to the parameter's dtype."""
        held_back: list[tuple[Tensor, str, Tensor]] = []

        def hold_back(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            states = {key: dict(state) for key, state in saved["state"].items()}
            for parameter, key in saved_keys(self, saved).items():
                state = states.get(key, {})
                if state and not state.keys() >= {"step", *self._state_names}:
                    raise ValueError(f"the saved state, {list(state)}, is another optimizer's")
                dtype = torch.float64 if parameter.dtype.to_real().itemsize == 8 else torch.float32
                for name in self._state_names if state else ():
                    tensor = state.pop(name).to(parameter.device, dtype, copy=True)
                    held_back.append((parameter, name, tensor))
            return saved | {"state": states}

        def put_back(_: Any) -> None:
            for parameter, name, tensor in held_back:
                self.state[parameter][name] = tensor

        # These run between the user's own hooks.
        with (
            self.register_load_state_dict_pre_hook(hold_back),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._claim_tables()


def _counter(steps: int) -> Tensor:
    """torch.distributed.checkpoint does not load a plain number under an integer key."""
    return torch.tensor(steps, device="cpu")


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().as_tensor() if isinstance(tensor, HashTensor) else tensor  # type: ignore[attr-defined]
