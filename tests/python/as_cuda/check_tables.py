"""The tables of operators behind as_cuda() equal what this PyTorch declares, has and documents."""

import mmap
import re
from pathlib import Path

import pytest
import torch
from torch_pinion._as_cuda import nondeterminism, refusals, rules, widened

LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
with_cuda = pytest.mark.skipif(not LIBRARY.exists(), reason="needs a build of PyTorch for CUDA")
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def overloads(names):
    return {each for name in names.split() for each in rules._overloads().get(name, ())}


@pytest.fixture(scope="module")
def strings():
    """The part of PyTorch's CUDA library that has its string literals."""
    with LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        middle = data.find(b"\0wrapper_CUDA_")
        return data[max(0, middle - (16 << 20)) : middle + (16 << 20)]


def test_every_listed_operator_exists():
    rows = [*refusals.LACKING.values(), *refusals.ON_DEVICE, *widened.WIDENED]
    rows += nondeterminism.SOMETIMES.values()
    names = {name for row in rows for name in row[0].split()} | set(nondeterminism.ALWAYS)
    assert {name for name in names if not overloads(name)} == set()


@with_cuda
def test_cuda_has_kernels_of_the_names_in_the_errors(strings):
    names = {*refusals.LACKING, *nondeterminism.ALWAYS.values(), *nondeterminism.SOMETIMES}
    documented = nondeterminism._DOCUMENTED
    gone = {
        "ctc_loss_backward_gpu": "CTCLoss" not in documented,
        "upsample_bilinear2d_backward_out_cuda": "``bilinear``" not in documented,
        "median CUDA with indices output": "torch.median" not in documented,
    }
    missing = {name for name in names if name.encode() + b"\0" not in strings}
    assert missing == {name for name, is_gone in gone.items() if is_gone}


@with_cuda
def test_the_operators_without_a_cuda_kernel_are_the_dispatchers():
    def on_cuda(name):
        return torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CUDA")

    # These take no device tensor, or PyTorch calls them for the device where it would not for CUDA.
    exempt = overloads("""
        _empty_affine_quantized _empty_per_channel_affine_quantized from_file _make_dep_token
        _functional_assert_async _foobar narrow_copy.out quantize_per_tensor.tensors
        _scaled_dot_product_flash_attention_for_cpu mkldnn_rnn_layer mkldnn_rnn_layer_backward
        _scaled_dot_product_flash_attention_for_cpu_backward
    """)
    leaves = {x for each in rules._overloads().values() for x in each if has_kernel(x, "CPU")}
    expected = {name for name in leaves - exempt if not on_cuda(name) and "::_test_" not in name}
    assert expected <= overloads(refusals.CPU_ONLY)
    assert not any(has_kernel(name, "CUDA") for name in overloads(refusals.CPU_ONLY))


@with_cuda
def test_the_wrappers_that_compare_devices_are_those_in_the_library(strings):
    # A wrapper's name is a string only if it is passed to the comparison.
    compiled = {each.decode() for each in re.findall(rb"\0(wrapper_CUDA_\w+)(?=\0)", strings)}
    assert set(refusals.checking_wrappers().values()) == compiled


@with_cuda
def test_each_wrapper_that_compares_devices_is_a_cuda_kernel():
    names = overloads(" ".join(refusals.checking_wrappers()))
    assert len(names) == len(refusals.checking_wrappers())
    assert {name for name in names if not has_kernel(name, "CUDA")} == set()


# The operator behind each name in the documentation, or None if no rule is needed.
DOCUMENTED = {
    "AvgPool3d": "avg_pool3d_backward",
    "AdaptiveAvgPool2d": "_adaptive_avg_pool2d_backward",
    "AdaptiveAvgPool3d": "_adaptive_avg_pool3d_backward",
    "AdaptiveMaxPool2d": "adaptive_max_pool2d_backward",
    "FractionalMaxPool2d": "fractional_max_pool2d_backward",
    "FractionalMaxPool3d": "fractional_max_pool3d_backward",
    "MaxPool3d": "max_pool3d_with_indices_backward",
    "ReflectionPad1d": "reflection_pad1d_backward",
    "ReflectionPad3d": "reflection_pad3d_backward",
    "interpolate": "upsample_linear1d_backward",
    "grid_sample": "grid_sampler_2d_backward",
    "NLLLoss": "nll_loss2d_forward",
    "CTCLoss": "_ctc_loss_backward",
    "EmbeddingBag": "_embedding_bag_backward",
    "put_": "put",
    **{name: name for name in ("histc", "bincount", "median", "scatter_reduce")},
    # CUDA's kernels for these are deterministic, although the documentation lists them.
    **dict.fromkeys(("ReflectionPad2d", "cumsum")),
}


def test_each_operator_that_is_documented_as_nondeterministic_on_cuda_has_a_rule():
    items = nondeterminism._DOCUMENTED.split("* :")[1:]
    names = {re.search(r"(\w+)`", each)[1] for each in items if "CUDA tensor" in each}
    ruled = {name for names, _ in nondeterminism.SOMETIMES.values() for name in names.split()}
    assert len(names) > 12
    assert {DOCUMENTED[name] for name in names} <= {*ruled, *nondeterminism.ALWAYS, None}


def test_the_error_of_deterministic_mode_is_that_of_pytorchs_kernels():
    messages = set()
    torch._C._set_deterministic_algorithms(True)
    try:
        for device, accumulate in (("cpu", False), ("cuda", True)):
            x = torch.zeros(1, device=device)
            with pytest.raises(RuntimeError) as caught:
                x.put_(x.long(), x + 1, accumulate)
            messages.add(str(caught.value).splitlines()[0])
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert len(messages) == 1
