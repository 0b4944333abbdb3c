"""Attention on a GPU of capability 8.0 or 9.0. These tests know nothing of Pinion."""

import functools
import itertools
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH
CAN_USE = {
    FLASH: cuda.can_use_flash_attention,
    EFFICIENT: cuda.can_use_efficient_attention,
    CUDNN: cuda.can_use_cudnn_attention,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make(*shape, dtype=torch.half):
    return torch.randn(shape).to("cuda", dtype).requires_grad_()


def inputs(rows=8, columns=8, size=16, groups=4, dtype=torch.half):
    return [make(2, h, n, size, dtype=dtype) for h, n in [(4, rows), *[(groups, columns)] * 2]]


def band(rows, columns, left=99, right=0, from_end=True):
    distance = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows) * from_end
    return (-left <= distance) & (distance <= right)


def assert_matches_model(out, tensors, mask=None, view=lambda x: x):
    """Compares the output and gradients with the CPU's in float64. `view` puts the heads first."""
    twins = [each.detach().cpu().double().requires_grad_() for each in tensors]
    mask = twins[3] if len(twins) == 4 else mask
    expected = attend(*map(view, twins[:3]), mask, enable_gqa=True)
    grad = torch.randn(expected.shape).half()
    assert_close(
        [view(out), *torch.autograd.grad(view(out), tensors, grad.to(out))],
        [expected, *torch.autograd.grad(expected, twins, grad.double())],
        atol=2e-2,
        rtol=2e-2,
        check_device=False,
        check_dtype=False,
    )


def heads_first(tensor):
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)


def offsets(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("backend", CAN_USE)
def test_each_back_end_runs_alone(backend):
    tensors = inputs()
    assert CAN_USE[backend](cuda.SDPAParams(*tensors, None, 0.0, True, False))
    with sdpa_kernel(backend):
        assert torch._fused_sdp_choice(*tensors) == backend.value
        out = attend(*tensors, is_causal=True)
    assert_matches_model(out, tensors, band(8, 8))


@pytest.mark.parametrize(
    ("backend", "options", "change", "reason"),
    [
        (FLASH, {}, "mask", "does not support non-null attn_mask"),
        (FLASH, {"dtype": torch.float}, None, "to all be of dtype: {Half, BFloat16}"),
        (FLASH, {"size": 264}, None, "less than or equal to 256"),
        (FLASH, {"rows": 4}, "causal", "when seqlen_q != seqlen_k"),
        (FLASH, {}, "strided", "to have stride 1"),
        (FLASH, {}, "5d", "to be 4 dimensional"),
        (FLASH, {}, "broadcast", "to have the same batch_size"),
        (EFFICIENT, {"size": 12}, None, "to be divisible by 8"),
        (EFFICIENT, {"dtype": torch.double}, None, "dtype: {Half, Float, BFloat16}"),
        (CUDNN, {"size": 12}, None, "should be a multiple of 8"),
        (CUDNN, {"size": 264}, None, "should be no more than"),
        (CUDNN, {"dtype": torch.float}, None, "to all be of dtype: {Half, BFloat16}"),
    ],
)
def test_a_back_end_refuses_with_its_reason(backend, options, change, reason):
    query, key, value = inputs(**options)
    mask = band(8, 8).cuda() if change == "mask" else None
    query = {"strided": query.mT.contiguous().mT, "5d": query[None], "broadcast": query[:1]}.get(
        change, query
    )
    arguments = query, key, value, mask, 0.0, change == "causal"
    assert not CAN_USE[backend](cuda.SDPAParams(*arguments, False))
    with (
        sdpa_kernel(backend),
        pytest.warns(UserWarning, match=".") as warned,
        pytest.raises(RuntimeError, match=r"No available kernel\. Aborting execution\."),
    ):
        attend(*arguments)
    assert any(reason in str(each.message) for each in warned)
    with sdpa_kernel([backend, MATH]):
        assert attend(*arguments).isfinite().all()


def test_the_choice_follows_the_priority_order():
    torch._fused_sdp_choice(*inputs())  # the first choice of a process may reset the order
    for order in itertools.permutations([FLASH, EFFICIENT, MATH]):
        with sdpa_kernel(list(order), set_priority=True):
            assert torch._fused_sdp_choice(*inputs()) == order[0].value
    assert torch._fused_sdp_choice(*inputs(dtype=torch.float)) == EFFICIENT.value
    assert torch._fused_sdp_choice(*inputs(dtype=torch.double)) == MATH.value


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_back_end_refuses_fake_tensors_and_in_inference_mode():
    for mode in (FakeTensorMode(), torch.inference_mode()):
        with mode, sdpa_kernel(FLASH):
            x = torch.ones(1, 2, 8, 16, device="cuda")
            assert attend(x.half(), x.half(), x.half()).shape == x.shape
            with pytest.raises(RuntimeError, match="No available kernel"):
                attend(x, x, x)


def test_flash_attention_is_available_but_not_for_the_cpu():
    assert cuda.is_flash_attention_available()
    tensors = [each.cpu() for each in inputs()]
    assert not cuda.can_use_flash_attention(cuda.SDPAParams(*tensors, None, 0.0, False, False))


@pytest.mark.parametrize(("backend", "dtype"), [(FLASH, torch.half), (EFFICIENT, torch.float)])
def test_a_causal_bias_aligns_at_the_lower_right(backend, dtype):
    tensors = inputs(rows=3, dtype=dtype)
    with sdpa_kernel(backend):
        out = attend(*tensors, causal_lower_right(3, 8))
    assert_matches_model(out, tensors, band(3, 8))


def test_flash_attention_groups_heads_and_gives_the_logsumexp():
    query, key, _ = tensors = inputs(rows=5, groups=2)
    out, logsumexp, *_ = aten._scaled_dot_product_flash_attention(*tensors)
    scores = query.cpu().double() @ key.cpu().double().repeat_interleave(2, 1).mT / 4
    assert_close(logsumexp.cpu(), scores.logsumexp(3).float(), atol=1e-2, rtol=0)
    assert_matches_model(out, tensors)


def test_flash_attention_has_windows_within_packed_sequences():
    tensors = make(7, 4, 16), make(11, 2, 16), make(11, 2, 16)
    lengths = offsets(3, 4), offsets(5, 6), 4, 6
    out, logsumexp, *_ = aten._flash_attention_forward(
        *tensors, *lengths, 0.0, False, False, window_size_left=2, window_size_right=1
    )
    assert (logsumexp.shape, logsumexp.dtype) == ((4, 7), torch.float)
    mask = torch.block_diag(band(3, 5, 2, 1), band(4, 6, 2, 1))
    assert_matches_model(out, tensors, mask, heads_first)


@pytest.mark.parametrize("kind", [1, 2])
def test_efficient_attention_aligns_packed_sequences_at_either_end(kind):
    tensors = [make(1, n, 2, 8, dtype=torch.float) for n in (7, 11, 11)]
    out, logsumexp, *_ = aten._efficient_attention_forward(
        *tensors, None, offsets(3, 4), offsets(5, 6), 4, 6, 0.0, kind, True
    )
    assert logsumexp.shape == (2, 2, 32)
    mask = torch.block_diag(band(3, 5, from_end=kind == 2), band(4, 6, from_end=kind == 2))
    assert_matches_model(out, tensors, mask, heads_first)


def test_efficient_attention_differentiates_its_bias():
    tensors = [*inputs(rows=5), make(2, 4, 5, 8)]
    out, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(*tensors, True)
    assert logsumexp.shape == (2, 4, 32)
    assert out.transpose(1, 2).is_contiguous()
    assert_matches_model(out, tensors)


def test_cudnn_attention_aligns_at_the_upper_left():
    tensors = inputs(rows=5)
    out, *_ = aten._scaled_dot_product_cudnn_attention(*tensors, None, True, 0.0, True)
    assert_matches_model(out, tensors, band(5, 8, from_end=False))


def test_the_backward_of_a_part_of_the_keys_uses_the_given_logsumexp():
    query, key, value = inputs(columns=16)
    out, logsumexp, _, _, _, _, state, unused, _ = aten._scaled_dot_product_flash_attention(
        query, key, value
    )
    grad = torch.randn_like(out)
    half = key[:, :, :8], value[:, :, :8]
    with torch.no_grad():
        _, grad_key, _ = aten._scaled_dot_product_flash_attention_backward(
            grad, query, *half, out, logsumexp, None, None, 8, 8, 0.0, False, state, unused
        )
    assert_close(grad_key, torch.autograd.grad(out, key, grad)[0][:, :, :8], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "run",
    [
        lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.5),
        lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, True, 0.5),
        lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, True, 0.5),
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_the_backward_repeats_the_dropout(run):
    query, key, _ = inputs(64, 64, 64)
    identity = torch.eye(64).repeat(2, 4, 1, 1).to(query).requires_grad_()
    torch.manual_seed(1)
    weights = run(query, key, identity)[0]
    assert math.isclose((weights == 0).float().mean().item(), 0.5, abs_tol=0.03)
    assert math.isclose(weights.float().sum(3).mean().item(), 1, abs_tol=0.05)
    assert not torch.equal(run(query, key, identity)[0], weights)
    (grad,) = torch.autograd.grad(weights, identity, identity.detach())
    assert_close(grad, weights.mT, atol=5e-3, rtol=1e-2)
    torch.manual_seed(1)
    assert torch.equal(run(query, key, identity)[0], weights)


