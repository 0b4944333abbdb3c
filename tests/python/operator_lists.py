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


def all_plain_forms():
    return list(_plain_declarations())


def structured():
    return [name for name, rest in _plain_declarations().items() if "structured_delegate:" in rest]


def published():
    section = (
        (ROOT / "docs/operators.md").read_text().partition("## Operators that can be listed")[2]
    )
    rows = re.findall(r"^\|.*", section.partition("\n## ")[0], re.MULTILINE)
    return [f"aten::{name}" for name in re.findall(r"`([\w.]+)`", "".join(rows))]
