"""TorchRec's own model and inputs. See docs/contributing.md for an environment that has it."""

import copy
import importlib.util

import pytest
import torch
import torch_pinion as pinion
from torch_pinion.nn import HashEmbeddingBagCollection

pytestmark = [
    pytest.mark.setups("unregistered"),
    pytest.mark.skipif(importlib.util.find_spec("torchrec") is None, reason="TorchRec is absent"),
]

ROWS, EXAMPLES = 50, 32
FEATURES = ["item", "user", "seen"]


def make_pair(is_weighted):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

    pooling = PoolingType.SUM if is_weighted else PoolingType.MEAN
    configs = [
        EmbeddingBagConfig(ROWS, 8, "user"),
        EmbeddingBagConfig(ROWS, 8, "item_table", feature_names=["seen", "item"], pooling=pooling),
    ]
    ours = HashEmbeddingBagCollection.from_configs(copy.deepcopy(configs), is_weighted)
    theirs = EmbeddingBagCollection(configs, is_weighted)
    for name, bag in theirs.embedding_bags.items():
        ours.tables[name].update(torch.arange(ROWS), bag.weight.detach())
    return ours, theirs


def random_batch(is_weighted):
    from torchrec import KeyedJaggedTensor

    lengths = torch.randint(4, (len(FEATURES) * EXAMPLES,), dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    weights = torch.rand(len(ids)) if is_weighted else None
    return KeyedJaggedTensor(FEATURES, ids, weights, lengths)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_dlrm_trains_unedited_with_the_losses_that_it_has_on_torchrec(fused, is_weighted):
    from torchrec.datasets.utils import Batch
    from torchrec.models.dlrm import DLRM, DLRMTrain

    batches = [
        Batch(torch.randn(EXAMPLES, 5), random_batch(is_weighted), torch.randint(2, (EXAMPLES,)))
        for _ in range(3)
    ]
    losses = []
    for collection in make_pair(is_weighted):
        torch.manual_seed(1)
        model = DLRMTrain(DLRM(collection, 5, [16, 8], [16, 1]))
        is_ours = isinstance(collection, HashEmbeddingBagCollection)
        optimizer = (
            pinion.optim.Adagrad(model.parameters(), 0.05, eps=1e-4, fused=fused)
            if is_ours
            else torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-4)
        )
        losses.append([])
        for batch in batches * 8:
            loss, _ = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0][-1] < losses[0][2] / 2


@pytest.mark.parametrize("is_weighted", [False, True])
def test_its_inputs_give_its_results_also_when_compiled(is_weighted):
    ours, theirs = make_pair(is_weighted)
    batch = random_batch(is_weighted)
    expected = theirs(batch)
    compiled = torch.compile(ours.eval(), fullgraph=True, backend="aot_eager")
    for out in ours(batch), ours(batch.to_dict()), compiled(batch):
        assert (out.keys(), out.length_per_key()) == (expected.keys(), expected.length_per_key())
        torch.testing.assert_close(out.to_dict(), expected.to_dict())
