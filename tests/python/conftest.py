import os

import pytest
import torch
import torch_pinion as pinion
from support import built_path, has_opencl

# Registration is for the life of a process, so the suite runs once for each of these. Tests of
# other set-ups use `support.run_python`.
SETUPS = {
    "host": {"driver": "host", "devices": 2},
    "sim": {"driver": "sim"},
    "bare-sim": {"driver": "sim", "optional_functions": False, "hash_extension": False},
    "opencl": {"driver": "opencl"},
    # The rehearsal of `make gpu-check` names the stand-in here.
    "cuda": {"driver": os.environ.get("PINION_TEST_CUDA_DRIVER", "cuda")},
    "cuda-stand-in": {"driver": built_path("lib/libtest_driver_cuda.so")},
    # Only the tests marked `tables`, on `cuda` tensors if there is a GPU.
    "unregistered": None,
}


def pytest_addoption(parser):
    parser.addoption("--setup", choices=SETUPS, default="host", help="the driver to register")
    parser.addoption("--download", action="store_true", help="run the tests that fetch a model")
    parser.addoption("--libraries", action="store_true", help="run all the tests of as_cuda()")


def pytest_configure(config):
    for marker in (
        "setups(*names): run only with these values of --setup",
        "tables: its tests of `device` need no registration, unless they are marked `registered`",
        "two_devices: skipped where there is one",
        "registered: uses the pinion device whatever `device` is",
    ):
        config.addinivalue_line("markers", marker)
    if config.option.setup not in ("cuda", "unregistered"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that these run alike on every machine
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two devices
    torch.backends.cudnn.enabled = False  # it would use TF32
    if config.option.setup == "opencl" and not has_opencl():
        pytest.exit("Skipped: the opencl driver is not built, or finds no platform", returncode=0)
    if (options := SETUPS[config.option.setup]) is not None:
        pinion.register(**options)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        names = ["cpu", "pinion"]
        if metafunc.config.option.setup == "unregistered":
            names = ["cuda" if torch.cuda.is_available() else "cpu"]
        metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if marker := item.get_closest_marker("setups"):
            return config.option.setup in marker.args
        return config.option.setup != "unregistered" or (
            "device" in item.fixturenames
            and item.get_closest_marker("tables")
            and not item.get_closest_marker("registered")
        )

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("two_devices") and torch.pinion.device_count() < 2:
        pytest.skip("needs a second GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (RuntimeError, ValueError) as error:
        if item.config.option.setup == "cuda" and "1 device(s) are registered" in str(error):
            pytest.skip("needs a second GPU")
        raise


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    yield
    for index in range(torch.pinion.device_count() if hasattr(torch, "pinion") else 0):
        torch.pinion.synchronize(index)


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous)


@pytest.fixture(scope="session")
def keep_busy():
    """Gives the current stream far more copying than it can do while the test goes on."""
    source = torch.zeros(32 << 20, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="pinion")

    def queue_copies():
        for _ in range(80):
            target.copy_(source, non_blocking=True)

    return queue_copies
