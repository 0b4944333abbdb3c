"""`save_file` and `load_file`."""

import errno
import json
import os
import random

import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, make_keys
from support import ROOT, assert_same, run_python, run_script
from torch_pinion import HashMap, HashTensor, load_file, save_file

pytestmark = pytest.mark.tables
once = pytest.mark.setups("unregistered")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.safetensors"


def reloaded(table, path, **options):
    save_file(table, path)
    return load_file(path, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 1, 300])
def test_loaded_tables_answer_and_change_as_the_saved_ones(device, kind, count, path):
    rng = random.Random(count)
    keys, query = make_keys(kind, range(count + 1)), make_keys(kind, range(count + 9))
    plain = HashTensor(keys, torch.randn(count + 1, 2, 3), device=device)[:count]
    for table in (plain, plain.half(), plain[:, :, 1], plain.quantize(4), HashTensor(keys)):
        loaded = reloaded(table, path, device=device, verify=rng.random() < 0.5)
        assert (type(loaded), loaded.device, loaded.shape) == (HashTensor, device, table.shape)
        assert_same(loaded[query], table[query])

    saved = HashMap(keys, device=device, capacity=count + 5)
    saved.erase(keys[::3])
    loaded, contents = reloaded(saved, path, device=device), path.read_bytes()
    assert (type(loaded), loaded.dtype, loaded.nbytes) == (HashMap, saved.dtype, saved.nbytes)
    for action in ("find", "erase", "insert", "find", "insert"):
        some = rng.sample(query, 3) if rng.random() < 0.5 else query
        assert_same(getattr(loaded, action)(some), getattr(saved, action)(some))
    assert_same(loaded.compact(), saved.compact())
    assert path.read_bytes() == contents


