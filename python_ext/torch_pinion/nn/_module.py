"""What `HashEmbedding` and `HashEmbeddingBag` share."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _C, _compat, _migrations
from .._compat import dynamo
from .._keys.bags import BagInput
from .._keys.column import Column
from .._keys.containers import check_count, read_column
from .._keys.encoding import as_keys, read_keys, simple_column, trace_keys
from .._keys.key_types import Encoded, KeyArray, encode_keys
from .._keys.values import read_values
from .._tables.hash_tensor import HashTensor
from .._tables.wrapper import Wrap
from . import _averaging, _checkpoints, _optimizer_state, _sharing
from ._checkpoints import ID_ENTRIES
from ._table import Settings, Table, prepare_compiling, prepare_export
from ._weight import EmbeddingWeight, check_same_ids, checksums, give_table, load_weight, table_of

Module = TypeVar("Module", bound="EmbeddingModule")

_lookup = torch.ops.pinion.embedding_lookup.default


class EmbeddingModule(torch.nn.Module):
    """See `HashEmbedding` for the arguments."""

    _version = 2  # of the entries in `state_dict`

    _table: Table
    _channel: Any = None  # a sharded module's process groups
    _padding: Column | None = None
    _traced_padding: Encoded | None = None

    growing: bool = True
    """If false, training trains the known ids, and admits and counts no others."""

    # torch.distributed.checkpoint expects each entry of a state_dict to be an attribute.
    ids = ids_checksum = None

    def __init__(
        self,
        embedding_dim: int,
        *,
        padding_idx: Any = None,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        seed: int | None = None,
        init_std: float = 1.0,
        min_count: int = 1,
        max_rows: int | None = None,
        eviction: str = "lru",
    ) -> None:
        super().__init__()
        if not isinstance(eviction, str):
            raise TypeError(f"eviction must be 'lru' or 'lfu', not {eviction!r}")
        settings = Settings(
            _int64("embedding_dim", embedding_dim),
            None if seed is None else _seed_bits(seed),
            float(init_std),
            _int64("min_count", min_count),
            None if max_rows is None else _int64("max_rows", max_rows),
            eviction,
        )
        weight = torch.empty(0, max(settings.width, 0), device=device, dtype=dtype)
        parameter = torch.nn.Parameter(weight)
        give_table(parameter, settings, None)
        self.embedding_dim = settings.width
        self.padding_idx = padding_idx
        self.sparse = sparse
        self.seed = seed
        self.weight = parameter
        _watch_other_tools()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, torch.nn.Parameter):
            _sharing.check_tie(self, value)
            self._table = table_of(value) or self._table_for(value)
        elif name == "padding_idx":
            self._padding, self._traced_padding = _read_padding(value)
        super().__setattr__(name, value)

    def _table_for(self, parameter: Tensor) -> Table:
        """A plain parameter that replaces the weight gets a copy of the ids.

        Any other, such as FSDP's, is a stand-in, and so are all that follow it. The ids then belong
        to a weight without memory.
        """
        table = self._table
        own = table.weight()
        is_plain = type(parameter) in (torch.nn.Parameter, EmbeddingWeight)
        if is_plain and own is not None and own is self._parameters.get("weight"):
            check_same_ids("weight", (own, parameter))
            return give_table(parameter, table.settings, table.core.fields())
        if own is not None and own.is_meta:
            return table
        fields = table.core.fields()
        rows = torch.empty(len(fields["keys"]), self.embedding_dim, device="meta")
        return give_table(torch.nn.Parameter(rows), table.settings, fields)

    @classmethod
    def from_pretrained(
        cls: type[Module], keys: Any, weight: Any, freeze: bool = True, **options: Any
    ) -> Module:
        """Returns a module in which row i of `weight` belongs to `keys[i]`.

        Like `torch.nn.Embedding`, it uses a tensor's own memory. With `freeze`, it neither trains
        nor grows.
        """
        rows = read_values(weight, options.pop("dtype", None), options.pop("device", None))
        if rows.dim() != 2:
            raise ValueError(f"weight must be a matrix, not of shape {tuple(rows.shape)}")
        module = cls(rows.size(1), device=rows.device, **options)
        encoded, key_type = as_keys(keys)
        entries = _C.fields_of(encoded.native, key_type.kind)
        entries |= {"weight": rows.contiguous(), "seed": module._table.core.fields()["seed"]}
        module.weight = load_weight(module._table.settings, entries, not freeze)
        module.growing = not freeze
        return module

    @property
    def num_embeddings(self) -> int:
        return len(self.weight)

    @_compat.never_traced
    def keys(self) -> KeyArray:
        """Returns the ids that have a row, in row order."""
        keys, key_type = self._table.keys()
        decoded = key_type.decode(keys)
        moves = isinstance(decoded, Tensor) and not self.weight.is_meta
        return cast(Tensor, decoded).to(self.weight.device) if moves else decoded

    @_compat.never_traced
    def find(self, ids: Any) -> Tensor:
        """Returns each id's row of `weight`, or -1. It admits and counts nothing."""
        rows = self._table.core.find(self._read(ids).native, self._native_padding())
        return rows.to(self.weight.device)

    @_compat.never_traced
    def update(self, ids: Any, rows: Any) -> None:
        """Sets the rows of these ids, and admits the new ones among them, in any mode.

        Nulls are skipped. Of an id that repeats, the last row counts.
        """
        values = read_values(rows, self.weight.dtype, None)
        self._own_table().core.update(self._read(ids).native, values, self._native_padding())
        self._table.note_rows_set()

    @_compat.never_traced
    def erase(self, ids: Any) -> Tensor:
        """Removes ids, and returns a mask of those that had a row.

        The last rows move into the gaps, with their gradients and optimizer state.
        """
        return self._own_table().erase(self._read(ids).native)

    @_compat.never_traced
    def expire(self, idle_calls: int) -> int:
        """Erases the ids unused in the last `idle_calls` training calls, and returns how many."""
        return self._own_table().expire(_int64("idle_calls", idle_calls))

    @_compat.never_traced
    def follow(self, other: EmbeddingModule) -> None:
        """Takes the other's ids, in its order. Keeps its rows for those it had; copies the rest."""
        if not isinstance(other, EmbeddingModule):
            raise TypeError(f"follow takes another embedding, not {type(other).__name__}")
        self._own_table().follow(other._own_table())

    @_compat.never_traced
    def reset_parameters(self) -> None:
        """Forgets every id. The seed and the distribution of new rows stay."""
        self._own_table().core.clear()
        self._table.note_type()

    def _own_table(self) -> Table:
        if table_of(self.weight) is not self._table:
            raise RuntimeError(
                "an embedding cannot change its ids while it has a stand-in for its weight, as "
                "under FSDP, pruning, a parametrization or functional_call"
            )
        return self._table

    @_compat.never_traced
    def table(self) -> HashTensor:
        """Returns a copy of the ids and their rows."""
        with self._table.held(), _compat.without_torch_function():
            ids, rows = self._table.copy_of_ids(self.weight.device), self.weight.detach().clone()
        return cast(HashTensor, Wrap.apply(rows, ids, HashTensor, False))

    @_compat.never_traced
    def stats(self) -> dict[str, int]:
        """Returns `rows`, the `nbytes` of the weight and the ids, and four counters.

        They count the ids that were looked up, those of them that gave zeros, and the ids that
        were admitted and evicted, since this table was made.
        """
        stats = self._table.core.stats()
        stats["nbytes"] += self.weight.nbytes
        return {
            name: stats[name]
            for name in ("rows", "nbytes", "lookups", "misses", "admitted", "evicted")
        }

    def extra_repr(self) -> str:
        options = {
            "padding_idx": self.padding_idx,
            "sparse": self.sparse,
            **self._table.settings._asdict(),
        }
        defaults = {"padding_idx": None, "sparse": False, **Settings._field_defaults}
        changed = [
            f", {name}={options[name]!r}" for name in defaults if options[name] != defaults[name]
        ]
        return f"{self.embedding_dim}{''.join(changed)}"

    # Lookups

    def _read(self, ids: Any) -> Column:
        if isinstance(ids, Column):
            return ids
        check_count(ids)
        return simple_column(ids, self._table.key_type.kind) or read_column(ids)

    def _native_padding(self) -> _C.Column | None:
        return None if self._padding is None else self._padding.native

    def _feature(self, ids: Any, bags: BagInput | None, name: str | None = None) -> Any:
        """A call of this module, in the form that the core takes."""
        weight = self._parameters.get("weight")
        return (
            self._table.core,
            self.weight if weight is None else weight,
            ids if type(ids) is Tensor else self._read(ids).native,
            bags,
            self.training,
            self.growing,
            self.sparse,
            self._native_padding(),
            name,
        )

    @_compat.never_traced
    def _embed(self, ids: Any, bags: BagInput | None) -> Tensor:
        out, retyped = _C.look_up(self._feature(ids, bags))
        if retyped:
            self._table.note_type()
        return out

    def _can_trace(self) -> bool:
        """Training changes the weight's shape, and a graph cannot return a sparse gradient."""
        if not torch.compiler.is_dynamo_compiling():
            return not self.training and _compat.is_recording_a_program()
        if self.training:
            dynamo.pass_lists_unread()
            return False
        if _compat.is_exporting():
            return True
        # Dynamo fixes the shape of a parameter that it first meets among a module's parameters.
        prepare_compiling(id(self._table))
        weight = self._table.weight()
        learns = weight is not None and weight.requires_grad and torch.is_grad_enabled()
        return not (learns and self.sparse) or dynamo.forbids_graph_breaks()

    def _traced_keys(self, ids: Any) -> Encoded | None:
        if not self._can_trace():
            return None
        kind, dtype = self._table.key_type
        return trace_keys(ids, kind, dtype)

    def _embed_in_graph(
        self,
        keys: Encoded,
        mode: str | None = None,
        offsets: Tensor | None = None,
        has_end: bool = False,
        weights: Tensor | None = None,
        is_window: bool = False,
    ) -> Tensor:
        table, kept, sparse = [self._table.handle], None, self.sparse
        if not torch.compiler.is_dynamo_compiling() or _compat.is_exporting():
            prepare_export(id(self._table), self.weight.device)
            (table, kept), sparse = self._table.exported, False
        padding = (None, None) if self._traced_padding is None else self._traced_padding[:2]
        bags = mode, offsets, has_end, weights
        options = *padding, kept, sparse, is_window
        out, _ = _lookup(table, keys.items, keys.text, self.weight, *bags, *options)
        return cast(Tensor, out)

    # Moving and saving

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        is_own = table_of(self._parameters.get("weight")) is self._table
        with _compat.without_swapping():  # which would part the weight from its table
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if is_own and table_of(self.weight) is None:  # replaced, to or from the meta device
            self._table = give_table(self.weight, self._table.settings, self._table.core.fields())
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (old := _migrations.pop_embedding_ids(vars(self), self.embedding_dim)) is not None:
            self._table = table_of(self.weight) or give_table(
                self.weight, Settings(*old[0]), old[1]
            )
            self.padding_idx = None
        _watch_other_tools()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Plain tensors alone, so that any checkpoint format can hold them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        entries = self._table.core.save()
        _checkpoints.lenders[entries["ids"]] = weakref.ref(self)
        is_own = not keep_vars and table_of(self._parameters.get("weight")) is self._table
        if is_own:
            checksums[entries["weight"]] = entries["ids_checksum"]
        destination.update(
            {prefix + name: entries[name] for name in ("weight",) * is_own + ID_ENTRIES}
        )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        entries, rest = _checkpoints.split(state_dict, prefix)
        _checkpoints.load_module(self, entries, prefix, local_metadata, missing_keys, error_msgs)
        others: list[str] = []
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, others, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in others if key != prefix + "weight"]


def _watch_other_tools() -> None:
    _optimizer_state.watch_optimizers()
    _sharing.watch_ddp()
    _averaging.watch_averages()
    _checkpoints.watch_tied_weights()


def _read_padding(padding_idx: Any) -> tuple[Column | None, Encoded | None]:
    """For eager calls and for graphs."""
    if padding_idx is None:
        return None, None
    column = read_keys(padding_idx)
    if column.shape != ():
        raise ValueError(f"padding_idx must be one id, not {padding_idx!r}")
    keys, key_type = encode_keys(column)
    keys = keys._replace(items=keys.items.cpu().view(1))
    return key_type.column(keys), keys


def _int64(name: str, number: int) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {number!r}") from None
    if not -(2**63) <= whole < 2**63:
        raise ValueError(f"{name} must fit 64 bits, and {whole} does not")
    return whole


def _seed_bits(seed: int) -> int:
    """Takes what `torch.manual_seed` takes."""
    return _int64("seed", seed - 2**64 if 2**63 <= operator.index(seed) < 2**64 else seed)
