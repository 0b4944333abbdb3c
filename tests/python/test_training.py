"""Layers, optimizers and mixed precision on the device, against the CPU."""

import copy
import functools

import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# CUDA's kernels round differently.
on_cpu_kernels = pytest.mark.setups("host", "sim", "bare-sim", "cuda-stand-in")

assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def operators_in(action):
    with torch.profiler.profile() as profile:
        action()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_match_to_the_second_derivative(kind, bias, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it has no second derivative
    model, inputs = kind(3, 5, 2, bias=bias, bidirectional=True), torch.randn(4, 2, 3)

    def run(device):
        layer = copy.deepcopy(model).to(device)
        packed = nn.utils.rnn.pack_padded_sequence(inputs.to(device), [4, 2])
        loss = layer(inputs.to(device))[0].square().sum() + layer(packed)[0].data.sum()
        first = torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), layer.weight_hh_l0)
        with torch.inference_mode():
            return first, second, layer(inputs.to(device))

    assert_close(run("pinion"), run("cpu"), rtol=1e-4, atol=1e-4)


@on_cpu_kernels
def test_attention_takes_the_fused_kernel():
    query = torch.randn(2, 2, 8, 4)

    def run(device):
        q = query.to(device).requires_grad_()
        result = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        return result, torch.autograd.grad(result.sum(), q)

    assert_same(run("pinion"), run("cpu"))
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in operators_in(
        lambda: run("pinion")
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_skips_padding_in_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    inputs, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    def run(device):
        return model.to(device)(inputs.to(device), src_key_padding_mask=padding.to(device))

    assert_close(run("pinion"), run("cpu"))


OPTIMIZERS = ["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam"]
OPTIMIZERS += ["RMSprop", "Rprop", "SGD", "Adafactor"]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"foreach": True}) for name in OPTIMIZERS]
    + [(name, {"fused": True}) for name in ("Adam", "AdamW", "SGD")]
    + [("LBFGS", {"max_iter": 2})],
)
def test_optimizers_match(name, options):
    model, inputs = nn.Linear(4, 3), torch.randn(5, 4)

    def train(device):
        layer = copy.deepcopy(model).to(device)
        optimizer = getattr(torch.optim, name)(layer.parameters(), lr=0.05, **options)

        def closure():
            optimizer.zero_grad()
            loss = layer(inputs.to(device)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
            return loss

        for _ in range(3):
            optimizer.step(closure)
            optimizer.load_state_dict(optimizer.state_dict())
        return layer.state_dict()

    assert_close(train("pinion"), train("cpu"))


@on_cpu_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_by_operator(dtype):
    layer, x = nn.Linear(4, 4).to("pinion"), torch.randn(3, 4, device="pinion")
    with torch.autocast("pinion", dtype):
        low = layer(x)
        results = [low, low.relu(), low.softmax(1), low.sum(), low.exp(), x.addcmul(low, low)]
        untouched = [x + x, x.double() @ x.double().t(), torch.ones(2, 2) @ torch.ones(2, 2)]
        loss = functional.binary_cross_entropy(low.sigmoid(), torch.ones_like(x))
    assert [result.dtype for result in results] == [dtype] * 2 + [torch.float32] * 4
    assert [result.dtype for result in untouched] == [torch.float32, torch.float64, torch.float32]
    assert_same(low, functional.linear(*(t.cpu().to(dtype) for t in (x, layer.weight, layer.bias))))
    loss.backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.TransformerEncoderLayer, nn.Conv1d])
def test_layers_train_under_autocast(kind):
    layer = kind(4, 4, 1).to("pinion").eval()
    x = torch.randn(4, 4, 4, device="pinion")
    with torch.autocast("pinion"):
        low = layer(x)[0]
    assert_close(low.float(), layer(x)[0], rtol=0.02, atol=0.02)
    low.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_the_scaler_skips_an_overflow_and_backs_off():
    weight = nn.Parameter(torch.ones(1, 1, device="pinion"))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.amp.GradScaler("pinion", init_scale=2.0**16)  # too much for float16
    history = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("pinion"):
            loss = (torch.ones(1, 1, device="pinion") @ weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((weight.item(), scaler.get_scale()))
    assert history == [(1, 2**15), (0.75, 2**15)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_its_dropout(reentrant):
    x = torch.ones(64, device="pinion:1", requires_grad=True)
    result = checkpoint(lambda v: functional.dropout(v) * v, x, use_reentrant=reentrant)
    result.sum().backward()
    assert_same(x.grad, 2 * result)
