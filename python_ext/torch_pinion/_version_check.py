"""Refuses a PyTorch that the extension was not built for, which would miss symbols or crash."""

import torch

from ._build_info import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split("."):
    raise ImportError(
        f"Pinion was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is installed. "
        "Rebuild it from its source folder: pip install --no-build-isolation ."
    )
