"""cuDNN's limits on `nn.RNN`, `nn.LSTM` and `nn.GRU`, and the answers of `torch.backends.cudnn`.

The operators are composites, which no rule sees, so they get kernels that wrap the composite.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cudnn
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _compat
from .attention_choice import IS_RECENT
from .names import NAME, for_the_program, true_type, wrap

# For a PyTorch that was built without cuDNN: that of PyTorch 2.11's wheels.
_VERSION = 91900

_DTYPES = torch.half, torch.bfloat16, torch.float, torch.double

_library = torch.library.Library("aten", "IMPL")


class _Outputs(torch.autograd.Function):
    """Follows the layer, so it is the first to run in the backward pass."""

    @staticmethod
    def forward(ctx: Any, train: bool, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.train = train
        ctx.set_materialize_grads(False)
        # Autograd forbids in-place edits of an input that a custom function has passed on.
        copies = tuple(each.clone() for each in outputs)
        ctx.save_for_backward(copies[0])
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # cuDNN reads the output, so this raises if it was edited in place
        if not ctx.train:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return None, *grads


class _Input(torch.autograd.Function):
    """Precedes the layer, so it can mark the gradient that leaves it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Gradient.apply(grad) if grad.requires_grad else grad


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not "
            "supported for CuDNN RNNs due to limitations in the CuDNN API. To run double "
            "backwards, please disable the CuDNN backend temporarily while running the forward "
            "pass of your RNN. For example: \nwith torch.backends.cudnn.flags(enabled=False):\n"
            "    output = model(inputs)"
        )


def _autocast(tensor: Tensor) -> Tensor:
    """Earlier releases run cuDNN's layers in float16, even if autocast asks for bfloat16."""
    dtype = torch.get_autocast_dtype(NAME) if IS_RECENT else torch.half
    return tensor if tensor.dtype == torch.double else tensor.to(dtype)


def _check(given: dict[str, Any], data: Tensor) -> None:
    for name, state in zip(("hx", "cx"), tree_leaves(given["hx"]), strict=False):
        if state.dtype != data.dtype:
            raise RuntimeError(
                "Input and hidden tensors are not the same dtype, found input tensor with "
                f"{data.dtype} and hidden tensor with {state.dtype}"
            )
        if not state.is_contiguous():
            raise RuntimeError(f"rnn: {name} is not contiguous")
    for each in tree_leaves([data, given["hx"], given["params"]]):
        if forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(
                "Trying to use forward AD with _cudnn_rnn that does not support it because it has "
                "not been implemented yet."
            )


@_compat.never_traced
def _layer(op: Any, *args: Any) -> Any:
    data, is_traced = args[0], _compat.has_tracing_mode()

    def composite(*args: Any) -> Any:
        # Only a tracer needs PyTorch's Python version, which `op.decompose` prefers.
        return op.decompose(*args) if is_traced else _compat.decompose(op, args, {})

    is_on_device = true_type(data.device) == NAME
    if not (cudnn.enabled and is_on_device and data.dtype in _DTYPES and data.numel()):
        return composite(*args)
    if torch.is_autocast_enabled(NAME):
        args = tree_map_only(Tensor, _autocast, args)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=True))
    _check(given, args[0])
    with torch._C._DisableAutocast():
        # A custom function cannot be applied from within a tracer or a torch.func transform.
        if is_traced or _compat.is_jit_tracing() or _compat.in_functorch():
            return composite(*args)
        if torch.is_grad_enabled():
            args = tree_map_only(Tensor, lambda x: _Input.apply(x) if x.requires_grad else x, args)
        outputs = composite(*args)
    return _Outputs.apply(given["train"], *outputs) if outputs[0].requires_grad else outputs


def _is_acceptable(tensor: Tensor) -> bool:
    is_on_device = true_type(tensor.device) == NAME
    return cudnn.enabled and is_on_device and tensor.dtype in cudnn.CUDNN_TENSOR_DTYPES


def install() -> None:
    for name in ("rnn_tanh", "rnn_relu", "lstm", "gru"):
        packet = getattr(torch.ops.aten, name)
        for op in (packet.input, packet.data):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference mode skips the first
                _library.impl(op, functools.partial(_layer, op), key)
    version: Callable[[], int | None] = cudnn.version
    wrap("version", for_the_program(lambda: version() or _VERSION), cudnn)
    wrap("is_available", for_the_program(lambda: True), cudnn)
    wrap("is_acceptable", for_the_program(_is_acceptable), cudnn)
