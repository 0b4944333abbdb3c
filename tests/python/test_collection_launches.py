"""Counts what a step asks of the device, below Pinion: in `sim`, OpenCL and the stand-in GPU."""

import ast

import pytest
from support import ROOT, built_library, has_opencl, run_python

pytestmark = pytest.mark.setups("unregistered")

COUNTS_OF_SIM = """
import sim_control
pinion.register("sim")
counts = lambda: (sim_control.counts().waits, sim_control.counts().launches)
"""

COUNTS_OF_LIBRARY = """
import ctypes
library = ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL)
pinion.register({driver!r})
counts = lambda: (library.host_waits(), library.launches())
"""

STEPS = """
from torchrec_like import Keyed

def on_device(names, ids):
    return {name: ids.to("pinion") for name in names}

BATCHES = {
    "one id": lambda names, ids: on_device(names, ids[:, 0].contiguous()),
    "matrices": on_device,
    "lists": lambda names, ids: {name: ids.tolist() for name in names},
    "strings": lambda names, ids: dict.fromkeys(names, ids.numpy().astype(str).tolist()),
    "keyed": lambda names, ids: Keyed.of(
        dict.fromkeys(names, ids.tolist()),
        "pinion",
        torch.ones(len(names) * ids.numel()).to("pinion"),
    ),
}

def count_step(tables, kind, uses):
    names = [f"f{i}" for i in range(tables * uses)]
    options = {"mode": "sum" if kind == "keyed" else "mean", "max_rows": 999, "device": "pinion"}
    collection = pinion.nn.HashEmbeddingBagCollection(
        {name: pinion.nn.HashEmbeddingBag(8, **options) for name in names[:tables]},
        {name: names[i % tables] for i, name in enumerate(names)},
    )
    optimizer = pinion.optim.Adagrad(collection.parameters(), 0.1, row_wise=True, fused=True)
    batch = BATCHES[kind](names, torch.arange(900).view(300, 3) % 70)
    gradient = torch.ones(300, 8 * len(names)).to("pinion")
    for _ in range(3):  # the first admits the ids, and the second fills the pools
        torch.pinion.synchronize()
        before = counts()
        collection(batch).values().backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        after = counts()
    return after[0] - before[0], after[1] - before[1]

cases = [(kind, uses) for kind in BATCHES for uses in (1, 2)]
print({case: [count_step(tables, *case) for tables in (2, 26)] for case in cases})
"""

PATHS = "import sys; sys.path += {paths!r}"


def run(*parts):
    paths = [str(ROOT / "tests/python"), str(ROOT / "benchmarks")]
    return ast.literal_eval(run_python(PATHS.format(paths=paths), *parts).stdout)


@pytest.mark.parametrize("driver", ["sim", "opencl", "cuda-stand-in"])
def test_a_fused_step_on_known_ids_waits_once_and_launches_no_more_for_more_tables(driver):
    if driver == "sim":
        counter = COUNTS_OF_SIM
    elif driver == "opencl":
        if not has_opencl():
            pytest.skip("the opencl driver is not built, or finds no platform")
        counter = COUNTS_OF_LIBRARY.format(
            library=built_library("test_opencl_counter"), driver=driver
        )
    else:
        library, own = built_library("test_cuda_runtime"), built_library("test_driver_cuda")
        counter = COUNTS_OF_LIBRARY.format(library=library, driver=own)
    for (kind, uses), (few, many) in run(counter, STEPS).items():
        waits, launches = many
        assert few == many, (kind, uses)
        assert waits == (kind != "strings"), (kind, uses)  # strings are found on the host
        assert 5 <= launches <= 12 + 4 * uses, (kind, uses)


def test_new_rows_get_their_values_on_the_device():
    admit = """
        module = pinion.nn.HashEmbedding(1024, seed=1, device="pinion")
        rows = module(torch.arange(1000))
        uploaded = sim_control.counts().bytes_to_device
        assert rows.cpu().equal(pinion.nn.HashEmbedding(1024, seed=1)(torch.arange(1000)))
        print(uploaded / rows.nbytes)
    """
    assert run(COUNTS_OF_SIM, admit) < 0.02
