import copy
import math

import numpy as np
import pytest
import torch
from support import assert_same
from torch import nn
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.tables

WIDTH, IDS = 32, torch.arange(1000) * 7

INITIALIZERS = {
    "normal": lambda w: nn.init.normal_(w, 2, 0.01),
    "uniform": lambda w: nn.init.uniform_(w, -3, 1),
    "truncated": lambda w: nn.init.trunc_normal_(w, 1, 0.5, 0.8, 2),
    "truncated in a tail": lambda w: nn.init.trunc_normal_(w, 0, 1, 3, 4),
    "kaiming normal": lambda w: nn.init.kaiming_normal_(w, nonlinearity="relu"),
    "kaiming uniform": lambda w: nn.init.kaiming_uniform_(w, a=math.sqrt(5)),
    "constant": lambda w: nn.init.constant_(w, 0.25),
    "ones": nn.init.ones_,
    "zeros": nn.init.zeros_,
    "data": lambda w: w.data.normal_(mean=0.0, std=0.02),
    "detached": lambda w: w.detach().uniform_(-0.1, 0.1),
    "scaled": lambda w: w.data.normal_().mul_(0.1).add_(3),
    "slice": lambda w: w.data.__setitem__(slice(None), 0.5),
    "by a tensor": lambda w: w.data.normal_().mul_(torch.tensor(0.1)).add_(np.float32(1)),
    "as timm does": lambda w: w.data.uniform_(-0.5, 1).erfinv_().mul_(0.1).add_(1).clamp_(0, 3),
    "negated": lambda w: w.data.uniform_().sub_(2).div_(-4),
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_rows_have_the_distribution_that_a_tensor_gets_whenever_they_come(device, name):
    early, late = (HashEmbedding(WIDTH, seed=1, device=device) for _ in range(2))
    late(IDS[:500].flip(0))
    plain = nn.Parameter(torch.empty(len(IDS), WIDTH))
    for weight in (early.weight, late.weight, plain):
        INITIALIZERS[name](weight)
    resumed = HashEmbedding(WIDTH, device=device)
    resumed.load_state_dict(early.state_dict())
    copied, rows = copy.deepcopy(early), early(IDS).detach()
    for other in (resumed, copied):
        assert_same(other(IDS), rows)
    torch.testing.assert_close(late(IDS), rows)
    levels, plain = torch.linspace(0.02, 0.98, 25), plain.detach()
    quantiles = rows.cpu().quantile(levels), plain.quantile(levels)
    torch.testing.assert_close(*quantiles, rtol=0, atol=0.1 * plain.std().item())


@pytest.mark.parametrize("initializer", [nn.init.xavier_normal_, nn.init.xavier_uniform_])
def test_xavier_uses_the_rows_of_that_moment(initializer):
    module = HashEmbedding(WIDTH)
    initializer(module.weight)
    assert module(IDS).std().item() == pytest.approx(math.sqrt(2 / WIDTH), rel=0.02)


def test_scaling_trained_rows_leaves_the_distribution_alone():
    module = HashEmbedding(1, init_std=0)
    nn.init.ones_(module.weight)
    module([1])
    module.weight.data.mul_(0.5)
    module.weight.data[0].fill_(7)
    assert module([1, 2]).tolist() == [[7], [1]]


@pytest.mark.parametrize(
    "initializer",
    [
        nn.init.orthogonal_,
        nn.init.eye_,
        lambda w: nn.init.sparse_(w, 0.5),
        lambda w: w.data.exponential_(),
        lambda w: w.data.clamp_(-0.01, 0.01),
        lambda w: w.data.copy_(torch.randn(w.shape)),
        lambda w: setattr(w, "data", w.data * 0.01),
        lambda w: setattr(w, "data", torch.randn_like(w)),
        lambda w: nn.init.kaiming_normal_(w, mode="fan_out"),
    ],
)
def test_an_initializer_that_needs_rows_is_refused_without_them(initializer):
    module = HashEmbedding(2)
    with pytest.raises(ValueError, match="rows"):
        initializer(module.weight)
    before = module([1, 2, 3]).detach().clone()
    initializer(module.weight)
    assert not module.weight.equal(before)


def test_scaling_during_initialization_keeps_what_was_written():
    module = HashEmbedding(2)
    module([1, 2])
    module.weight.data.fill_(4)[0].zero_()
    module.weight.data.mul_(0.5)
    assert module.weight.tolist() == [[0, 0], [2, 2]]
    nn.init.orthogonal_(module.weight, gain=3)
    torch.testing.assert_close(module.weight @ module.weight.T, 9 * torch.eye(2))
    assert module([3]).tolist() == [[2, 2]]


@pytest.mark.parametrize("refill", ["add_", "copy_", "assign"])
def test_zeroing_and_refilling_leaves_the_distribution_alone(refill):
    module = HashEmbedding(2, seed=1)
    rows = module([1, 2]).detach()
    module.weight.data.zero_()
    if refill == "assign":
        module.weight.data = rows.clone()
    else:
        getattr(module.weight.data, refill)(rows)
    assert_same(module([1, 3]), HashEmbedding(2, seed=1)([1, 3]))


def test_an_optimizers_step_is_no_refill():
    module = HashEmbedding(1)
    module([1])
    nn.init.zeros_(module.weight)
    module([1]).sum().backward()
    torch.optim.SGD(module.parameters(), 1).step()
    assert module([1, 2]).tolist() == [[-1], [0]]


@pytest.mark.parametrize(
    "part", [nn.Module.double, lambda m: setattr(m, "weight", nn.Parameter(m.weight + 0))]
)
def test_a_former_alias_is_written_as_any_tensor(part):
    module = HashEmbedding(2, seed=1)
    module([1])
    alias = module.weight.data
    part(module)
    assert not alias.zero_().any()
    torch.testing.assert_close(module([1, 2]).float(), HashEmbedding(2, seed=1)([1, 2]))


def test_a_bad_distribution_changes_nothing():
    module = HashEmbedding(2, seed=1)
    for arguments in ((0, -1), (math.nan, 1), (0, math.inf)):
        with pytest.raises(ValueError, match=r"std|finite"):
            nn.init.normal_(module.weight, *arguments)
    assert_same(module([1]), HashEmbedding(2, seed=1)([1]))


def test_resetting_forgets_ids_and_their_state_but_not_the_distribution(device):
    module = HashEmbedding(1, min_count=2, device=device)
    nn.init.ones_(module.weight)
    optimizer = torch.optim.Adagrad(module.parameters(), 0.25)
    for ids in ([1, 1, 2], ["a", "a", "b"]):
        module(ids).sum().backward()
        optimizer.step()
        assert module.weight.tolist() == [[0.75]]
        module.reset_parameters()
        assert module.weight.shape == module.weight.grad.shape == (0, 1)
    assert module(["b"]).tolist() == [[0]]
