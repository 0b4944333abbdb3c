"""Custom operators with Python kernels, in programs that are written for a GPU."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.library import Library, custom_op

_numbers = itertools.count()


@pytest.fixture
def space():
    return f"custom_ops_{next(_numbers)}"


@pytest.fixture
def library(space):
    library = Library(space, "FRAGMENT")
    library.define("f(Tensor x) -> Tensor")
    yield library
    library._destroy()


def call(library, device="cuda"):
    return getattr(torch.ops, library.ns).f(torch.zeros(1, device=device)).item()


def adding(number):
    return lambda x: x + number


@pytest.mark.parametrize(
    "keys", list(itertools.permutations(["CPU", "CUDA", "CompositeExplicitAutograd"]))
)
def test_each_device_runs_its_own_kernel_in_any_order_of_registration(library, keys):
    numbers = {"CPU": 1, "CUDA": 2, "CompositeExplicitAutograd": 3}
    for key in keys:
        library.impl("f", adding(numbers[key]), key)
    assert (call(library, "cpu"), call(library)) == (1, 2)


@pytest.mark.parametrize("register", [torch.library.impl, torch.library.register_kernel])
def test_a_kernel_for_the_device_type_gets_cuda_tensors(library, register):
    register(f"{library.ns}::f", "cuda", lambda x: x + x.is_cuda, lib=library)
    assert call(library) == 1


def test_an_operator_with_only_a_cpu_kernel_refuses_a_cuda_tensor(library):
    library.impl("f", adding(1), "CPU")
    with pytest.raises(NotImplementedError, match="with arguments from the 'CUDA' backend"):
        call(library)


def test_an_operator_with_only_a_cuda_kernel_refuses_a_cpu_tensor(library):
    library.impl("f", adding(1), "CUDA")
    with pytest.raises(NotImplementedError, match="with arguments from the 'CPU' backend"):
        call(library, "cpu")


@pytest.mark.parametrize("key", ["CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_composite_kernel_serves_cuda_beside_a_cpu_kernel(library, key):
    library.impl("f", adding(1), "CPU")
    library.impl("f", adding(3), key)
    assert (call(library, "cpu"), call(library)) == (1, 3)


def test_a_kernel_goes_with_its_library(library):
    library.impl("f", adding(3), "CompositeExplicitAutograd")
    other = Library(library.ns, "IMPL", "CUDA")
    other.impl("f", adding(2))
    assert call(library) == 2
    del other
    assert call(library) == 3


def test_the_cpu_kernel_does_not_replace_a_cuda_kernel_that_has_gone(library):
    library.impl("f", adding(1), "CPU")
    other = Library(library.ns, "IMPL", "CUDA")
    other.impl("f", adding(2))
    del other
    with pytest.raises(NotImplementedError, match="with arguments from the 'CUDA' backend"):
        call(library)


def test_an_autograd_kernel_for_cuda_gives_the_gradient(library):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    library.impl("f", Reversed.apply, "AutogradCUDA")
    x = torch.ones(2, device="cuda", requires_grad=True)
    getattr(torch.ops, library.ns).f(x).sum().backward()
    assert x.grad.tolist() == [-1, -1]


def test_a_sparse_tensor_runs_the_sparse_kernel(library):
    library.impl("f", adding(2), "CUDA")
    library.impl("f", lambda x: x.to_dense() + 5, "SparseCUDA")
    x = torch.ones(1, device="cuda").to_sparse()
    assert getattr(torch.ops, library.ns).f(x).item() == 6


def test_an_override_of_an_aten_operator_can_call_the_original_and_be_removed():
    x = torch.zeros(1, device="cuda")
    original = torch.library.get_kernel("aten::cos", "CUDA")
    override = Library("aten", "IMPL")
    try:
        override.impl(
            "cos", lambda keys, x: original.call_boxed(keys, x) + 5, "CUDA", with_keyset=True
        )
        assert (x.cos().item(), x.cpu().cos().item()) == (6, 1)
    finally:
        override._destroy()
    assert x.cos().item() == 1


def test_a_custom_op_prefers_its_cuda_kernel_to_its_default(space):
    @custom_op(f"{space}::f", mutates_args=())
    def f(x: Tensor) -> Tensor:
        return x + 1

    x = torch.zeros(1, device="cuda")
    assert f(x).item() == 1
    f.register_kernel("cuda", adding(2))
    assert (f(x).item(), f(x.cpu()).item()) == (2, 1)
    with f.set_kernel_enabled("cuda", False):
        assert f(x).item() == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_custom_op_changes_its_argument(space, is_compiled):
    @custom_op(f"{space}::f", mutates_args=["x"], device_types="cuda")
    def f(x: Tensor) -> None:
        x.add_(2)

    x = torch.zeros(4, device="cuda")
    torch.compile(lambda x: f(x[1::2]), fullgraph=True, disable=not is_compiled)(x)
    assert x.tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize("make", [str, torch.device])
def test_a_factory_chooses_its_kernel_by_the_device_argument(space, make):
    @custom_op(f"{space}::f", mutates_args=(), device_types="cuda")
    def f(device: torch.device) -> Tensor:
        return torch.full((1,), 2, device=device)

    assert f(make("cuda")).is_cuda
    assert f(make("cuda")).item() == 2
    with pytest.raises(RuntimeError, match="kernel registered for cpu"):
        f(make("cpu"))
    if torch.__version__ >= "2.16":  # 2.11 takes only one kernel for such an operator
        f.register_kernel("cpu", lambda device: torch.ones(1))
        assert (f(make("cuda")).item(), f(make("cpu")).item()) == (2, 1)


@pytest.mark.parametrize("is_custom_op", [False, True])
def test_autocast_casts_the_inputs(library, is_custom_op):
    def f(x: Tensor) -> Tensor:
        return x + 1

    if is_custom_op:
        op = custom_op(f"{library.ns}::g", f, mutates_args=(), device_types="cuda")
    else:
        library.impl("f", f, "CUDA")
        op = getattr(torch.ops, library.ns).f.default
    torch.library.register_autocast(op, "cuda", torch.float16, lib=library)
    x = torch.ones(1, device="cuda")
    with torch.autocast("cuda"):
        assert op(x).dtype == torch.float16
    assert op(x).dtype == torch.float32


def tripling(space, device_types):
    @custom_op(f"{space}::f", mutates_args=(), device_types=device_types)
    def f(x: Tensor) -> Tensor:
        return x * (3 if x.is_cuda else 1)

    f.register_fake(lambda x: torch.empty_like(x))
    f.register_autograd(lambda _, gradient: f(gradient))
    return f


def test_opcheck_passes(space):
    x = torch.ones(3, device="cuda", requires_grad=True)
    assert set(torch.library.opcheck(tripling(space, "cuda"), (x,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device_types", ["cuda", None])
def test_a_compiled_function_gives_the_kernel_cuda_tensors(space, device_types):
    f = tripling(space, device_types)
    x = torch.ones(2, device="cuda", requires_grad=True)
    y = torch.compile(lambda x: f(x + 1), fullgraph=True)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([6, 6], [3, 3])


def test_a_compiled_function_refuses_an_operator_that_has_only_a_cpu_kernel(space):
    f = tripling(space, "cpu")
    with pytest.raises(NotImplementedError, match="from the 'CUDA' backend"):
        torch.compile(lambda x: f(x))(torch.ones(2, device="cuda"))