@pytest.mark.parametrize("backends", [[FLASH, MATH], [EFFICIENT, MATH], [MATH]])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_the_dropout(backends, reentrant):
    def gradients(run):
        torch.manual_seed(1)
        tensors = [each.requires_grad_() for each in inputs()]
        with sdpa_kernel(backends):
            (out := run(*tensors, None, 0.25)).square().sum().backward()
        return out, [each.grad for each in tensors]

    saved = functools.partial(checkpoint, attend, use_reentrant=reentrant)
    assert_close(gradients(saved), gradients(attend))


def test_compiled_flex_attention_trains():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tensors = [make(1, 2, 128, 16, dtype=torch.float).requires_grad_() for _ in range(3)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device="cuda")
    outs = (
        torch.compile(flex_attention)(*tensors, block_mask=mask),
        attend(*tensors, is_causal=True),
    )
    got, expected = ((out, torch.autograd.grad(out.square().sum(), tensors)) for out in outs)
    assert_close(got, expected, atol=1e-2, rtol=1e-2)


def test_the_operators_refuse_what_their_kernels_lack():
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        aten._scaled_dot_product_flash_attention(*inputs(dtype=torch.float))
    with pytest.raises(RuntimeError, match="multiple of 8"):
        aten._scaled_dot_product_flash_attention(*inputs(size=12))
    with pytest.raises(RuntimeError, match="invalid dtype for bias"):
        aten._scaled_dot_product_efficient_attention(*inputs(), make(2, 4, 8, 8).float(), True)
    with pytest.raises(RuntimeError, match="attn_bias is not correctly aligned"):
        aten._scaled_dot_product_efficient_attention(*inputs(columns=5), make(2, 4, 8, 5), True)
