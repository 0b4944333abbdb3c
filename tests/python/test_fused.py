"""Each run is made twice, and the fused one must give the numbers of `sparse=True` without it."""

import copy
import gc
import pickle

import pytest
import torch
import torch_pinion as pinion
from support import assert_same
from torch import nn
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables

T = torch.tensor


def make(fused, device="cpu", width=4, **options):
    module = HashEmbedding(width, seed=0, device=device, **{"sparse": True} | options)
    return module, pinion.optim.Adam(module.parameters(), 0.1, eps=1e-3, fused=fused)


def backward(module, ids):
    module(ids).sin().sum().backward()


def same_when_fused(run, device="cpu", check=assert_same, **options):
    results = []
    for fused in False, True:
        module, optimizer = make(fused, device, **options)
        extra = run(module, optimizer)
        results.append((extra, module.state_dict(), optimizer.state_dict()["state"]))
    check(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_a_step_uses_up_a_gradient_that_never_shows(device, dtype):
    def run(module, optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            out = module([[1, step], [step, 7]])
            out.backward(torch.arange(16).view(2, 2, 4).to(dtype).to(device))
            assert (module.weight.grad is None) == optimizer.defaults["fused"]
            optimizer.step()
            scheduler.step()
        if optimizer.defaults["fused"]:
            optimizer.step()

    same_when_fused(run, device, dtype=dtype)


def test_several_lookups_and_a_long_accumulation_are_summed_before_the_step(device):
    def run(module, optimizer):
        for step in range(40):
            first, second = module([step % 5, 9]), module([9, 9])
            (first * second).sum().backward()
            if step % 7 == 0:
                module.erase([step % 5])
        optimizer.step()

    same_when_fused(run, device, torch.testing.assert_close, max_rows=4)


CLEARINGS = {
    "optimizer": lambda _, optimizer: optimizer.zero_grad(),
    "optimizer, to zeros": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "module": lambda module, _: module.zero_grad(),
    "assigning": lambda module, _: setattr(module.weight, "grad", None),
}


@pytest.mark.parametrize("how", CLEARINGS)
def test_every_way_to_clear_a_gradient_clears_it(how):
    def run(module, optimizer):
        backward(module, [1, 2])
        with torch.device("cpu"):  # a mode, which stands between the caller and the weight
            CLEARINGS[how](module, optimizer)
        backward(module, [2, 3])
        optimizer.step()

    same_when_fused(run)


@pytest.mark.parametrize("combined", [False, True])
def test_a_scaler_unscales_it_and_skips_an_overflow(combined):
    def run(module, optimizer):
        scaler, scales = torch.GradScaler("cpu", growth_interval=2), []
        optimizer = pinion.optim.Combined([optimizer]) if combined else optimizer
        for step, factor in enumerate([1, 1e36, 1, 1]):
            scaler.scale(module([step, 9]).sin().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            module.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [65536, 32768, 32768, 65536]

    same_when_fused(run)


def test_clipping_sees_it():
    def run(module, optimizer):
        backward(module, [1, 2, 1])
        try:
            norm = nn.utils.clip_grad_norm_(module.parameters(), 0.01)
        except NotImplementedError:
            pytest.skip("this PyTorch has no norm of a sparse gradient")
        optimizer.step()
        return norm

    same_when_fused(run)


def test_a_trainers_own_filter_sees_it():
    trainer = {"__name__": "accelerate.accelerator"}
    exec("gradients = lambda weights: [p.grad for p in weights if p.grad is not None]", trainer)

    def run(module, _):
        backward(module, [1, 2, 1])
        (gradient,) = trainer["gradients"](module.parameters())
        return gradient.to_dense()

    same_when_fused(run)


def test_a_hook_that_comes_later_sees_what_earlier_passes_left():
    def run(module, _):
        seen = []
        backward(module, [1, 2])
        module.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_dense()))
        backward(module, [2])
        return seen

    same_when_fused(run)


def test_it_moves_with_its_module(device):
    def run(module, optimizer):
        backward(module, [1, 2, 1])
        module.to(device, torch.float64)
        optimizer.step()

    same_when_fused(run)


def test_a_tied_layers_gradient_is_added():
    def run(module, optimizer):
        head = nn.Linear(4, 1, bias=False)
        head.weight = module.weight
        head(module([1, 2, 1])).sin().sum().backward()
        optimizer.step()

    same_when_fused(run, check=torch.testing.assert_close)


def test_whoever_asks_autograd_for_the_gradient_gets_it():
    def run(module, optimizer):
        scale, seen = torch.ones((), requires_grad=True), []
        (asked,) = torch.autograd.grad(module([1, 1]).sum(), module.weight)
        (module([2]) * scale).sum().backward(inputs=[scale])
        optimizer.step()
        module([3]).sum().backward(inputs=[module.weight])
        optimizer.step()
        optimizer.zero_grad()
        module.weight.register_hook(
            lambda gradient: seen.append(gradient.to_dense()) or gradient * 2
        )
        backward(module, [1])
        optimizer.step()
        return asked.to_dense(), seen

    same_when_fused(run)


@pytest.mark.parametrize("examples", [3, 20_000])
@pytest.mark.parametrize("through", ["torch", "numpy"])
def test_the_caller_may_reuse_its_gradient_and_inputs_before_the_step(device, examples, through):
    results = []
    for fused in False, True:
        bag = HashEmbeddingBag(4, mode="sum", sparse=True, seed=0, device=device)
        optimizer = pinion.optim.SGD(bag.parameters(), 1, fused=fused)
        gradient, ids = torch.ones(examples, 4), torch.arange(examples)
        offsets, weights = ids.clone(), torch.ones(examples)
        alias = gradient.numpy() if through == "numpy" else gradient
        for _ in range(2):
            bag(ids, offsets, weights).backward(gradient.to(device))
            alias += 1
            for tensor in ids, offsets, weights:
                tensor.floor_divide_(2)
        optimizer.step()
        results.append((bag.weight.detach(), gradient))
    assert_same(*results)


def test_a_gradient_that_the_backward_pass_overwrites_is_refused():
    module, _ = make(True)
    other = torch.zeros(20_000, 4, requires_grad=True) * 1
    other.register_hook(lambda gradient: gradient.neg_())
    with pytest.raises(RuntimeError, match="modified in place"):
        (module(torch.arange(20_000)) + other).sin().sum().backward()


@pytest.mark.parametrize("successor", [torch.optim.Adam, pinion.optim.Adam, None])
def test_the_next_optimizer_gets_an_ordinary_gradient(successor):
    module, fused = make(True, sparse=False)
    if successor is None:
        del fused
        gc.collect()
    else:
        optimizer = successor(module.parameters(), 0.1)
        backward(module, [1])
        before = module.weight.detach().clone()
        optimizer.step()
        optimizer.zero_grad()
        assert not module.weight.equal(before)
    backward(module, [1])
    assert module.weight.grad.layout == torch.strided


def test_copies_and_loaded_optimizers_stay_as_they_were_made():
    plain, fused = make(False), make(True)
    backward(plain[0], [1])
    plain[1].step()
    plain[1].state[plain[0].weight]["step"].fill_(2**24 + 1)
    for own, other in zip(fused + plain, plain + fused, strict=True):
        own.load_state_dict(copy.deepcopy(other.state_dict()))
    assert [each.defaults["fused"] for _, each in (plain, fused)] == [False, True]
    assert plain[1].state_dict()["param_groups"] == fused[1].state_dict()["param_groups"]
    assert "fused" not in fused[1].param_groups[0]  # a released checkpoint would lack the key
    for module, optimizer in fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert optimizer.state[module.weight]["step"] == 2**24 + 1
        backward(module, [1])
        assert module.weight.grad is None


def test_a_step_that_is_refused_keeps_the_gradient():
    def run(module, optimizer):
        backward(module, [1, 2])
        optimizer.param_groups[0]["lr"] = -1
        with pytest.raises(ValueError, match="lr"):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()

    same_when_fused(run)


def test_parameters_that_share_memory_are_stepped_in_turn(threads):
    first = nn.Parameter(torch.zeros(20_000, 16))
    second = nn.Parameter(first.data)
    first.grad = second.grad = torch.ones_like(first)
    pinion.optim.SGD([first, second], 1, fused=True).step()
    assert first.eq(-2).all()
    assert first.grad is not None


def test_a_group_cannot_differ_from_its_optimizer_in_being_fused():
    parameters = list(pinion.nn.HashEmbedding(2).parameters())
    with pytest.raises(ValueError, match="whole optimizer"):
        pinion.optim.SGD([{"params": parameters, "fused": True}], lr=1)


def test_an_optimizer_that_was_pickled_without_the_option_is_not_fused():
    module = pinion.nn.HashEmbedding(2)
    optimizer = pinion.optim.Adagrad(module.parameters(), lr=1)
    del optimizer.defaults["fused"]
    module, optimizer = pickle.loads(pickle.dumps((module, optimizer)))
    before = module([7]).detach()
    module([7]).sum().backward()
    assert module.weight.grad is not None
    optimizer.step()
    torch.testing.assert_close(module([7]), before - 1)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_without_memory_is_zeros(device, fused):
    module = pinion.nn.HashEmbedding(3, sparse=True, device=device)
    optimizer = pinion.optim.SGD(module.parameters(), 1, fused=fused)
    rows = module([1, 2])
    rows.sgn().sum().backward()
    optimizer.step()
    assert module.weight.equal(rows)
