"""`HashTensor` does what PyG's does, and is right where that is wrong."""

import numpy as np
import pytest
import torch
from pyg_peer import import_pyg
from support import assert_same, run_python
from torch_pinion import HashTensor as H

pytestmark = pytest.mark.tables

T = torch.tensor
NAN = float("nan")
KEYS = [30, 10, 20]

# For the keys 2, 0 and 1: PyG refuses a single key that could not be a position.
CALLS = """
h[0]; h[[1, 99]]; h[np.array([0])]; h[T([0, 0])]; h[:]; h[...]; h[1:]; h[-2:9]
h[5:]; h[..., None]; h[:, None]; h[..., 0]; h[:, 1]; h[:, [1, 0]]; h[..., 1:]; h[1:, 0]; h[None]
h[0, 1]; h[[0, 1], :, None]; h[[0, 1], [1, 0]]; h[..., 0, :, 0]; h[..., [1], 1, None, 0:1]
h[:, T([True, False])]; h[:, ..., T([[True], [False]])]; h[:, [0], [0]]; h[:, :, :, :]; h[:, 5]
h.index_select(0, T([2])); h.index_select(-3, T([2])); h.index_select(1, T([1]))
torch.index_select(h, 0, T([2, 7])); h.index_select(3, T([0])); h.select(0, 2); h.select(1, 0)
torch.select(h, 0, 1); h.select(-4, 0); h.narrow(0, 1, 2); torch.narrow(h, 0, -1, 1)
h.narrow(1, 1, 1); h.narrow(0, 2, 2); h.narrow(3, 0, 1); h.squeeze(); h.squeeze(0); h.squeeze(-1)
torch.squeeze(h, [0, 2]); h.squeeze(3); h.unsqueeze(0); h.unsqueeze(-4); h.unsqueeze(1)
torch.unsqueeze(h, -1); h.unsqueeze(5); h.contiguous(); h.clone(); h.detach(); h.double(); h * 2
h.sum(0); torch.cat([h, h]); h.tolist(); h.numpy().tolist(); repr(h); str(h); len(h); h._min_key
h._max_key; h._value; h.as_tensor(); h.is_contiguous(); h.flatten(); h[:1].squeeze()
"""


def outcome(cls, call, values):
    try:
        result = eval(call, {"h": cls(T([2, 0, 1]), values), "T": T, "torch": torch, "np": np})
    except Exception as error:
        return type(error)
    if isinstance(result, torch.Tensor):
        plain = result.as_tensor() if isinstance(result, cls) else result
        return isinstance(result, cls), plain.dtype, plain.shape, repr(plain.tolist())
    return result


@pytest.mark.setups("host")
@pytest.mark.parametrize("values", [None, torch.arange(6.0).view(2, 3, 1).transpose(0, 1)])
def test_every_call_gives_what_pygs_gives(values):
    peer = import_pyg().HashTensor
    calls = [call.strip() for call in CALLS.strip().replace("\n", ";").split(";")]
    ours = {call: outcome(H, call, values) for call in calls}
    assert ours == {call: outcome(peer, call, values) for call in calls}


def test_the_cases_that_pyg_gets_wrong(device):
    def table(*args):
        return H(*args, device=device)

    assert table([10, 20, 30], [1.0, 2.0, 3.0])[0:2][[10, 20]].tolist() == [1, 2]
    assert table([10, 20, 30])[20].item() == 1
    assert 10 in table([10, 20])
    assert table([-(2**63), 2**63 - 1])[[0]].tolist() == [-1]
    assert table(np.array([1.5, 2.5]))[[1.5]].tolist() == table([0.0, 1.0])[[-0.0]].tolist() == [0]
    assert table([1065353216, 5])[[1.0]].tolist() == [-1]
    assert table(np.array([5], "M8[s]"))[np.array([5 * 10**9], "M8[ns]")].tolist() == [0]
    assert_same(table([10, 20], [1.0, 2.0])[T([[10, 99]])], T([[1.0, NAN]]))
    assert torch.index_select(table([0.5, 1.0]), 0, T([1.0, 0.25])).tolist() == [1, -1]


@pytest.mark.parametrize("keys", [KEYS, ["c", "a", "b"], np.array(KEYS, "M8[s]")])
@pytest.mark.parametrize("index", [np.s_[1:], np.s_[::2], np.s_[:0], np.s_[-1:, 1:], np.s_[:, 0]])
def test_a_slice_keeps_each_row_with_its_key(device, keys, index):
    values = torch.randn(3, 2, device=device, requires_grad=True)
    kept = keys[index[0] if isinstance(index, tuple) else index]
    sliced = H(keys, values)[index]
    assert_same(sliced[kept], values[index])
    assert sliced.contains(keys).sum() == len(kept) == len(sliced.keys())
    gradient = torch.randn_like(values[index])
    assert_same(
        torch.autograd.grad(sliced[kept], values, gradient),
        torch.autograd.grad(values[index], values, gradient),
    )


