"""A publisher's folder under crashes, full disks, copies and damage."""

import errno
import os
import random
import shutil
import uuid
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion
from support import IN_CHILD, ROOT, assert_same, run_python
from test_publishing import filled, in_eval_mode, newest_file
from torch import nn
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag
from torch_pinion.serving import Publisher, Reader

pytestmark = pytest.mark.setups("unregistered")


def publish_versions(folder, count):
    """In version n, the first n - 1 ids have rows of ones."""
    module = filled(init_std=0)
    with Publisher(module, folder) as publisher:
        for version in range(count):
            publisher.publish()
            module.update([version], torch.ones(1, 8))
    return sorted(folder.glob("*.safetensors"))


def served_version(reader):
    version = 1 + int(reader[""](torch.arange(1000))[:, 0].sum())
    assert version == reader.version
    return version


def test_files_may_arrive_in_any_order_and_a_little_at_a_time(tmp_path):
    files = publish_versions(tmp_path / "source", 6)
    for seed in range(5):
        (folder := tmp_path / str(seed)).mkdir()
        reader, whole = Reader(folder), set()
        with pytest.raises(KeyError, match="nothing has been published"):
            reader[""]
        for file in random.Random(seed).sample(files, len(files)):
            data, before = file.read_bytes(), reader.version
            with (folder / file.name).open("wb", buffering=0) as copy:
                for part in (b"", data[:5], data[5:100], data[100:-1], data[-1:]):
                    assert reader.refresh() == before
                    copy.write(part)
            whole.add(files.index(file) + 1)
            expected = min(set(range(1, 8)) - whole) - 1
            assert (reader.refresh(), reader.newest) == (expected, max(whole))
            assert expected == 0 or served_version(reader) == expected


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


def restarted(file):
    """The same folder's publisher has gone another way in a copy."""
    (other := file.parents[1] / "fork").mkdir()
    shutil.copy(min(file.parent.glob("*.safetensors")), other)
    shutil.copy(publish_versions(other, 2)[-1], file)


