"""MLPs, graph networks and the two demos on the opencl driver, against the CPU."""

import copy

import pytest
import torch
from opencl_support import calls_run, staged
from pyg_peer import import_pyg
from support import ROOT
from torch import nn
from torch.nn import functional
from torch_pinion._demo import graphs, ratings, recommend, train

pytestmark = pytest.mark.setups("opencl")

CORA = ROOT.parent / "shared" / "data" / "cora.zip"


def make_problem(name, dropout=0.0):
    """A model, its inputs, and its loss."""
    x, labels = torch.randn(300, 20), torch.randint(4, (300,))
    if name in ("classifier", "regressor"):
        model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.GELU())
        model.extend([nn.Dropout(dropout), nn.Linear(32, 4)])
        if name == "regressor":
            return model, [x], lambda scores: functional.mse_loss(scores, x[:, :4].to(scores))
        inputs = [x]
    else:
        model = getattr(import_pyg().nn, name)(
            20, 32, num_layers=2, out_channels=4, dropout=dropout
        )
        inputs = [x, torch.randint(300, (2, 1500))]
    return model, inputs, lambda scores: functional.cross_entropy(scores, labels.to(scores.device))


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}), (torch.optim.Adam, {"lr": 0.01})],
    ids=["SGD", "Adam"],
)
@pytest.mark.parametrize("name", ["classifier", "regressor", "GCN", "GraphSAGE"])
def test_models_train_as_on_the_cpu_with_nothing_staged(name, optimizer_class, options):
    model, inputs, loss_of = make_problem(name)

    def fit(device):
        trained, losses = copy.deepcopy(model).to(device), []
        optimizer = optimizer_class(trained.parameters(), weight_decay=1e-3, **options)
        moved = [tensor.to(device) for tensor in inputs]
        torch.manual_seed(1)
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(loss_of(trained(*moved)))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 0.5)
            optimizer.step()
        return losses, trained.state_dict()

    before = staged()
    actual = fit("pinion")
    added = staged() - before
    torch.testing.assert_close(actual, fit("cpu"), check_device=False, rtol=1e-4, atol=1e-4)
    assert not added


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["classifier", "regressor", "GCN", "GraphSAGE"])
def test_they_stage_nothing_with_dropout_either(name, autocast):
    model, inputs, loss_of = make_problem(name, dropout=0.2)
    before = staged()
    with torch.autocast("pinion", torch.bfloat16, enabled=autocast):
        loss = loss_of(model.to("pinion")(*(tensor.to("pinion") for tensor in inputs)))
    loss.backward()
    assert staged() == before


def train_graph_demo(device):
    graph = graphs.read_cora(CORA) if CORA.exists() else graphs.generate(nodes=2000)
    return train.run(graph, *train.split(graph, 0), torch.device(device), 10, 0).accuracy


def train_rating_demo(device):
    data = ratings.generate()
    return recommend.run(data, *recommend.split(data, 0), torch.device(device), 1, 0).rmse


@pytest.mark.usefixtures("clblast")
@pytest.mark.parametrize("demo", [train_graph_demo, train_rating_demo])
def test_the_demos_reach_the_cpus_quality_with_few_calls_staged(demo):
    before, run = staged(), calls_run()
    quality = demo("pinion")
    added = staged() - before
    assert added.total() < 0.02 * (calls_run() - run + added.total()), added
    assert quality == pytest.approx(demo("cpu"), abs=0.005)
