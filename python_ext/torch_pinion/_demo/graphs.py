"""Graphs whose nodes are raw ids: Cora, or a generated one."""

import itertools
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .files import SEPARATORS, Row, parse_rows, read_lines


@dataclass
class Graph:
    description: str
    ids: Tensor  # [nodes]
    features: Tensor  # [nodes, width]
    labels: Tensor  # [nodes], numbered from 0
    edges: Tensor  # [edges, 2], of ids


def generate(nodes: int = 20_000, classes: int = 8, width: int = 64, degree: int = 8) -> Graph:
    """A node's features say little about its class, but most of its neighbours share that class."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-(2**63), 2**63, nodes)
    labels = np.arange(nodes) % classes
    features = 0.15 * rng.standard_normal((classes, width))[labels]
    features += rng.standard_normal((nodes, width))
    sources = rng.integers(0, nodes, nodes * degree // 2)
    alike = rng.integers(0, nodes // classes, len(sources)) * classes + labels[sources]
    targets = np.where(rng.random(len(sources)) < 0.8, alike, rng.integers(0, nodes, len(sources)))
    return Graph(
        "a generated graph with sparse 64-bit ids (no data was given)",
        torch.from_numpy(ids),
        torch.from_numpy(features).float(),
        torch.from_numpy(labels),
        torch.from_numpy(ids[np.stack([sources, targets], axis=1)]),
    )


def read_cora(path: Path) -> Graph:
    """Reads LINQS's files. Raises ValueError, naming the line, for anything else."""
    papers, citations = _read_rows(path, "cora.content"), _read_rows(path, "cora.cites")

    width = max(statistics.mode(len(row.cells) for row in papers), 3)
    places: dict[int, str] = {}
    words, topics = [], []
    for place, fields in papers:
        _expect_fields(place, fields, width, "an id, word flags and a class")
        paper = _parse_id(place, fields[0])
        if not set(fields[1:-1]) <= {"0", "1"}:
            raise ValueError(f"{place}: the word flags must be 0 or 1")
        if fields[-1] in {"0", "1"}:
            raise ValueError(f"{place}: the last field must be the name of a class")
        if places.setdefault(paper, place) != place:
            raise ValueError(f"{place}: the paper {paper} is already in {places[paper]}")
        words.append([flag == "1" for flag in fields[1:-1]])
        topics.append(fields[-1])

    edges = []
    for place, fields in citations:
        _expect_fields(place, fields, 2, "two paper ids")
        edges.append([_parse_id(place, field) for field in fields])
        if not all(paper in places for paper in edges[-1]):
            raise ValueError(f"{place}: cora.content lacks one of the papers {edges[-1]}")

    features = torch.from_numpy(np.array(words, dtype=np.float32))
    return Graph(
        f"Cora, from {path}",
        torch.tensor(list(places)),
        torch.nn.functional.normalize(features, dim=1),
        torch.from_numpy(np.unique(topics, return_inverse=True)[1]),
        torch.tensor(edges),
    )


def _read_rows(path: Path, name: str) -> list[Row]:
    rows: list[Row] = []
    for number, padded in enumerate(read_lines(path, name), start=1):
        line = padded.strip().lstrip(SEPARATORS)
        rows += parse_rows(name, [line], _separator_of(line), number)
    if not (rows := list(itertools.dropwhile(_is_title, rows))):
        raise ValueError(f"{name} has no line of paper ids, which are whole numbers")
    return rows


def _separator_of(line: str) -> str:
    """Class names may contain any separator but a tab, so use the one that follows the id."""
    if "\t" in line:
        return "\t"
    if re.match(r'[\d"]+ +[\d"]', line):
        return " "
    return next((character for character in line if character in SEPARATORS), " ")


def _is_title(row: Row) -> bool:
    """Titles have numbers in under half their cells, so a data line with a typo is not skipped."""
    return 2 * sum(cell.isdigit() for cell in row.cells) < len(row.cells)


def _expect_fields(place: str, fields: list[str], count: int, meaning: str) -> None:
    if len(fields) != count:
        raise ValueError(f"{place}: expected {count} fields ({meaning}), but found {len(fields)}")


def _parse_id(place: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**63):
        raise ValueError(f"{place}: {text!r} is not a paper id")
    return int(text)
