"""What `HashEmbedding` and `HashEmbeddingBag` share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _C, _compat, _migrations
from .._compat import dynamo
from .._keys.column import NUMBER, Column
from .._keys.containers import check_count, read_column, with_missing_as_null
from .._keys.encoding import as_keys, simple_column, trace_keys
from .._keys.key_types import Encoded, KeyArray
from .._keys.values import read_values
from .._tables.hash_tensor import HashTensor
from .._tables.table import Table, checked_device
from .._tables.wrapper import Wrap
from . import _followers, _registry, _sharing
from ._ids import ENTRIES, OPTION_ENTRIES, Ids, Settings, load_ids

Module = TypeVar("Module", bound="EmbeddingModule")

_lookup = torch.ops.pinion.embedding_lookup.default


class EmbeddingModule(torch.nn.Module):
    """See `HashEmbedding` for the arguments."""

    _version = 1  # of the entries in `state_dict`

    _is_shard = False

    growing: bool = True
    """If false, training trains the known ids, and admits and counts no others."""

    # torch.distributed.checkpoint expects each entry of a state_dict to be an attribute.
    seed: int | None = None
    key_text = key_kind = ages = waiting_keys = waiting_text = waiting_counts = None

    def __init__(
        self,
        embedding_dim: int,
        *,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        seed: int | None = None,
        init_std: float = 1.0,
        min_count: int = 1,
        max_rows: int | None = None,
    ) -> None:
        super().__init__()
        settings = Settings(
            _int64("embedding_dim", embedding_dim),
            None if seed is None else _seed_bits(seed),
            float(init_std),
            _int64("min_count", min_count),
            None if max_rows is None else _int64("max_rows", max_rows),
        )
        weight = torch.empty(0, max(settings.width, 0), device=device, dtype=dtype)
        self._ids = Ids(settings, weight.device)
        self.embedding_dim = settings.width
        self.sparse = sparse
        self.seed = seed
        self.weight = torch.nn.Parameter(weight)
        self._watch()

    def _watch(self) -> None:
        _followers.watch_optimizers()
        _sharing.watch_ddp()
        _registry.add(self)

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
        module.weight = torch.nn.Parameter(rows.detach().contiguous(), requires_grad=not freeze)
        module.growing = not freeze
        encoded, key_type = as_keys(keys)
        module._ids.load(
            module.weight, dict(_C.entries_of(module.weight, encoded.native, key_type.kind))
        )
        return module

    @property
    def num_embeddings(self) -> int:
        return len(self.weight)

    @_compat.never_traced
    def keys(self) -> KeyArray:
        """Returns the ids that have a row, in row order."""
        keys, key_type = self._ids.keys()
        decoded = key_type.decode(keys)
        moves = isinstance(decoded, Tensor) and not self.weight.is_meta
        return cast(Tensor, decoded).to(self.weight.device) if moves else decoded

    @_compat.never_traced
    def erase(self, ids: Any) -> Tensor:
        """Removes ids, and returns a mask of those that had a row.

        The last rows move into the gaps, with their gradients and optimizer state.
        """
        return self._ids.core.erase(self.weight, self._read(ids).native)

    @_compat.never_traced
    def table(self) -> HashTensor:
        """Returns a copy of the ids and their rows."""
        with _registry.held(self):
            table, rows = self._copy_of_ids(), self.weight.detach().clone()
        return cast(HashTensor, Wrap.apply(rows, table, HashTensor, False))

    def _copy_of_ids(self) -> Table:
        keys, key_type = self._ids.keys()
        # The handle is random, but does not change. torch.jit.trace compares two copies.
        return Table.build(keys, key_type.kind, self.weight.device, seed=int(self._ids.handle))

    @_compat.never_traced
    def stats(self) -> dict[str, int]:
        """Returns `rows`, the `nbytes` of the weight and the ids, and four counters.

        They count the ids that were looked up, those of them that gave zeros, and the ids that
        were admitted and evicted, since this object was made.
        """
        stats = self._ids.core.stats(self.weight)
        return {
            name: stats[name]
            for name in ("rows", "nbytes", "lookups", "misses", "admitted", "evicted")
        }

    def extra_repr(self) -> str:
        options = {"sparse": self.sparse, **self._ids.settings._asdict()}
        defaults = {"sparse": False, **Settings._field_defaults}
        changed = [
            f", {name}={options[name]}" for name in defaults if options[name] != defaults[name]
        ]
        return f"{self.embedding_dim}{''.join(changed)}"

    # Lookups

    def _read(self, ids: Any) -> Column:
        if isinstance(ids, Column):
            return ids
        check_count(ids)
        return simple_column(ids, self._ids.key_type.kind) or with_missing_as_null(
            ids, read_column(ids)
        )

    @_compat.never_traced
    def _embed(
        self, ids: Any, bags: _C.BagInput | None, shard_call: _C.ShardCall | None = None
    ) -> Tensor:
        out, retyped = self._ids.core.forward(
            self.weight,
            self._read(ids).native,
            bags,
            self.training,
            self.growing,
            self.sparse,
            shard_call,
        )
        if retyped:
            self._ids.note_type()
        return out

    def _can_trace(self) -> bool:
        """Training changes the weight's shape, and a graph cannot return a sparse gradient."""
        if not torch.compiler.is_dynamo_compiling():
            return not self.training and _compat.is_recording_a_program()
        if self.training:
            dynamo.pass_lists_unread()
            return False
        learns = self.sparse and torch.is_grad_enabled() and self.weight.requires_grad
        return not learns or dynamo.forbids_graph_breaks() or _compat.is_exporting()

    def _traced_keys(self, ids: Any) -> Encoded | None:
        if not self._can_trace():
            return None
        kind, dtype = self._ids.key_type
        is_empty = self.weight.size(0) == 0
        return trace_keys(ids, NUMBER if is_empty and isinstance(ids, Tensor) else kind, dtype)

    def _embed_in_graph(
        self,
        keys: Encoded,
        mode: str | None = None,
        offsets: Tensor | None = None,
        has_end: bool = False,
        weights: Tensor | None = None,
    ) -> Tensor:
        table = [self._ids.handle]
        if not torch.compiler.is_dynamo_compiling() or _compat.is_exporting():
            _keep_for_export(id(self))
            table = self._ids.exported.parts
        bags = mode, offsets, has_end, weights
        return cast(Tensor, _lookup(table, keys.items, keys.text, self.weight, *bags)[0])

    # Moving and saving

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._ids.core.move_to(checked_device(self.weight.device))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (entries := _migrations.pop_embedding_entries(vars(self), self.weight)) is not None:
            self._ids = load_ids((self.embedding_dim,), entries)
        self._ids.core.move_to(self.weight.device)
        self._watch()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Plain tensors alone, so that any checkpoint format can hold them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        entries = dict(self._ids.core.save(self.weight, True))
        _followers.note_state(self.weight)
        _registry.note_lender(entries["key_kind"], self)
        if "seed" not in entries:  # torch.save keeps the metadata, though other formats do not
            metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
            metadata["seed"] = self._ids.core.seed()
        if keep_vars or prefix + "weight" not in destination:
            del entries["weight"]
        destination.update({prefix + name: entry for name, entry in entries.items()})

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
        has_options = any(prefix + name in state_dict for name in OPTION_ENTRIES)
        names = ENTRIES + OPTION_ENTRIES if has_options else ENTRIES
        if absent := [prefix + name for name in names if prefix + name not in state_dict]:
            missing_keys.extend(absent)  # rows without their keys would belong to other ids
            return
        entries = {name: state_dict[prefix + name] for name in names}
        if not has_options and self._ids.settings.seed is None and "seed" in local_metadata:
            entries["seed"] = torch.tensor(local_metadata["seed"], device="cpu")
        weight = self.weight
        try:
            if others := [name for name in names if not isinstance(entries[name], Tensor)]:
                raise TypeError(f"{others[0]!r} is not a tensor")
            if local_metadata.get("assign_to_params_buffers", False):
                weight = entries["weight"] = _as_parameter(entries["weight"], weight.requires_grad)
            was_shared = _sharing.is_shared(weight)
            self._ids.load(weight, entries)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load '{prefix}keys': {error}")
            return
        if weight is not self.weight:
            self.weight = weight
        if was_shared:
            weight.share_memory_()
        own = {prefix + name for name in names}
        rest = {name: value for name, value in state_dict.items() if name not in own}
        super()._load_from_state_dict(
            rest | {prefix + "weight": weight},
            prefix,
            local_metadata,
            strict,
            missing_keys,
            unexpected_keys,
            error_msgs,
        )


@_compat.run_while_tracing
def _keep_for_export(identity: int) -> None:
    module = _registry.with_identity(identity)
    with _compat.outside_tracing():
        module._ids.exported = module._copy_of_ids()


def _as_parameter(weight: Tensor, requires_grad: bool) -> torch.nn.Parameter:
    if isinstance(weight, torch.nn.Parameter):
        return weight
    return torch.nn.Parameter(weight, requires_grad=requires_grad)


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
