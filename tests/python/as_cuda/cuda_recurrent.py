"""Recurrent layers on a GPU with cuDNN. These tests know nothing of Pinion."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.backends import cudnn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=[nn.RNN, nn.LSTM, nn.GRU])
def layer(request):
    torch.manual_seed(0)
    return request.param(3, 4, num_layers=2).double().cuda()


@pytest.fixture
def x(layer):
    return torch.randn(5, 2, 3).double().cuda().requires_grad_()


def padded(layer, x):
    return layer(x)[0]


def packed(layer, x):
    return layer(pack_padded_sequence(x, [5, 3]))[0].data


def checkpointed(layer, x):
    return checkpoint(padded, layer, x, use_reentrant=False)


def gradients(run, layer, x):
    return torch.autograd.grad(run(layer, x).square().sum(), [x, *layer.parameters()])


def penalty(layer, x):
    return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0]


def assert_matches_the_cpu(function, layer, x):
    expected = function(copy.deepcopy(layer).cpu(), x.detach().cpu().requires_grad_())
    assert_close(function(layer, x), expected, check_device=False)


@pytest.mark.parametrize("run", [padded, packed, checkpointed])
def test_backward_needs_training_mode_or_cudnn_off(layer, x, run):
    assert_matches_the_cpu(lambda *args: gradients(run, *args), layer, x)
    assert_matches_the_cpu(run, layer.eval(), x)
    with pytest.raises(
        RuntimeError, match="cudnn RNN backward can only be called in training mode"
    ):
        gradients(run, layer, x)
    with cudnn.flags(enabled=False):
        assert_matches_the_cpu(lambda *args: gradients(run, *args), layer, x)


def test_double_backward_needs_cudnn_off(layer, x):
    assert_matches_the_cpu(penalty, layer, x)
    with pytest.raises(NotImplementedError, match="Double backwards is not supported for CuDNN"):
        gradients(penalty, layer, x)
    with cudnn.flags(enabled=False):
        assert_matches_the_cpu(lambda *args: gradients(penalty, *args), layer, x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_strided_state_needs_cudnn_off(layer, x, mode):
    def run(layer, x):
        state = x.new_ones(2, 2, 4).transpose(0, 1)
        return layer(x, (state.contiguous(), state) if isinstance(layer, nn.LSTM) else state)[0]

    with mode(), pytest.raises(RuntimeError, match=r"rnn: [hc]x is not contiguous"):
        run(layer, x)
    with cudnn.flags(enabled=False):
        assert_matches_the_cpu(run, layer, x)


def test_forward_mode_needs_cudnn_off():
    def tangent(layer, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.detach()))[0]).tangent

    torch.manual_seed(0)
    layer, x = nn.RNN(3, 4).double().cuda(), torch.randn(5, 2, 3).double().cuda()
    with pytest.raises(NotImplementedError, match="forward AD with _cudnn_rnn"):
        tangent(layer, x)
    with cudnn.flags(enabled=False):
        assert_matches_the_cpu(tangent, layer, x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_gives_float16(layer, x, mode):
    expected = copy.deepcopy(layer).cpu()(x.cpu())
    layer.float()
    with mode(), torch.autocast("cuda", torch.half):
        out, state = layer(x.float())
    assert {each.dtype for each in (out, *state)} == {torch.half}
    assert_close((out, state), expected, atol=1e-2, rtol=0, check_device=False, check_dtype=False)


def test_autocast_to_bfloat16_gives_one_low_precision(layer, x):
    with torch.autocast("cuda", torch.bfloat16):
        out, state = layer.float()(x.float())
    # PyTorch 2.11 gives float16 here, and 2.16 gives bfloat16.
    assert {each.dtype for each in (out, *state)} in ({torch.half}, {torch.bfloat16})
    out.sum().backward()
    assert x.grad.isfinite().all()


def test_the_state_can_be_edited_in_place_but_backward_needs_the_output(layer, x):
    def edited_state(layer, x):
        out, state = layer(x)
        last = state[0] if isinstance(layer, nn.LSTM) else state
        return out.sum() + last.mul_(2)

    assert_matches_the_cpu(lambda *args: gradients(edited_state, *args), layer, x)
    out = layer(x)[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_cudnn_is_there_for_floats_on_the_gpu():
    x = torch.ones(1, device="cuda")
    assert cudnn.is_available()
    assert cudnn.version() >= 90000
    assert [cudnn.is_acceptable(each) for each in (x, x.long(), x.cpu())] == [True, False, False]
    with cudnn.flags(enabled=False):
        assert not cudnn.is_acceptable(x)
