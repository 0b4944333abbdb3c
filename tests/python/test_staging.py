"""A staged call writes only the elements that the CPU's kernel would write."""

import random

import pytest
import torch
import torch_pinion as pinion
from support import assert_same

pytestmark = pytest.mark.setups("sim", "bare-sim", "opencl")

library = torch.library.Library("staging_test", "DEF")
library.define("write(Tensor(a!) self) -> ()")
library.define("write_at_(Tensor(a!) self, Tensor mask) -> ()")
meanwhile = []  # what another thread could do between the download and the upload


def write(values, mask=None):
    meanwhile.pop()()
    values.copy_(torch.where(torch.tensor(True) if mask is None else mask, values + 1, values))


library.impl("write", write, "CPU")
library.impl("write_at_", write, "CPU")


@pytest.mark.parametrize("seed", range(24))
def test_a_write_to_other_elements_during_the_call_survives(seed):
    rng = random.Random(seed)
    dtype = [torch.uint8, torch.bfloat16, torch.float32, torch.complex128][seed % 4]
    shape = rng.choice([(40, 2), (5, 700), (6, 5, 4)])
    index = tuple(slice(rng.randrange(2), None, rng.randrange(1, 3)) for _ in shape)
    x, written = torch.zeros(shape, dtype=dtype, device="pinion"), torch.zeros(shape, dtype=bool)
    meanwhile.append(lambda: x.copy_(torch.full(shape, 7, dtype=dtype)))
    if seed % 3 == 0:
        mask = torch.rand(x[index].shape) < rng.choice([0.001, 0.5, 0.999])
        torch.ops.staging_test.write_at_(x[index], mask.to("pinion"))
        written[index] = mask
    else:
        torch.ops.staging_test.write(x[index].mT)
        written[index] = True
    assert_same(x, torch.where(written, 1, 7).to(dtype))


def test_the_staged_bytes_are_those_of_the_inputs_and_the_results():
    def staged(name):
        return pinion.fallback_counts(bytes=True).get(name, 0), pinion.fallback_counts().get(
            name, 0
        )

    x = torch.ones(3, 5000, dtype=torch.float64, device="pinion")
    for name, call, size in (
        ("aten::atan2", lambda: x[0].atan2(x[2]), 3 * 40_000),
        ("aten::tan_", x[1, :10].tan_, 2 * 80),
    ):
        size_before, calls_before = staged(name)
        call()
        assert staged(name) == (size_before + size, calls_before + 1)
