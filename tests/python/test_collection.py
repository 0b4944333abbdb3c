import copy
import io
import math
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch_pinion as pinion
from support import ROOT, assert_same, polars, run_script
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag
from torch_pinion.nn import HashEmbeddingBagCollection as Collection
from torchrec_like import Config, DataType, Keyed, Pooling

pytestmark = pytest.mark.tables

T = torch.tensor
LARGE = 2**62 + 1
COLUMNS = {
    "user": ["ann", None, "bo"],
    "item": [LARGE, LARGE + 2, None],
    "tags": [None, ["x", "y", None], []],
    "seen": [[1, 2], [3, 4], [1, 1]],
    "none": [None, None, None],
}


def make(names=("user", "item"), features=None, **options):
    bags = {name: HashEmbeddingBag(2 + i, seed=i, **options) for i, name in enumerate(names)}
    return Collection(bags, features)


def ids_of(collection):
    return [(bag.keys().tolist(), bag.stats()["lookups"]) for bag in collection.tables.values()]


def test_the_result_has_each_feature_under_its_name(device):
    collection = make(features={"seen": "item", "user": "user", "item": "item"}, device=device)
    out = collection(COLUMNS)
    assert (out.keys(), out.length_per_key()) == (["seen", "user", "item"], [3, 2, 3])
    assert (out.offset_per_key(), out.values().shape) == ([0, 3, 5, 8], (3, 8))
    assert out.device() == collection.tables["user"].weight.device
    assert_same(out["user"], collection.tables["user"]([["ann"], [], ["bo"]]))
    assert_same(out.to_dict(), dict(out))
    assert_same(torch.cat(list(out.to_dict().values()), 1), out.values())
    with pytest.raises(KeyError, match="no 'tags'"):
        out["tags"]


FRAMES = {
    "arrow table": lambda: pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
    "arrow batch": lambda: pa.record_batch(COLUMNS),
    "polars": lambda: polars().from_arrow(pa.table(COLUMNS)),
    "pandas": lambda: pd.DataFrame(
        COLUMNS | {"item": pd.array(COLUMNS["item"], "Int64")}, [9, 4, 4]
    ),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas categories": lambda: FRAMES["pandas"]().astype({"user": "category"}),
    "pandas on arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "arrays": lambda: (
        COLUMNS | {"seen": np.array(COLUMNS["seen"]), "user": np.array(COLUMNS["user"])}
    ),
    "jagged": lambda: (
        COLUMNS
        | {"seen": torch.nested.nested_tensor(list(T(COLUMNS["seen"])), layout=torch.jagged)}
    ),
}


@pytest.mark.parametrize("frame", FRAMES)
def test_every_container_gives_the_same_result(frame):
    collection, expected = make(COLUMNS), make(COLUMNS)
    assert_same(collection(FRAMES[frame]()).values(), expected(COLUMNS).values())
    assert ids_of(collection) == ids_of(expected)
    assert collection.tables["item"].keys().tolist() == [LARGE, LARGE + 2]


def test_an_empty_batch_gives_an_empty_result(device):
    collection = make(device=device, sparse=True)
    optimizer = pinion.optim.Adam(collection.parameters(), 0.1, fused=True)
    for batch in {"user": [], "item": T([]).long()}, Keyed.of({"user": [], "item": []}, device):
        out = collection(batch).values()
        out.sum().backward()
        optimizer.step()
        assert out.shape == (0, 5)


BAD_BATCHES = [
    ({"user": [5]}, KeyError, r"no column 'item'. It has \['user'\]"),
    (pd.DataFrame({"user": [5], "Item": [6]}), KeyError, "no column 'item'.*'Item'"),
    (pa.table({"user": [5]}), KeyError, "no column 'item'"),
    (Keyed.of({"user": [[5]]}), KeyError, "no column 'item'"),
    (
        pd.DataFrame([[5, 6, 7]], columns=["user", "item", "item"]),
        ValueError,
        "2 columns named 'item'",
    ),
    ({"user": [5, 6], "item": [[7]]}, ValueError, "'user' has 2 examples.* 1.*'item'|'item' has 1"),
    ({"user": [5], "item": ["text"]}, TypeError, "strings.*'item'"),
    ({"user": [5, 6], "item": [[7], 8]}, ValueError, "must be a bag.*'item'"),
    ({"user": [5], "item": T([[[7]]])}, ValueError, "not bags.*'item'"),
    ({"user": [5], "item": [[5, 6, 7, 8]]}, ValueError, "max_rows=3.*'item'"),
    (Keyed(["user", "item"], T([5, 6]), T([0, 1, 2, 2])), ValueError, "one length"),
    (Keyed(["user", "item"], T([5, 6]), T([0, 1, 1, 0, 2])), ValueError, "not decrease.*'item'"),
    (Keyed(["user", "item"], T([5, 6]), T([0, 1, 3])), ValueError, "has 2 in all"),
    (Keyed(["user", "item"], T([5, 6]), T([0, 1, 2]), T([1.0])), ValueError, "2 ids, but 1 weight"),
    ({"user": [5], "item": {0: 6}}, TypeError, "dict is not a column.*'item'"),
    ({"user": [5], "item": [[[6, 7]]]}, ValueError, "flat list.*'item'"),
    (default_collate([{"user": 5, "item": [1, 2, 1, 2]}] * 4), ValueError, "transposed.*'item'"),
    (default_collate([{"user": 5, "item": [1, 2]}] * 2), ValueError, "transposed.*'item'"),
    (default_collate([{"user": 5, "item": [1, 2, 1]}] * 3), ValueError, "transposed.*'item'"),
    (pd.DataFrame({"user": [5, 5], "item": [LARGE, None]}), ValueError, "lost digits.*'item'"),
    ([[5], [6]], TypeError, "mapping of columns"),
]


