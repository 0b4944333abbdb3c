import atexit
import functools
import gc
import inspect
import os
import re

import pytest
import torch
import torch_pinion as pinion
from support import built_path, has_opencl, start_warm_pythons

# Registration lasts as long as a process, so pytest runs once for each of these setups. A test that
# needs any other registration uses `support.run_python`.
SETUPS = {
    "host": {"driver": "host", "devices": 2},
    "sim": {"driver": "sim"},
    "bare-sim": {"driver": "sim", "optional_functions": False, "hash_extension": False},
    "opencl": {"driver": "opencl"},
    # The rehearsal of `make gpu-check` names the stand-in here.
    "cuda": {"driver": os.environ.get("PINION_TEST_CUDA_DRIVER", "cuda")},
    "cuda-stand-in": {"driver": built_path("lib/libtest_driver_cuda.so")},
    "unregistered": None,
}
DRIVERS = [name for name, options in SETUPS.items() if options is not None]

# What --quick leaves out.
SLOW_FILES = re.compile(r"test_(\w*compile\w*|as_cuda|check_operators|driver_operators|package)")
SLOW_CALLS = re.compile(
    r"run_(python|script|command|ranks)|subprocess|spawn|torch\.(compile|export)"
)

# With --require-all, a skip for any other reason is a failure. Installing cannot mend these.
EXPECTED_SKIPS = re.compile(
    "needs a (second )?GPU|needs two cores|is absent|no right to make network namespaces"
    "|the CPU refuses every sample|make test-as-cuda runs it|pass --download|this PyTorch has no"
)


def pytest_addoption(parser):
    parser.addoption("--setup", choices=SETUPS, default="host", help="the driver to register")
    parser.addoption("--download", action="store_true", help="run the tests that fetch a model")
    parser.addoption("--libraries", action="store_true", help="run all the tests of as_cuda()")
    parser.addoption("--quick", action="store_true", help="leave out the tests that take long")
    parser.addoption("--require-all", action="store_true", help="fail if a dependency is missing")


def pytest_configure(config):
    for marker in (
        "setups(*names): run only with these values of --setup",
        "tables: needs no driver except for the `pinion` case of `device`, unless `registered`",
        "two_devices: skipped where there is one",
        "registered: uses the pinion device whatever `device` is",
    ):
        config.addinivalue_line("markers", marker)
    if config.option.setup not in ("cuda", "unregistered"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that these run alike on every machine
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two devices
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its workers would import PyTorch
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # it would compile a probe for each ISA
    start_warm_pythons(with_compiler=config.option.setup in ("host", "unregistered"))
    atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks
    torch.backends.cudnn.enabled = False  # it would use TF32
    if config.option.setup == "opencl" and not has_opencl():
        status = int(config.option.require_all)
        pytest.exit("the opencl driver is not built, or finds no platform", returncode=status)
    if (options := SETUPS[config.option.setup]) is not None:
        pinion.register(**options)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        names = ["cpu", "pinion"]
        if metafunc.config.option.setup == "unregistered":
            names = ["cuda" if torch.cuda.is_available() else "cpu"]
        metafunc.parametrize("device", names, indirect=True)


def setups_of(item):
    """A case that uses no driver runs in one setup, and any other case on every driver."""
    marker = item.get_closest_marker("setups")
    device = getattr(item, "callspec", None) and item.callspec.params.get("device")
    is_table_test = item.get_closest_marker("tables") and not item.get_closest_marker("registered")
    if marker:
        return marker.args[:1] if is_table_test and device == "cpu" else marker.args
    return ["unregistered"] if is_table_test and device != "pinion" else DRIVERS


@functools.cache
def starts_a_process_or_a_compiler(function):
    return bool(SLOW_CALLS.search(inspect.getsource(function)))


def is_slow(item):
    return bool(SLOW_FILES.fullmatch(item.path.stem)) or starts_a_process_or_a_compiler(
        item.function
    )


def pytest_collection_modifyitems(config, items):
    chosen, others = [], []
    for item in items:
        applies = config.option.setup in setups_of(item)
        (chosen if applies and not (config.option.quick and is_slow(item)) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def with_skips_as_failures(report, config):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if config.option.require_all and is_skip and not EXPECTED_SKIPS.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"--require-all: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return with_skips_as_failures((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return with_skips_as_failures((yield), item.config)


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


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """A `gc.collect()` then walks only what this file's tests have made."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture
def clblast():
    before = pinion.fallback_counts().get("aten::mm")
    torch.ones(1, 1, device="pinion").mm(torch.ones(1, 1, device="pinion"))
    if pinion.fallback_counts().get("aten::mm") != before:
        pytest.skip("the driver was built without CLBlast")
