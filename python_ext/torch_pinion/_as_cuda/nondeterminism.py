"""In deterministic mode, raises or warns where CUDA's kernels do.

The CPU's kernels do so themselves for max_unpool, and for put_ without `accumulate`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import alert_not_deterministic

from .refusals import Arguments, named, takes_largest
from .rules import rule

# For each operator, the name that its CUDA kernel gives.
ALWAYS = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_out_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "max_pool3d_with_indices_backward": "max_pool3d_with_indices_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    **{f"replication_pad{n}d_backward": f"replication_pad{n}d_backward_cuda" for n in (1, 2, 3)},
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "index_reduce": "index_reduce_cuda",
}

# Later versions of PyTorch made some kernels deterministic, and its documentation says which.
_DOCUMENTED = str(torch.use_deterministic_algorithms.__doc__).partition("operations will throw")[2]

# The name, the operators, and the calls that it applies to.
SOMETIMES: dict[str, tuple[str, Callable[[Arguments], bool]]] = {
    "put_": ("put", lambda given: given["accumulate"]),
    "_bincount_cuda": ("bincount", lambda given: given["weights"] is not None),
    "_histc_cuda with floating point input": (
        "histc",
        lambda given: given["self"].is_floating_point(),
    ),
    "scatter_reduce_cuda_prod_": ("scatter_reduce", lambda given: given["reduce"] == "prod"),
    "scatter_reduce_cuda_kernel": (
        "scatter",
        lambda given: "src" in given and given.get("reduce") == "multiply",
    ),
    "nll_loss2d_forward_out_cuda_template": (
        "nll_loss2d_forward",
        lambda given: given["reduction"] != 0,
    ),
    "embedding_bag_backward_cuda_max": (
        "_embedding_bag_backward _embedding_bag_dense_backward",
        takes_largest,
    ),
    "ctc_loss_backward_gpu": ("_ctc_loss_backward", lambda _: "CTCLoss" in _DOCUMENTED),
    "upsample_bilinear2d_backward_out_cuda": (
        "upsample_bilinear2d_backward",
        lambda _: "``bilinear``" in _DOCUMENTED,
    ),
    "median CUDA with indices output": (
        "median nanmedian",
        lambda given: "dim" in given and "torch.median" in _DOCUMENTED,
    ),
}


def _alert(kernel: str, names: str, when: Callable[[Arguments], bool] = lambda _: True) -> None:
    @rule(*names.split(), deterministic=True)
    def alert(op: Any, *args: Any, **kwargs: Any) -> Any:
        if when(named(op, args, kwargs)):
            alert_not_deterministic(kernel)
        return NotImplemented


for _name, _kernel in ALWAYS.items():
    _alert(_kernel, _name)
for _kernel, _calls in SOMETIMES.items():
    _alert(_kernel, *_calls)
