"""Trains the demo's rating model, and saves its rows as quantised files for serve.c."""

import argparse
from pathlib import Path

import torch
import torch_pinion as pinion
from torch_pinion._demo.ratings import generate, read_movielens
from torch_pinion._demo.recommend import run, split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="ml-latest-small.zip; by default generated data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--bits", type=int, choices=[8, 4], default=8)
    args = parser.parse_args()

    ratings = read_movielens(args.data) if args.data else generate()
    training, test = split(ratings, seed=0)
    result = run(ratings, training, test, torch.device("cpu"), args.epochs, seed=0)
    print(f"float32 RMSE {result.rmse:.4f}")

    # A row is a bias and factors, in stars. A film's row includes those of its genres.
    model, tables = result.model, result.model.rows.tables
    users, films = tables["users"].keys(), list(ratings.genres)
    with torch.no_grad():
        user_rows = tables["users"]([[user] for user in users]) * model.spread
        film_rows = tables["films"]([[film] for film in films])
        film_rows += tables["genres"](list(ratings.genres.values()))
        film_rows[:, 0] *= model.spread
    for name, keys, rows in (("users", users, user_rows), ("films", films, film_rows)):
        pinion.save_file(pinion.HashTensor(keys, rows).quantize(args.bits), f"{name}.safetensors")

    with open("held_out.txt", "w") as file:
        print(model.mean, file=file)
        for i in test.tolist():
            print(ratings.users[i], ratings.films[i], float(ratings.scores[i]), sep="\t", file=file)


if __name__ == "__main__":
    main()
