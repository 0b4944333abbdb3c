"""What Pinion's two neighbour loaders add to PyG's.

Their inputs are held as positions, which PyG can put in batches. Samples hold the nodes' ids.
"""

import copy
import copyreg
import functools
import operator
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .. import _compat
from .._keys.column import NUMBER
from ..data._columns import read_times
from ._callers import check_iterating
from ._epochs import Pass, add_set_epoch, seeded_options
from ._features import Features, need_main_process, values_in, without_edge_index
from ._sampler import NeighborSampler
from ._source import Source

# Stores without contents. With them, PyG's `filter_fn` only annotates the batch that it is given.
_NO_STORE = SimpleNamespace(
    get_all_tensor_attrs=list, get_all_edge_attrs=list, multi_get_tensor=list
)
_OWN_SETTINGS = {"seed": None, "strictly_before": False, "time_window": None}


class Loading:
    _base: Any  # PyG's loader
    _sampler_name: str  # its attribute
    _followed_epoch = 0
    _in_workers: tuple[list[Any], list[int]] | None = None
    _iterator: Any
    persistent_workers: bool
    custom_cls: Any
    data: Any
    input_data: Any
    sampler: Any
    transform: Callable[[Any], Any] | None
    transform_sampler_output: Callable[[Any], Any] | None
    filter_per_worker: bool

    @property
    def _neighbors(self) -> NeighborSampler:
        return getattr(self, self._sampler_name)  # type: ignore[no-any-return]

    def _read(self, data: Any, given: Any, num_neighbors: Any, **options: Any) -> Source:
        """Makes the sampler. One that is `given` ignores PyG's options, as in PyG, but not ours."""
        if given is None:
            given = NeighborSampler(data, num_neighbors, **options)
        elif not isinstance(given, NeighborSampler):
            raise TypeError("neighbor_sampler must be a torch_pinion.pyg.NeighborSampler")
        else:
            for name, default in _OWN_SETTINGS.items():
                if options[name] is not default:
                    setattr(given := copy.copy(given), name, options[name])
        setattr(self, self._sampler_name, given)
        source, nodes = Source(data), given._nodes
        for name, own in nodes.items():
            own.positions(given._sampler._nodes(name), "edge_index")
        counts = given._edge_counts or {kind: source.edge_count(kind) for kind in source.edges}
        self._features, self._time_kind = Features(nodes, counts), NUMBER
        return source

    def _read_times(self, times: Any, name: str, count: int) -> Tensor | None:
        if times is None:
            return None
        if not self._neighbors._sampler._has_times:
            raise ValueError(f"{name} needs time_attr")
        ticks, self._time_kind = read_times(times, name)
        check_length(name, ticks, count)
        return ticks

    def _start(
        self, data: Any, count: int, inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Constructs PyG's loader. `inputs` are its arguments after the sampler."""
        neighbors = self._neighbors
        in_workers = options["filter_per_worker"] is not False and not need_main_process(data)
        options = options | {"filter_per_worker": in_workers}
        if neighbors.seed is not None:
            options = seeded_options(options, count, neighbors)
        stand_in = HeteroData() if neighbors._sampler._typed else Data()  # it reads nothing of this
        self._base.__init__(self, stand_in, neighbors, *inputs, **options)
        self.data = data
        if neighbors.seed is not None:
            add_set_epoch(self, neighbors)

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, gives another order, other samples and other negatives from now on."""
        self._neighbors.set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Any:
        check_iterating(self, self._neighbors._nodes)
        if self.persistent_workers:
            self._drop_outdated_workers()
        start = functools.partial(self._base.__iter__, self)
        return start() if self._neighbors.seed is None else Pass(start, self._current_epoch)

    def _current_epoch(self) -> int | None:
        # A trainer may have set only the epoch of a `DistributedSampler`.
        inner = getattr(getattr(self, "batch_sampler", None), "sampler", self.sampler)
        epoch = getattr(inner, "epoch", None)
        if isinstance(epoch, int) and epoch != self._followed_epoch:
            self._neighbors.set_epoch(epoch)
            self._followed_epoch = epoch
        own = self._neighbors._sampler._epoch
        return None if own is None else own.get()

    def _drop_outdated_workers(self) -> None:
        """Persistent workers have copies of the settings and the attributes."""
        used = [self._neighbors._sampler, self._neighbors.subgraph_type]
        used += [getattr(self, "neg_sampling", None), self.transform]
        used += values_in(self.data) if self.filter_per_worker else []
        writes = [_compat.write_count(each) if isinstance(each, Tensor) else 0 for each in used]
        old_used, old_writes = self._in_workers or ([], [])
        if writes != old_writes or any(map(operator.is_not, used, old_used)):
            self._iterator, self._in_workers = None, (used, writes)

    def _sample(self, inputs: Any) -> Any:
        raise NotImplementedError

    def collate_fn(self, index: Any) -> Any:
        out = self._sample(self.input_data[torch.as_tensor(index, dtype=torch.int64, device="cpu")])
        return self.filter_fn(out) if self.filter_per_worker else out

    def filter_fn(self, out: Any) -> Any:
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        batch = self._features.batch(self.data, out, self.custom_cls, self._annotate)
        return batch if self.transform is None else self.transform(batch)

    def _annotate(self, batch: Any, out: Any) -> None:
        own = {"data": (_NO_STORE, _NO_STORE), "custom_cls": lambda: batch}
        unused = dict.fromkeys(("transform", "transform_sampler_output"))
        self._base.filter_fn(SimpleNamespace(**vars(self) | own | unused), out)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)


def _send(loader: Loading) -> tuple[Any, ...]:
    """A spawned worker gets only what it uses."""
    unused = ["input_nodes", "edge_label_index", "_iterator", "_in_workers"]
    unused += ["generator", "sampler", "batch_sampler"]  # PyTorch cannot send a generator
    unused += [] if loader.filter_per_worker else ["data", "_features", "transform"]
    state = vars(loader) | {"data": without_edge_index(loader.data)} | dict.fromkeys(unused)
    return copyreg.__newobj__, (type(loader),), state  # type: ignore[attr-defined]


def check_length(name: str, values: Tensor, count: int) -> None:
    if values.shape[:1] != (count,):
        raise ValueError(
            f"{name} must have the length of the inputs, {count}, not the shape "
            f"{tuple(values.shape)}"
        )
