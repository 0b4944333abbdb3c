"""Tables in programs from `torch.export` and AOTInductor."""

import pytest
import torch
from support import ROOT, assert_same, run_python
from torch_pinion import HashMap, HashTensor
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.setups("unregistered")

QUERY = torch.tensor([5, 1, 7])
QUICK = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
ANY_LENGTH = [{0: torch.export.Dim("ids")}]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.other_rows = HashMap([7, 5]), HashMap([1])
        self.register_buffer("prices", HashTensor([7, 5], [70.0, 50.0]))
        self.register_buffer("ranks", HashTensor([5, 7]))
        self.embedding = HashEmbedding(2)
        self.embedding([7, 1])

    def forward(self, ids):
        rows = self.rows.find(ids), self.other_rows.find(ids)
        return *rows, self.prices[ids] * 2, self.ranks[ids], self.embedding(ids)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_holds_its_tables(strict, tmp_path):
    model = Model().eval()
    program = torch.export.export(model, (QUERY,), dynamic_shapes=ANY_LENGTH, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    expected = model(QUERY[1:])
    del model, program
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(QUERY[1:]), expected)


def test_a_released_program_still_runs():
    program = torch.export.load(ROOT / "tests/fixtures/exported_1.pt2").module()
    assert program(torch.tensor([[1, 7], [7, 5]])).tolist() == [[8], [7]]


def test_an_aot_inductor_package_runs_in_another_process(tmp_path):
    model, path = Model().eval(), str(tmp_path / "model.pt2")
    with torch.no_grad():
        program = torch.export.export(model, (QUERY,), dynamic_shapes=ANY_LENGTH)
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=QUICK)
        torch.save(model(QUERY[1:]), tmp_path / "expected.pt")
    run_python(
        f"""
        results = torch._inductor.aoti_load_package({path!r})(torch.tensor([1, 7]))
        expected = torch.load({str(tmp_path / "expected.pt")!r})
        torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        """
    )
