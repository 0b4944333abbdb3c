import copy

import pytest
import sim_control
import torch
import torch_pinion as pinion
from support import assert_same
from test_saving import saved_and_loaded
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch_pinion import optim

pytestmark = pytest.mark.tables

RULES = {
    "SGD": lambda p, **options: optim.SGD(p, 0.1, **options),
    "Adagrad": lambda p, **options: optim.Adagrad(p, 0.1, initial_accumulator_value=0.5, **options),
    "row-wise": lambda p, **options: optim.Adagrad(p, 0.1, 1e-10, 0.5, row_wise=True, **options),
    "Adam": lambda p, **options: optim.Adam(p, 0.1, (0.8, 0.9), 1e-3, **options),
}


def model_step(name, weight, state, rows, gradient, number):
    """In float64, with a weight decay of 0.5."""
    first, second = state[0][rows], state[1][rows]
    if name == "Adam":
        first, second = first.lerp(gradient, 0.2), second.lerp(gradient**2, 0.1)
        gradient = first / (second.sqrt() + 1e-3) * (1 - 0.9**number) ** 0.5 / (1 - 0.8**number)
    elif name != "SGD":
        second += gradient**2 if name == "Adagrad" else (gradient**2).mean(1, keepdim=True)
        gradient = gradient / ((second + 0.5).sqrt() + 1e-10)
    state[0][rows], state[1][rows] = first, second
    weight[rows] = 0.95 * weight[rows] - 0.1 * gradient


GRADIENTS = {
    "repeated": lambda rows, values: torch.sparse_coo_tensor(
        rows.repeat(2)[None], values.repeat(2, 1) / 2, (20, values.size(1))
    ),
    "coalesced": lambda rows, values: GRADIENTS["repeated"](rows, values).coalesce(),
    "by element": lambda rows, values: GRADIENTS["dense"](rows, values).to_sparse(),
    "dense": lambda rows, values: GRADIENTS["repeated"](rows, values).to_dense(),
}


@pytest.mark.parametrize(
    ("dtype", "width", "form"),
    [
        (torch.float32, 67, "repeated"),
        (torch.float32, 1, "by element"),
        (torch.float32, 8, "dense"),
        (torch.float16, 40, "coalesced"),
        (torch.bfloat16, 3, "repeated"),
        (torch.float64, 9, "repeated"),
    ],
)
@pytest.mark.parametrize("name", RULES)
def test_a_step_follows_its_formula_on_the_rows_used(device, name, dtype, width, form):
    expected = torch.randn(20, width).to(dtype).double()
    weight = nn.Parameter(expected.to(device, dtype, copy=True))
    optimizer, state = RULES[name]([weight], weight_decay=0.5), torch.zeros(2, 20, width).double()
    for number in range(1, 5):
        rows = torch.randperm(20)[: 20 if form == "dense" else 6]
        values = torch.randn(len(rows), width).to(dtype)
        weight.grad = GRADIENTS[form](rows, values).to(device)
        optimizer.step()
        model_step(name, expected, state, rows, values.double(), number)
        tolerance = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(weight.cpu().double(), expected, rtol=tolerance, atol=tolerance)
        expected = weight.detach().cpu().double().clone()


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_any_parameter_steps_as_with_pytorch(device, name):
    given = [
        torch.randn(()),
        torch.randn(3),
        torch.randn(4, 2).t(),
        torch.randn(2, 2, 2, dtype=torch.complex64),
    ]
    ours, theirs = (
        [nn.Parameter(each.to(on, copy=True)) for each in given] for on in (device, "cpu")
    )
    for parameters, module in ((ours, optim), (theirs, torch.optim)):
        optimizer = getattr(module, name)(
            [{"params": parameters[:2], "lr": 0.3}, {"params": parameters[2:]}], lr=0.1
        )
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda own=parameters: sum(p.abs().pow(3).sum() for p in own).backward())
            scheduler.step()
    torch.testing.assert_close(ours, theirs, check_device=False)


def test_a_hash_tensor_with_sparse_gradients_trains():
    table = nn.Parameter(pinion.HashTensor(["a", "b"], torch.ones(2, 2), sparse_grad=True))
    optimizer = optim.SGD([table], 0.25)
    table[["b", "b"]].sum().backward()
    optimizer.step()
    assert table.tolist() == [[1, 1], [0.5, 0.5]]


@pytest.mark.parametrize("name", RULES)
def test_state_stays_float32_and_priming_changes_nothing(device, name):
    def step(module, optimizer):
        optimizer.zero_grad()
        module(torch.tensor([1, 3], device=device)).mul(1e-3).sum().backward()
        optimizer.step()

    modules = [nn.Embedding(4, 2, sparse=True, dtype=torch.bfloat16).to(device)]
    modules.append(copy.deepcopy(modules[0]))
    first, second = (RULES[name](module.parameters(), weight_decay=0.1) for module in modules)
    get_optimizer_state_dict(modules[1], second)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])
    step(modules[0], first)
    modules[1].load_state_dict(modules[0].state_dict())
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    assert_same(second.state_dict()["state"], first.state_dict()["state"])
    step(modules[0], first)
    step(modules[1], second)
    assert_same(modules[1].weight, modules[0].weight)


