"""The tables of a collection, by names that `nn.ModuleDict` would refuse too."""

import keyword
import re
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView

from torch import nn

from .. import _compat
from ._bag import HashEmbeddingBag


class NamedBags(nn.Module):
    """A mapping of names to bags, each of which is a submodule."""

    def __init__(self, bags: Mapping[str, HashEmbeddingBag]) -> None:
        super().__init__()
        self._attributes: dict[str, str] = {}
        for name, bag in bags.items():
            self[name] = bag

    def __getitem__(self, name: str) -> HashEmbeddingBag:
        return _compat.submodules(self)[self._attributes[name]]  # type: ignore[no-any-return]

    def select(self, names: Iterable[str]) -> list[HashEmbeddingBag]:
        bags, attributes = _compat.submodules(self), self._attributes
        return [bags[attributes[name]] for name in names]

    def __setitem__(self, name: str, bag: HashEmbeddingBag) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a table's name must be a string, not {name!r}")
        if not isinstance(bag, HashEmbeddingBag):
            raise TypeError(
                f"the table {name!r} must be a HashEmbeddingBag, not a {type(bag).__name__}"
            )
        self.add_module(self._attributes.setdefault(name, _attribute_for(name)), bag)

    def __iter__(self) -> Iterator[str]:
        return iter(self._attributes)

    def __len__(self) -> int:
        return len(self._attributes)

    def __contains__(self, name: object) -> bool:
        return name in self._attributes

    def keys(self) -> KeysView[str]:
        return self._attributes.keys()

    def values(self) -> ValuesView[HashEmbeddingBag]:
        return {name: self[name] for name in self._attributes}.values()

    def items(self) -> ItemsView[str, HashEmbeddingBag]:
        return {name: self[name] for name in self._attributes}.items()


def _attribute_for(name: str) -> str:
    """Checkpoints have it in their keys, and many tools follow those with `getattr`.

    It ends in an underscore if, and only if, the name has been escaped.
    """
    is_taken = keyword.iskeyword(name) or name == "training" or hasattr(NamedBags, name)
    if re.fullmatch(r"[A-Za-z]\w*(?<!_)", name, re.ASCII) and not is_taken:
        return name
    return re.sub("[^A-Za-z0-9]", lambda letter: f"_{ord(letter[0]):x}_", name) + "_"
