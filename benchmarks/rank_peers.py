"""One rank of a sharded training job, with Pinion or with TorchRec. It runs in a child process."""

import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from embedding_workload import EPS, LEARNING_RATE, Workload, draw_gradient, random_ids, time_steps
from fbgemm_peer import OPTIMIZERS
from peer_process import serve
from report import settled_bytes
from torch import Tensor


class Rank:
    def join(self, store: str, rank: int, ranks: int) -> None:
        self._place = {"init_method": f"file://{store}", "rank": rank, "world_size": ranks}

    def connect(self) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", **self._place)  # type: ignore[arg-type]

    def load(self, library: str, fields: dict[str, Any], rows: Tensor) -> None:
        """`rows` are by rank, batch, table and position."""
        self.step: Callable[[Any], None] | None = None  # frees the last table first
        self.workload = workload = Workload(**fields)
        self.rows, self.gradient = rows[dist.get_rank()], draw_gradient(workload)
        self.names = [f"table_{number}" for number in range(workload.tables)]
        name, _, sharding = library.partition(" ")
        self.step = (
            self._torchrec(sharding) if name == "TorchRec" else self._pinion(name == "Local")
        )

    def _pinion(self, is_local: bool) -> Callable[[Any], None]:
        pinion, workload = importlib.import_module("torch_pinion"), self.workload
        torch.manual_seed(0)
        keys = random_ids(workload.keys)
        self.ids = keys[self.rows]
        columns = self.ids.unflatten(2, (-1, workload.bag)) if workload.bag > 1 else self.ids
        self.batches: list[Any] = [dict(zip(self.names, each, strict=True)) for each in columns]
        bag = pinion.nn.HashEmbeddingBag if is_local else pinion.distributed.ShardedHashEmbeddingBag
        tables = {name: bag(workload.width, mode="sum", sparse=True) for name in self.names}
        module = pinion.nn.HashEmbeddingBagCollection(tables)
        optimizer = pinion.optim.Adagrad(
            module.parameters(),
            LEARNING_RATE,
            EPS,
            row_wise=workload.optimizer == "row-wise Adagrad",
            fused=workload.fused,
        )
        with torch.no_grad():
            for part in keys.split(65_536):
                module(dict.fromkeys(self.names, part))
        self.own_keys = pinion.HashMap(tables[self.names[0]].keys())

        def step(batch: dict[str, Tensor]) -> None:
            module(batch).values().backward(self.gradient)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _torchrec(self, sharding: str) -> Callable[[Any], None]:
        """Single ids are bags of one, as for FBGEMM. Its backward pass also updates."""
        torchrec: Any = importlib.import_module("torchrec")
        plans: Any = importlib.import_module("torchrec.distributed.sharding_plan")
        sharders: Any = importlib.import_module("torchrec.distributed.embeddingbag")
        kernels: Any = importlib.import_module(
            "fbgemm_gpu.split_table_batched_embeddings_ops_training"
        )
        workload, size = self.workload, dist.get_world_size()
        tables = [
            torchrec.EmbeddingBagConfig(workload.keys, workload.width, name, feature_names=[name])
            for name in self.names
        ]
        whole = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        options = {
            "optimizer": kernels.OptimType[OPTIMIZERS[workload.optimizer]],
            "learning_rate": LEARNING_RATE,
            "eps": EPS,
            "stochastic_rounding": False,
            "bounds_check_mode": kernels.BoundsCheckMode.NONE,
        }
        sharder = sharders.EmbeddingBagCollectionSharder(fused_params=options)
        places = {
            name: plans.row_wise(compute_kernel="fused")
            if sharding == "by rows"
            else plans.table_wise(number % size, compute_kernel="fused")
            for number, name in enumerate(self.names)
        }
        plan = plans.construct_module_sharding_plan(whole, places, sharder, size, size, "cpu")
        env = torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
        module = sharder.shard(whole, plan, env, torch.device("cpu"))
        lengths = torch.full((workload.tables * len(self.gradient),), workload.bag)
        self.batches = list(self.rows.flatten(1))

        def step(rows: Tensor) -> None:
            features = torchrec.KeyedJaggedTensor(self.names, rows, lengths=lengths)
            module(features).wait().values().backward(self.gradient)

        return step

    def turn(self) -> list[float]:
        assert self.step is not None
        dist.barrier()
        return time_steps(self.step, self.batches)

    def traffic(self) -> tuple[int, int]:
        """The bytes that this rank sends to others in a turn, and its distinct remote ids."""
        sent, exchange, rank = 0, dist.all_to_all_single, dist.get_rank()

        def count(out: Tensor, own: Tensor, got: list[int], given: list[int], *others: Any) -> Any:
            nonlocal sent
            sent += own.nbytes - given[rank]
            return exchange(out, own, got, given, *others)

        with mock.patch.object(dist, "all_to_all_single", count):
            self.turn()
        return sent, sum(int((~self.own_keys.contains(ids.unique())).sum()) for ids in self.ids)

    def held(self) -> int:
        """The memory that is freed with the table and its optimizer."""
        before = settled_bytes()
        self.step = None
        importlib.import_module("gc").collect()
        return before - settled_bytes()


if __name__ == "__main__":
    serve(Rank())
