"""The operators that a driver may list, from PyTorch's own declarations and from the manual."""

import re
from pathlib import Path

import torchgen
from support import ROOT


def _plain_declarations():
    text = (
        Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    ).read_text()
    entries = re.findall(r"^- func: ([\w.]+)\((.*\n(?:  .*\n)*)", text, re.MULTILINE)
    return {f"aten::{name}": rest for name, rest in entries if "!" not in rest.partition("\n")[0]}


def structured():
    return [name for name, rest in _plain_declarations().items() if "structured_delegate:" in rest]


def _tabled(heading, column):
    section = (ROOT / "docs/operators.md").read_text().partition(f"## {heading}")[2]
    rows = re.findall(r"^\|.*", section.partition("\n## ")[0], re.MULTILINE)
    cells = "".join(row.split("|")[column] for row in rows)
    return [f"aten::{name}" for name in re.findall(r"`([\w.]+)`", cells)]


def published():
    return _tabled("Operators that can be listed", 2)


def short_list():
    return _tabled("The kernels to write first", 2)
