"""No copy of an embedding, however and whenever it is taken, gives an id another id's row."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch_pinion as pinion
from safetensors.torch import load, save
from support import assert_same
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.tables

T = torch.tensor
IDS = torch.arange(1, 31) * 1001


def own_rows(ids):
    """Training changes only the second column, so the first always names the row's id."""
    return HashEmbedding(2, seed=3)(ids).detach()[:, 0]


def loaded(state):
    module = HashEmbedding(2)
    module.load_state_dict(state)
    return module.eval()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def rows_by_keys(keys, rows):
    return HashEmbedding.from_pretrained(keys, torch.as_tensor(rows).clone())


def assigned(module):
    other = HashEmbedding(2)
    other.load_state_dict(module.state_dict(), assign=True)
    return other.eval()


def exported(module):
    program = torch.export.export(module.eval(), (IDS.to(module.weight.device),)).module()
    module.train()
    return lambda ids: program(ids.to(module.weight.device))


# What to keep of a module, and how to look ids up in that later.
COPIES = {
    "state_dict": (lambda m: m.state_dict(), loaded),
    "detached": (lambda m: {k: v.detach().cpu() for k, v in m.state_dict().items()}, loaded),
    "safetensors": (lambda m: m.state_dict(), lambda kept: loaded(load(save(kept)))),
    "file": (lambda m: m.state_dict(), lambda kept: loaded(through_a_file(kept))),
    "deepcopy": (copy.deepcopy, nn.Module.eval),
    "pickle": (pickle.dumps, lambda kept: pickle.loads(kept).eval()),
    "assigned": (assigned, nn.Module.eval),
    "array": (
        lambda m: (m.keys().cpu(), m.weight.detach().cpu().numpy()),
        lambda k: rows_by_keys(*k),
    ),
    "data": (lambda m: (m.keys(), m.weight.data), lambda kept: rows_by_keys(*kept)),
    "table": (HashEmbedding.table, lambda kept: lambda ids: kept.get(ids.to(kept.device), 0)),
    "export": (exported, lambda kept: kept),
}


@pytest.mark.parametrize("seed", range(4))
def test_every_copy_keeps_each_ids_own_row(device, seed):
    rng = random.Random(seed)
    options = {"max_rows": rng.choice([8, 12]) if seed else None, "min_count": 1 + seed // 3}
    module = HashEmbedding(2, seed=3, device=device, sparse=seed % 2 == 0, **options)
    optimizer = (pinion.optim.Adam if module.sparse else torch.optim.Adam)(module.parameters(), 0.1)
    average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5)).eval()
    target, right = copy.deepcopy(module).eval(), own_rows(IDS)
    kept, means_of, checkpoints = [], {average: {}, target: {}}, []
    names = [name for name in COPIES if name != "export" or seed == 1]

    def check(look_up, keys):
        expected = right * torch.isin(IDS, keys)
        torch.testing.assert_close(look_up(IDS)[:, 0].detach().cpu(), expected, rtol=0, atol=1e-6)

    for _ in range(90):
        ids, action = IDS[rng.sample(range(len(IDS)), rng.randint(1, 6))], rng.random()
        if action < 0.4:
            optimizer.zero_grad()
            module(ids)[:, 1].sin().sum().backward()
            optimizer.step()
        elif action < 0.5:
            module.erase(ids)
            for key in ids.tolist():  # the target keeps them until it follows
                means_of[average].pop(key, None)
        elif action < 0.55:
            checkpoints.append((module.state_dict(), optimizer.state_dict()))
        elif action < 0.6 and checkpoints:
            for each, state in zip((module, optimizer), rng.choice(checkpoints), strict=True):
                each.load_state_dict(copy.deepcopy(state))
        elif action < 0.75:
            average.update_parameters(module)
            target.follow(module)
            target.weight.data.lerp_(module.weight.data, 0.5)
            keys, rows = module.keys().tolist(), module.weight.detach().cpu().clone()
            for each, means in means_of.items():
                pairs = zip(keys, rows, strict=True)
                means_of[each] = {key: (means.get(key, row) + row) / 2 for key, row in pairs}
        elif module.num_embeddings:
            take, open_again = COPIES[names[len(kept) % len(names)]]
            kept.append((take(module), open_again, module.keys().cpu()))
        for each, means in means_of.items():
            check(each, T(list(means), dtype=torch.long))
    check(module.eval(), module.keys().cpu())
    for value, open_again, keys in kept:
        check(open_again(value), keys)
    for each, means in means_of.items():
        torch.testing.assert_close(each(list(means)).cpu(), torch.stack(list(means.values())))
    assert len(kept) >= len(names)


