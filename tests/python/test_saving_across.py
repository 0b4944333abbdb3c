"""Files pass between Python and the C++ library, which is reached here through its C API."""

import collections
import ctypes
import itertools
import random
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.serialization
import torch_pinion as pinion
from key_kinds import KINDS, as_python, make_keys
from support import ROOT, assert_same
from torch_pinion import HashMap, HashTensor, _saved

pytestmark = pytest.mark.setups("host")

LIBRARY = ctypes.CDLL(str(Path(pinion.cmake_prefix_path) / "lib" / "libpinion_torch.so"))
LIBRARY.pinion_last_error.restype = LIBRARY.pinion_version.restype = ctypes.c_char_p


class Features(HashTensor):
    pass


def call(name, *arguments):
    def convert(value):
        if isinstance(value, str | Path):
            return str(value).encode()
        if isinstance(value, np.ndarray):
            return value.ctypes.data_as(ctypes.c_void_p)
        return ctypes.c_size_t(value) if isinstance(value, int) else value

    if getattr(LIBRARY, f"pinion_table_{name}")(*map(convert, arguments)) != 0:
        raise ValueError(LIBRARY.pinion_last_error().decode(errors="replace"))


def resave(table, path):
    try:
        call("save", table, path)
    finally:
        LIBRARY.pinion_table_free(table)
    return torch.load(path, weights_only=True)


def load_in_cpp(path):
    table = ctypes.c_void_p()
    call("load", path, ctypes.byref(table))
    return table


@pytest.fixture
def through_cpp(tmp_path):
    def there_and_back(thing, **options):
        torch.save(thing, tmp_path / "python.pt", **options)
        return resave(load_in_cpp(tmp_path / "python.pt"), tmp_path / "cpp.pt")

    return there_and_back


@pytest.fixture
def built_in_cpp(tmp_path):
    def build(key_type, keys, ends, count):
        table = ctypes.c_void_p()
        call("build", key_type, keys, ends, count, None, None, 0, ctypes.byref(table))
        return resave(table, tmp_path / "cpp.pt")

    return build


def test_the_library_is_this_release():
    assert LIBRARY.pinion_version().decode() == pinion.__version__


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_key_goes_there_and_back(device, kind, through_cpp):
    keys = make_keys(kind, range(30))
    original = HashMap(keys, device=device, capacity=40)
    original.erase(keys[3:5])
    table = through_cpp(original)
    assert list(table.items()) == list(original.items())
    assert (table.dtype, table.__reduce__()[1][1]["reserved"]) == (original.dtype, 40)
    values = torch.randn(30, 2, device=device)
    assert_same(through_cpp(HashTensor(keys, values))[keys[::-1]], values.flip(0))
    assert len(through_cpp(HashTensor(keys[:0], values[:0]))) == 0


def test_cpp_knows_every_unit_of_time(through_cpp):
    units = ["W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"]
    for kind in (
        f"{category}64[{unit}]" for category in ("datetime", "timedelta") for unit in units
    ):
        keys = np.array([3, -1], kind)
        assert through_cpp(HashMap(keys, dtype=kind)).keys().dtype == keys.dtype


def test_a_map_keeps_whether_it_may_widen(through_cpp):
    assert through_cpp(HashMap([1])).insert(0.5) == 1
    with pytest.raises(ValueError, match="does not fit"):
        through_cpp(HashMap([1], dtype=torch.int8)).insert(0.5)


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint32",
        "int64",
        "uint64",
        "float8_e4m3fn",
        "bfloat16",
        "half",
        "complex64",
    ],
)
def test_keys_and_values_of_any_dtype(name, through_cpp):
    numbers = torch.tensor([1, 0]).to(getattr(torch, name))
    table = through_cpp(HashTensor(numbers, numbers))
    assert table.keys().dtype == table.dtype == numbers.dtype
    assert table[[0, 1]].tolist() == [0, 1]