def test_an_index_that_moves_the_rows_gives_a_plain_tensor():
    values = torch.randn(3, 2, 2, 2)
    result = H(KEYS, values)[:, [0, 1, 1], :, [1, 0, 1]]
    assert type(result) is torch.Tensor
    assert_same(result, values[:, [0, 1, 1], :, [1, 0, 1]])


@pytest.mark.parametrize(
    ("index", "positions"),
    [
        (np.s_[1:], np.s_[1:]),
        (np.s_[...], np.s_[...]),
        (np.s_[:, 1], np.s_[:, 1]),
        (np.s_[10, 0], np.s_[1, 0]),
        (np.s_[[20, 30], 1:], np.s_[[2, 0], 1:]),
        (np.s_[..., [[20], [30]], :], np.s_[[[2], [0]], :]),
    ],
)
def test_assignment_takes_every_index(device, index, positions):
    values = torch.zeros(3, 2, device=device)
    expected, table = torch.zeros(3, 2), H(KEYS, values)
    source = torch.randn_like(expected[positions]).requires_grad_()
    table[index] = source
    expected[positions] = source
    assert_same(values, expected)
    table.sum().backward()
    assert_same(source.grad, torch.ones_like(source))


@pytest.mark.parametrize(
    "rest",
    [
        np.s_[1,],
        np.s_[:, -1],
        np.s_[None, 1:, ::2],
        np.s_[[0, 2], [3, 1]],
        np.s_[[True, False, True],],
    ],
)
def test_assignment_to_part_of_a_row_writes_no_other_element(device, rest):
    class Meanwhile(torch.overrides.TorchFunctionMode):
        """Writes everywhere just before the table does, as another thread could."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.index_put_:
                values.fill_(7)
            return function(*args, **kwargs or {})

    values, expected = torch.zeros(3, 3, 4, device=device), torch.full((3, 3, 4), 7.0)
    table, source = H(KEYS, values), torch.randn(2, *expected[0][rest].shape)
    with Meanwhile():
        table[([30, 20], *rest)] = source
    expected[0][rest], expected[2][rest] = source
    assert_same(values, expected)


def test_rows_can_be_assigned_from_the_table_itself():
    table = H(["a", "b"], [1.0, 2.0])
    table[["b", "a"]] = table
    table["a"] += 10
    assert table.tolist() == [12, 1]


@pytest.mark.parametrize("register", ["register_buffer", "register_parameter"])
def test_a_state_dict_is_loaded_by_key(device, register):
    def module(keys, values):
        result, table = torch.nn.Module(), H(keys, values, device=device)
        getattr(result, register)("h", torch.nn.Parameter(table) if "param" in register else table)
        return result

    target = module([20, 10], [0.0, 0.0])
    target.load_state_dict(module([10, 20], [1.0, 2.0]).state_dict())
    assert target.h[[10, 20]].tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="different keys"):
        target.load_state_dict(module([10, 30], [5.0, 6.0]).state_dict())
    target.load_state_dict(module([10, 30], [5.0, 6.0]).state_dict(), assign=True)
    assert target.h[[30, 10]].tolist() == [6, 5]


def test_positions_are_copied_with_their_keys():
    assert H([20, 10]).copy_(H([10, 20]))[[10, 20]].tolist() == [0, 1]


def test_the_attributes_that_pyg_code_reads_are_read_only():
    table = H(T([5, 2**63, 1], dtype=torch.uint64))
    assert (table._value, table._min_key.item(), table._max_key.item()) == (None, 1, 2**63)
    assert (H(["b", "a"])._min_key, H([])._max_key.item()) == ("a", 0)
    for name in ("_value", "_min_key", "_max_key"):
        with pytest.raises(AttributeError):
            setattr(table, name, None)


def test_index_select_fills_out(device):
    table, out = H(["a", "b"], [[1.0], [2.0]], device=device), torch.empty(0, device=device)
    assert table.index_select(0, ["b"], out=out) is out
    assert out.tolist() == [[2]]
    assert torch.index_select(H(KEYS, device=device), 0, T([10]), out=out.long()[0]).tolist() == [1]


@pytest.mark.setups("host")
def test_importing_patches_nothing_and_leaves_the_compiler_alone():
    run_python("""
        import sys
        pinion.HashTensor(["a"], [1.0])[["a"]], pinion.HashMap().insert([1])
        assert "torch._dynamo" not in sys.modules and "pandas" not in sys.modules
        assert torch.index_select is torch._C._VariableFunctions.index_select
        assert torch.select is torch._C._VariableFunctions.select
    """)
