"""`as_cuda()`: makes "cuda" mean the registered device. Nothing imports this until then.

A `cuda` argument is translated for every caller. Results say `cuda` only to the user's program
and its libraries: PyTorch itself must stay on its code paths for a PrivateUse1 device. Like
`_compat`, this package uses PyTorch's private API.
"""

import importlib
import os

from . import compiler, cuda_module, devices, distributed, messages, rules, training, unsupported

_LATER = "refusals widened nondeterminism attention_choice attention_kernels recurrent sync_batch_norm triton_kernels custom_ops"


def install() -> None:
    for part in (devices, cuda_module, training, distributed, compiler, messages, unsupported):
        part.install()
    for name in _LATER.split():
        if os.path.exists(f"{__path__[0]}/{name}.py"):
            try:
                getattr(importlib.import_module(f".{name}", __name__), "install", int)()
            except Exception:
                import traceback
                traceback.print_exc()
    rules.install()
