import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_pinion as pinion
from safetensors.torch import load_model, save_model
from support import ROOT, assert_same, fields_of
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_pinion.nn import HashEmbedding

pytestmark = [
    pytest.mark.tables,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

T = torch.tensor
LIMITED = {"seed": 5, "min_count": 2, "max_rows": 3}
STREAM = [["a", "b", "a", "c"], ["c", "d", "d"], ["e", "b", "f"], ["e", "a"], ["f", "g", "c"]]


def trained(ids, **options):
    module = HashEmbedding(2, **options)
    module(ids)
    return module


def train(module, optimizer, batches):
    for ids in batches:
        optimizer.zero_grad()
        module(ids).sin().sum().backward()
        optimizer.step()


def load(state, folder):
    checkpoint.load(state, checkpoint_id=folder, planner=pinion.distributed.LoadPlanner())


@pytest.mark.parametrize("options", [{}, {"init_std": 0.1}, LIMITED])
def test_a_state_dict_has_one_form_and_survives_the_loss_of_empty_tensors(options):
    for ids in ([], [1, 1, 2], ["a", "a", ""]):
        module, fresh = trained(ids, **options), trained(["x", "x"], **options)
        state = module.state_dict()
        assert list(state) == ["weight", "ids", "ids_checksum"]
        fresh.load_state_dict({name: entry for name, entry in state.items() if entry.numel()})
        assert_same(fresh.state_dict(), state)


@pytest.mark.parametrize("lost", ["weight", "ids", "ids_checksum"])
def test_only_some_entries_do_not_load(lost):
    module, state = trained([5]), trained([1]).state_dict()
    for part in ({lost: state.pop(lost)}, state):
        with pytest.raises(RuntimeError, match="only be loaded together"):
            module.load_state_dict(part, strict=False)
    assert len(module.load_state_dict({}, strict=False).missing_keys) == 3
    assert module.keys().tolist() == [5]


def test_checkpoints_may_be_converted_and_averaged_only_with_the_same_ids():
    first, other, module = trained([1, 2], seed=1), trained([2, 1]), HashEmbedding(2)

    def blend(source, share):
        return {
            name: entry.lerp(source.state_dict()[name], share).bfloat16()
            if entry.is_floating_point()
            else entry
            for name, entry in first.state_dict().items()
        }

    second = trained([1, 2], seed=2)
    module.load_state_dict(blend(second, 0.25))
    assert_same(module([2]), first([2]).lerp(second([2]), 0.25).bfloat16().float())
    ids = first.state_dict()["ids"]
    for state, message in [
        (blend(other, 1e-6), "does not match"),
        (first.state_dict() | {"ids": other.state_dict()["ids"]}, "does not match"),
        (first.state_dict() | {"ids": ids.float()}, "must be Byte"),
        (first.state_dict() | {"ids": ids[:-1]}, "damaged"),
        (first.state_dict() | {"ids": ids.index_fill(0, T(len(ids) // 2), 255)}, "damaged"),
        (first.state_dict() | {"ids": ids.index_fill(0, T(11), ord("3"))}, "later release"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)


@pytest.mark.parametrize("way", ["state dicts", "objects", "in place"])
@pytest.mark.parametrize("optimizer_type", [pinion.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("before", [[], [["z", "z", "y"]], [["d", "d", "c", "c", "a", "a"]]])
def test_a_distributed_checkpoint_resumes_exactly(device, tmp_path, before, optimizer_type, way):
    def create(seed):
        model = nn.Sequential(
            HashEmbedding(2, sparse=True, device=device, **LIMITED | {"seed": seed})
        )
        return model, optimizer_type(model.parameters(), lr=0.1)

    def state_of(model, optimizer):
        parts = {
            "state dicts": lambda: get_state_dict(model, optimizer),
            "objects": lambda: (model, optimizer),
            "in place": lambda: (model.state_dict(), optimizer.state_dict()),
        }
        return dict(zip(("model", "optimizer"), parts[way](), strict=True))

    first, second = create(5), create(6)
    train(*first, STREAM[:2])
    train(*second, before)
    checkpoint.save(state_of(*first), checkpoint_id=tmp_path)
    load(state := state_of(*second), tmp_path)
    if way == "state dicts":
        set_state_dict(
            *second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    train(*first, STREAM[2:])
    train(*second, STREAM[2:])
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_an_optimizer_without_state_to_load_into_is_refused(tmp_path):
    module, fresh = HashEmbedding(2), HashEmbedding(2)
    train(module, optimizer := torch.optim.Adam(module.parameters()), STREAM[:1])
    checkpoint.save({"model": module, "optimizer": optimizer}, checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match="get_state_dict"):
        load({"model": fresh, "optimizer": torch.optim.Adam(fresh.parameters())}, tmp_path)
    assert fresh.num_embeddings == 0
    load({"model": fresh}, tmp_path)
    assert_same(fresh.weight, module.weight)


def test_a_checkpoint_loads_whatever_options_it_was_saved_with(tmp_path):
    plain, limited = trained(["a", "b"]), trained(["b", "a", "a", "b", "c"], **LIMITED)
    for number, (saved, options) in enumerate([(plain, LIMITED), (limited, {})]):
        checkpoint.save({"model": saved}, checkpoint_id=tmp_path / str(number))
        modules = HashEmbedding(2, **options), HashEmbedding(2, **options)
        load({"model": modules[0]}, tmp_path / str(number))
        modules[1].load_state_dict(saved.state_dict())
        for module in modules:
            assert_same(module.eval()(["a", "b", "c"]), saved.eval()(["a", "b", "c"]))
    with pytest.raises(RuntimeError, match="more than max_rows=1"):
        HashEmbedding(2, max_rows=1).load_state_dict(plain.state_dict())


def test_a_state_dict_that_is_filled_in_place_brings_its_keys(device, tmp_path):
    saved, other = trained(T([1, 2]), device=device), trained(T([2, 1]), device=device)
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same(other.eval()(T([1])), saved(T([1])))

    other.state_dict()["ids"].add_(5)  # an edit of one entry is an edit of a copy
    assert other.keys().tolist() == [1, 2]
    for name, entry in other.state_dict().items():
        entry.mul_(name != "ids")
    for _ in range(2):
        with pytest.raises(ValueError, match="overwritten in place"):
            other(T([1]))
    other.load_state_dict(saved.state_dict())
    assert other.keys().tolist() == [1, 2]


@pytest.mark.parametrize("change", ["evict", "erase", "load", "grow"])
def test_a_state_dict_that_is_kept_keeps_its_rows_with_its_keys(device, change):
    module = trained([1, 2, 3], max_rows=4, device=device)
    kept, expected = module.state_dict(), copy.deepcopy(module.state_dict())
    {
        "evict": lambda: module([7, 8, 9]),
        "erase": lambda: module.erase([1]),
        "load": lambda: module.load_state_dict(trained([3, 2, 1]).state_dict()),
        "grow": lambda: module([4]),
    }[change]()
    assert_same(kept, expected)
    module.load_state_dict(kept)
    assert_same(module.state_dict(), expected)


def test_gradients_and_state_stay_with_their_ids_on_loading(device):
    module = HashEmbedding(2, device=device)
    optimizer = torch.optim.Adam(module.parameters(), betas=(0.5, 0.5))
    module([1, 2, 2, 3]).sum().backward()
    optimizer.step()
    pending = module([3, 1]).sum()
    module.load_state_dict(trained([77, 2, 3]).state_dict())
    pending.backward()
    assert module.weight.grad[:, 0].tolist() == [0, 2, 2]
    assert optimizer.state[module.weight]["exp_avg"][:, 0].tolist() == [0, 1, 0.5]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("keys", lambda keys: keys.float(), "must be Long"),
        ("keys", lambda keys: keys.flip(0), "accounts for"),
        ("keys", lambda keys: keys + T([9, 0]), "order|decreas"),
        ("key_text", lambda text: text[:-1], "accounts for"),
        ("key_text", lambda text: text.half(), "must be Byte"),
        ("key_text", lambda text: text | 128, "UTF-8"),
        ("key_kind", lambda kind: T(list(b"number"), dtype=torch.uint8), "accounts for"),
        ("key_kind", lambda kind: "str", "not a tensor"),
        ("ages", lambda ages: ages[1:], "2 numbers"),
        ("waiting_counts", lambda counts: -counts, "from 1"),
        ("waiting_text", lambda text: text - 2, "distinct"),
    ],
)
def test_damaged_ids_do_not_load(name, damage, message):
    state = trained(["a", "b", "a", "b", "c"], **LIMITED).state_dict()
    state = fields_of(state)
    module = trained(["x", "x"], **LIMITED)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state | {name: damage(state[name])})
    assert_same(module.state_dict(), before)


def test_safetensors_saves_a_module_that_has_grown_and_shrunk(device, tmp_path):
    module, fresh = trained(range(10), device=device, seed=1), HashEmbedding(2, device=device)
    module([50, 51])
    module.erase([0])
    save_model(module, tmp_path / "file")
    load_model(fresh, tmp_path / "file")
    assert_same(fresh([50, 9, 99]), module([50, 9, 99]))


@pytest.mark.parametrize("options", [{}, LIMITED])
def test_a_copy_goes_on_as_the_original_does(device, options):
    module = HashEmbedding(2, device=device, **options)
    original = module, torch.optim.Adam(module.parameters())
    train(*original, STREAM[:2])
    random_state = torch.get_rng_state()
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    assert torch.get_rng_state().equal(random_state)
    for each in (original, *copies):
        train(*each, STREAM[2:])
        assert_same(each[0].state_dict(), module.state_dict())


def test_a_module_on_the_meta_device_takes_a_checkpoint(device):
    saved = trained(["a"], device=device)
    for assign in (False, True):
        with torch.device("meta"):
            module = HashEmbedding(2)
        (module if assign else module.to_empty(device=device)).load_state_dict(
            saved.state_dict(), assign=assign
        )
        assert_same(module(["a", "b"])[0], saved.weight[0])


def test_a_saved_run_with_options_goes_on_as_it_did():
    """The fixture also pins the first values of rows, and the pickle of a whole module."""
    saved = torch.load(ROOT / "tests/fixtures/embedding_options_1.pt", weights_only=False)
    fresh = HashEmbedding(2, min_count=2, max_rows=3)
    fresh.load_state_dict(saved["state_dict"])
    for module in (fresh, saved["module"]):
        optimizer = pinion.optim.Adagrad(module.parameters(), 0.1)
        optimizer.load_state_dict(saved["optimizer"])
        train(module, optimizer, STREAM[2:])
        fields = fields_of(module.state_dict())
        assert not fields["ages"].remainder(1024).any()
        fields["ages"] //= 1024  # format 1 has the numbers of calls
        torch.testing.assert_close(
            {name: fields[name] for name in saved["finally"]}, saved["finally"]
        )
    for keys, rows in saved["first_values"]:
        assert_same(HashEmbedding(19, seed=-1)(keys), rows)


@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_run_without_options_goes_on_as_it_did(assign):
    saved, module = torch.load(ROOT / "tests/fixtures/embedding_defaults_1.pt"), HashEmbedding(2)
    module.load_state_dict(saved["state_dict"], assign=assign)
    optimizer = torch.optim.Adam(module.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    train(module, optimizer, STREAM[2:])
    torch.testing.assert_close(module.weight, saved["finally"])


def test_format_2_keeps_the_seed_the_distribution_and_the_waiting_ids():
    saved = torch.load(ROOT / "tests/fixtures/embedding_2.pt", weights_only=False)
    fresh = HashEmbedding(2, min_count=2, max_rows=3)
    fresh.load_state_dict(saved["state_dict"])
    for module in (fresh, saved["module"]):
        assert_same(module(["b", "a", "e", "e"]), saved["rows"])


def test_a_save_beside_an_evicting_thread_keeps_each_ids_row():
    module, first = HashEmbedding(2, seed=0, max_rows=4), HashEmbedding(2, seed=0)
    module(range(4))

    class Evicting(io.BytesIO):
        def write(self, data):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(module, [100 + self.tell()]).result()
            return super().write(data)

    torch.save(module.state_dict(), file := Evicting())
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(module.eval()(range(4)), first(range(4)))


def test_format_1_loads_from_a_distributed_checkpoint_and_without_its_empty_entries(tmp_path):
    saved = torch.load(ROOT / "tests/fixtures/embedding_options_1.pt", weights_only=False)
    checkpoint.save({"model": saved["state_dict"]}, checkpoint_id=tmp_path)
    load({"model": (module := HashEmbedding(2, **LIMITED))}, tmp_path)
    assert_same(module.state_dict(), saved["module"].state_dict())
    kind = T(list(b"number"), dtype=torch.uint8)
    module.load_state_dict({"weight": torch.ones(1, 2), "keys": T([7]), "key_kind": kind})
    assert module([7]).tolist() == [[1, 1]]


def test_a_hook_in_the_backward_pass_can_save(device):
    module, scale, saved = trained([1], device=device), torch.ones((), requires_grad=True), []
    scale.register_hook(lambda _: saved.append(module.state_dict()))
    (scale.to(device) * 2 * module([1])).sum().backward()
    assert fields_of(saved[0])["keys"].tolist() == [1]


def test_modules_that_were_given_one_memory_part_when_a_row_passes_to_another_id(device):
    first, second = trained([1, 2], max_rows=2, device=device), HashEmbedding(2)
    second.load_state_dict(first.state_dict(), assign=True)
    expected = second([1, 2]).detach()
    first([3])
    assert_same(second([1, 2]), expected)
