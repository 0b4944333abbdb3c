"""No saved form holds a key that was erased before the save."""

import io
import pickle
import struct
import zipfile

import pytest
import torch
from support import assert_same
from torch_pinion import HashMap, load_file, save_file
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.tables

NUMBERS = [0, *(0x1122334455660000 + 0x0101 * n for n in range(1, 40))]
STRINGS = ["", *(f"user{n}@example.com" for n in range(1, 40))]


def trace_of(key):
    return key.encode() if isinstance(key, str) else struct.pack("<q", key)


def check(contents, kept, erased):
    assert all(trace_of(key) in contents for key in kept)
    assert not [key for key in erased if key and trace_of(key) in contents]


def torch_saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def exported(module, ids, strict):
    torch.export.save(torch.export.export(module, (ids,), strict=strict), file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("keys", [NUMBERS, STRINGS], ids=["numbers", "strings"])
@pytest.mark.parametrize("gone", [slice(0, 1), slice(1, None, 3), slice(30, None), slice(None)])
def test_a_saved_map_keeps_its_rows_and_no_erased_key(device, keys, gone, tmp_path):
    table, erased = HashMap(keys, device=device), keys[gone]
    table.erase(erased)
    save_file(table, path := tmp_path / "map")
    forms = path.read_bytes(), torch_saved(table), pickle.dumps(table)
    for contents in forms:
        check(contents, set(keys) - set(erased), erased)
    for loaded in (load_file(path), torch.load(io.BytesIO(forms[1])), pickle.loads(forms[2])):
        model = table.copy()
        assert list(loaded.items()) == list(model.items())
        for action in ("find", "insert", "erase"):
            assert_same(getattr(loaded, action)(keys[::2]), getattr(model, action)(keys[::2]))
        assert_same(loaded.compact(), model.compact())


@pytest.mark.parametrize("keys", [NUMBERS, STRINGS], ids=["numbers", "strings"])
@pytest.mark.parametrize("options", [{}, {"max_rows": 50}, {"min_count": 2}])
def test_an_embedding_saves_no_erased_id(device, keys, options, tmp_path):
    module = HashEmbedding(2, device=device, **options)
    module(keys)
    module(keys[:20])  # with min_count, the others are only candidates
    erased = keys[1::3]
    module.erase(erased)
    save_file(module.table(), path := tmp_path / "table")
    forms = [module.state_dict(), module, module.weight, module.table()]
    for contents in [*map(torch_saved, forms), path.read_bytes()]:
        check(contents, set(keys[:20]) - set(erased), erased)


@pytest.mark.parametrize("keys", [NUMBERS, STRINGS], ids=["numbers", "strings"])
@pytest.mark.parametrize("gone", [slice(5, 9), slice(25, 29)], ids=["rows", "candidates"])
def test_an_updated_average_saves_no_erased_id(device, keys, gone):
    module = HashEmbedding(2, device=device, min_count=2)
    module(keys + keys[:20])
    average = torch.optim.swa_utils.AveragedModel(module)
    average.update_parameters(module)
    module.erase(keys[gone])
    average.update_parameters(module)
    check(torch_saved(average.state_dict()), keys[10:20], keys[gone])
    module.follow(module)
    check(torch_saved(module.state_dict()), keys[30:], keys[gone])


@pytest.mark.parametrize("keys", [NUMBERS, STRINGS], ids=["numbers", "strings"])
@pytest.mark.parametrize("updates", [0, 1])
def test_erasing_reaches_an_average_at_once(device, keys, updates):
    module = HashEmbedding(2, device=device)
    module(keys)
    average = torch.optim.swa_utils.AveragedModel(module, device="cpu").eval()
    for _ in range(updates):
        average.update_parameters(module)
    module.erase(keys[5:9])
    check(torch_saved(average.state_dict()), keys[9:], keys[5:9])
    assert_same(average(keys), module.eval()(keys).cpu())


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_no_erased_key(strict):
    class Rows(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = HashMap(NUMBERS)

        def forward(self, ids):
            return self.table.find(ids)

    rows, embedding = Rows(), HashEmbedding(2)
    embedding(NUMBERS)
    for module, table in ((rows, rows.table), (embedding.eval(), embedding)):
        table.erase(NUMBERS[1::2])
        check(exported(module, torch.tensor([1, 2]), strict), NUMBERS[::2], NUMBERS[1::2])