@once
@pytest.mark.parametrize(
    "name", ["bool", "uint16", "bfloat16", "float8_e5m2", "float8_e4m3fnuz", "complex128"]
)
def test_every_dtype_survives_and_other_tools_read_the_file(name, path):
    safetensors = pytest.importorskip("safetensors.torch")
    dtype = getattr(torch, name)
    values = torch.randint(2, (5, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    keys = torch.tensor([9, -4, 7, 0, 1], dtype=torch.int8)
    loaded = reloaded(HashTensor(keys, values), path)
    assert loaded.dtype == dtype
    assert_same(loaded[keys].view(torch.uint8), values.view(torch.uint8))
    assert loaded.as_tensor().data_ptr() % 64 == 0
    theirs = safetensors.load_file(path)
    assert_same(theirs["keys"], keys)
    assert_same(theirs["values"].view(torch.uint8).flatten(1), values.view(torch.uint8))


@once
def test_tables_of_many_blocks_and_odd_shapes(path):
    for values in (
        torch.randn(3, 1_500_001),
        torch.randn(2, 700_001).T,
        torch.zeros(4, 0, 2),
        torch.randn(4, 2, dtype=torch.cfloat).conj(),
        torch.randn(4, 2, requires_grad=True),
    ):
        loaded = reloaded(HashTensor(torch.arange(len(values)), values), path)
        assert_same(loaded.as_tensor(), values.detach().resolve_conj())


@once
def test_a_fixed_key_dtype_stays_fixed(path):
    with pytest.raises(ValueError, match="300"):
        reloaded(HashMap([1], dtype=torch.int8), path).insert([300])
    assert reloaded(HashMap(torch.ones(1, dtype=torch.int8)), path).insert([300]).tolist() == [1]


@once
def test_writes_stay_private_and_replacing_the_file_disturbs_no_reader(path):
    first = reloaded(HashTensor([1, 2], torch.ones(2, 3000)), path)
    second = load_file(path)
    first[1] = 5.0
    assert_same(load_file(path)[1], torch.ones(3000))
    save_file(first, path)  # over the file that it is mapped from
    assert_same(load_file(path)[1], torch.full((3000,), 5.0))
    path.unlink()
    assert_same(second[1], torch.ones(3000))


@once
def test_a_table_keeps_one_descriptor_and_only_while_it_lives(path):
    save_file(HashTensor([1], [1.0]), path)
    before = len(os.listdir("/proc/self/fd"))
    table = load_file(path)
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del table
    assert len(os.listdir("/proc/self/fd")) == before


@once
def test_any_damage_is_a_value_error(path):
    save_file(HashTensor(["a", "b", "c"], torch.randn(3, 2)).quantize(), path)
    whole = path.read_bytes()
    flipped = (
        whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))
    )
    for damaged in (*flipped, b"", whole[:-1], whole[:40], whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot load .*table\.safetensors"):
            load_file(path)


@once
def test_damage_in_any_block_is_found(path):
    save_file(HashTensor(torch.arange(9), torch.zeros(9, 1 << 18)), path)
    with path.open("r+b", buffering=0) as file:
        for place in (4 << 20) - 1, 4 << 20, path.stat().st_size - 1:
            os.pwrite(file.fileno(), b"\1", place)
            with pytest.raises(ValueError, match="its data is damaged"):
                load_file(path)
            os.pwrite(file.fileno(), b"\0", place)
    assert len(load_file(path)) == 9


@pytest.mark.parametrize("kind", ["int", "str"])
def test_unverified_damage_neither_hangs_nor_crashes(device, kind, path):
    rng, keys = random.Random(0), make_keys(kind, range(200))
    for table in (HashMap(keys, capacity=300), HashTensor(keys, torch.ones(200, 5)).quantize()):
        save_file(table, path)
        whole, refused = path.read_bytes(), 0
        start = 8 + int.from_bytes(whole[:8], "little")
        for _ in range(40):
            damaged, place = bytearray(whole), rng.randrange(start, len(whole))
            size = min(rng.choice([1, 64, 5000]), len(whole) - place)
            damaged[place : place + size] = rng.choice([rng.randbytes(size), b"\xff" * size])
            path.unlink()
            path.write_bytes(damaged)
            try:
                loaded = load_file(path, device, verify=False)
                assert -1 <= loaded.find(keys).min() <= loaded.find(keys).max() < 300
                loaded.insert(make_keys(kind, range(400))) if type(table) is HashMap else loaded[
                    keys
                ]
                loaded.keys()
            except (ValueError, RuntimeError):
                refused += 1
        assert refused > 0 or type(table) is HashTensor


@once
def test_other_files_and_paths_get_errors_that_name_the_cause(path, tmp_path):
    table = HashMap([1])
    torch.save(table, path)
    with pytest.raises(ValueError, match=r"use torch\.load"):
        load_file(path)
    pytest.importorskip("safetensors.torch").save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not written by Pinion"):
        load_file(path)
    os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a file"):
            load_file(other)
        with pytest.raises(ValueError, match="not the path of a file"):
            save_file(table, other)
    with pytest.raises(FileNotFoundError):
        load_file(tmp_path / "absent")
    with pytest.raises(FileNotFoundError):
        save_file(table, tmp_path / "absent" / "table")
    with pytest.raises(TypeError, match="HashMap or a HashTensor, not Tensor"):
        save_file(torch.ones(1), path)
    with pytest.raises(ValueError, match="meta"):
        save_file(HashTensor([1], [1.0]).to("meta"), path)
    assert len(reloaded(table, os.fsencode(tmp_path) + b"/caf\xe9")) == 1


@once
def test_a_full_disk_and_random_kills_leave_a_whole_file_and_nothing_else(path, tmp_path):
    run_python(f"""
        import os, random, resource, signal, time
        torch.set_num_threads(1)
        path = {str(path)!r}
        tables = [pinion.HashTensor(range(300), torch.full((300, 5000), n)) for n in (1.0, 2.0)]
        pinion.save_file(tables[0], path)
        for _ in range(25):
            if (child := os.fork()) == 0:
                while True:
                    pinion.save_file(tables[random.randrange(2)], path)
            time.sleep(random.uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            assert pinion.load_file(path).as_tensor().unique().tolist() in ([1], [2])

        pinion.save_file(tables[0], path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
        with pytest.raises(OSError) as failure:
            pinion.save_file(tables[1], path)
        assert failure.value.errno == {errno.EFBIG}
        assert pinion.load_file(path)[7].unique().tolist() == [1]
    """)
    for other in set(tmp_path.iterdir()) - {path}:  # killed between its naming and its renaming
        assert len(load_file(other)) == 300


@once
def test_spawned_workers_map_the_file_unless_the_table_was_changed(tmp_path):
    (tmp_path / "workers.py").write_text("""
import os, torch, torch_pinion as pinion

def report(tables):
    with open("/proc/self/maps") as maps:
        mapped = {line.split()[5][-1] for line in maps if "/table-" in line}
    return mapped, [table.find([7, 8]).tolist() for table in tables], tables[2][7].item()

if __name__ == "__main__":
    rows = pinion.HashTensor([7, 9], [1.0, 2.0])
    tables = [rows.quantize(), pinion.HashMap([7]), rows, pinion.HashMap([7])]
    for number, table in enumerate(tables):
        pinion.save_file(table, f"table-{number}")
    tables = [pinion.load_file(f"table-{number}") for number in range(4)]
    os.unlink("table-0")
    tables[2].as_tensor().numpy()[0] = 5
    tables[3].insert([8])
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(report, [tables])
    assert result == ({"0", "1"}, [[0, -1]] * 3 + [[0, 1]], 5), result
""")
    run_script("-m", "workers", cwd=tmp_path)


@once
def test_files_of_format_1_load_and_are_still_written_alike(path):
    def contents(file):
        data = file.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return header, data

    folder = ROOT / "tests/fixtures/files_1"
    names = load_file(folder / "map.safetensors")
    assert list(names.items()) == [("tea", 0), ("café", 2)]
    rows = load_file(folder / "tensor.safetensors")
    assert rows[[-4, 9]].tolist() == [[3, 4.5, 6], [0, 15, 7]]
    packed = load_file(folder / "quantized.safetensors")
    assert packed[[9]].tolist() == [[0, 15, 7]]
    assert_same(packed[[-4, 9]], rows.quantize(4)[[-4, 9]])
    for name, table in (("tensor", rows), ("quantized", packed)):
        pinion.save_file(table, path)
        assert contents(path) == contents(folder / f"{name}.safetensors")

    # The map's file holds an erased key, so only the data and its checksums may differ.
    assert list(reloaded(names, path).items()) == list(names.items())
    new, old = contents(path)[0], contents(folder / "map.safetensors")[0]
    for header in (new, old):
        del header["__metadata__"]["data_checksum"], header["__metadata__"]["header_checksum"]
    assert new == old
