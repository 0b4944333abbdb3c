import pytest
import torch
from comparison import copy_to, gradients, tensors_in
from torch.testing._internal.common_methods_invocations import op_db

OPS = {op.full_name: op for op in op_db}
# Their values are whatever the memory held.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def each(condition=lambda op: True, dtype=torch.float32):
    names = [name for name, op in OPS.items() if op.supports_dtype(dtype, "cpu") and condition(op)]
    return pytest.mark.parametrize("name", names)


def check_op(check, name, run, dtype=torch.float32, requires_grad=False, applies=None):
    """`run(op, first, args, kwargs)` gets copies of each sample."""
    op = OPS[name]

    def on(sample, device):
        first, args, kwargs = copy_to((sample.input, sample.args, sample.kwargs), device)
        if name == "tensor_split":  # PyTorch wants these on the CPU, whatever the device
            args = sample.args
        if op.is_factory_function:
            kwargs = {**kwargs, "device": device}
        result = run(op, first, args, kwargs)
        if name in UNINITIALISED:
            return [tensor.zero_() for tensor in tensors_in(result)]
        return result

    # op.sample_inputs() would inspect the whole call stack, which takes most of the time.
    samples = op.sample_inputs_func(op, "cpu", dtype, requires_grad)
    check(on, filter(applies, samples), anywhere=name == "to")


def forward(op, first, args, kwargs):
    return op(first, *args, **kwargs), tensors_in(first)


@each()
def test_forward(name, check):
    check_op(check, name, forward)


@each(dtype=torch.int64)
def test_forward_int64(name, check):
    check_op(check, name, forward, torch.int64)


@each(dtype=torch.bfloat16)
def test_forward_bfloat16(name, check):
    check_op(check, name, forward, torch.bfloat16)


@each(dtype=torch.complex64)
def test_forward_complex64(name, check):
    check_op(check, name, forward, torch.complex64)


@each(lambda op: op.inplace_variant is not None)
def test_in_place(name, check):
    def run(op, first, args, kwargs):
        return op.inplace_variant(first, *args, **kwargs) is first, first

    dtype = torch.float64 if name == "float_power" else torch.float32  # its result's
    check_op(check, name, run, dtype, applies=lambda sample: not sample.broadcasts_input)


@each(lambda op: op.supports_out)
def test_out(name, check):
    def run(op, first, args, kwargs):
        result = op(first, *args, **kwargs)
        written = []
        for make in (torch.zeros_like, without_elements):
            outs = [make(tensor) for tensor in tensors_in(result)]
            op(first, *args, **kwargs, **as_arguments(outs, result))
            written.append(outs)
        return written

    def without_elements(tensor):
        """PyTorch resizes neither a sparse `out`, nor that of `normal`."""
        fixed = tensor.layout != torch.strided or OPS[name].name == "normal"
        return torch.zeros_like(tensor) if fixed else tensor.new_empty(0)

    def as_arguments(outs, result):
        if name == "_batch_norm_with_update":
            return dict(zip(["out", "save_mean", "save_invstd", "reserve"], outs, strict=True))
        return {"out": outs[0] if isinstance(result, torch.Tensor) else outs}

    check_op(check, name, run, applies=lambda sample: not sample.kwargs.get("as_tuple"))


@each(lambda op: op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu"))
def test_backward(name, check):
    def run(op, first, args, kwargs):
        result = op(first, *args, **kwargs)
        if name == "linalg.eig":  # a loss must not depend on an eigenvector's phase
            result = result[0], result[1].abs()
        return gradients(result, (first, args, kwargs))

    def has_input(sample):
        return any(t.requires_grad for t in tensors_in((sample.input, sample.args, sample.kwargs)))

    check_op(check, name, run, requires_grad=True, applies=has_input)


def errors_of(op):
    """Those that can be copied to a device."""
    if op.error_inputs_func is None or op.name.startswith("jiterator"):
        return []
    samples = [error.sample_input for error in op.error_inputs_func(op, "cpu")]
    calls = [(sample.input, sample.args, sample.kwargs) for sample in samples]
    return [call for call in calls if all(tensor.is_cpu for tensor in tensors_in(call))]


@each(errors_of)
def test_errors(name, check):
    """Each call that the CPU refuses is refused."""

    def is_refused(call, device):
        first, args, kwargs = copy_to(call, device)
        try:
            OPS[name](first, *args, **kwargs)
        except Exception:
            return True
        return False

    check(is_refused, errors_of(OPS[name]))
