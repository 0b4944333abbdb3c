"""Runs one call on the CPU and on the device, and compares all that it gives or changes."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map


def seed(number):
    """`torch.manual_seed` takes milliseconds on a CUDA build."""
    torch.default_generator.manual_seed(number)
    torch.pinion.manual_seed(number)


def twin(tree, device):
    """A copy on `device` with the same strides, offsets and shared storages."""
    storages, tensors = {}, {}

    def copy(value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = copy_tensor(value.detach()).requires_grad_(value.requires_grad)
        return tensors[id(value)]

    def copy_tensor(tensor):
        if tensor.layout != torch.strided or tensor.is_conj():
            return tensor.to(device, copy=True)
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[id(storage)] = storage, whole.to(device, copy=True).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype, device=device).set_(
            storages[id(storage)][1], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return tree_map(copy, tree)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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