@pytest.mark.parametrize(("batch", "error", "message"), BAD_BATCHES)
def test_a_bad_batch_is_named_and_changes_no_table(device, batch, error, message):
    collection = make(device=device, max_rows=3)
    collection({"user": [1], "item": [2]})
    before = copy.deepcopy(collection.state_dict()), ids_of(collection)
    with pytest.raises(error, match=message):
        collection(batch)
    assert_same(collection.state_dict(), before[0])
    assert ids_of(collection) == before[1]


@pytest.mark.parametrize(
    ("second", "error"), [(["text"], TypeError), ([[5, 6, 7, 8]], ValueError), ([1, 2], ValueError)]
)
def test_a_bad_second_column_of_a_table_changes_nothing_either(second, error):
    collection = make(features={"a": "user", "b": "item", "c": "user"}, max_rows=3)
    with pytest.raises(error, match="'c'"):
        collection({"a": [1], "b": [1], "c": second})
    assert ids_of(collection) == [([], 0), ([], 0)]


def test_bad_tables_and_features_are_refused():
    with pytest.raises(TypeError, match="'a' must be a HashEmbeddingBag"):
        Collection({"a": HashEmbedding(2)})
    with pytest.raises(ValueError, match="names the table 'b'"):
        make(["a"], {"x": "b"})
    with pytest.raises(ValueError, match="at least one"):
        Collection({})


def test_any_string_is_a_name_that_other_tools_can_follow():
    names = ["user", "items", "items_", "type", "training", "a.b", "a_2e_b_", "", "0", "é", "class"]
    collection, fresh = make(names), make(names)
    batch = {name: [place] for place, name in enumerate(names)}
    expected = collection(batch).values()
    assert list(collection.tables) == names
    assert "tables.user.weight" in collection.state_dict()
    for name, weight in collection.named_parameters():
        assert collection.get_parameter(name) is weight
    fresh.load_state_dict(get_model_state_dict(collection))
    torch.save(collection, file := io.BytesIO())
    file.seek(0)
    for other in fresh, copy.deepcopy(collection), torch.load(file, weights_only=False):
        assert_same(other.eval()(batch).values(), expected)


def test_one_node_serves_all_tables_but_the_frozen_ones(device):
    collection = make(COLUMNS, device=device)
    collection.tables["user"].requires_grad_(False)
    node = collection(COLUMNS).values().grad_fn
    leaves = {id(each.variable) for each, _ in node.next_functions if each is not None}
    assert leaves == {id(collection.tables[name].weight) for name in list(COLUMNS)[1:]}
    assert collection.tables["user"].num_embeddings == 0


def test_gradients_of_gradients_and_of_single_tables_are_right():
    collection = make(dtype=torch.float64)
    batch = {"user": [[1, 2], [2]], "item": [3, 3]}
    collection(batch)
    collection.eval()
    names = [name for name, _ in collection.named_parameters()]

    def call(*weights):
        return (
            torch.func.functional_call(collection, dict(zip(names, weights, strict=True)), (batch,))
            .values()
            .sin()
        )

    weights = [
        torch.randn(p.shape, dtype=p.dtype, requires_grad=True) for p in collection.parameters()
    ]
    assert torch.autograd.gradcheck(call, weights)
    assert torch.autograd.gradgradcheck(call, weights)


def test_a_bag_with_a_hook_sees_its_call(device):
    collection, expected = make(device=device, include_last_offset=True), make(device=device)
    collection.tables["item"].register_forward_hook(lambda *call: call[2] * 2)
    for batch in (
        {"user": ["a", "b"], "item": T([3, 4])},
        Keyed.of({"item": [[1], [2, 3]], "user": [[], []]}),
    ):
        if isinstance(batch, Keyed):
            collection.tables["user"].reset_parameters(), expected.tables["user"].reset_parameters()
        assert_same(collection(batch)["item"], expected(batch)["item"] * 2)
    with pytest.raises(ValueError, match="'item' has 1"):
        collection({"user": [8, 9], "item": [8]})
    assert ids_of(collection) == ids_of(expected)


