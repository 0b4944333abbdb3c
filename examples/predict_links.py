"""Predicts which film a MovieLens user rates next, from strictly earlier ratings.

    python predict_links.py ratings.csv

The last tenth of the ratings is held out. Each of those is ranked among 99 random films, by the
model and by how often each film had been rated until then. The random films had been rated by then,
and the user never rates them. A film's first ratings are not predicted, as its being new would give
it away.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch_pinion as pinion
from torch import Tensor, nn

vars(torch.jit).setdefault("script", lambda code: code)  # PyG 2.8 calls it; PyTorch 2.16 has none
from torch_geometric.data import HeteroData  # noqa: E402
from torch_geometric.sampler import NegativeSampling  # noqa: E402
from torch_geometric.utils import scatter  # noqa: E402

RATES, RATED_BY = ("user", "rates", "film"), ("film", "rated_by", "user")
WIDTH = 64
AGES = 32  # classes of an edge's age: its seconds in powers of two


class Model(nn.Module):
    """A user is the films that they rated last. A film is its own row and its latest ratings."""

    def __init__(self) -> None:
        super().__init__()
        self.watched = pinion.nn.HashEmbedding(WIDTH, seed=1, init_std=0.05)
        self.offered = pinion.nn.HashEmbedding(WIDTH, seed=2, init_std=0.05)
        self.attention = nn.Parameter(torch.zeros(AGES))
        self.trend = nn.Sequential(nn.Linear(AGES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, batch: Any) -> Any:
        """The scores of each user's true film and then of the random ones."""
        user, film = batch["user"], batch["film"]

        def ages(kind: tuple[str, str, str]) -> Any:
            now = user.seed_time[batch[kind[2]].batch[batch[kind].edge_index[1]]]
            return (now - batch[kind].time).log2().long().clamp(max=AGES - 1)

        films, users = batch[RATED_BY].edge_index
        shares = self.attention[ages(RATED_BY)].exp().unsqueeze(1)
        count = len(user.src_index)
        taste = scatter(self.watched(film.n_id[films]) * shares, users, dim_size=count)
        taste = taste / (1 + scatter(shares, users, dim_size=count)).sqrt()

        seeds = film.num_sampled_nodes[0]
        recent = (batch[RATES].edge_index[1] * AGES + ages(RATES)).bincount(minlength=seeds * AGES)
        places = candidates(batch)
        trend = self.trend(recent.view(seeds, AGES).float().log1p()).squeeze(1)
        return (self.offered(film.n_id[places]) * taste.unsqueeze(1)).sum(2) + trend[places]


def candidates(batch: Any) -> Tensor:
    return torch.cat([batch["film"].dst_pos_index.unsqueeze(1), batch["film"].dst_neg_index], 1)


def loader(ratings: pd.DataFrame, part: pd.DataFrame, negatives: int) -> Any:
    graph, times = HeteroData(), torch.tensor(ratings.timestamp.to_numpy())
    graph[RATES].edge_index, graph[RATES].time = (ratings.userId, ratings.movieId), times
    graph[RATED_BY].edge_index, graph[RATED_BY].time = (ratings.movieId, ratings.userId), times
    part = part[part.timestamp > part.movieId.map(ratings.groupby("movieId").timestamp.min())]
    return pinion.pyg.LinkNeighborLoader(
        graph,
        {RATES: [10], RATED_BY: [20]},
        edge_label_index=(RATES, (part.userId, part.movieId)),
        edge_label_time=part.timestamp,
        time_attr="time",
        strictly_before=True,  # or the rating would be in its own sample
        temporal_strategy="last",
        neg_sampling=NegativeSampling("triplet", negatives),
        filter_negatives=True,
        node_keys={"user": ratings.userId.unique(), "film": ratings.movieId.unique()},
        batch_size=512,
        shuffle=True,
        seed=0,
    )


def popularity(ratings: pd.DataFrame, batch: Any) -> Tensor:
    """How many ratings each candidate had before its user's time."""
    films = pinion.HashMap(ratings.movieId.unique())
    span = int(ratings.timestamp.max()) + 1
    events = (
        films.find(ratings.movieId) * span + torch.tensor(ratings.timestamp.to_numpy())
    ).sort()[0]
    starts = films.find(batch["film"].n_id[candidates(batch)]) * span
    ends = starts + batch["user"].seed_time.unsqueeze(1)
    return torch.searchsorted(events, ends) - torch.searchsorted(events, starts)


def reciprocal_ranks(scores: Tensor) -> Tensor:
    """A tie counts as half."""
    true, others = scores[:, :1], scores[:, 1:]
    return 1 / (1 + (others > true).sum(1) + (others == true).sum(1) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="MovieLens's ratings.csv")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    columns = {"userId": np.int64, "movieId": np.int64, "timestamp": np.int64}
    ratings = pd.read_csv(args.ratings, usecols=list(columns), dtype=columns)
    is_early = ratings.timestamp < ratings.timestamp.quantile(0.9)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    training = loader(ratings[is_early], ratings[is_early], 10)
    for epoch in range(args.epochs):
        training.set_epoch(epoch)
        for batch in training:
            optimizer.zero_grad()
            loss = -model(batch).log_softmax(1)[:, 0].mean()
            loss.backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        ranks = [
            torch.stack(
                [reciprocal_ranks(model(batch)), reciprocal_ranks(popularity(ratings, batch))]
            )
            for batch in loader(ratings, ratings[~is_early], 99)
        ]
    ours, popular = torch.cat(ranks, 1).mean(1).tolist()
    print(f"mean reciprocal rank: the model {ours:.3f}, popularity {popular:.3f}")


if __name__ == "__main__":
    main()
