"""Called by `import torch`. It is outside the package, so that it costs nothing unless enabled."""

import os


def load() -> None:
    if os.environ.get("PINION_DRIVER") or os.environ.get("PINION_SETUP"):
        import torch_pinion  # noqa: F401  (importing it registers the driver)
