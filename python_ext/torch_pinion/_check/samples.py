"""Calls of the operators for which PyTorch's database has few samples, or none."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import op_db
from .calls import Call


def calls(dtype: torch.dtype) -> Iterator[Call]:
    def call(name: str, *args: Any, change: str = "", **kwargs: Any) -> Call:
        names = op_db.argument_names(op_db.operator(name))
        return Call(f"aten::{name}", dict(zip(names, args, strict=False)) | kwargs, dtype, change)

    def data(*sizes: int) -> Tensor:
        return (torch.rand(sizes) * 8 - (4 if dtype.is_signed else 0)).to(dtype)

    def learned(*sizes: int) -> Tensor:
        return torch.randn(sizes).to(dtype).requires_grad_()

    rows, columns = torch.tensor([[4], [-5], [1]]), torch.tensor([2, 0])
    for indices, values in (
        ([rows], (1, 3, 7)),
        ([None, columns], (7,)),
        ([rows, None, columns], (3,)),
    ):
        yield call("_index_put_impl_", data(6, 3, 7), indices, data(*values))
    yield call("_index_put_impl_", data(6, 3), [torch.rand(6, 3) < 0.5], data())
    yield call("_index_put_impl_", data(6, 3), [torch.tensor([1, 4, 1, -2])], data(4, 3), True)
    yield call("clamp", data(5, 3), 1, 2)
    if not dtype.is_floating_point:
        return

    yield call("embedding", learned(6, 3), torch.tensor([[4, 1, 4], [0, 4, 1]]))
    for image, kernel in (((11,), (3,)), ((9, 8), (3, 2)), ((5, 7, 5), (2, 3, 1))):
        ones = [1] * len(image)
        for transposed in (False, True):
            weight = learned(4, 3, *kernel) if transposed else learned(6, 2, *kernel)
            window = [2, 1, 3][: len(image)], [1, 0, 2][: len(image)], ones, transposed
            layout = *window, [0] * len(image), 2
            yield call("convolution", learned(2, 4, *image), weight, learned(6), *layout)

    attention = "_scaled_dot_product_flash_attention_for_cpu"
    mask = torch.randn(2, 1, 5, 7).masked_fill(torch.rand(2, 1, 5, 7) < 0.3, -torch.inf).to(dtype)
    options: dict[str, Any]
    for heads, options in ((4, {"attn_mask": mask}), (2, {"is_causal": True})):
        key, value = learned(2, heads, 7, 8), learned(2, heads, 7, 8)
        yield call(attention, learned(2, 4, 5, 8), key, value, **options)

    x, weight, bias = learned(3, 6, 5, 4), learned(6), learned(6)
    statistics = torch.randn(6).to(dtype), torch.rand(6).to(dtype) + 0.5
    yield call("native_batch_norm", x, weight, bias, *statistics, True, 0.1, 1e-5)
    if dtype.itemsize == 2:  # as under autocast
        wide = [each.float() for each in (weight, bias, *statistics)]
        yield call("native_batch_norm", x, *wide, True, 0.1, 1e-5)
    yield call("native_group_norm", x, weight, bias, 3, 6, 20, 2, 1e-5)
    yield call("native_layer_norm", x, [5, 4], learned(5, 4), learned(5, 4), 1e-5)
    yield call("_fused_rms_norm", x, [5, 4], learned(5, 4), 1e-5)

    def pair() -> list[Tensor]:
        return [data(5, 3), data(7)]

    for name in ("_fused_adam_", "_fused_adamw_"):
        for overflowed, amsgrad in ((0.0, True), (0.0, False), (1.0, False)):
            squares = [[each.abs() for each in pair()] for _ in range(2)]
            lists = pair(), pair(), pair(), squares[0], squares[1] if amsgrad else []
            steps = [torch.tensor(1.0), torch.tensor(40.0)]
            options = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.3, "eps": 1e-8}
            scaling = {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(overflowed)}
            rest: dict[str, Any] = options | scaling | {"amsgrad": amsgrad, "maximize": False}
            rest["change"] = ", after an overflow" if overflowed else ""
            yield call(name, *lists, steps, lr=0.5, **rest)
            yield call(f"{name}.tensor_lr", *lists, steps, lr=torch.tensor(0.5), **rest)
    for last, found in ((1.0, 0.0), (1.0, 1.0), (torch.inf, 0.0), (torch.nan, 0.0)):
        gradients = [*pair(), torch.tensor([2, last] * (1 + int(found)), dtype=dtype)]
        arguments = gradients, torch.tensor([found]), torch.tensor(0.25)
        change = f", with {last} in self" if last != 1 else ""
        yield call("_amp_foreach_non_finite_check_and_unscale_", *arguments, change=change)


def gradients_of(call: Call) -> list[Call]:
    """The backward calls that the CPU never makes."""
    if call.name != "aten::_fused_rms_norm":
        return []
    output, rstd = call.run()
    inputs = {key: call.inputs[key] for key in ("input", "normalized_shape", "weight")}
    inputs |= {"grad_out": torch.rand_like(output), "rstd": rstd}
    inputs["output_mask"] = [
        getattr(inputs[key], "requires_grad", False) for key in ("input", "weight")
    ]
    return [Call("aten::_fused_rms_norm_backward", inputs, call.dtype)]
