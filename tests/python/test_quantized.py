"""`HashTensor.quantize`."""

import copy
import io
import math
import random

import numpy as np
import pytest
import torch
from key_kinds import KINDS, make_keys
from support import assert_same
from torch_pinion import HashTensor, fallback_counts

pytestmark = pytest.mark.tables
once = pytest.mark.setups("unregistered")


def decoded(table, bits):
    """Reads the stored bytes as the manual describes them."""
    stored, width = table._stored.cpu().numpy(), math.prod(table.shape[1:])
    scale, offset = np.split(stored[:, -8:].copy().view(np.float32), 2, axis=1)
    codes = (
        stored if bits == 8 else np.stack([stored & 15, stored >> 4], 2).reshape(len(stored), -1)
    )
    numbers = codes[:, :width].astype(np.float32) * scale + offset
    return torch.from_numpy(numbers).view(table.shape).to(table.dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [8, 4])
def test_lookups_agree_with_a_plain_table_of_the_decoded_rows(device, kind, bits):
    rng = random.Random(bits)
    for shape in [(), (1,), (7,), (64,), (3, 11)]:
        count, dtype = rng.randrange(1, 60), rng.choice([torch.float32, torch.half, torch.bfloat16])
        keys = make_keys(kind, range(count))
        values = (torch.randn(count, *shape) * 10 ** rng.uniform(-3, 3)).to(dtype)
        table = HashTensor(keys, values, device=device).quantize(bits)
        assert (table.shape, table.dtype, table.device) == (values.shape, dtype, device)
        plain = HashTensor(keys, decoded(table, bits))
        query = make_keys(kind, [rng.randrange(count + 5) for _ in range(rng.randrange(80))])
        assert_same(table[query], plain[query])
        out = torch.empty(0, dtype=dtype, device=device)
        assert_same(table.get(query, default=0.1, out=out), plain.get(query, default=0.1))
        assert_same(table.as_tensor(), plain.as_tensor())
        assert_same(table[1::2][query], plain[1::2][query])


@once
@pytest.mark.parametrize("bits", [8, 4])
def test_an_element_is_off_by_at_most_half_a_step(bits, threads):
    values = torch.randn(40_000, 33) * 10 ** torch.empty(40_000, 1).uniform_(-30, 30)
    values[0], values[1], values[2] = 0, 3e38, values[2] * 1e-3 + 1000
    keys = torch.arange(len(values))
    error = (HashTensor(keys, values).quantize(bits)[keys].double() - values).abs().amax(1)
    step = (values.amax(1) - values.amin(1)).double() / (2**bits - 1)
    assert (error <= step * 0.5001 + values.abs().amax(1) * 2**-22).all()
    assert error[:2].tolist() == [0, 0]


@pytest.mark.parametrize("row", [[1, math.nan], [math.inf, 0], [-3e38, 3e38], [1e300, 0]])
def test_a_row_that_is_not_finite_is_refused_with_its_key(device, row):
    values = torch.tensor([[0, 1], row, row], dtype=torch.float64)
    with pytest.raises(ValueError, match="the key 'bo' is not finite"):
        HashTensor(["al", "bo", "cy"], values, device=device).quantize()


@once
def test_wrong_uses_are_refused():
    table = HashTensor([1, 2], torch.ones(2, 3))
    packed = table.quantize()
    for error, message, action in [
        (ValueError, "8 or 4", lambda: table.quantize(2)),
        (ValueError, "already", packed.quantize),
        (TypeError, "must be floats", table.long().quantize),
        (TypeError, "must be floats", HashTensor([1]).quantize),
        (TypeError, "float32, float16 or bfloat16", packed.double),
        (RuntimeError, "read-only", lambda: packed.__setitem__(1, 0.0)),
        (RuntimeError, "read-only", lambda: packed.mul_(2)),
        (RuntimeError, "read-only", lambda: packed.copy_(table)),
        (RuntimeError, "no gradients", lambda: torch.nn.Parameter(packed)[[1]]),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert_same(packed[[1]], torch.ones(1, 3))


def test_it_stays_quantised_as_it_is_moved_copied_and_saved(device):
    table = HashTensor(["a", "b"], torch.randn(2, 64)).quantize(4)
    module = torch.nn.Module()
    module.register_buffer("rows", HashTensor(["x", "y"], torch.zeros(2, 64)).quantize(4))
    torch.save({"rows": table}, file := io.BytesIO())
    module.to(device).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in (
        table.to(device),
        table.clone().share_memory_(),
        table.detach(),
        copy.deepcopy(table.to(device)),
        module.rows,
    ):
        assert other._stored.shape == (2, 40)
        assert_same(other[["b", "?"]], table[["b", "?"]])
    assert_same(module.half().rows[["b"]], table[["b"]].half())
    assert repr(table) == "HashTensor(4-bit rows, size=(2, 64), dtype=torch.float32, device='cpu')"


@pytest.mark.registered
def test_it_pins_and_its_lookups_stage_nothing():
    table = HashTensor([1, 2], torch.randn(2, 9)).quantize().pin_memory()
    assert table.is_pinned()
    before = fallback_counts()
    assert_same(table.to("pinion", non_blocking=True)[[2, 3]], table[[2, 3]])
    assert fallback_counts() == before


class Rows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", HashTensor([7, 5], torch.randn(2, 6)).quantize())

    def forward(self, ids):
        return self.rows[ids] * 2, self.rows.get(ids, default=0)


@once
@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict, tmp_path):
    model, ids = Rows(), torch.tensor([5, 1, 7])
    any_length = [{0: torch.export.Dim("ids")}]
    program = torch.export.export(model, (ids,), dynamic_shapes=any_length, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(ids[1:]), model(ids[1:]))


@once
def test_it_compiles_whole_beside_plain_tables():
    def look_up(table, ids):
        return table.get(ids, default=0) + 1

    compiled = torch.compile(look_up, backend="aot_eager", fullgraph=True)
    for count in (3, 5, 9):
        table, ids = HashTensor(range(count), torch.randn(count, 6)), torch.arange(count + 1)
        for each in (table.quantize(), table, table.quantize(4)):
            assert_same(compiled(each, ids), look_up(each, ids))
