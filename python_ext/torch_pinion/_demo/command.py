"""Trains a model on raw ids, on the `pinion` device, and prints its quality and speed."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

import torch_pinion as pinion

from . import graphs, ratings, recommend, train

DEFAULT_EPOCHS = {"graph": 50, "recommend": 10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        choices=list(DEFAULT_EPOCHS),
        default="graph",
        help="a graph network (the default), or a model of film ratings",
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="cora.zip for graph, ml-latest-small.zip for recommend, or the unpacked folder; "
        "without it, data is generated",
    )
    parser.add_argument("--device", choices=["pinion", "cpu"], default="pinion")
    driver = os.environ.get("PINION_DRIVER") or "host"
    parser.add_argument("--driver", default=driver, help="a driver's name or a library's path")
    defaults = ", ".join(f"{count} for {model}" for model, count in DEFAULT_EPOCHS.items())
    parser.add_argument("--epochs", type=int, help=f"by default {defaults}")
    parser.add_argument("--seed", type=int, default=0)


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.epochs is None:
        args.epochs = DEFAULT_EPOCHS[args.model]
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if not -(2**63) <= args.seed < 2**64 - 1:
        parser.error("--seed must fit in 64 bits")

    try:
        if args.device == "pinion":
            pinion.register(args.driver)
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    (_graph if args.model == "graph" else _recommend)(parser, args)
    if args.device == "pinion":
        _report_memory()


def _graph(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    with _exit_on_bad_data(parser, args.data):
        graph = graphs.read_cora(args.data) if args.data else graphs.generate()
        parts = train.split(graph, args.seed)
    print(f"Training on {args.device}, with {graph.description}")
    print(
        f"{len(graph.ids):,} nodes, {len(graph.edges):,} edges, "
        f"{graph.features.size(1):,} features, {len(graph.labels.unique()):,} classes"
    )
    result = train.run(graph, *parts, torch.device(args.device), args.epochs, args.seed)
    print(f"test accuracy  {result.accuracy:.1%}")
    print(f"throughput     {result.rows_per_second:,.0f} feature rows a second, sampling included")


def _recommend(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    with _exit_on_bad_data(parser, args.data):
        data = ratings.read_movielens(args.data) if args.data else ratings.generate()
        parts = recommend.split(data, args.seed)
    films = set(data.films)
    genres = {genre for film in films for genre in data.genres[film]}
    print(f"Training on {args.device}, with {data.description}")
    print(
        f"{len(data.scores):,} ratings, {len(set(data.users)):,} users, "
        f"{len(films):,} rated films, {len(genres):,} genres"
    )
    result = recommend.run(data, *parts, torch.device(args.device), args.epochs, args.seed)
    print(f"test RMSE      {result.rmse:.4f} (predicting the mean gives {result.rmse_of_mean:.4f})")
    print(f"throughput     {result.ratings_per_second:,.0f} ratings a second, batching included")


@contextlib.contextmanager
def _exit_on_bad_data(parser: argparse.ArgumentParser, path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        parser.exit(1, f"cannot use {path}: {error}\n")


def _report_memory() -> None:
    mib = 2**20
    pinned = pinion.pinned_stats()
    print(
        f"device memory  {torch.accelerator.max_memory_allocated() / mib:.1f} MiB peak live, "
        f"{torch.accelerator.max_memory_reserved() / mib:.1f} MiB peak reserved"
    )
    print(
        f"pinned memory  {pinned['peak_requested_bytes'] / mib:.1f} MiB peak live, "
        f"{pinned['reserved_bytes'] / mib:.1f} MiB reserved, "
        f"{pinned['locked_bytes'] / mib:.1f} MiB locked"
    )
