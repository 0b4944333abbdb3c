"""The embeddings that exist, for the hooks that are given only a parameter or a tensor."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lenders = WeakIdKeyDictionary()


def add(module: Any) -> None:
    _modules[id(module)] = module


def with_identity(identity: int) -> Any:
    return _modules[identity]


def modules() -> list[Any]:
    """Safe while other threads add some."""
    return [module for ref in _modules.valuerefs() if (module := ref()) is not None]


def owners_of(parameters: Iterable[Tensor]) -> list[Any]:
    """The embeddings whose weight is among these, in their order."""
    owners = {id(module._parameters.get("weight")): module for module in modules()}
    return [owners[key] for key in map(id, parameters) if key in owners] if owners else []


def note_lender(key_kind: Tensor, module: Any) -> None:
    _lenders[key_kind] = weakref.ref(module)


def lender_of(key_kind: Tensor) -> Any:
    """The module whose state_dict has this entry, or None."""
    return _lenders[key_kind]() if key_kind in _lenders else None


@contextlib.contextmanager
def held(module: Any) -> Iterator[None]:
    """No other thread adds or moves a row meanwhile."""
    guard = module._ids.core.read_guard()
    try:
        yield
    finally:
        guard.release()
