import collections
import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, containers, make_keys
from support import assert_same, fields_of, run_python
from test_saving import saved_and_loaded
from torch import optim
from torch.utils.checkpoint import checkpoint
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.tables

T = torch.tensor

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    "Adam": lambda p: optim.Adam(p, lr=0.1, amsgrad=True),
    "Adam, foreach": lambda p: optim.Adam(p, lr=0.1, foreach=True),
    "Adagrad": lambda p: optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.3),
    "RMSprop": lambda p: optim.RMSprop(p, centered=True, momentum=0.5),
    "Adadelta": optim.Adadelta,
    "NAdam": optim.NAdam,
    "Rprop": optim.Rprop,
    "Adamax": optim.Adamax,
    "RAdam": optim.RAdam,
    "AdamW, fused": lambda p: optim.AdamW(p, lr=0.1, weight_decay=0, fused=True),
    "SparseAdam": lambda p: optim.SparseAdam(p, lr=0.1),
}


def test_rows_are_added_in_training_alone(device):
    embedding = HashEmbedding(3).to(device)
    rows = embedding([["b", "a"], ["b", "c"]])
    assert (rows.shape, rows.device, list(embedding.keys())) == ((2, 2, 3), device, ["b", "a", "c"])
    assert_same(rows, embedding.weight[torch.tensor([[0, 1], [0, 2]])])
    assert len(embedding.weight.unique()) == 9
    rows = embedding.eval()(["new", "a"])
    assert_same(rows, torch.stack([torch.zeros(3), embedding.weight[1].cpu()]))
    rows.sum().backward()
    assert embedding.weight.grad[:, 0].tolist() == [0, 1, 0]
    assert embedding.num_embeddings == 3
    assert HashEmbedding(2).eval()([1]).tolist() == [[0, 0]]


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_an_embedding_that_had_every_row(name, closure):
    sparse = name == "SparseAdam"
    grown, whole = HashEmbedding(2, sparse=sparse), torch.nn.Embedding(200, 2, sparse=sparse)
    ours, theirs = OPTIMIZERS[name](grown.parameters()), OPTIMIZERS[name](whole.parameters())
    model = {}

    def evaluate(batches):
        ours.zero_grad(set_to_none=False)
        known = grown.num_embeddings
        loss = sum(grown(ids * 2**50).sin().sum() for ids in batches)  # grows within one graph
        whole.weight.data[known : grown.num_embeddings] = grown.weight.data[known:]
        loss.backward()
        return loss

    for step in range(1, 12):
        batches = torch.randint(step * step, (2, 9))
        if closure:
            _alive = ours.step(lambda batches=batches: evaluate(batches))
        else:
            _alive = evaluate(batches)
            ours.step()
        rows = [model.setdefault(key, len(model)) for key in batches.flatten().tolist()]
        theirs.zero_grad()
        whole(torch.tensor(rows)).sin().sum().backward()
        theirs.step()
    torch.testing.assert_close(grown.weight, whole.weight[: len(model)], rtol=1e-4, atol=1e-4)


def test_gradients_accumulate_across_growth(device):
    embedding = HashEmbedding(1, device=device)
    optimizer = optim.Adafactor(embedding.parameters())
    for ids in ([5], [6, 5], [7, 8, 9, 5]):
        embedding(ids).sum().backward()
        optimizer.step()
    assert embedding.weight.grad.flatten().tolist() == [3, 1, 1, 1, 1]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("ids", [[9, 2**62, 4], ["x", "", "y"]])
def test_a_checkpoint_resumes_training(device, ids, assign):
    def step(module, optimizer, batch):
        torch.manual_seed(1)
        optimizer.zero_grad()
        module(batch).sin().sum().backward()
        optimizer.step()

    first = torch.nn.Sequential(HashEmbedding(2, device=device))
    optimizer = optim.Adam(first.parameters())
    step(first, optimizer, ids[:2])
    weights, moments = saved_and_loaded([first.state_dict(), optimizer.state_dict()])
    assert {type(value) for value in weights.values()} == {torch.Tensor}

    second = torch.nn.Sequential(HashEmbedding(2, device=device))
    second(torch.arange(7))
    second.load_state_dict(weights, assign=assign)
    resumed = optim.Adam(second.parameters())
    resumed.load_state_dict(moments)
    step(first, optimizer, ids[::-1])
    step(second, resumed, ids[::-1])
    assert_same(second.state_dict(), first.state_dict())


