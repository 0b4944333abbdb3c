"""`as_cuda()`: makes "cuda" mean the registered device. Nothing imports this until then.

Requests for `cuda` are translated wherever they come from. Answers say `cuda` only to the program
and its libraries: PyTorch's own code must keep to its paths for a PrivateUse1 device. Like
`_compat`, this package uses PyTorch's private API.
"""

from . import compiler, cuda_module, devices, distributed, training, unsupported


def install() -> None:
    for part in (devices, cuda_module, training, distributed, compiler, unsupported):
        part.install()