def test_weights_get_a_gradient_if_they_need_one(device):
    collection = make(device=device, mode="sum")
    weights = torch.ones(3, device=device, requires_grad=True)
    collection(
        Keyed.of({"item": [[7]], "user": [[1, 2]]}, device, weights)
    ).values().sum().backward()
    rows = [collection.tables[name].weight.sum(1).cpu() for name in ("item", "user")]
    torch.testing.assert_close(weights.grad.cpu(), torch.cat(rows))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_call(reentrant):
    results = []
    for wraps in False, True:
        collection = make(features={"a": "user", "b": "user"}, min_count=2, sparse=True)
        optimizer = pinion.optim.SGD(collection.parameters(), 1, fused=True)
        scale = torch.ones((), requires_grad=True)

        def call(scale, collection=collection):
            return (collection({"a": [1, 2, 2], "b": [1, 3, 2]}).values() * scale).sin()

        (
            checkpoint(call, scale, use_reentrant=reentrant) if wraps else call(scale)
        ).sum().backward()
        optimizer.step()
        results.append(collection.state_dict())
    assert_same(*results)


def test_threads_that_take_the_tables_in_other_orders_all_finish():
    bags = {name: HashEmbeddingBag(4, sparse=True, max_rows=50) for name in "abc"}
    optimizer = pinion.optim.SGD([bag.weight for bag in bags.values()], 0.1, fused=True)
    steps = []

    def work(order):
        collection = Collection({name: bags[name] for name in order})
        for step in range(150):
            collection({name: [step, step + 1] for name in order}).values().sum().backward()
            optimizer.step()
        steps.append(order)

    threads = [
        threading.Thread(target=work, args=[order], daemon=True) for order in ("abc", "cba", "bc")
    ]
    [thread.start() for thread in threads]
    [thread.join(60) for thread in threads]
    assert len(steps) == 3


def test_configs_give_torchrecs_names_order_and_ranges(device):
    configs = [
        Config("t", 64, 25, ["b", "a"], Pooling.MEAN),
        Config("u", 64, 25, ["a"], weight_init_min=1, weight_init_max=2),
        Config("c", 3, data_type=DataType.FP16, init_fn=torch.nn.init.ones_),
    ]
    collection = Collection.from_configs(configs, device=device, sparse=True, seed=4)
    many = [[10**12 + i] for i in range(50)]
    out = collection(Keyed.of({"a": many, "b": many, "c": [[1, 2]] * 50}, weights=torch.zeros(200)))
    assert (out.keys(), out.length_per_key()) == (["b", "a@t", "a@u", "c"], [64, 64, 64, 3])
    assert collection.embedding_bag_configs() == configs
    assert configs[2].feature_names == ["c"]
    assert [bag.mode for bag in collection.tables.values()] == ["mean", "sum", "sum"]
    assert [bag.seed for bag in collection.tables.values()] == [4, 5, 6]
    assert collection.tables["c"].weight.dtype == torch.float16
    assert_same(out["c"], torch.full((50, 3), 2.0))
    for key, low, high in ("b", -0.2, 0.2), ("a@u", 1, 2):
        assert low <= out[key].min() < low + 0.01
        assert high - 0.01 < out[key].max() <= high


@pytest.mark.parametrize(
    "init_fn",
    [
        torch.nn.init.xavier_uniform_,
        lambda weight: weight.data.normal_(0, 1 / len(weight)).mul_(3),
        lambda weight: torch.nn.init.trunc_normal_(weight, std=0.1, a=-0.1, b=0.1),
    ],
)
def test_an_init_fn_has_the_scale_that_it_has_for_num_embeddings_rows(init_fn):
    collection = Collection.from_configs([Config("a", 16, 5000, init_fn=init_fn)])
    found, expected = collection({"a": torch.arange(5000)})["a"], init_fn(torch.empty(5000, 16))
    assert found.std().item() == pytest.approx(expected.std().item(), rel=0.02)


def test_columns_that_share_a_float16_table_give_it_one_gradient(device):
    collection = make(["a"], {"x": "a", "y": "a"}, sparse=True, dtype=torch.float16, device=device)
    collection({"x": [1, 2], "y": [2, 3]}).values().sum().backward()
    assert collection.tables["a"].weight.grad.cpu().to_dense()[:, 0].tolist() == [1, 2, 1]


def test_weighted_configs_need_weights_and_bad_ones_are_refused():
    collection = Collection.from_configs(
        [Config("a", init_fn=torch.nn.init.ones_)], is_weighted=True
    )
    assert collection(Keyed.of({"a": [[1, 2]]}, weights=T([2.0, 3])))["a"].tolist() == [[5] * 4]
    for batch in Keyed.of({"a": [[1]]}), {"a": T([1])}:
        with pytest.raises(ValueError, match="is_weighted"):
            collection(batch)
    for configs in (
        [Config("a")] * 2,
        [Config("a", pooling=Pooling.NONE)],
        [Config("a", data_type=DataType.INT8)],
    ):
        with pytest.raises(ValueError, match="'a'"):
            Collection.from_configs(configs)
    with pytest.raises(TypeError, match="device="):
        Collection.from_configs([Config("a")], False, torch.device("cpu"))


def test_the_dlrm_example_learns_from_a_parquet_file():
    lines = run_script(ROOT / "examples/train_dlrm.py", "--epochs=2").stdout.splitlines()
    first, second = (float(line.split()[-1]) for line in lines[:2])
    assert second < first < math.log(2)
    assert second < 0.5
    assert "'campaign': 13" in lines[2]
