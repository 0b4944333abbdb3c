"""The pytest plugin."""

import re

import pytest
from support import run_script

pytestmark = pytest.mark.setups("unregistered")

CHILD = """
import os, torch, torch_pinion
torch_pinion.register()
torch.ones(1, device="pinion").to("cpu", non_blocking=True).item()
os._exit(0)
"""

SUITE = (
    """
import subprocess, sys, pytest, torch

CHILD = """
    + repr(CHILD)
    + """

def upload():
    host = torch.ones(9).pin_memory()
    return host, host.to("pinion", non_blocking=True)

@pytest.fixture
def racy():
    upload()[0].zero_()

@pytest.fixture
def racy_at_its_end():
    host, _ = upload()
    yield
    host.zero_()

@pytest.fixture
def uploading():
    return upload()

@pytest.fixture(scope="module")
def shared():
    with torch.Stream("pinion"):
        return torch.ones(9, device="pinion")

@pytest.fixture(scope="module")
def ready():
    return torch.ones(9).to("pinion")

def test_racy():
    torch.ones(1, device="pinion").to("cpu", non_blocking=True).item()

def test_clean():
    assert torch.ones(1).pin_memory().to("pinion").item() == 1

def test_in_a_fixture(racy):
    pass

def test_in_a_teardown(racy_at_its_end):
    pass

def test_with_a_fixture(uploading):
    uploading[0].numpy()[0] = 2

def test_first_user_of_a_fixture(shared):
    pass

def test_second_user_of_a_fixture(shared):
    shared + 1

def test_that_leaves_work_behind(ready):
    with torch.Stream("pinion"):
        ready.add_(1)
    torch.ones(9, device="pinion")

def test_after_it(ready):
    ready.add_(1)
    buffer = torch.empty(9, device="pinion")
    with torch.Stream("pinion"):
        buffer.zero_()
    torch.accelerator.synchronize()

def test_failed_assertion():
    copy = torch.ones(2, device="pinion").to("cpu", non_blocking=True)
    array = copy.numpy()
    assert copy is array

def test_after_the_report():
    pass

@pytest.fixture(scope="module")
def downloading():
    return torch.ones(9, device="pinion").to("cpu", non_blocking=True)

@pytest.mark.pinion_ignore_races
def test_marked(racy, downloading):
    downloading.sum()

def test_after_the_marked(downloading):
    downloading.sum()

def test_skipped_too_late():
    test_racy()
    pytest.skip()

def test_child_that_never_exits_in_order():
    subprocess.run([sys.executable, "-c", CHILD])

def test_untouched():
    assert "torch_pinion" not in sys.modules

def test_sizes():
    assert torch.cuda.device_count() == 3 and torch.cuda.mem_get_info(2)[1] == 1 << 22
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 21, device="cuda")
"""
)


@pytest.fixture
def suite(tmp_path):
    (path := tmp_path / "test_suite.py").write_text(SUITE)
    return "-m", "pytest", "--strict-markers", path


def test_without_an_option_nothing_is_loaded(suite):
    run_script(*suite, "-k", "untouched")


def test_a_race_fails_its_own_test_or_fixture_and_no_other(suite):
    with pytest.raises(AssertionError) as caught:
        run_script(*suite, "-k", "not (untouched or sizes)", "--pinion-check", COLUMNS="200")
    found = re.findall(r"(?m)^(FAILED|ERROR) \S*::test_(\w+) - (\S+?):? ", str(caught.value))
    assert sorted(found) == [
        ("ERROR", "in_a_fixture", "torch_pinion.RaceError"),
        ("ERROR", "in_a_teardown", "torch_pinion.RaceError"),
        ("FAILED", "after_the_marked", "torch_pinion.RaceError"),
        ("FAILED", "child_that_never_exits_in_order", "torch_pinion.RaceError"),
        ("FAILED", "failed_assertion", "assert"),
        ("FAILED", "racy", "torch_pinion.RaceError"),
        ("FAILED", "second_user_of_a_fixture", "torch_pinion.RaceError"),
        ("FAILED", "skipped_too_late", "torch_pinion.RaceError"),
        ("FAILED", "with_a_fixture", "torch_pinion.RaceError"),
    ]


@pytest.mark.parametrize("driver", ["", "sim"])
def test_the_options_set_the_number_and_size_of_the_devices(suite, driver):
    options = "--pinion-as-cuda", "--pinion-devices", "3", "--pinion-memory", str(1 << 22)
    run_script(*suite, "-k", "sizes", *options, PINION_DRIVER=driver, CUDA_VISIBLE_DEVICES="")


def test_a_size_that_cannot_be_had_is_a_usage_error(suite):
    with pytest.raises(AssertionError, match=r"ERROR: --pinion-devices or .*must be from 0"):
        run_script(*suite, "--pinion-memory=-1")


def test_the_run_command_sets_the_size_too(tmp_path):
    (path := tmp_path / "size.py").write_text("import torch; print(torch.pinion.mem_get_info()[1])")
    result = run_script("-m", "torch_pinion", "run", "--memory", str(1 << 22), path)
    assert int(result.stdout) == 1 << 22


def test_the_run_command_fails_if_a_child_races_however_that_ends(tmp_path):
    parent = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-c', {CHILD!r}])"
    (path := tmp_path / "parent.py").write_text(parent)
    with pytest.raises(AssertionError, match=r"RaceError: In process \d+: The host uses"):
        run_script("-m", "torch_pinion", "run", "--check-races", path, TMPDIR=str(tmp_path))
    assert not [*tmp_path.glob("pinion-races*")]


def test_so_does_a_race_that_shows_only_as_the_child_ends(tmp_path):
    child = "import torch, torch_pinion as p; x = p.pin_(torch.ones(4)); array = x.numpy()\n"
    child += "x.to('pinion', non_blocking=True); array += 1"
    parent = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-c', {child!r}])"
    (path := tmp_path / "parent.py").write_text(parent)
    with pytest.raises(AssertionError, match=r"In process \d+: Pinned memory changed"):
        run_script("-m", "torch_pinion", "run", "--check-races", path)
