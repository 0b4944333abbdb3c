"""Each op_db entry runs on a GPU with exactly the dtypes that it lists for CUDA.

As in PyTorch's test_dtypes, a dtype runs if all its samples do, complex32 is tried only where it is
listed, and an entry can opt out. By default, this takes a few samples of the entries that list
other dtypes for the CPU. With PINION_FULL=1 it takes everything.
"""

import itertools
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("expecttest")  # for PyTorch's op_db

from torch.testing._internal.common_dtype import all_types_and_complex_and
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import DecorateInfo

pytestmark = pytest.mark.filterwarnings("ignore")

FULL = os.environ.get("PINION_FULL") == "1"
DTYPES = all_types_and_complex_and(torch.half, torch.bfloat16, torch.bool, torch.chalf)

# The dtypes that are not compared.
EXCEPTIONS = {
    # These compile CUDA source at run time, and test no operator.
    **{op.name: DTYPES for op in op_db if op.name.startswith("jiterator_")},
    # With a zero among the factors, the backward pass needs cumprod, which CUDA lacks for it.
    "prod": [torch.chalf],
    # A sample gives a float32 gradient for a half input, which only PyTorch's code for CUDA does.
    "_softmax_backward_data": [torch.float32],
    # The backward pass needs a sparse matrix product in half precision, which the CPU lacks.
    "sparse.sampled_addmm": [torch.half, torch.bfloat16],
}


def listed(op, dtype, device="cuda"):
    return dtype in op.supported_dtypes(device), dtype in op.supported_backward_dtypes(device)


def opts_out(op):
    return any(
        isinstance(each, DecorateInfo)
        and each.test_name == "test_dtypes"
        and each.is_active("TestCommon", "test_dtypes", "cuda", None, {})
        for each in (*op.skips, *op.decorators)
    )


def dtypes_of(op):
    if opts_out(op):
        return []
    return [
        dtype
        for dtype in DTYPES
        if dtype not in EXCEPTIONS.get(op.name, ())
        and (dtype != torch.chalf or op.supports_dtype(dtype, "cuda"))
        and (FULL or listed(op, dtype) != listed(op, dtype, "cpu"))
    ]


def differentiate(sample, result):
    outputs = tree_leaves(sample.output_process_fn_grad(result))
    tensors = (each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad)
    if (output := next(tensors, None)) is not None:
        output.backward(torch.ones_like(output))
    return output is not None


def outcome(op, dtype):
    """Whether the forward and the backward pass run, and the first error of each."""
    has_gradient = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    # A dtype that is not listed may fail only in a late sample.
    is_listed = listed(op, dtype) == (True, has_gradient)
    errors, differentiated, count = {}, False, 0
    try:
        samples = op.sample_inputs("cuda", dtype, requires_grad=has_gradient)
        for sample in itertools.islice(samples, 3 if is_listed and not FULL else None):
            result = op(sample.input, *sample.args, **sample.kwargs)
            count += 1
            try:
                differentiated |= has_gradient and differentiate(sample, result)
            except Exception as error:
                errors.setdefault("backward", error)
    except Exception as error:
        errors["forward"] = error
    forward = count > 0 and "forward" not in errors
    return (forward, differentiated and not errors), errors


@pytest.mark.parametrize("op", [op for op in op_db if dtypes_of(op)], ids=lambda op: op.full_name)
def test_the_listed_dtypes_run_and_the_others_are_refused(op):
    wrong = []
    for dtype in dtypes_of(op):
        found, errors = outcome(op, dtype)
        if found != listed(op, dtype):
            wrong.append(f"{dtype}: {found} is listed as {listed(op, dtype)}: {errors!s:.200}")
    assert not wrong, "\n".join(wrong)
