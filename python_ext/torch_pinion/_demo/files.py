"""Rows of text from the files of a data set, which is a zip archive or a folder."""

import csv
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MAX_FILE_MIB = 256  # the readers keep every cell as a Python object
SEPARATORS = "\t,;|"


class Row(NamedTuple):
    place: str  # the file and the line, for messages
    cells: list[str]


def read_lines(source: Path, name: str) -> list[str]:
    """The lines of the one file called `name`, at any depth in `source`."""
    limit = MAX_FILE_MIB << 20
    try:
        if Path(source).is_dir():
            with open(_only(name, map(str, source.rglob("*"))), "rb") as file:
                data = file.read(limit + 1)
        else:
            with (
                zipfile.ZipFile(source) as zipped,
                zipped.open(_only(name, zipped.namelist())) as f,
            ):
                data = f.read(limit + 1)
    # zipfile raises RuntimeError for a password or an unknown compression method.
    except (OSError, EOFError, RuntimeError, zipfile.error, zlib.error, lzma.LZMAError) as error:
        raise ValueError(
            f"cannot read {name} from it as a zip archive or folder: {error}"
        ) from None
    if len(data) > limit:
        raise ValueError(f"{name} is larger than the demo's limit of {MAX_FILE_MIB} MiB")
    # Backslash escapes keep undecodable strings distinct. Replacement characters would merge them.
    text = data.decode(json.detect_encoding(data), errors="backslashreplace")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return [line.rstrip() + "\n" for line in io.StringIO(text, newline=None)]


def _only(name: str, paths: Iterable[str]) -> str:
    found = sorted(path for path in paths if PurePosixPath(path).name.lower() == name)
    if len(found) != 1:
        raise ValueError(f"expected one {name} in it, but found {', '.join(found) or 'none'}")
    return found[0]


def parse_rows(name: str, lines: list[str], separator: str, first_line: int) -> Iterator[Row]:
    """The rows that are not empty, without their trailing empty cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = first_line
    try:
        for fields in reader:
            cells = [field.strip() for field in fields]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(f"{name}, line {number}", cells)
            number = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{name}, line {number}: {error}; check its quotation marks") from None


def read_columns(source: Path, name: str, columns: list[str]) -> Iterator[Row]:
    """The cells of `columns` in each row below the header. Lines above the header are titles."""
    lines = read_lines(source, name)
    for number, line in enumerate(lines, start=1):
        if all(_plain(column) in _plain(line) for column in columns):
            rows = parse_rows(name, lines[number - 1 :], max(SEPARATORS, key=line.count), number)
            header = next(rows)
            names = [_plain(cell) for cell in header.cells]
            if all(_plain(column) in names for column in columns):
                break
    else:
        raise ValueError(
            f"{name} has no header that names the columns {', '.join(columns)} "
            f"between commas, semicolons or tabs; line 1 is {lines[0].strip()[:80]!r}"
        )
    for column in columns:
        if names.count(_plain(column)) > 1:
            raise ValueError(f"{header.place}: more than one column is called {column}")

    positions = [names.index(_plain(column)) for column in columns]
    for place, cells in rows:
        if len(cells) > len(names):
            raise ValueError(
                f"{place}: found {len(cells)} cells, but the header has {len(names)}; "
                "put quotation marks around a cell that contains the separator"
            )
        yield Row(place, [cells[i] if i < len(cells) else "" for i in positions])


def _plain(heading: str) -> str:
    """Makes `userId`, `USER_ID` and `User ID` equal."""
    return re.sub(r"[\s_-]", "", heading).lower()