@pytest.mark.parametrize(
    "blend",
    [
        lambda a, b: a.data.lerp_(b.data, 0.5),
        lambda a, b: a.detach().mul_(0.5).add_(b, alpha=0.5),
        lambda a, b: a.copy_(b.clone().cpu()),
        lambda a, b: setattr(a, "data", 0.5 * a.data + 0.5 * b.data),
        lambda a, b: torch._foreach_lerp_([a], [b], 0.5),
        lambda a, b: a.copy_(torch.stack([a, b]).mean(0)),
        lambda a, b: a.__isub__(0.5 * (a - b)),
    ],
)
def test_arithmetic_between_weights_needs_the_same_ids(device, blend):
    first, second = (HashEmbedding(2, seed=3, device=device) for _ in range(2))
    first(IDS[:3]), second(IDS[:3].flip(0))
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="follow"):
            blend(copy.deepcopy(first).weight, second.weight)
        first.follow(second)
        blend(first.weight, second.weight)
    assert_same(first(IDS[:3])[:, 0], own_rows(IDS[:3]))


def test_rows_may_be_copied_by_number_between_different_ids():
    source, target = HashEmbedding(2), HashEmbedding(2)
    source([1, 2]), target([2, 3, 1])
    target.weight.data[target.find(source.keys())] = source.weight.data
    target.weight.data.index_add_(0, target.find(source.keys()), source.weight.data)
    assert_same(target([1, 2]), 2 * source([1, 2]))
    old = source.weight.detach().clone().type_as(target.weight)
    source([3])
    source.weight.data[:2] = old
    assert_same(target.weight[:1], 2 * old.as_subclass(torch.Tensor)[1:])


@pytest.mark.parametrize("how", ["foreach", "fused"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
def test_one_call_steps_tables_with_different_ids(name, how):
    models = [nn.ModuleList(HashEmbedding(2, seed=1) for _ in range(2)) for _ in range(2)]
    for model, options in zip(models, ({how: True}, {}), strict=True):
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.1, **options)
        for key in range(3):
            (model[0]([key]) * model[1]([7, -key])).sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    "shadow_of",
    [
        lambda weight: weight.detach().clone(),
        lambda weight: through_a_file(weight.detach().clone()),
        lambda weight: torch.empty_like(weight).copy_(weight.detach()),
        torch.zeros_like,
    ],
)
def test_a_shadow_copy_is_refused_after_an_eviction(shadow_of):
    module = HashEmbedding(2, max_rows=2)
    module([1, 2])
    shadow = shadow_of(module.weight)
    module.weight.data.copy_(shadow.lerp_(module.weight.data, 0.5))
    module([3])
    for blend in (module.weight.data.copy_, module.weight.data.sub):
        with pytest.raises(RuntimeError, match="different ids"):
            blend(shadow)


def test_the_weight_in_a_state_dict_has_its_ids_too():
    first, second = HashEmbedding(2), HashEmbedding(2)
    first([1, 2]), second([2, 1])
    with pytest.raises(RuntimeError, match="different ids"):
        first.weight.data.lerp_(second.state_dict()["weight"], 1)
    first.follow(second)
    first.weight.data.copy_(second.state_dict()["weight"])
    assert_same(first([1]), second([1]))


def test_a_buffer_may_be_filled_again_and_a_gradient_has_no_ids_of_its_own():
    module = HashEmbedding(1, max_rows=2)
    module([1, 2])
    buffer, module.weight.grad = module.weight.detach().clone(), torch.ones_like(module.weight)
    module([3])
    buffer.copy_(module.weight.data)
    torch.optim.SGD(module.parameters(), 1).step()
    torch.testing.assert_close((buffer - module.weight.data).view(-1), T([0.0, 1.0]))


def test_updating_an_averages_batch_norm_evicts_nothing():
    model = nn.Sequential(HashEmbedding(2, max_rows=2), nn.BatchNorm1d(2))
    average, rows = AveragedModel(model), model[0]([1, 2])
    average.update_parameters(model)
    torch.optim.swa_utils.update_bn([T([3, 4]), T([1, 2])], average)
    assert average.module[0].stats()["evicted"] == 0
    assert_same(average.module[0]([1, 2]), rows)


def test_following_keeps_own_rows_with_their_state_and_copies_the_others(device):
    own = HashEmbedding.from_pretrained(["a", "b"], T([[1.0], [2.0]]), False, device=device)
    optimizer = pinion.optim.Adagrad(own.parameters(), 0)
    own(["b", "b"]).sum().backward()
    optimizer.step()
    own.follow(HashEmbedding.from_pretrained(["b", "c"], T([[8.0], [9.0]])))
    assert (own.keys().tolist(), own.weight.tolist()) == (["b", "c"], [[2], [9]])
    assert optimizer.state[own.weight]["sum"].tolist() == [[4], [0]]
    with pytest.raises(ValueError, match="do not fit"):
        own.follow(HashEmbedding.from_pretrained(["z"], torch.ones(1, 2)))
    assert own.keys().tolist() == ["b", "c"]
