"""Whole models, unchanged, against the CPU. Those from other packages skip without them."""

import copy

import pytest
import torch
from pyg_peer import import_pyg
from torch.nn import functional

pytestmark = pytest.mark.setups("host", "sim", "cuda")


def assert_trains_alike(model, inputs, labels):
    def train(device):
        trained = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.01, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            scores = trained(*(part.to(device) for part in inputs))
            functional.cross_entropy(scores, labels.to(device)).backward()
            optimizer.step()
        return [parameter.grad for parameter in trained.parameters()], trained.state_dict()

    torch.testing.assert_close(train("pinion"), train("cpu"), check_device=False)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_graph_networks_train(name):
    model = getattr(import_pyg().nn, name)(8, 16, num_layers=2, out_channels=3)
    inputs = (torch.randn(50, 8), torch.randint(50, (2, 200)))
    assert_trains_alike(model, inputs, torch.randint(3, (50,)))


@pytest.mark.setups("host", "sim")  # a GPU rounds too differently for so many layers
@pytest.mark.skipif("not config.option.libraries", reason="make test-as-cuda runs it")
def test_resnet_trains():
    model = pytest.importorskip("timm").create_model("resnet18", num_classes=10)
    assert_trains_alike(model, [torch.randn(4, 3, 64, 64)], torch.randint(10, (4,)))


def test_distilgpt2_generates_the_same_tokens(request):
    if not request.config.option.download:
        pytest.skip("downloads a model; pass --download")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def generate(device, **options):
        torch.manual_seed(0)
        prompt = tokenizer("A hash table turns keys into", return_tensors="pt").to(device)
        return model.to(device).generate(**prompt, max_new_tokens=20, **options).tolist()

    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        assert generate("pinion", **options) == generate("cpu", **options)
