"""Runs one call on the CPU and on the device, and compares all that it gives or changes."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_pinion import _C
from torch_pinion._check import copies
from torch_pinion._check.copies import tensors_in

RELATIVE_TOLERANCES = {torch.float32: 1.3e-6, torch.complex64: 1.3e-6, torch.bfloat16: 1.6e-2}
widened = []  # not empty while those dtypes are replaced with 64-bit floats


def float_dtype():
    return torch.float64 if widened else torch.float32


def seed(number):
    """`torch.manual_seed` takes milliseconds on a CUDA build."""
    torch.default_generator.manual_seed(number)
    torch.pinion.manual_seed(number)


def copy_to(tree, device):
    """The device's name is replaced too."""
    named = tree_map_only((torch.device, str), lambda x: device if str(x) == "cpu" else x, tree)
    return copies.copy_to(tree_map_only(torch.Tensor, widen, named), device)


def widen(tensor):
    if not widened or tensor.dtype not in RELATIVE_TOLERANCES:
        return tensor
    return (
        tensor.detach()
        .to(torch.promote_types(tensor.dtype, torch.float64))
        .requires_grad_(tensor.requires_grad)
    )


def gradients(outputs, inputs):
    outputs = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    source = torch.Generator().manual_seed(1)
    narrow = {torch.float64: torch.float32, torch.complex128: torch.complex64} if widened else {}
    weights = [
        torch.randn(t.shape, dtype=narrow.get(t.dtype, t.dtype), generator=source).to(
            t.device, t.dtype
        )
        for t in outputs
    ]
    inputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


class Difference(AssertionError):
    """The device's values are not the CPU's."""


def results_of(run, case, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seed(0)
        return tree_leaves(run(case, device))


def is_as_exact(ours, theirs, run, case, place):
    """A driver's kernels sum in another order. Their error may be a few times the CPU's own."""
    widened.append(True)
    try:
        exact = results_of(run, case, torch.device("cpu"))[place]
    finally:
        widened.clear()
    limit = 4 * (theirs - exact).abs().nan_to_num().max().item()
    return torch.allclose(
        ours.to(exact.dtype), exact, RELATIVE_TOLERANCES[theirs.dtype], 1e-5 + limit, equal_nan=True
    )


def draws():
    return sum(each.calls for each in _C.listed_operators() if "bernoulli" in each.in_place)


def compare(run, case, anywhere, may_round):
    """`run(case, device)` must agree, and raise on neither side. Returns how many results did."""
    device = torch.device("pinion", 0)
    before = draws()
    expected, actual = results_of(run, case, torch.device("cpu")), results_of(run, case, device)
    has_drawn = draws() > before
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
            continue
        assert anywhere or ours.device == device
        if has_drawn:  # the driver's own numbers, which check-operators tests
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            continue
        try:
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True)
        except AssertionError as error:
            is_rounded = may_round and ours.dtype == theirs.dtype in RELATIVE_TOLERANCES
            if not (is_rounded and is_as_exact(ours.cpu(), theirs, run, case, place)):
                raise Difference(error) from None
    return len(expected)
