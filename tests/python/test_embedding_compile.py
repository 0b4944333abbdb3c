import copy

import pytest
import torch
import torch_pinion as pinion
from support import assert_same
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.setups("unregistered", "host")

T = torch.tensor


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Tower(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.genres = HashEmbeddingBag(4, **options)

    def forward(self, *bags):
        return self.genres(*bags).tanh()


class Model(nn.Module):
    def __init__(self, mode="mean", **options):
        super().__init__()
        self.users, self.tower = HashEmbedding(4, **options), Tower(mode=mode, **options)
        self.head = nn.Linear(8, 1)

    def forward(self, users, genres, offsets=None, weights=None):
        rows = self.users(users), self.tower(genres, offsets, weights)
        return self.head(torch.cat(rows, 1).relu())


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("text", [False, True])
def test_neither_growth_nor_new_strings_compile_the_model_again(device, text):
    model = Model(sparse=True, max_rows=20)
    copied, runs = copy.deepcopy(model), []

    def backend(graph, inputs):
        return lambda *arguments: (runs.append(graph), graph(*arguments))[1]

    compiled = torch.compile(model, backend=backend)
    optimizers = [pinion.optim.Adagrad(each.parameters(), 0.1) for each in (model, copied)]
    for step in range(12):
        batch = torch.arange(3) + 3 * step, torch.arange(6).view(3, 2) * step
        if text:
            batch = (
                [f"user{step}.{n}" for n in range(3)],
                [[f"g{n}" for n in range(step)], [], ["g0"]],
            )
        runs.clear()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for each, optimizer in zip((compiled, copied), optimizers, strict=True):
                optimizer.zero_grad()
                each(*batch).sum().backward()
                optimizer.step()
        assert any("relu" in graph.code for graph in runs)
    assert_same(model.state_dict(), copied.state_dict())


CALLS = {
    "matrix": lambda: (T([[1, 9], [4, 3]]),),
    "offsets": lambda: (T([1, 9, 4]), T([0, 2])),
    "weights": lambda: (T([1, 9, 4]), T([0, 2]), T([1.0, 2.0, 3.0], requires_grad=True)),
    "lists": lambda: ([[1, 9, 4], []],),
    "jagged": lambda: (torch.nested.nested_tensor_from_jagged(T([1, 9, 4]), T([0, 2, 3])),),
}


def trained(device="cpu", **options):
    model = Model(**options).to(device)
    model(T([7, 1, 5]), T([[1, 2], [3, 4], [5, 6]]))
    model.tower.genres.erase([2])
    return model.eval()


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("name", CALLS)
def test_eval_traces_whole_with_its_gradients(name):
    model, results = trained(mode="sum" if name == "weights" else "mean"), []
    for each in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        bags = CALLS[name]()
        out = each(T([5, 6]), *bags)
        results.append([out, torch.autograd.grad(out.sum(), [*model.parameters(), *bags[2:]])])
    torch.testing.assert_close(*results)


def test_a_compiled_lookup_sees_evictions_and_checks_its_offsets(device):
    model = trained(device, sparse=True, max_rows=6)
    model.train()(T([20, 21, 22]), T([[20], [21], [22]]))
    counter = CompileCounterWithBackend("aot_eager" if device.type == "cpu" else "pinion")
    compiled = torch.compile(model.eval(), backend=counter, fullgraph=True)
    for key in (30, 31):
        model.train()(T([key]), T([[key]]))
        batch = [each.to(device) for each in (T([key, 7]), T([key, 1, 22]), T([0, 2]))]
        torch.testing.assert_close(compiled.eval()(*batch), model(*batch))
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="start with 0"):
        compiled(*batch[:2], batch[2] + 1)


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_keeps_the_ids_that_it_had(tmp_path, strict):
    model, batch = trained(sparse=True, max_rows=6), (T([5, 6]), T([1, 9, 6]), T([0, 2]))
    expected = model(*batch)
    torch.export.save(torch.export.export(model, batch, strict=strict), tmp_path / "model.pt2")
    model.tower.genres.erase([1])
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(*batch), expected)


@pytest.mark.setups("unregistered")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_other_tracers_record_the_lookup_and_not_its_result(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    module = trained().users.requires_grad_(False)
    traced = (
        make_fx(module)(T([7, 1])) if tracer == "make_fx" else torch.jit.trace(module, T([7, 1]))
    )
    assert_same(traced(T([5, 9])), module(T([5, 9])))


@pytest.mark.setups("unregistered")
def test_growth_does_not_compile_an_eval_model_again():
    model, batch = trained(), (T([5, 20]), T([[1, 21], [3, 22]]))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for key in range(20, 24):
        torch.testing.assert_close(compiled.eval()(*batch), model(*batch))
        model.train()(T([key]), T([[key]]))
    assert counter.frame_count == 1


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("padding", [7, "x"])
def test_a_compiled_or_exported_lookup_skips_the_padding_id(padding):
    ids = T([[7, 8]]) if padding == 7 else [["x", "y"]]
    module = HashEmbeddingBag(2)
    module(ids)
    module.padding_idx = padding
    assert_same(
        torch.compile(module.eval(), backend="eager", fullgraph=True)(ids), module.weight[1:]
    )
    if padding == 7:
        assert_same(torch.export.export(module, (ids,)).module()(ids), module.weight[1:])


@pytest.mark.setups("unregistered")
def test_a_compiled_optimizer_step_follows_growth_and_eviction():
    modules = [HashEmbedding(2, seed=0, max_rows=3) for _ in range(2)]
    eager, other = (torch.optim.Adam(each.parameters(), 0.1) for each in modules)
    steps = eager.step, torch.compile(other.step, backend="aot_eager")
    for key in range(4):
        for module, step in zip(modules, steps, strict=True):
            module.zero_grad()
            module([key, key + 1]).sin().sum().backward()
            step()
    torch.testing.assert_close(modules[1].weight, modules[0].weight)


@pytest.mark.setups("unregistered")
def test_a_compiled_lookups_gradient_follows_its_id_and_never_turns_dense():
    module = HashEmbedding(1, max_rows=2)
    module([1, 2])
    compiled = torch.compile(module.eval(), backend="aot_eager", fullgraph=True)
    loss = compiled(T([1, 2])).sum()
    module.train()([3])
    loss.backward()
    assert module.weight.grad.tolist() == [[0], [1]]
    module.sparse = True
    with pytest.raises(RuntimeError, match="sparse"):
        compiled.eval()(T([2, 3])).sum().backward()


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize(
    "blend", [lambda a, b: a.lerp_(b, 0.5), lambda a, b: torch._foreach_lerp_([a], [b], 0.5)]
)
def test_a_compiled_blend_needs_the_same_ids(blend):
    first, second = HashEmbedding(2, seed=1), HashEmbedding(2, seed=1)
    rows, _ = first([1, 2]), second([2, 1])
    compiled = torch.compile(blend, backend="aot_eager")
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="follow"):
            compiled(first.weight, second.weight)
        first.follow(second)
        compiled(first.weight, second.weight)
    assert_same(first([1, 2]), rows)
