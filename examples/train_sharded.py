"""Trains a MovieLens rating model whose embeddings are spread over the ranks.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_sharded.py --checkpoints run

Each epoch is saved to a new folder. A job that is started again, on any number of ranks, resumes
from the last complete one.
"""

import argparse
import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_pinion as pinion
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch_pinion._demo.ratings import Ratings, generate, read_movielens
from torch_pinion._demo.recommend import Batch, batches, split
from torch_pinion.distributed import ShardedHashEmbedding, ShardedHashEmbeddingBag

BATCH = 1024  # over all ranks
WIDTH = 33  # a bias and factors
PENALTY = 0.1


class Model(nn.Module):
    def __init__(self, mean: float) -> None:
        super().__init__()
        self.users = ShardedHashEmbedding(WIDTH, sparse=True, seed=0, init_std=0.05)
        self.films = ShardedHashEmbedding(WIDTH, sparse=True, seed=1, init_std=0.05)
        self.genres = ShardedHashEmbeddingBag(WIDTH, sparse=True, seed=2, init_std=0.05)
        self.mean = nn.Parameter(torch.tensor([mean]))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the sums of the squared errors, and of the squares of the rows used."""
        user, own = self.users(batch.users), self.films(batch.films)
        film = own + self.genres(batch.genres)
        predicted = self.mean + user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(dim=1)
        return (predicted - batch.scores).square().sum(), (user.square() + own.square()).sum()

    def prefetch(self, batch: Batch) -> None:
        self.users.prefetch(batch.users)
        self.films.prefetch(batch.films)
        self.genres.prefetch(batch.genres)


def own_batches(ratings: Ratings, positions: Tensor) -> list[Batch]:
    """Every rank takes as many steps, even if its part of the last batch is empty."""
    parts = (each[dist.get_rank() :: dist.get_world_size()] for each in positions.split(BATCH))
    return [next(batches(ratings, part, torch.device("cpu"))) for part in parts]


def last_complete(folder: Path) -> int:
    """PyTorch writes `.metadata` once every rank has written its part."""
    saved = (path.parent.name.removeprefix("epoch-") for path in folder.glob("epoch-*/.metadata"))
    epoch = torch.tensor(max(map(int, saved), default=0))
    dist.broadcast(epoch, 0)
    return int(epoch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder that all share")
    parser.add_argument("--data", type=Path, help="ml-latest-small.zip; by default generated data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a rank")
    args = parser.parse_args()
    try:
        ratings = read_movielens(args.data) if args.data else generate()
        training, test = split(ratings, seed=0)
    except ValueError as error:
        parser.exit(1, f"cannot use {args.data}: {error}\n")

    timeout = datetime.timedelta(seconds=args.timeout)
    dist.init_process_group("gloo", timeout=timeout)
    saving: Any = dist.new_group(timeout=timeout)  # async_save's thread must not share DDP's group
    model = Model(float(ratings.scores[training].mean()))
    pinion.distributed.exclude_shards(model)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = pinion.optim.Adagrad(model.parameters(), lr=0.05)
    state = {"model": model, "optimizer": optimizer}

    def say(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    if done := last_complete(args.checkpoints):
        folder = args.checkpoints / f"epoch-{done}"
        load(state, checkpoint_id=folder, planner=pinion.distributed.LoadPlanner())
        say(f"resumed after epoch {done}")
    saved: Any = None
    for epoch in range(done + 1, args.epochs + 1):
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(epoch))
        steps = own_batches(ratings, training[order])
        for batch, following in zip(steps, [*steps[1:], None], strict=True):
            if following is not None:
                model.prefetch(following)
            optimizer.zero_grad()
            errors, norms = parallel(batch)
            ((errors + PENALTY * norms) * dist.get_world_size()).backward()  # the sum over ranks
            optimizer.step()
        if saved is not None:
            saved.result()
        folder = args.checkpoints / f"epoch-{epoch}"
        saved = async_save(state, checkpoint_id=folder, process_group=saving)
        say(f"epoch {epoch}/{args.epochs}")
    if saved is not None:
        saved.result()

    model.eval()
    with torch.no_grad():
        total = torch.stack([model(batch)[0] for batch in own_batches(ratings, test)]).sum()
    dist.all_reduce(total)
    say(f"test RMSE {(float(total) / len(test)) ** 0.5:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
