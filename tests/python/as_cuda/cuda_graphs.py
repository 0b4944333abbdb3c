"""CUDA graphs. Written for a GPU; the model is the same work without a graph."""

import copy
import gc
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*capturable=True")


def warmed_up(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()


def captured(work, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        assert torch.cuda.is_current_stream_capturing()
        result = work()
    assert not torch.cuda.is_current_stream_capturing()
    return graph, result


def test_a_capture_runs_nothing_and_each_replay_uses_the_same_addresses():
    x = torch.full((3,), 7.0, device="cuda")
    graph, y = captured(lambda: x.add_(1) * 1234)
    address = y.data_ptr()
    assert x.tolist() == [7] * 3
    assert y.tolist() != [8 * 1234] * 3
    for value in (8, 9):
        graph.replay()
        assert (x.tolist(), y.tolist(), y.data_ptr()) == ([value] * 3, [value * 1234] * 3, address)


STEPS = [
    lambda a, b: a + b.t(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a @ b / 4,
    lambda a, b: a[1:3].copy_(b[:2].clone()).sum(0).repeat(4, 1),
    lambda a, b: torch.add(a, b, out=a.new_empty(0)),
    lambda a, b: a.t(),
    lambda a, b: a.sort(1).values,
    lambda a, b: torch.empty_like(a).copy_(b),
    lambda a, b: torch.cat([a, b])[2:6].double().float(),
    lambda a, b: torch.complex(a, b).conj().mul(2).imag,
    lambda a, b: torch._foreach_add([a, b], 1)[1],
    lambda a, b: a * torch.tensor(0.25),
    lambda a, b: a + torch.rand_like(b),
    lambda a, b: nn.functional.batch_norm(a, b[0].clone(), b[1].abs(), training=True),
]


@pytest.mark.parametrize("seed", range(12))
def test_replays_of_a_random_program_equal_its_runs(seed):
    def program(values):
        choose, values = random.Random(seed), list(values)
        for _ in range(12):
            values[choose.randrange(3)] = choose.choice(STEPS)(*choose.sample(values, 2))
        return values

    torch.manual_seed(seed)
    inputs = [torch.randn(4, 4, device="cuda") for _ in range(3)]
    expected = [each.clone() for each in inputs]
    warmed_up(lambda: program([each.clone() for each in inputs]))
    graph, results = captured(lambda: program(inputs))
    for _ in range(2):
        with torch.random.fork_rng(devices=[0]):
            model = program(expected)
        graph.replay()
        assert_close((results, inputs), (model, expected))


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_whole_training_step(recomputes):
    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                out = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
            loss = nn.functional.cross_entropy(out.float(), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(0)
        warmed_up(step)
        return step

    layers = nn.Conv1d(2, 3, 2), nn.MaxPool1d(2), nn.Dropout(), nn.Flatten(), nn.Linear(6, 3)
    x, labels = torch.randn(4, 2, 5, device="cuda"), torch.randint(3, (4,), device="cuda")
    model = nn.Sequential(*layers).cuda()
    eager, step = trainer(twin := copy.deepcopy(model)), trainer(model)
    graph, loss = captured(step)
    for _ in range(3):
        x.normal_()
        with torch.random.fork_rng(devices=[0]):
            expected = eager()
        graph.replay()
        assert_close((loss, model.state_dict()), (expected, twin.state_dict()))


def test_graphed_callables_share_a_pool():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), nn.BatchNorm2d(2)).cuda().eval()
    twin = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(2, 1, 5, 5, device="cuda"),))
    for _ in range(2):
        gc.collect()
        x = torch.randn(2, 1, 5, 5, device="cuda")
        for each in (graphed, twin):
            each.zero_grad()
            each(x).square().sum().backward()
        assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_only_streams_that_have_joined_the_capture_are_recorded():
    x, joined, apart = torch.ones(2, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    count = torch.zeros(1, device="cuda")

    def work():
        joined.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(joined):
            x.mul_(2)
        with torch.cuda.stream(apart):
            count.add_(1)
        torch.cuda.current_stream().wait_stream(joined)

    graph, _ = captured(work)
    torch.cuda.synchronize()
    graph.replay(), graph.replay()
    assert (x.tolist(), count.item()) == ([4, 4], 1)


def test_copies_read_and_write_pinned_memory_at_each_replay():
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.cuda(non_blocking=True) + 1, non_blocking=True))
    source.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    assert target.tolist() == [5, 5]


def test_the_values_at_the_capture_do_not_matter():
    table, ids = torch.eye(3, device="cuda"), torch.full((2,), 99, device="cuda")
    graph, rows = captured(lambda: table.index_select(0, ids) * 2)
    ids.fill_(1)
    graph.replay()
    assert rows.tolist() == [[0, 2, 0]] * 2


def test_a_compiled_function_is_captured():
    x, double = torch.ones(2, device="cuda"), torch.compile(lambda x: x * 2, backend="aot_eager")
    warmed_up(lambda: double(x))
    graph, y = captured(lambda: double(x))
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]


def test_calls_in_the_wrong_order():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with pytest.warns(UserWarning, match="Graph is empty"), torch.cuda.graph(graph):
        x.view(1, 1)
