"""The driver's own products, and each of CLBlast's paths, which tunings reach at small sizes."""

import itertools
import math
import random

import pytest
import torch
from opencl_support import check_equal, whole
from support import ROOT, path_with, run_python

pytestmark = pytest.mark.setups("opencl")

PROGRAM = """
import ctypes, ctypes.util, itertools

pinion.register("opencl", platform="0", clblast=True)
opencl = ctypes.CDLL(ctypes.util.find_library("OpenCL"))
if (library := ctypes.util.find_library("clblast")) is None:
    raise SystemExit(print("no CLBlast"))
platform, devices, count = ctypes.c_void_p(), (ctypes.c_void_p * 16)(), ctypes.c_uint()
assert opencl.clGetPlatformIDs(1, ctypes.byref(platform), None) == 0
any_type = ctypes.c_ulong(2**32 - 1)
assert opencl.clGetDeviceIDs(platform, any_type, 16, devices, ctypes.byref(count)) == 0

def override(kernel, **parameters):
    names = (ctypes.c_char_p * len(parameters))(*map(str.encode, parameters))
    values = (ctypes.c_size_t * len(parameters))(*parameters.values())
    call, size = ctypes.CDLL(library).CLBlastOverrideParameters, ctypes.c_size_t(len(parameters))
    for device in map(ctypes.c_void_p, devices[: count.value]):
        assert call(device, kernel, 32, size, names, values) == 0

override(b"GemmRoutine", XGEMM_MIN_INDIRECT_SIZE=16)
shared = dict(KWI=1, MDIMA=4, MDIMC=4, NDIMB=4, NDIMC=4, SA=0, SB=0, STRM=0, STRN=0, VWM=1, VWN=1)
override(b"Xgemm", **shared, **tiles)

def matrices(batch, rows, columns, transposed):
    '''On the CPU and on the device, at an offset and with gaps between them.'''
    whole = torch.randint(-9, 10, (batch, rows * columns + 8)).float()
    shape = (batch, columns, rows) if transposed else (batch, rows, columns)
    views = [each[:, 8:].view(shape) for each in (whole, whole.to("pinion"))]
    return [each.mT if transposed else each for each in views]

# Whole tiles, and tiles that need padding.
for m, n, k in [(64, 32, 16), (32, 64, 32), (33, 70, 18)]:
    for batch, flips in itertools.product((1, 3), transposes):
        a, a_there = matrices(batch, m, k, flips[0])
        b, b_there = matrices(batch, k, n, flips[1])
        c, c_there = matrices(batch, m, n, False)
        assert c_there[0].addmm_(a_there[0], b_there[0], beta=2).cpu().equal(2 * c[0] + a[0] @ b[0])
        c_there.copy_(torch.full_like(c, torch.nan))
        assert torch.bmm(a_there, b_there, out=c_there).cpu().equal(a @ b), (m, n, k, batch, flips)
        shared_b = b_there[:1].expand(batch, k, n)
        assert torch.bmm(a_there, shared_b).cpu().equal(a @ b[:1]), (m, n, k, batch, flips)
if any("mm" in name for name in pinion.fallback_counts()):
    print("no CLBlast")
"""


@pytest.mark.parametrize(
    "tiles",
    [
        {"GEMMK": 0, "KREG": 1, "KWG": 16, "MWG": 32, "NWG": 16},
        {"GEMMK": 1, "KREG": 4, "KWG": 1, "MWG": 16, "NWG": 16},
        {"GEMMK": 1, "KREG": 4, "KWG": 1, "MWG": 32, "NWG": 16},
    ],
    ids=["local memory", "square registers", "oblong registers"],
)
def test_products_are_exact_with_any_tuning(tiles):
    transposes = list(itertools.product((False, True), repeat=2))
    if tiles["GEMMK"] and tiles["MWG"] != tiles["NWG"]:
        # This may get the direct kernels, each of which takes seconds to compile.
        transposes = transposes[:1]
    if "no CLBlast" in run_python(f"tiles, transposes = {tiles}, {transposes}", PROGRAM).stdout:
        pytest.skip("the driver was built without CLBlast")


def test_clblast_takes_views_and_ignores_what_it_does_not_add(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", path_with(f"{ROOT}/tests/python:{ROOT}/benchmarks"))
    program = """
        import test_opencl_products as tests
        pinion.register("opencl", clblast=True)
        torch.ones(1, 1, device="pinion").mm(torch.ones(1, 1, device="pinion"))
        if pinion.fallback_counts():
            raise SystemExit(print("no CLBlast"))
        tests.test_products_of_views()
        tests.test_a_product_ignores_nan_that_it_does_not_add()
    """
    if "no CLBlast" in run_python(program).stdout:
        pytest.skip("the driver was built without CLBlast")


@pytest.mark.usefixtures("clblast")
def test_products_of_views():
    def function(a, b):
        out = torch.empty_like(b[:, :70]).T
        return (
            a @ b,
            b.T @ a.T,
            a[1:, 3:40] @ b[3:40, 5:],
            a[::2, ::2] @ b[::2, :1],
            a[:1].expand(9, -1) @ b,
            torch.mm(a, b[:, :50], out=out),
            torch.addmm(b[0], a, b, beta=2, alpha=-3),
            b.clone().addmm_(a[:50], b),
        )

    check_equal(function, whole(70, 50), whole(50, 90))


@pytest.mark.usefixtures("clblast")
def test_a_product_ignores_nan_that_it_does_not_add():
    def function(nan, a):
        return torch.addmm(nan, a, a, beta=0), torch.mm(a, a, out=nan)

    check_equal(function, torch.full((40, 40), math.nan), whole(40, 40))


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize("seed", range(30))
def test_products_of_any_sizes_and_strides(seed):
    rng = random.Random(seed)
    batch, (m, n, k) = rng.randint(1, 3), (rng.choice([1, 7, 8, 17, 32, 33, 100]) for _ in range(3))
    layouts = [(rng.choice([1, batch]), rng.random() < 0.5, rng.randint(1, 2)) for _ in range(3)]

    def function(data):
        def matrices(place, rows, columns, count, flips, step):
            part = data[place, :count, :, ::step]
            return (part.mT if flips else part)[:, :rows, :columns]

        a, b = (
            matrices(i, *s, *layouts[i]).expand(batch, *s) for i, s in enumerate([(m, k), (k, n)])
        )
        out = matrices(2, m, n, batch, *layouts[2][1:])
        return out[0].addmm_(a[0], b[0], beta=2, alpha=-1).clone(), torch.bmm(a, b, out=out), data

    check_equal(lambda data: function(data.clone()), whole(3, 3, 200, 200))
