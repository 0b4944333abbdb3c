"""Trains a rating model on raw user and film ids, with each film's genres as a bag of strings."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_pinion as pinion

from .ratings import Ratings

FACTORS = 32
BATCH = 1024
LEARNING_RATE = 0.05
PENALTY = 0.1


class Batch(NamedTuple):
    users: list[str]
    films: list[str]
    genres: list[list[str]]
    scores: Tensor


class Factorisation(nn.Module):
    """A row is a bias and factors. A film's row is its own plus the mean of its genres' rows.

    So a film that was not met in training, whose own row is zeros, is judged by its genres.
    """

    def __init__(self, scores: Tensor, seed: int) -> None:
        super().__init__()
        # Scores are standardised, so that one learning rate suits any scale of ratings.
        self.mean, self.spread = float(scores.mean()), float(scores.std()) or 1.0
        # With one seed, user "1" and film "1" would start from the same row.
        first, width = seed % 2**32 * 3, 1 + FACTORS
        self.rows = pinion.nn.HashEmbeddingBagCollection(
            {
                name: pinion.nn.HashEmbeddingBag(width, sparse=True, seed=first + i, init_std=0.05)
                for i, name in enumerate(("users", "films", "genres"))
            }
        )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each error in standard deviations, and the squared norms of the rows used."""
        user, own, genres = self.rows(batch._asdict()).to_dict().values()
        film = own + genres
        predicted = user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(dim=1)
        errors = predicted - (batch.scores - self.mean) / self.spread
        return errors, (user * user + own * own).sum(dim=1)


@dataclass
class Result:
    rmse: float
    rmse_of_mean: float
    ratings_per_second: float
    model: Factorisation


def split(ratings: Ratings, seed: int) -> tuple[Tensor, Tensor]:
    """The positions of the ratings to train on, and of a random tenth to test on."""
    count = len(ratings.scores)
    if count < 10:
        raise ValueError(f"holding out a tenth needs at least 10 ratings, but found {count}")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return order[count // 10 :], order[: count // 10]


def batches(ratings: Ratings, positions: Tensor, device: torch.device) -> Iterator[Batch]:
    for part in positions.split(BATCH):
        chosen = part.tolist()
        users, films = [ratings.users[i] for i in chosen], [ratings.films[i] for i in chosen]
        genres = [ratings.genres[film] for film in films]
        yield Batch(users, films, genres, ratings.scores[part].to(device))


def run(
    ratings: Ratings, training: Tensor, test: Tensor, device: torch.device, epochs: int, seed: int
) -> Result:
    model = Factorisation(ratings.scores[training], seed).to(device)
    optimizer = pinion.optim.Adagrad(model.parameters(), lr=LEARNING_RATE, fused=True)
    generator = torch.Generator().manual_seed(seed)

    start = time.perf_counter()
    for epoch in range(1, epochs + 1):
        shuffled = training[torch.randperm(len(training), generator=generator)]
        total = torch.zeros((), device=device)
        for batch in batches(ratings, shuffled, device):
            optimizer.zero_grad()
            errors, norms = model(batch)
            squared = errors.dot(errors)
            (squared + PENALTY * norms.sum()).backward()
            optimizer.step()
            total += squared.detach()
        rmse = model.spread * (float(total) / len(training)) ** 0.5
        print(f"epoch {epoch:3}/{epochs}  training RMSE {rmse:.4f}", flush=True)
    seconds = time.perf_counter() - start

    model.eval()
    with torch.no_grad():
        errors = torch.cat([model(batch)[0] for batch in batches(ratings, test, device)])
    return Result(
        model.spread * _root_mean_square(errors),
        _root_mean_square(ratings.scores[test] - model.mean),
        epochs * len(training) / seconds,
        model,
    )


def _root_mean_square(errors: Tensor) -> float:
    return float(errors.square().mean().sqrt())
