"""Kernels that a vendor registers with `torch.library` win over Pinion's fallback."""

import contextlib

import pytest
import torch
from support import assert_same, run_python
from torch import nn
from torch.nn import functional

pytestmark = [
    pytest.mark.setups("host", "sim", "cuda"),
    pytest.mark.filterwarnings("ignore:Warning only once"),
]


@contextlib.contextmanager
def vendor(**kernels):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "PrivateUse1")
        yield


def fills_out(*args, out, **kwargs):
    return out.fill_(42)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("add.out", lambda x: x + x),
        ("add.out", lambda x: x.add_(1)),
        ("add.out", lambda x: torch.add(x, x, out=x.clone())),
        ("pow.Tensor_Scalar_out", lambda x: x**3),
        ("addmm.out", lambda x: functional.linear(x, x, x[0])),
        ("sum.IntList_out", lambda x: x.sum(0)),
        ("cat.out", lambda x: torch.cat([x, x])),
        ("_softmax.out", lambda x: x.softmax(1)),
        ("index.Tensor_out", lambda x: x[torch.tensor([1])]),
    ],
)
def test_an_out_kernel_serves_every_form_until_it_is_removed(name, call):
    x = torch.randn(2, 2)
    expected = call(x.clone())
    with vendor(**{name: fills_out}):
        assert_same(call(x.to("pinion")), torch.full_like(expected, 42))
    torch.testing.assert_close(call(x.to("pinion")).cpu(), expected)


def test_an_out_kernel_serves_no_other_overload():
    x = torch.full((2,), 2.0, device="pinion")
    with vendor(**{"pow.Tensor_Scalar_out": fills_out}):
        assert (x**x).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("name", "call"),
    [("neg", torch.neg), ("relu", torch.relu), ("index_select", lambda x: x.index_select(0, x))],
)
def test_a_plain_kernel_wins(name, call):
    with vendor(**{name: lambda x, *rest: x.new_full((1,), 42)}):
        assert call(torch.zeros(1, dtype=torch.int64, device="pinion")).item() == 42


def test_a_convolution_goes_to_the_overrideable_operators_that_exist():
    def forward(x, weight, *rest):
        return x.new_full((1, 1, 1, 1), 42)

    def backward(gradient, x, weight, *rest):
        return torch.full_like(x, 7), torch.full_like(weight, 7), x.new_zeros(1)

    def run():
        layer = nn.Conv2d(1, 1, 2).to("pinion")
        (result := layer(torch.ones(1, 1, 2, 2, device="pinion"))).backward()
        return result.item(), layer.weight.grad.unique().item()

    with vendor(convolution_overrideable=forward):
        assert run() == (42, 1)
        with vendor(convolution_backward_overrideable=backward):
            assert run() == (42, 7)


def test_attention_goes_to_the_overrideable_operator_unless_it_lacks_a_backward():
    def attend(query, *args, **kwargs):
        empty = query.new_empty(0)
        return torch.full_like(query, 42), empty, empty, empty, 0, 0, empty, empty, empty

    x = torch.ones(1, 1, 2, 8, device="pinion")
    with vendor(_scaled_dot_product_fused_attention_overrideable=attend):
        assert functional.scaled_dot_product_attention(x, x, x).unique().item() == 42
        x.requires_grad_()
        assert functional.scaled_dot_product_attention(x, x, x).unique().item() == 1


def test_a_recurrent_cell_wins():
    def cell(input_gates, hidden_gates, hidden, *biases):
        return torch.full_like(hidden, 42), hidden.new_empty(0)

    with vendor(_thnn_fused_gru_cell=cell):
        assert nn.GRUCell(1, 1).to("pinion")(torch.ones(1, 1, device="pinion")).item() == 42


@pytest.mark.setups("unregistered")
def test_kernels_that_were_there_before_registration_stay():
    run_python("""
        library = torch.library.Library("aten", "IMPL")
        for name in ("mul.Tensor", "convolution", "index_select"):
            library.impl(name, lambda x, *rest: x.new_full((1,), 42), "PrivateUse1")
        library.impl("add.out", lambda a, b, alpha=1, out=None: out.fill_(42), "PrivateUse1")
        pinion.register("sim")
        x = torch.ones(1, 1, 1, device="pinion")
        results = x * x, torch.conv1d(x, x), x.index_select(0, x.long().view(1)), x + x
        assert [result.item() for result in results] == [42] * 4
    """)
