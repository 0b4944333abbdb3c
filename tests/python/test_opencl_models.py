"""Whole training steps on the opencl driver, in which no call may be staged."""

import functools
import re
from collections import Counter

import pytest
import step_models
import torch
import torch_pinion as pinion
from scripted_driver import DTYPES
from support import ROOT, path_with, run_python
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.setups("opencl")


def small_resnet(device, dropout):
    """ResNet's layers, without timm."""

    def block(inputs, outputs, size, stride):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    layers = *block(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1), *block(8, 8, 3, 1), *block(8, 16, 1, 2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)).to(
        device
    )
    images, labels = torch.randn(4, 3, 32, 32).to(device), torch.randint(5, (4,)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    return model, [optimizer], lambda: functional.cross_entropy(model(images), labels)


def small_gpt(device, dropout):
    """A causal transformer, without transformers."""
    words = nn.Embedding(50, 16)
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, dropout, "gelu", batch_first=True, norm_first=True
    )
    model = nn.ModuleList([words, layer]).to(device)
    tokens = torch.randint(50, (2, 9)).to(device)

    def loss():
        mask = torch.full((8, 8), -torch.inf, device=device).triu(1)
        scores = layer(words(tokens[:, :-1]), mask, is_causal=True) @ words.weight.T
        return functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())

    return model, [torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, fused=True)], loss


MODELS = {
    "small_resnet": small_resnet,
    "small_gpt": small_gpt,
    "lstm": functools.partial(step_models.lstm, width=16, length=5),
    "dlrm": lambda device, dropout: step_models.dlrm(device),
}
LIBRARIES = {
    "resnet": lambda device, dropout: step_models.resnet(device, batch=4, side=64),
    "distilgpt2": functools.partial(step_models.distilgpt2, length=16),
}


def losses(name, device, dropout=0.0, dtype=None):
    torch.manual_seed(0)
    step = step_models.stepper((MODELS | LIBRARIES)[name](device, dropout), device, dtype)
    before = Counter(pinion.fallback_counts())
    found = [step().item() for _ in range(3)]
    staged = Counter(pinion.fallback_counts()) - before
    assert not staged, (name, staged)
    return found


def check(name):
    expected = losses(name, "cpu")
    assert expected[2] < expected[0]
    assert losses(name, "pinion") == pytest.approx(expected, rel=1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        assert losses(name, "pinion", dtype=dtype) == pytest.approx(expected, rel=2e-2)
    for dtype in (None, torch.bfloat16):
        assert losses(name, "pinion", 0.1, dtype) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_stages_nothing_and_has_the_cpus_losses(name):
    check(name)


@pytest.mark.skipif("not config.option.libraries", reason="make test-as-cuda runs it")
@pytest.mark.parametrize("name", LIBRARIES)
def test_so_do_timms_resnet_and_distilgpt2(name):
    check(name)


def as_a_first_kernel(entry):
    """With no flags, and with half types only where the manual asks for them."""
    if not re.search(b"gather|scatter|index", entry.name):
        entry.types &= ~sum(1 << DTYPES.index(each) for each in (torch.float16, torch.bfloat16))
    entry.flags = 0


def test_the_manuals_short_list_is_enough(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", path_with(f"{ROOT}/tests/python:{ROOT}/benchmarks"))
    run_python(f"""
        import operator_lists, scripted_driver, test_opencl_models
        assert len(operator_lists.short_list()) < 50
        simple = test_opencl_models.as_a_first_kernel
        pinion.register(scripted_driver.opencl_with_only(operator_lists.short_list(), simple))
        for name in {[*MODELS, *LIBRARIES] if request.config.option.libraries else [*MODELS]}:
            test_opencl_models.check(name)
    """)


@pytest.mark.skipif("not config.option.libraries", reason="make test-as-cuda runs it")
@pytest.mark.parametrize("bf16", [False, True])
def test_the_transformers_trainer_resumes_exactly_with_dropout(bf16, tmp_path):
    run_python(f"""
        import transformers
        pinion.register("opencl")
        data = [dict(input_ids=x, labels=x) for x in torch.randint(99, (32, 8))]

        def train(checkpoint=None):
            torch.manual_seed(0)
            config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=1, n_head=2)
            model = transformers.GPT2LMHeadModel(config)
            options = dict(max_steps=6, save_steps=3, learning_rate=0.01, bf16={bf16}, report_to=[])
            arguments = transformers.TrainingArguments({str(tmp_path)!r}, **options)
            transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
            assert model.device.type == "pinion"
            return model.state_dict()

        torch.testing.assert_close(train(), train("{tmp_path}/checkpoint-3"), rtol=0, atol=0)
    """)
