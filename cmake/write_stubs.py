"""Writes _C.pyi into the current folder. The argument is the folder of the built extension."""

import sys
from pathlib import Path

import pybind11_stubgen
import torch  # noqa: F401  (loads the libraries that the extension needs)

sys.path.insert(0, sys.argv[1])
pybind11_stubgen.main(["_C", "--output-dir=."])
stubs = Path("_C.pyi")
# PyTorch's bindings give storages a name that its own stubs lack.
text = stubs.read_text().replace("torch.StorageBase", "torch.UntypedStorage")
stubs.write_text(f'# mypy: disable-error-code="misc, no-untyped-def, type-arg"\n{text}')
