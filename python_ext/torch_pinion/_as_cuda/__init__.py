"""`as_cuda()`: makes "cuda" mean the registered device. Nothing imports this until then.

A `cuda` argument is translated for every caller. Results say `cuda` only to the user's program
and its libraries: PyTorch itself must stay on its code paths for a PrivateUse1 device. Like
`_compat`, this package uses PyTorch's private API.
"""

from . import compiler, cuda_module, devices, distributed, training, unsupported


def install() -> None:
    for part in (devices, cuda_module, training, distributed, compiler, unsupported):
        part.install()
