"""Drivers that packages install, as entry points."""

import shutil
import sys

import pytest
from support import ROOT, built_library, path_with, run_command, run_python, run_script

pytestmark = pytest.mark.setups("unregistered")


def test_pip_installs_the_example_driver_under_its_name(tmp_path, monkeypatch):
    pytest.importorskip("scikit_build_core")
    source = shutil.copytree(ROOT / "examples/minimal_driver", tmp_path / "source")
    options = "--no-build-isolation", "--no-deps", "--no-index", "--target", tmp_path / "site"
    run_command(sys.executable, "-m", "pip", "install", *options, source, WARM_PYTHON="")
    shutil.rmtree(source)
    monkeypatch.setenv("PYTHONPATH", path_with(tmp_path / "site"))
    check = "import torch; assert torch.pinion.get_device_name() == 'Minimal example device'"
    run_python("pinion.register('minimal'); pinion.register('minimal')", check)
    run_script("-c", check, PINION_DRIVER="minimal")
    (tmp_path / "check.py").write_text(check)
    run_script("-m", "torch_pinion", "run", "--driver", "minimal", tmp_path / "check.py")
    assert "Driver minimal    1 device(s)" in run_script("-m", "torch_pinion", "info").stdout


def test_a_bad_entry_point_is_named_and_a_function_may_give_the_path(tmp_path, monkeypatch):
    entries = {
        "one": "twice = own:path\nbroken = own:missing\nnumber = own:number\nhost = own:missing",
        "two": "twice = own:find\nfound = own:find",
    }
    for package, lines in entries.items():
        (folder := tmp_path / f"{package}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[torch_pinion.drivers]\n{lines}\n")
    path = built_library("test_driver_minimal")
    (tmp_path / "own.py").write_text(f"path, number = {path!r}, 7\nfind = lambda: path\n")
    monkeypatch.setenv("PYTHONPATH", path_with(tmp_path))
    run_python("""
        for name, message in {
            "twice": "several packages install a driver named 'twice': own:find, own:path",
            "broken": "its entry point, own:missing, must be .* AttributeError",
            "number": "its entry point, own:number, must be .* TypeError",
            "absent": "no built-in driver named 'absent'.* broken, found, .* install its package",
        }.items():
            with pytest.raises((RuntimeError, ValueError), match=message):
                pinion.register(name)
        pinion.register("found")
        assert torch.pinion.get_device_name() == "Minimal example device"
    """)
    run_python("pinion.register('host')")
