"""What `import torch` calls. It stands outside the package, so that it costs nothing when idle."""

import os


def load() -> None:
    if os.environ.get("PINION_DRIVER") or os.environ.get("PINION_SETUP"):
        import torch_pinion  # noqa: F401  (its last step registers that driver)
