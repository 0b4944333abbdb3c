"""torch.compile on device tensors. test_compile.py has the tables."""

import copy
import functools
from collections import OrderedDict

import pytest
import torch
import torch_pinion as pinion
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.setups("host", "sim", "cuda")
backends = pytest.mark.parametrize("backend", ["eager", "aot_eager", "pinion"])
assert_close = functools.partial(torch.testing.assert_close, check_device=False)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@backends
def test_a_compiled_model_trains_as_on_the_cpu(backend):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten())
    batches = [torch.randn(size, 2, 5, 5) for size in (4, 6, 7)]

    def train(device, wrap):
        trained = copy.deepcopy(model).to(device)
        run = wrap(trained)
        results = [run(batch.to(device)) for batch in batches]
        sum(result.sum() for result in results).backward()
        assert all(result.device.type == device for result in results)
        return results, [parameter.grad for parameter in trained.parameters()], trained.state_dict()

    compiled = functools.partial(torch.compile, backend=backend, fullgraph=True)
    assert_close(train("pinion", compiled), train("cpu", lambda m: m), rtol=1e-4, atol=1e-4)


@backends
@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_dicts_are_taken_changed_and_returned(backend, kind):
    def step(state):
        state["total"].add_(state.pop("next") * torch.tensor([1.0, 2.0], device="pinion"))
        state["twice"] = state["total"] * 2 + torch.arange(2, device=state["total"].device)
        state["host"] = state["twice"].cpu()
        return state, kind(view=state["total"][1:])

    state = kind(total=torch.ones(2, device="pinion"), next=torch.full((2,), 3.0, device="pinion"))
    same, extra = torch.compile(step, backend=backend, fullgraph=True)(state)
    assert same is state
    assert {name: (value.device.type, value.tolist()) for name, value in state.items()} == {
        "total": ("pinion", [4, 7]),
        "twice": ("pinion", [8, 15]),
        "host": ("cpu", [8, 15]),
    }
    extra["view"].zero_()
    state["host"].zero_()
    assert state["total"].tolist() == [4, 0]
    assert state["twice"].tolist() == [8, 15]


@pytest.mark.setups("host")
def test_kernels_are_fused_and_write_into_the_pool(keep_busy):
    fused = torch.compile(lambda x: (x.sin() * 2 + 1).relu(), backend="pinion")
    x, source = torch.zeros(4096, device="pinion"), torch.randn(4096).pin_memory()
    fused(x)
    keep_busy()
    x.copy_(source, non_blocking=True)
    torch.pinion.reset_accumulated_memory_stats()
    with torch.profiler.profile() as profile:
        result = fused(x)
    assert not {"aten::sin", "aten::relu"} & {event.name for event in profile.events()}
    assert torch.pinion.memory_stats()["allocated_bytes.all.allocated"] == result.nbytes
    assert_close(result, (source.sin() * 2 + 1).relu())


@pytest.mark.parametrize(
    "draw", [functional.dropout, lambda x: x.multinomial(8) + 1], ids=["fused", "unfused"]
)
def test_random_numbers_come_from_the_devices_generator(draw):
    compiled = torch.compile(lambda x: draw(x), backend="pinion", fullgraph=True)
    x = torch.ones(256, device="pinion")
    compiled(x)
    cpu_state, state = torch.get_rng_state(), torch.pinion.get_rng_state()
    first, second = compiled(x), compiled(x)
    torch.pinion.set_rng_state(state)
    assert compiled(x).equal(first)
    assert not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)


def test_tables_branches_and_autocast_compile():
    table = pinion.HashTensor([10, 20], torch.tensor([[1.0], [2.0]]), device="pinion")

    def run(query):
        rows = table[query]
        rows = torch.cond(rows.sum() > 2, lambda x: x + 1, lambda x: x - 1, (rows,))
        with torch.autocast("pinion", torch.bfloat16):
            return rows.t() @ rows

    compiled = torch.compile(run, backend="pinion", fullgraph=True)
    results = [compiled(torch.tensor(keys, device="pinion")) for keys in ([20, 10], [10, 10])]
    assert [(result.item(), result.dtype) for result in results] == [
        (13, torch.bfloat16),
        (0, torch.bfloat16),
    ]


def test_questions_about_the_device_do_not_break_the_graph():
    def answers(x):
        ours = torch.pinion
        counts = ours.is_available(), ours.is_initialized(), ours.device_count()
        return x + 1, counts, ours.get_device_name(x.device), ours.get_device_properties(0).name

    x = torch.ones(1, device="pinion")
    assert torch.compile(answers, backend="eager", fullgraph=True)(x)[1:] == answers(x)[1:]


def test_plain_compile_names_the_backend_and_still_serves_the_cpu():
    with pytest.raises(Exception, match='backend="pinion"'):
        torch.compile(nn.Linear(2, 2).to("pinion"))(torch.ones(2, device="pinion"))
    assert torch.compile(lambda x: x + 1)(torch.ones(1)).item() == 2


def test_a_compiled_convolution_in_channels_last_can_be_flattened():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 8, 8)

    def results(model, run, x):
        output = run(x.flatten().requires_grad_().view(x.shape))
        return output, torch.autograd.grad(output.square().sum(), model.parameters())

    moved = copy.deepcopy(model).to("pinion")
    actual = results(moved, torch.compile(moved, backend="pinion"), x.to("pinion"))
    assert_close(actual, results(model, model, x), rtol=1e-4, atol=1e-4)
