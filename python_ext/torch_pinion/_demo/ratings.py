"""Ratings of films by users, both named by raw ids: MovieLens, or generated ones."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .files import read_columns

NO_GENRES = "(no genres listed)"
MAX_SCORE = 100  # so the comma in 1,234 is a decimal comma, never a thousands separator


@dataclass
class Ratings:
    description: str
    users: list[str]  # [ratings]
    films: list[str]  # [ratings]
    scores: Tensor  # [ratings]
    genres: dict[str, list[str]]  # of each film


def generate(count: int = 50_000, users: int = 400, films: int = 1_000) -> Ratings:
    """A score is the film's quality, the user's taste for its genres, and noise of 0.5."""
    rng = np.random.default_rng(0)
    names = np.array(["Action", "Comedy", "Crime", "Drama", "Horror", "Musical", "War", "Western"])
    user_ids = [f"user-{n:016x}" for n in rng.integers(0, 2**63, users)]
    film_ids = [f"film-{n:016x}" for n in rng.integers(0, 2**63, films)]
    has_genre = rng.random((films, len(names))) < 0.25
    quality, taste = rng.normal(3, 0.5, films), rng.normal(0, 0.5, (users, len(names)))
    user, film = np.divmod(rng.choice(users * films, count, replace=False), films)
    liking = (taste[user] * has_genre[film]).sum(axis=1)
    return Ratings(
        "generated ratings with strings as ids (no data was given)",
        [user_ids[i] for i in user],
        [film_ids[i] for i in film],
        torch.from_numpy(rng.normal(quality[film] + liking, 0.5)).float(),
        {film_id: names[has].tolist() for film_id, has in zip(film_ids, has_genre, strict=True)},
    )


def read_movielens(path: Path) -> Ratings:
    """Reads GroupLens's files. Raises ValueError, naming the line, for anything else."""
    genres: dict[str, list[str]] = {}
    for place, (film, listed) in read_columns(path, "movies.csv", ["movieId", "genres"]):
        if not film:
            raise ValueError(f"{place}: movieId is empty")
        if film in genres:
            raise ValueError(f"{place}: the film {film!r} is listed twice")
        names = map(str.strip, listed.split("|"))
        genres[film] = [name for name in names if name and name.lower() != NO_GENRES]

    users, films, scores = [], [], []
    columns = ["userId", "movieId", "rating"]
    for place, (user, film, score) in read_columns(path, "ratings.csv", columns):
        if not (user and film):
            raise ValueError(f"{place}: {'movieId' if user else 'userId'} is empty")
        if film not in genres:
            raise ValueError(f"{place}: movies.csv lacks the film {film!r}")
        users.append(user)
        films.append(film)
        scores.append(_parse_score(place, score))
    return Ratings(f"MovieLens, from {path}", users, films, torch.tensor(scores), genres)


def _parse_score(place: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if abs(score := float(text.replace(",", "."))) <= MAX_SCORE:
            return score
    raise ValueError(
        f"{place}: the rating {text!r} is not a number from -{MAX_SCORE} to {MAX_SCORE}"
    )
