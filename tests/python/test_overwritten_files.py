"""A mapped file that is overwritten in place. Every use must raise, and none may crash."""

import copy
import io
import os
import shutil
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import run_python
from torch_pinion import CachedHashTensor, HashMap, HashTensor, load_file, save_file

pytestmark = pytest.mark.setups("unregistered")

KEYS = [f"key {n}" for n in range(3000)]
MAKERS = {
    "map": lambda keys: HashMap(keys, capacity=4000),
    "rows": lambda keys: HashTensor(keys, torch.randn(len(keys), 4)),
    "quantised": lambda keys: HashTensor(keys, torch.randn(len(keys), 4)).quantize(),
}


def without_truncating(source, target):
    before = os.stat(target)
    with open(target, "r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))  # as on a coarse clock


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("overwrite", "count"),
    [
        (shutil.copyfile, 3100),
        (shutil.copyfile, 5),
        (without_truncating, 3000),
        (lambda source, target: os.truncate(target, 0), 1),
    ],
)
def test_every_use_raises(tmp_path, kind, overwrite, count):
    path, other = tmp_path / "table", tmp_path / "other"
    save_file(MAKERS[kind](KEYS), path)
    save_file(MAKERS[kind]([f"new {n}" for n in range(count)]), other)
    table = load_file(path)
    uses = [
        lambda: table.find(KEYS),
        lambda: KEYS[0] in table,
        table.keys,
        table.share_memory_,
        lambda: copy.deepcopy(table),
        lambda: torch.save(table, io.BytesIO()),
        lambda: save_file(table, tmp_path / "copy"),
        lambda: ForkingPickler.dumps(table),
    ]
    if kind == "map":
        uses += [lambda: table.insert(["a"]), lambda: table.erase(KEYS), table.compact, table.copy]
    else:
        part, cache = table[10:20], CachedHashTensor(table, "cpu", 5)
        uses += [table.as_tensor, table.sum, table.clone, table.tolist, part.clone]
        uses += [lambda each=each: each[KEYS[10:12]] for each in (table, part, cache)]
    overwrite(other, path)
    for use in uses:
        with pytest.raises(RuntimeError, match=r"table' was overwritten"):
            use()
    assert not (tmp_path / "copy").exists()


def test_renaming_linking_and_replacing_the_file_are_harmless(tmp_path):
    path = tmp_path / "table"
    save_file(HashTensor([1, 2], [1.0, 2.0]), path)
    before = len(os.listdir("/proc/self/fd"))
    table = load_file(path)
    table[1] = 5.0
    os.link(path, tmp_path / "link")
    os.chmod(path, 0o600)
    save_file(HashTensor([1], [0.0]), path)
    os.remove(tmp_path / "link")
    assert table[[1, 2]].tolist() == [5, 2]
    del table
    assert len(os.listdir("/proc/self/fd")) <= before


def test_lookups_during_the_overwrite_are_right_or_raise(tmp_path):
    run_python(f"""
        import shutil, threading
        keys, paths = torch.arange(300_000), [{str(tmp_path)!r} + name for name in ("/a", "/b")]
        pinion.save_file(pinion.HashTensor(keys + 1, keys), paths[1])
        for turn in range(10):
            pinion.save_file(pinion.HashTensor(keys, keys), paths[0])
            table = pinion.load_file(paths[0])
            writer = threading.Timer(0.002 * turn, shutil.copyfile, paths[::-1])
            writer.start()
            with pytest.raises(RuntimeError, match="was overwritten"):
                while True:
                    assert table[keys].equal(keys)
            writer.join()
    """)


@pytest.mark.parametrize("later", ["", "faulthandler.enable(); table.find([1])"])
def test_a_bus_error_in_other_memory_still_ends_the_process(tmp_path, later):
    run_python(f"""
        import faulthandler, mmap, os, signal
        path = {str(tmp_path / "a")!r}
        pinion.save_file(pinion.HashMap([1]), path)
        table = pinion.load_file(path)
        {later}
        with open(path + "b", "w+b") as file:
            file.truncate(4096)
            memory = mmap.mmap(file.fileno(), 4096)
            file.truncate(0)
        if (child := os.fork()) == 0:
            os._exit(memory[0])
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGBUS
    """)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_that_reads_the_values_raises(tmp_path, backend):
    save_file(HashTensor([1, 2], [1.0, 2.0]), path := tmp_path / "table")
    table, total = load_file(path), torch.compile(lambda each: each.sum(), backend=backend)
    assert total(table) == 3
    os.truncate(path, 0)
    with pytest.raises(RuntimeError, match="was overwritten"):
        total(table)


def test_handlers_that_are_installed_later_end_no_reader(tmp_path):
    run_python(f"""
        import faulthandler, os
        path, keys = {str(tmp_path / "a")!r}, torch.arange(100_000)

        def look_up(_):
            os.truncate(path, 0)
            with pytest.raises(RuntimeError, match="was overwritten"):
                table[keys]

        pinion.save_file(pinion.HashTensor(keys, keys), path)
        table = pinion.load_file(path)
        list(torch.utils.data.DataLoader([0], collate_fn=look_up, num_workers=1))
        faulthandler.enable()
        look_up(0)
    """)