FAULTS = {
    "header is damaged": lambda file: flip(file, 30),
    "data is damaged": lambda file: flip(file, -1),
    "bytes after": lambda file: file.write_bytes(file.read_bytes() + b" "),
    "not a safetensors": lambda file: file.write_bytes(bytes(999)),
    "not a file": lambda file: (file.unlink(), file.mkdir()),
    "out of order": lambda file: shutil.copy(newest_file(file.parent), file),
    "another folder": lambda file: shutil.copy(publish_versions(file.parents[1] / "b", 3)[2], file),
    "another base": restarted,
    "not a publisher's": lambda file: pinion.save_file(pinion.HashMap([1]), file),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_file_is_refused_by_name_until_it_is_mended(message, tmp_path):
    files = publish_versions(folder := tmp_path / "a", 4)
    original = files[2].read_bytes()
    FAULTS[message](files[2])
    reader = Reader(folder)
    assert reader.newest == 4
    with pytest.raises(ValueError, match=f"{files[2].name}.*{message}"):
        reader.refresh()
    assert served_version(reader) == 2
    files[2].rmdir() if files[2].is_dir() else files[2].unlink()
    assert (reader.refresh(), reader.newest) == (2, 4)
    files[2].write_bytes(original)
    assert reader.refresh() == served_version(reader) == 4


@pytest.mark.parametrize("versions", [1, 3, 5])
def test_a_folder_that_was_replaced_is_refused(versions, tmp_path):
    publish_versions(tmp_path / "a", 3)
    reader = Reader(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(FileNotFoundError):
        reader.refresh()
    publish_versions(tmp_path / "a", versions)
    with pytest.raises(ValueError, match="open a new reader"):
        reader.refresh()
    assert served_version(reader) == 3


@pytest.mark.parametrize("versions", [1, 2, 3])
def test_a_folder_that_was_restored_and_has_gone_another_way_is_refused(versions, tmp_path):
    _, *later = publish_versions(tmp_path, 3)
    reader = Reader(tmp_path)
    for file in later:
        file.unlink()
    assert (reader.refresh(), reader.newest) == (3, 1)
    publish_versions(tmp_path, versions)
    with pytest.raises(ValueError, match=r"backup, open a new reader"):
        reader.refresh()
    assert Reader(tmp_path).version == 1 + versions


def test_a_copy_that_has_the_bases_of_two_publishers_is_refused(tmp_path):
    publish_versions(old := tmp_path / "old", 1)
    os.utime(publish_versions(old, 2)[0], (0, 0))
    reader = Reader(old)
    shutil.copy(*publish_versions(tmp_path / "new", 1), old)
    for action in (reader.refresh, lambda: Reader(old)):
        with pytest.raises(ValueError, match="only one publisher's files"):
            action()


def test_a_folder_without_a_usable_base_does_not_open(tmp_path):
    with pytest.raises(FileNotFoundError):
        Reader(tmp_path / "typo")
    base, _ = publish_versions(tmp_path, 2)
    for load in (pinion.load_file, Reader):
        with pytest.raises(ValueError, match="give its folder to a Reader"):
            load(base)
    flip(base, -1)
    with pytest.raises(ValueError, match="data is damaged"):
        Reader(tmp_path)


def test_a_base_that_is_overwritten_in_place_gives_no_rows_until_a_refresh(tmp_path):
    base, *_ = publish_versions(tmp_path, 3)
    reader, data = Reader(tmp_path), base.read_bytes()
    base.write_bytes(b"")
    with pytest.raises(RuntimeError, match="was overwritten"):
        served_version(reader)
    base.write_bytes(data)
    assert reader.refresh() == served_version(reader) == 3


def test_disk_and_memory_stay_bounded_and_erased_ids_leave_the_disk(tmp_path):
    module, sizes = HashEmbedding(16, max_rows=2000), []
    module([secret := "a name to forget", *map(str, range(1999))])
    publisher, reader = Publisher(module, tmp_path), Reader(tmp_path)

    def contents():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    publisher.publish()
    first = len(contents())
    assert secret.encode() in contents()
    for step in range(60):
        module([f"{step}-{n}" for n in range(200)])
        assert publisher.publish() == reader.refresh()
        sizes.append(len(contents()))
    assert first < max(sizes) < 2.3 * first
    assert secret.encode() not in contents()
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 1

    for publishes in (
        lambda: publisher.publish(whole=True),
        lambda: [publisher.publish() for _ in range(256)],
    ):
        module([secret])
        publisher.publish()
        module.erase([secret])
        publishes()
        assert secret.encode() not in contents()
    module.expire(1)
    publisher.publish()
    assert len(contents()) < first / 10


def test_a_publisher_starts_a_new_base_if_its_files_have_been_deleted(tmp_path):
    publisher = Publisher(module := filled(), tmp_path)
    publisher.publish(), publisher.publish()
    newest_file(tmp_path).unlink()
    assert publisher.publish() == Reader(tmp_path).version == 3
    assert_same(Reader(tmp_path)[""]([1]), in_eval_mode(module, [1]))
    (tmp_path / ".lock").unlink()
    module.publisher = Publisher(module, tmp_path)
    with pytest.raises(RuntimeError, match="deleted or replaced"):
        publisher.publish()
    del publisher, module  # only the garbage collector frees the second one
    assert Publisher(filled(), tmp_path).publish() == 4


def test_one_publisher_at_a_time_has_a_folder_and_a_child_does_not_keep_it(tmp_path):
    run_python(
        IN_CHILD,
        f"""
        from torch_pinion.serving import Publisher, Reader
        module, folder = pinion.nn.HashEmbedding(2), {str(tmp_path)!r}
        first = Publisher(module, folder)
        assert first.publish() == 1

        def is_refused():
            with pytest.raises(RuntimeError, match="another publisher is using"):
                Publisher(module, folder)

        def lets_go_without_effect():
            with pytest.raises(RuntimeError, match="only the process"):
                first.publish()
            first.close()
            is_refused()
            assert Reader(folder).refresh() == 1

        assert succeeds_in_child(lets_go_without_effect)
        is_refused()
        del first

        reading, writing = os.pipe()
        def dies_and_leaves_a_worker():
            kept = Publisher(module, folder)
            if os.fork() == 0:
                os.close(writing)
                os.read(reading, 1)
            os._exit(0)

        assert succeeds_in_child(dies_and_leaves_a_worker)
        __import__("time").sleep(0.2)  # for the worker to start
        with Publisher(module, folder) as second:
            assert second.publish() == 2
        with pytest.raises(RuntimeError, match="closed"):
            second.publish()
    """,
    )


def test_killed_publishers_and_a_full_disk_lose_nothing(tmp_path):
    run_python(f"""
        import os, random, resource, signal, time
        from torch_pinion.serving import Publisher, Reader
        torch.set_num_threads(1)
        folder, ids = {str(tmp_path)!r}, torch.arange(20_000)

        def rows_at(version):
            '''Each version sets a fifth of the rows to its number.'''
            return (version - (version - ids) % 5).float().view(-1, 1).expand(-1, 16)

        def start(version):
            module = pinion.nn.HashEmbedding(16)
            module.update(ids, rows_at(version))
            return module, Publisher(module, folder)

        def change(module, version):
            module.update(ids[version % 5 :: 5], rows_at(version)[version % 5 :: 5])

        random.seed(0)
        reader = Reader(folder)
        for _ in range(15):
            reading, writing = os.pipe()
            if (child := os.fork()) == 0:
                module, publisher = start(version := reader.version + 1)
                while publisher.publish() == version:
                    os.write(writing, b".")
                    change(module, version := version + 1)
                os._exit(1)
            before, finished = reader.version, len(os.read(reading, 1))
            time.sleep(random.uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            os.close(writing)
            finished += len(os.read(reading, 9999))
            assert reader.refresh() - before in (finished, finished + 1)
            for each in (reader, Reader(folder)):
                assert each[""](ids).equal(rows_at(reader.version))

        module, publisher = start(version := reader.version + 1)
        assert publisher.publish() == version
        change(module, version + 1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        for whole in (False, True):
            with pytest.raises(OSError) as failure:
                publisher.publish(whole=whole)
            assert failure.value.errno == {errno.EFBIG}
            assert reader.refresh() == version
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert publisher.publish() == reader.refresh() == version + 1
        assert reader[""](ids).equal(rows_at(version + 1))
        assert len(os.listdir(folder)) == 3  # the lock, a base and a delta
    """)


def test_a_model_of_many_tables_is_published_and_more_are_refused_at_once(tmp_path):
    shared = filled(3, 1)
    model = nn.ModuleList(filled(3, 1) for _ in range(300))
    model.extend([shared] * (4096 - len(model)))
    publisher = Publisher(model, tmp_path)
    publisher.publish()
    assert_same(Reader(tmp_path)["299"]([2]), in_eval_mode(model[299], [2]))
    model.append(shared)
    with pytest.raises(ValueError, match="at most 4096 embeddings"):
        publisher.publish()


def fixture_history(folder, bits):
    """Yields the model after each version of tests/fixtures/published_1."""
    model = nn.ModuleDict(
        {
            "numbers": HashEmbedding(3, seed=1, dtype=torch.bfloat16),
            "words": HashEmbeddingBag(4, "sum", seed=2, padding_idx="7"),
            "uuids": HashEmbedding(2, seed=3),
        }
    )
    with Publisher(model, folder, bits) as publisher:
        for added, erased in ((range(40), []), ([40], [3]), ([3, 41], [40, 5])):
            for name, ids_of in FIXTURE_IDS.items():
                keys = ids_of(added)
                model[name].update(
                    keys,
                    torch.tensor(list(added)).view(-1, 1)
                    * torch.arange(1.0, 1 + model[name].embedding_dim),
                )
                model[name].erase(ids_of(erased))
            publisher.publish()
            yield model


FIXTURE_IDS = {
    "numbers": lambda numbers: [n * 2**50 - 7 for n in numbers],
    "words": lambda numbers: [str(n) for n in numbers],
    "uuids": lambda numbers: [uuid.UUID(int=n) for n in numbers],
}


@pytest.mark.parametrize("bits", [None, 8])
def test_a_folder_of_format_1_is_served_and_a_publisher_goes_on_in_it(bits, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    reader = Reader(folder)
    files = sorted((ROOT / "tests/fixtures/published_1" / str(bits or "plain")).iterdir())
    for file, model in zip(files, fixture_history(tmp_path / "now", bits), strict=True):
        shutil.copy(file, folder)
        reader.refresh()
        for name, ids_of in FIXTURE_IDS.items():
            ids = [[key] for key in ids_of(range(44))]
            expected = in_eval_mode(model[name], ids)
            torch.testing.assert_close(
                reader[name](ids), expected, rtol=0.01 if bits else 0, atol=0
            )
    assert Publisher(model, folder).publish() == reader.refresh() == 4
