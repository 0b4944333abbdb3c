import pytest
import torch
from comparison import copy_to, float_dtype, gradients, seed, tensors_in
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db

MODULES = {info.name: info for info in module_db}


def without_lengths(values):
    """A packed sequence keeps its batch sizes on the CPU."""
    values = values if type(values) is tuple else (values,)
    return [value.data if isinstance(value, PackedSequence) else value for value in values]


def check_module(check, name, training):
    info = MODULES[name]

    def run(case, device):
        made, called = case.constructor_input, case.forward_input
        args, kwargs = copy_to((made.args, made.kwargs), torch.device("cpu"))
        module = info.module_cls(*args, **kwargs).train(training)
        args, kwargs = copy_to((called.args, called.kwargs), torch.device("cpu"))
        if info.is_lazy:
            module(*[arg.float() for arg in args], **kwargs)
        module.to(device, float_dtype())
        args = [
            arg.to(device) if isinstance(arg, PackedSequence) else copy_to(arg, device)
            for arg in args
        ]
        kwargs = copy_to(kwargs, device)
        seed(1)
        with torch.set_grad_enabled(training):
            outputs = without_lengths(module(*args, **kwargs))
        results = [outputs, list(module.buffers())]
        if any(tensor.requires_grad for tensor in tensors_in(outputs)) and training:
            inputs = (without_lengths(tuple(args)), kwargs, list(module.parameters()))
            results.append(gradients(outputs, inputs))
        return results

    cases = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
    )
    check(run, (case for case in cases if case.forward_input is not None))


@pytest.mark.parametrize("name", MODULES)
def test_module_training(name, check):
    check_module(check, name, training=True)


@pytest.mark.parametrize("name", MODULES)
def test_module_inference(name, check):
    check_module(check, name, training=False)
