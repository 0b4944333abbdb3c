"""Replays ratings in time order, and publishes as it learns, while live.c serves from the folder.

Each batch is first predicted, by the model and by the server, and only then learned from.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch_pinion as pinion
from torch import Tensor, nn
from torch_pinion._demo.files import read_columns
from torch_pinion._demo.ratings import generate, read_movielens

WIDTH = 17  # a bias, and factors
MIDDLE = 3.5  # of the ratings
BATCH = 256
IDLE_BATCHES = 100  # after which a user is forgotten


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = pinion.nn.HashEmbedding(WIDTH, init_std=0.02)
        self.films = pinion.nn.HashEmbedding(WIDTH, init_std=0.02, max_rows=4000, eviction="lfu")
        self.genres = pinion.nn.HashEmbeddingBag(WIDTH, init_std=0.02)

    def forward(
        self, users: Sequence[str], films: Sequence[str], genres: list[list[str]]
    ) -> Tensor:
        user: Tensor = self.users(users).double()
        film: Tensor = self.films(films).double() + self.genres(genres)
        return user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(1)


def ask(server: "subprocess.Popen[str]", fields: list[str], version: int) -> float:
    """Asks again until the server has that version."""
    assert server.stdout is not None
    while True:
        print(*fields, sep="\t", file=server.stdin, flush=True)
        used, rating = server.stdout.readline().split()
        if int(used) == version:
            return float(rating)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the program that is built from live.c")
    parser.add_argument("--data", type=Path, help="ml-latest-small.zip; by default generated data")
    parser.add_argument("--batches", type=int, help="stop after so many")
    args = parser.parse_args()

    ratings = read_movielens(args.data) if args.data else generate()
    order = list(range(len(ratings.users)))
    if args.data:
        times = [int(time) for _, (time,) in read_columns(args.data, "ratings.csv", ["timestamp"])]
        order.sort(key=times.__getitem__)
    order = order[: args.batches and args.batches * BATCH]

    torch.manual_seed(0)
    model = Model()
    optimizer = pinion.optim.Adagrad(model.parameters(), 0.05, row_wise=True, fused=True)
    errors, gaps = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        pinion.serving.Publisher(model, folder) as publisher,
    ):
        version = publisher.publish()
        command, pipe = [args.server.resolve(), folder], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8") as server:
            for first in range(0, len(order), BATCH):
                batch = order[first : first + BATCH]
                users, films = ([ids[i] for i in batch] for ids in (ratings.users, ratings.films))
                genres, scores = [ratings.genres[film] for film in films], ratings.scores[batch]
                requests = zip(users, films, genres, strict=True)
                answers = [ask(server, [user, film, *own], version) for user, film, own in requests]
                served = torch.tensor(answers, dtype=torch.float64)
                with torch.no_grad():
                    gaps.append(served - model.eval()(users, films, genres))
                errors.append(served + MIDDLE - scores)

                (model.train()(users, films, genres) + MIDDLE - scores).square().mean().backward()
                optimizer.step()
                model.users.expire(IDLE_BATCHES)
                version = publisher.publish()
    print(f"{len(order):,} ratings, {version} versions")
    print(f"RMSE of always {MIDDLE}: {(ratings.scores[order] - MIDDLE).square().mean().sqrt():.4f}")
    print(f"served RMSE: {torch.cat(errors).square().mean().sqrt():.4f}")
    print(f"largest difference from the model: {torch.cat(gaps).abs().max():.1e}")


if __name__ == "__main__":
    main()
