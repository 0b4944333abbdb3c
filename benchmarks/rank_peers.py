"""One rank of a sharded training job, with Pinion or with TorchRec. It runs in a child process."""

import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from embedding_workload import EPS, LEARNING_RATE, WIDTH, Workload, random_ids, time_steps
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
        """`rows` are by batch, rank and position."""
        self.step: Callable[[Tensor], None] | None = None  # frees the last table first
        self.workload = workload = Workload(**fields)
        self.batches = rows[:, dist.get_rank()]
        self.gradient = torch.randn(workload.ids // workload.bag, WIDTH)
        self.step = self._torchrec() if library == "TorchRec" else self._pinion(library == "Local")

    def _pinion(self, is_local: bool) -> Callable[[Tensor], None]:
        pinion, bag = importlib.import_module("torch_pinion"), self.workload.bag
        torch.manual_seed(0)
        keys = random_ids(self.workload.keys)
        self.batches = keys[self.batches]
        kinds = pinion.nn.HashEmbedding, pinion.nn.HashEmbeddingBag
        if not is_local:
            kinds = (
                pinion.distributed.ShardedHashEmbedding,
                pinion.distributed.ShardedHashEmbeddingBag,
            )
        module = (
            kinds[1](WIDTH, mode="sum", sparse=True) if bag > 1 else kinds[0](WIDTH, sparse=True)
        )
        optimizer = pinion.optim.Adagrad(module.parameters(), LEARNING_RATE, EPS)
        with torch.no_grad():
            for part in keys.split(self.workload.ids):
                module(part.view(-1, 1))
        self.own_keys = pinion.HashMap(module.keys())

        def step(ids: Tensor) -> None:
            module(ids.view(-1, bag) if bag > 1 else ids).backward(self.gradient)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _torchrec(self) -> Callable[[Tensor], None]:
        """Single ids are bags of one, as for FBGEMM. Its backward pass also updates."""
        torchrec: Any = importlib.import_module("torchrec")
        plans: Any = importlib.import_module("torchrec.distributed.sharding_plan")
        sharders: Any = importlib.import_module("torchrec.distributed.embeddingbag")
        kernels: Any = importlib.import_module(
            "fbgemm_gpu.split_table_batched_embeddings_ops_training"
        )
        table = torchrec.EmbeddingBagConfig(
            self.workload.keys, WIDTH, "table", feature_names=["ids"]
        )
        whole = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
        options = {
            "optimizer": kernels.OptimType.EXACT_ADAGRAD,
            "learning_rate": LEARNING_RATE,
            "eps": EPS,
        }
        options |= {"stochastic_rounding": False, "bounds_check_mode": kernels.BoundsCheckMode.NONE}
        sharder, size = (
            sharders.EmbeddingBagCollectionSharder(fused_params=options),
            dist.get_world_size(),
        )
        plan = plans.construct_module_sharding_plan(
            whole, {"table": plans.row_wise(compute_kernel="fused")}, sharder, size, size, "cpu"
        )
        env = torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
        module = sharder.shard(whole, plan, env, torch.device("cpu"))
        lengths = torch.full((len(self.gradient),), self.workload.bag)

        def step(rows: Tensor) -> None:
            features = torchrec.KeyedJaggedTensor(["ids"], rows, lengths=lengths)
            module(features).wait().values().backward(self.gradient)

        return step

    def turn(self) -> list[float]:
        assert self.step is not None
        dist.barrier()
        return time_steps(self.step, self.batches)

    def traffic(self) -> tuple[int, int]:
        """The bytes that this rank sends to others in a turn, and its distinct remote ids."""
        sent, exchange, rank = 0, dist.all_to_all_single, dist.get_rank()

        def count(out: Tensor, own: Tensor, *splits: Any, **options: Any) -> Any:
            nonlocal sent
            sent += own.nbytes - (
                splits[1][rank] if splits else own.nbytes // dist.get_world_size()
            )
            return exchange(out, own, *splits, **options)

        with mock.patch.object(dist, "all_to_all_single", count):
            self.turn()
        return sent, sum(int((~self.own_keys.contains(ids.unique())).sum()) for ids in self.batches)

    def held(self) -> int:
        """The memory that is freed with the table and its optimizer."""
        before = settled_bytes()
        self.step = None
        importlib.import_module("gc").collect()
        return before - settled_bytes()


if __name__ == "__main__":
    serve(Rank())