def test_the_scaler_skips_an_overflow():
    module = pinion.nn.HashEmbedding(2, sparse=True, init_std=0)
    optimizer, scaler = optim.SGD(module.parameters(), 1), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 2):
        optimizer.zero_grad()
        scaler.scale(module([5]).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert module.weight.tolist() == [[-2, -2]]


def test_a_refused_step_changes_no_parameter():
    good, bad = nn.Parameter(torch.ones(2, 1)), nn.Parameter(torch.ones(2, 1))
    optimizer = optim.Adam([good, bad], 0.1)
    good.grad = torch.ones(2, 1)
    bad.grad = torch.sparse_coo_tensor([[2]], [[1.0]], (2, 1), check_invariants=False)
    with pytest.raises(IndexError, match="outside its 2 rows"):
        optimizer.step()
    bad.grad = torch.ones(2, 1)
    optimizer.state[bad]["exp_avg"] = torch.zeros(1, 1)
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.step()
    assert (good.tolist(), optimizer.state[good]["step"]) == ([[1], [1]], 0)
    for options in ({"lr": -1}, {"lr": 1, "betas": (1, 0)}, {"lr": 1, "weight_decay": torch.nan}):
        with pytest.raises(ValueError, match="must be at least 0"):
            optim.Adam([good], **options)


@pytest.mark.setups("sim", "bare-sim")
def test_a_step_on_opaque_memory_moves_only_the_rows_used():
    module = pinion.nn.HashEmbeddingBag.from_pretrained(
        range(50_000), torch.ones(50_000, 64), False, sparse=True, device="pinion"
    )
    optimizer = optim.Adam(module.parameters(), 0.1)
    before = sim_control.counts()
    module(torch.arange(32).view(8, 4) * 1000).sum().backward()
    optimizer.step()
    after = sim_control.counts()
    moved = (
        after.bytes_to_host - before.bytes_to_host + after.bytes_to_device - before.bytes_to_device
    )
    assert moved < 16 * 32 * 64 * 4
    assert (module.weight.cpu() < 1).all(1).nonzero().view(-1).tolist() == list(
        range(0, 32_000, 1000)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_steps_below_the_last_place_add_up_and_resume_exactly(device, dtype):
    size = torch.finfo(dtype).eps / 16

    def run(steps, saved=None):
        weight = nn.Parameter(torch.ones(40, 64, dtype=dtype, device=device))
        optimizer = optim.SGD([weight], size)
        if saved:
            weight.data.copy_(saved[0])
            optimizer.load_state_dict(saved[1])
        weight.grad = -torch.ones_like(weight)
        for _ in range(steps):
            optimizer.step()
        return weight.detach(), optimizer.state_dict()

    whole, _ = run(48)
    assert (whole.cpu().double().mean().item() - 1) / size == pytest.approx(48, rel=0.05)
    assert_same(run(28, run(20))[0], whole)


def test_combined_optimizers_step_schedule_and_resume_as_separate_ones(device):
    def create():
        torch.manual_seed(0)
        table = pinion.nn.HashEmbedding(2, sparse=True, max_rows=3)
        model = nn.Sequential(table, nn.Linear(2, 1)).to(device)
        return model, [optim.Adam([table.weight], 0.1), torch.optim.AdamW(model[1].parameters())]

    (first, separate), (second, parts) = create(), create()
    combined = optim.Combined(parts)
    for step in range(6):
        if step == 3:
            saved = saved_and_loaded([second.state_dict(), combined.state_dict()])
            second, parts = create()
            combined = optim.Combined(parts)
            combined.load_state_dict(saved[1])
            second.load_state_dict(saved[0])
        for model, optimizers in ((first, separate), (second, [combined])):
            model([step, step + 1]).square().sum().backward()
            for optimizer in optimizers:
                scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    assert_same(second.state_dict(), first.state_dict())
    assert [group["lr"] for group in combined.param_groups] == [0.1 / 64, 0.001 / 64]
    assert_same(copy.deepcopy(combined).state_dict()["state"], combined.state_dict()["state"])


def test_combined_refuses_a_parameter_twice_and_another_models_state():
    first, second = (optim.SGD([nn.Parameter(torch.ones(1, 1))], 1) for _ in range(2))
    with pytest.raises(ValueError, match="more than one"):
        optim.Combined([first, first])
    with pytest.raises(ValueError, match="saved groups"):
        optim.Combined([first, second]).load_state_dict(first.state_dict())
