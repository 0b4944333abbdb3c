"""Refuses a PyTorch that the extension was not built for, which would miss symbols or crash."""

import torch

from ._build_info import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split("."):
    raise ImportError(
        f"Pinion was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is installed. "
        "Rebuild it from its source folder, sdist or git URL:\n"
        "  pip install scikit-build-core pybind11 pybind11-stubgen cmake ninja\n"
        "  pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall SOURCE"
    )
