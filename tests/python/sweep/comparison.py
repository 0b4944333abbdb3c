"""Runs one call on the CPU and on the device, and compares all that it gives or changes."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_pinion._check import copies
from torch_pinion._check.copies import tensors_in


def seed(number):
    """`torch.manual_seed` takes milliseconds on a CUDA build."""
    torch.default_generator.manual_seed(number)
    torch.pinion.manual_seed(number)


def copy_to(tree, device):
    """The device's name is replaced too."""
    named = tree_map_only((torch.device, str), lambda x: device if str(x) == "cpu" else x, tree)
    return copies.copy_to(named, device)


def gradients(outputs, inputs):
    outputs = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    source = torch.Generator().manual_seed(1)
    weights = [torch.randn(t.shape, dtype=t.dtype, generator=source).to(t.device) for t in outputs]
    inputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


class Difference(AssertionError):
    """The device's values are not the CPU's."""


def compare(run, case, anywhere):
    """`run(case, device)` must agree, and raise on neither side. Returns how many results did."""
    device = torch.device("pinion", 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seed(0)
        expected = tree_leaves(run(case, torch.device("cpu")))
        seed(0)
        actual = tree_leaves(run(case, device))
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
            continue
        assert anywhere or ours.device == device
        try:
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True)
        except AssertionError as error:
            raise Difference(error) from None
    return len(expected)
