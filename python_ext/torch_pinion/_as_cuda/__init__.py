"""`as_cuda()`: makes "cuda" mean the registered device. Nothing imports this until then.

A `cuda` argument is translated for every caller. Results say `cuda` only to the user's program
and its libraries: PyTorch itself must stay on its code paths for a PrivateUse1 device. Like
`_compat`, this package uses PyTorch's private API.
"""

from . import (  # noqa: F401 (some only declare rules, as they are imported)
    attention_choice,
    attention_kernels,
    compiler,
    cuda_module,
    custom_ops,
    devices,
    distributed,
    messages,
    nondeterminism,
    recurrent,
    refusals,
    rules,
    sync_batch_norm,
    training,
    triton_kernels,
    unsupported,
    widened,
)


def install() -> None:
    for part in (devices, cuda_module, training, distributed, compiler, messages, unsupported):
        part.install()
    for part in (widened, attention_choice, recurrent, triton_kernels, custom_ops, rules):
        part.install()