def test_a_wrong_checkpoint_changes_nothing():
    embedding = HashEmbedding(2)
    embedding([1, 2])
    state = copy.deepcopy(embedding.state_dict())
    for change, message in [
        ({"keys": torch.tensor([5, 5])}, "distinct"),
        ({"weight": torch.ones(2, 3)}, "do not fit"),
        ({"key_kind": torch.tensor([63], dtype=torch.uint8)}, "unknown"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            embedding.load_state_dict(fields_of(state) | change)
    with pytest.raises(RuntimeError, match=r"Missing.*ids"):
        embedding.load_state_dict({"weight": torch.ones(2, 2)})
    assert_same(embedding.state_dict(), state)


def test_a_copy_grows_apart_and_inference_mode_leaves_it_trainable():
    embedding = HashEmbedding(2)
    for key in range(5):
        embedding(key)
    other = copy.deepcopy(embedding)
    with torch.inference_mode():
        other([7])
    embedding([8])
    other([7, 9]).sum().backward()
    assert (other.keys()[5:].tolist(), embedding.keys()[5:].tolist()) == ([7, 9], [8])
    assert other.weight.grad[:, 0].tolist() == [0] * 5 + [1, 1]


def test_a_new_row_depends_only_on_the_seed_and_the_ids_value(device):
    expected = HashEmbedding(21, seed=3)([5, 200])
    for ids in (
        np.array([200, 5], np.uint8),
        [200.0, 5.0],
        torch.tensor([200, 5], dtype=torch.int32),
    ):
        assert_same(HashEmbedding(21, seed=3, device=device)(ids).flip(0), expected)
    assert_same(
        HashEmbedding(21, seed=3, init_std=0.5, dtype=torch.half)([5]), (expected[:1] / 2).half()
    )
    assert (HashEmbedding(21, seed=4)([5, 200]) != expected).all()
    seconds = np.array([7], "M8[s]")
    assert_same(
        HashEmbedding(2, seed=3)(seconds), HashEmbedding(2, seed=3)(seconds.astype("M8[ns]"))
    )


def test_without_a_seed_only_the_constructor_draws():
    modules = [(torch.manual_seed(seed), HashEmbedding(2))[1] for seed in (1, 1, 2)]
    state = torch.get_rng_state()
    first, same, other = (module(["a"]) for module in modules)
    assert (first.equal(same), first.equal(other)) == (True, False)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("ids", [torch.arange(20_000), [f"user{n}" for n in range(20_000)]])
def test_new_rows_are_independent_normal_numbers(ids):
    rows = HashEmbedding(40, seed=0)(ids).detach().double()
    count = rows.numel()
    quantiles = torch.special.ndtr(rows.flatten().sort().values)
    assert (quantiles - torch.arange(count) / count).abs().max() < 2 / count**0.5
    assert abs(rows.pow(4).mean() - 3) < 0.05
    neighbours = torch.cat([rows[1:], rows[:-1]], dim=1).t()
    for features in (neighbours, neighbours.abs()):
        assert (features.corrcoef() - torch.eye(80)).abs().max() < 5 / len(rows) ** 0.5


def test_nulls_give_zeros_and_get_no_row(device):
    module = HashEmbedding(1, device=device)
    assert module([None]).tolist() == [[0]]
    for ids in (["a", None], pd.Series(["a", np.nan]), pd.Series([np.nan, np.nan])):
        module(ids).sum().backward()
    assert (list(module.keys()), module.weight.grad.tolist()) == (["a"], [[2]])
    assert module.stats() | {"nbytes": 0} == {
        "rows": 1,
        "nbytes": 0,
        "lookups": 7,
        "misses": 5,
        "admitted": 1,
        "evicted": 0,
    }
    with pytest.raises(TypeError, match="strings"):
        module([1])
    numbers = HashEmbedding(1, device=device)
    numbers([2**60 + 1])
    assert numbers(pd.Series([3, None]))[1].tolist() == [0]
    assert numbers.keys().tolist() == [2**60 + 1, 3]


@pytest.mark.parametrize("options", [{}, {"max_rows": 9, "min_count": 2}])
def test_the_ids_type_widens_without_moving_a_row(device, options):
    module = HashEmbedding(1, device=device, **options)
    first = module([3, 3, 4])
    module([2**63, None, 2**63, 4])
    assert (module.keys().dtype, module.num_embeddings) == (torch.uint64, 3)
    with pytest.raises(ValueError, match="-1"):
        module([-1, 5])
    assert_same(module([3]), first[:1])


def test_pretrained_rows_are_frozen_unless_asked(device):
    weight = torch.tensor([[1.0], [2.0]], device=device)
    frozen = HashEmbedding.from_pretrained(["a", "b"], weight)
    assert frozen(["b", "new"]).tolist() == [[2], [0]]
    assert (frozen.weight.requires_grad, frozen.num_embeddings) == (False, 2)
    assert HashEmbedding.from_pretrained(["a", "b"], frozen.table())(["b"]).tolist() == [[2]]
    module = HashEmbedding.from_pretrained(
        ["a", "b"], weight, freeze=False, init_std=0, min_count=2
    )
    module.growing = False
    module(["b", "new", "new"]).sum().backward()
    module.growing = True
    module(["new", "other", "other"])
    table = module.table()
    module.erase("a")
    assert (list(table.keys()), table[["other", "a"]].tolist()) == (["a", "b", "other"], [[0], [1]])
    assert (module.weight.grad.tolist(), weight.tolist()) == ([[0], [1]], [[1], [2]])
    for keys, message in ((["a", "a"], "distinct"), (["a"], "do not fit"), (["a", None], "null")):
        with pytest.raises(ValueError, match=message):
            HashEmbedding.from_pretrained(keys, weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_follows_its_id_through_changes_before_the_backward_pass(device, sparse):
    module = HashEmbedding(1, max_rows=4, sparse=sparse, device=device)
    optimizer = optim.SGD(module.parameters(), lr=0, momentum=1)
    factors = torch.tensor([[1.0], [2.0], [3.0], [4.0]], device=device)
    loss = (module([1, 2, 3, 4]) * factors).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    module([5])  # takes the row of 1
    module([1])  # takes that of 2, and is not the 1 that was looked up
    module.erase([5])
    loss.backward()
    assert module.keys().tolist() == [4, 1, 3]
    assert module.weight.grad.cpu().to_dense().flatten().tolist() == [8, 0, 6]
    assert optimizer.state[module.weight][
        "momentum_buffer"
    ].cpu().to_dense().flatten().tolist() == [4, 0, 3]
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_each_call_once(device, reentrant):
    def run(wrap):
        torch.manual_seed(0)
        module = HashEmbedding(8, min_count=2, max_rows=4, device=device)
        scale = torch.ones((), device=device, requires_grad=True)

        def block(ids, scale):
            return (torch.nn.functional.dropout(module(ids), 0.5) * scale).square().sum()

        for batches in ([[4, 9, 4]], [[7]], [[1, 1]] if reentrant else [[5, 4], [5, 6]]):
            sum(wrap(block, torch.tensor(ids), scale) for ids in batches).backward()
        return module.state_dict(), module.stats(), module.weight.grad, scale.grad

    assert_same(
        run(lambda *call: checkpoint(*call, use_reentrant=reentrant)), run(lambda f, *x: f(*x))
    )


def test_the_state_of_other_optimizers_follows_only_if_it_has_rows():
    class Own(optim.Optimizer):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            shapes = {
                "basis": (2, 2),
                "square": (3, 3),
                "rows": (len(weight),),
                "moment": weight.shape,
                "scale": (4,),
            }
            for name, shape in shapes.items():
                self.state[weight].setdefault(name, torch.ones(shape))

    module = HashEmbedding(2)
    module([1, 2, 3])
    optimizer = Own(module.parameters(), {})
    for key in (4, 5):
        optimizer.step()
        module([key])
    state = {
        name: (tuple(value.shape), value.sum().item())
        for name, value in optimizer.state[module.weight].items()
    }
    assert state == {
        "basis": ((2, 2), 4),
        "square": ((3, 3), 9),
        "rows": ((5,), 3),
        "moment": ((5, 2), 6),
        "scale": ((4,), 4),
    }


@pytest.mark.parametrize("wrap", [lambda square: square, lambda square: [square]])
def test_state_for_pairs_of_rows_is_refused_once_a_row_has_another_id(wrap):
    class Own(optim.Optimizer):
        def step(self):
            self.state[module.weight].setdefault("left", wrap(torch.eye(3)))

    module = HashEmbedding(2, max_rows=3)
    optimizer = Own(module.parameters(), {})
    for _ in range(2):
        module([1, 2, 3])
        optimizer.step()
    module([4])
    with pytest.raises(RuntimeError, match="pairs of rows"):
        optimizer.step()


def test_asgd_starts_a_new_rows_average_at_the_row():
    module = HashEmbedding(2, max_rows=2)
    optimizer = optim.ASGD(module.parameters(), t0=1)
    for key in (1, 1, 1, 2, 3):
        rows = module([key])
        if key > 1:
            assert_same(optimizer.state[module.weight]["ax"][module.find([key])], rows.detach())
        rows.sum().backward()
        optimizer.step()


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_optimizers_of_whole_matrices_follow_rows_that_move(name):
    modules = [HashEmbedding(3, seed=1) for _ in range(2)]
    for module in modules:
        module([1, 2, 3, 4])
        optimizer = getattr(optim, name)(module.parameters(), 0.1)
        for step in range(3):
            if step == 1 and module is modules[1]:
                module.follow(HashEmbedding.from_pretrained([4, 3, 2, 1], torch.zeros(4, 3)))
            optimizer.zero_grad()
            (module([1, 2, 3, 4]).sin() * T([[1], [2], [4], [8]])).sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(module([1, 2, 3, 4]) for module in modules), rtol=0, atol=2e-3)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_converges_as_ids_come_and_go(search):
    module = HashEmbedding(2, max_rows=3)
    optimizer = optim.LBFGS(module.parameters(), line_search_fn=search)
    for ids in (T([1, 2]), T([2, 3]), T([4, 5])):

        def closure(ids=ids):
            optimizer.zero_grad()
            (loss := (module(ids) - ids[:, None]).square().sum()).backward()
            return loss

        optimizer.step(closure)
        assert closure() < 1e-6


def test_a_means_divisor_stays_when_one_of_its_ids_is_evicted():
    module = pinion.nn.HashEmbeddingBag(1, max_rows=2)
    loss = (module([[1, 2]]) * torch.ones((), requires_grad=True)).sum()
    module([[3]])
    assert torch.autograd.grad(loss, module.weight, create_graph=True)[0].tolist() == [[0], [0.5]]


def test_nan_is_a_null_in_every_container(device):
    module = HashEmbedding(1, device=device)
    for container in (list, np.array, T, pd.Series):
        assert module(container([np.nan, 2.0]))[0].item() == 0
    assert module.keys().tolist() == [2]


def test_erasing_most_rows_frees_their_memory():
    run_python(
        """
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) << 12

        module = pinion.nn.HashEmbedding(1024, sparse=True)
        optimizer = pinion.optim.Adam(module.parameters(), 0.1)
        module(torch.arange(8192))
        before = resident()
        module.erase(torch.arange(8, 8192))
        assert before - resident() > 0.9 * 3 * 8192 * 1024 * 4
        """
    )


class Slow(optim.Optimizer):
    """Wraps another optimizer as Lookahead does, without calling the base class's constructor."""

    def __init__(self, inner, shares_state):
        self.inner, self.defaults = inner, inner.defaults
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self.own_state = None if shares_state else collections.defaultdict(dict)

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state if self.own_state is None else self.own_state)

    @optim.Optimizer.profile_hook_step
    @torch.no_grad()
    def step(self):
        self.inner.step()
        (weight,) = self.param_groups[0]["params"]
        if "slow" not in self.state[weight]:
            self.state[weight]["slow"] = torch.empty_like(weight).copy_(weight)
        weight.copy_(self.state[weight]["slow"].lerp_(weight, 0.5))


@pytest.mark.parametrize("shares_state", [False, True])
def test_a_copy_of_the_weight_in_any_optimizer_starts_as_the_new_row(shares_state):
    def create():
        module = HashEmbedding(1, max_rows=3)
        return module, Slow(optim.Adagrad(module.parameters(), 1), shares_state)

    module, optimizer = create()
    for key in range(1, 7):
        if key == 4:  # the state is loaded, and the next call evicts before any step
            saved = saved_and_loaded(
                [module.state_dict(), optimizer.inner.state_dict(), optimizer.state[module.weight]]
            )
            module, optimizer = create()
            module.load_state_dict(saved[0])
            optimizer.inner.load_state_dict(saved[1])
            optimizer.state[module.weight].update(saved[2])
        module.update([key], [[10.0 * key]])
        module.erase([key - 2] if key == 4 else [])
        module.zero_grad()
        module([key]).sum().backward()
        optimizer.step()
        rows = dict(zip(module.keys().tolist(), module.weight.view(-1).tolist(), strict=True))
        assert rows == {each: 10 * each - (0.5 if each > 1 else 1) for each in rows}


def test_a_kept_result_does_not_hold_the_memory_of_a_larger_earlier_one():
    run_python("""
        def resident():
            with open("/proc/self/statm") as numbers:
                return int(numbers.read().split()[1]) * 4096

        module, kept = pinion.nn.HashEmbedding(256).eval().requires_grad_(False), []
        module(torch.ones(9, dtype=torch.long))
        before = resident()
        for _ in range(10):
            module(torch.ones(40_000, dtype=torch.long))
            kept.append(module(torch.ones(21_000, dtype=torch.long)))
        del module
        assert resident() - before < 1.5 * sum(each.nbytes for each in kept)
    """)


def test_find_and_update_work_in_any_mode_and_count_nothing(device):
    module = HashEmbedding(1, min_count=3, max_rows=3, padding_idx="", device=device).eval()
    module.requires_grad_(False)
    module.update(["a", None, "b", "a", ""], [[1.0], [2.0], [3.0], [4.0], [5.0]])
    assert module.find([["b", "z"], [None, "a"]]).tolist() == [[1, -1], [-1, 0]]
    module.update(["c", "b", "d"], T([[6.0], [7.0], [8.0]]))
    assert (module.keys().tolist(), module.weight.tolist()) == (["d", "b", "c"], [[8], [7], [6]])
    for ids, rows in ((["e"], [[1.0, 2.0]]), (list("efgh"), torch.ones(4, 1))):
        with pytest.raises(ValueError, match=r"shape|max_rows"):
            module.update(ids, rows)
    assert module.stats()["lookups"] == 0
    assert module.train()(["x", "x", "x", "d"]).tolist() == [[0], [0], [0], [8]]


@pytest.mark.parametrize("kind", KINDS)
def test_the_padding_id_is_a_null_in_every_container(device, kind):
    padding, key = make_keys(kind, [0, 1])
    module = pinion.nn.HashEmbeddingBag(2, padding_idx=padding, device=device)
    for container in containers(kind):
        out = module(container([key, padding, padding]), [0, 2])
        assert_same(out, torch.cat([module.weight, torch.zeros_like(module.weight)]).detach())


def test_jagged_ids_give_a_jagged_result_with_a_gradient(device):
    module = HashEmbedding(2, device=device)
    ids = torch.nested.nested_tensor([T([4, 5]), T([]).long(), T([4])], layout=torch.jagged)
    out = module(ids := ids.to(device))
    assert out.shape == (*ids.shape, 2)
    assert_same(out.values(), module([4, 5, 4]))
    out.values().sum().backward()
    assert module.weight.grad.tolist() == [[2, 2], [1, 1]]