def test_values_in_any_layout(through_cpp):
    base = torch.randn(6, 4, dtype=torch.complex128)
    views = [base[1:4], base.t()[1:], base[::2, 1], base[0].expand(3, 4), base[:3, :0]]
    for values in [*views, base[:3].conj(), base[:3].conj().imag]:
        assert_same(through_cpp(HashTensor([7, 8, 9], values))[[7, 8, 9]], values.clone())
    assert through_cpp(HashTensor([7, 5], dtype=torch.int8))[[5, 6]].tolist() == [1, -1]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_what_only_python_understands_is_passed_over(protocol, through_cpp):
    table = torch.nn.Parameter(Features(["a"], [2.0]))
    table.extra = [1.5, 2**70, 2**3000, b"x", bytearray(300), {1}, frozenset([2]), uuid.uuid4()]
    table.extra += [collections.OrderedDict(a=torch.ones(1)), table.extra, "y" * 300, (1, 2, 3, 4)]
    loaded = through_cpp(table, pickle_protocol=protocol)
    assert loaded["a"] == 2
    assert loaded.requires_grad


def test_tables_built_in_c_have_pythons_types(built_in_cpp):
    ids = [uuid.UUID(int=5), uuid.UUID(int=2**127)]
    assert list(built_in_cpp("uuid", b"".join(each.bytes for each in ids), None, 2)) == ids
    assert list(built_in_cpp("bytes", b"\xff\0a", np.array([2, 3]), 2)) == [b"\xff\0", b"a"]
    times = built_in_cpp("datetime64[s]", np.array([60]), None, 1)
    assert np.datetime64(60_000, "ms") in times
    with pytest.raises(ValueError, match="NaT"):
        built_in_cpp("datetime64[s]", np.array([-(2**63)]), None, 1)


def test_cpp_takes_the_strings_that_python_can_decode():
    rng = random.Random(0)
    edges = b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5\xf8\xff"
    texts = [bytes(pair) for pair in itertools.product(edges, repeat=2)]
    texts += [text + b"\x80" * rng.randrange(1, 4) for text in texts * 4]
    for text in texts:
        table = ctypes.c_void_p()
        arguments = "str", text, np.array([len(text)]), 1, None, None, 0, ctypes.byref(table)
        try:
            text.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            with pytest.raises(ValueError, match="not UTF-8"):
                call("build", *arguments)
        else:
            call("build", *arguments)
            LIBRARY.pinion_table_free(table)


def test_other_files_are_refused_with_a_reason(through_cpp, monkeypatch):
    for other in ({"table": HashMap([1])}, torch.ones(2), None):
        with pytest.raises(ValueError, match="save the table alone"):
            through_cpp(other)
    with pytest.raises(ValueError, match="cannot load"):
        through_cpp(HashMap([1]), _use_new_zipfile_serialization=False)
    monkeypatch.setattr("torch_pinion._tables.saved_format.VERSION", 99)
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        through_cpp(HashMap([1]))


def test_damage_to_any_record_is_found_by_its_checksum(tmp_path):
    python, cpp, damaged = (tmp_path / name for name in ("python.pt", "cpp.pt", "damaged.pt"))
    values = torch.tensor([1.25, 2.5])
    torch.save(HashTensor(["first", "second"], values), python)
    resave(load_in_cpp(python), cpp)
    for path, part in itertools.product((python, cpp), (values.numpy().tobytes(), b"attributes")):
        damaged.write_bytes(path.read_bytes().replace(part, part[:-1] + b"?"))
        with pytest.raises(ValueError, match="checksum"):
            load_in_cpp(damaged)


def test_a_file_that_was_saved_without_checksums_opens(through_cpp):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert list(through_cpp(HashMap([4, 2]))) == [4, 2]


def test_a_file_that_was_zipped_again_opens(tmp_path):
    torch.save(HashMap(["a", "b"]), tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as plain,
        zipfile.ZipFile(tmp_path / "ü b.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert as_python(resave(load_in_cpp(tmp_path / "ü b.pt"), tmp_path / "c.pt").keys()) == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("writer", ["python", "cpp"])
@pytest.mark.parametrize("version", range(1, _saved.VERSION + 1))
def test_either_side_opens_a_file_of_every_format_version(version, writer, tmp_path):
    path = ROOT / "tests" / "fixtures" / f"format_{version}_{writer}.pt"
    for table in (torch.load(path), resave(load_in_cpp(path), tmp_path / "again.pt")):
        assert table[["é", "b"]].tolist() == [[3, 4], [1, 2]]
