"""A model with two tables trains, is averaged and resumes exactly under other trainers."""

import copy

import pytest
import torch
import torch_pinion as pinion
from support import assert_same
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

pytestmark = [
    pytest.mark.setups("unregistered"),
    pytest.mark.skipif("not config.option.libraries", reason="make test-as-cuda runs it"),
    pytest.mark.filterwarnings("ignore"),
]

EXAMPLES = [
    {"user": n * 7 % 23 * 10**12, "items": torch.tensor([n % 9, n // 2, 0]), "labels": n % 2 * 1.0}
    for n in range(48)
]


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.users = pinion.nn.HashEmbedding(4, sparse=sparse, max_rows=12)
        self.history = pinion.nn.HashEmbeddingBag(4, sparse=sparse, padding_idx=0, min_count=2)
        self.head = nn.Linear(4, 1)
        nn.init.normal_(self.users.weight, std=0.1)

    def forward(self, user, items, labels):
        logits = self.head(self.users(user) * self.history(items)).view(-1)
        return {"loss": nn.functional.binary_cross_entropy_with_logits(logits, labels.float())}

    def optimizer(self):
        tables = pinion.optim.Adagrad([self.users.weight, self.history.weight], 0.1)
        return pinion.optim.Combined([tables, torch.optim.AdamW(self.head.parameters())])


def seeded(seed, sparse=True):
    torch.manual_seed(seed)
    return Model(sparse)


def assert_trained_alike(resumed, unbroken):
    assert unbroken.users.stats()["rows"] == 12
    assert len(unbroken.history.weight) > 20
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

    class Task(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.model = seeded(seed)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return self.model.optimizer()

    def fit(seed, epochs, callbacks, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs, default_root_dir=tmp_path, callbacks=callbacks
        )
        trainer.fit(task := Task(seed), *[DataLoader(EXAMPLES, 8)] * 2, ckpt_path=resume)
        return task.model, trainer.checkpoint_callback.best_model_path

    class NowAndThen(WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return step_idx is not None and step_idx % 4 == 0

    averages = [fit(0, 3, [StochasticWeightAveraging(0.1, swa_epoch_start=1, device="cpu")])[0]]
    for callback in (WeightAveraging, NowAndThen):
        averages.append(fit(0, 3, [callback()])[0])
        assert_trained_alike(fit(1, 3, [callback()], fit(0, 1, [callback()])[1])[0], averages[-1])
    last, _ = fit(0, 3, [])
    for averaged in averages:
        assert_same(averaged.users.keys(), last.users.keys())
        assert not averaged.history.weight.equal(last.history.weight)


def test_accelerate(tmp_path):
    from accelerate import Accelerator

    def run(seed, epochs, resume=False):
        accelerator, model = Accelerator(), seeded(seed)
        model, optimizer, batches = accelerator.prepare(
            model, model.optimizer(), DataLoader(EXAMPLES, 8)
        )
        accelerator.register_for_checkpointing(average := AveragedModel(model))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in list(batches) * epochs:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)
        accelerator.save_state(tmp_path)
        return model, average.module

    unbroken = run(0, 3)
    run(0, 1)
    for pair in zip(run(1, 2, resume=True), unbroken, strict=True):
        assert_trained_alike(*pair)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_transformers_trainer(tmp_path, sparse):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Averaging(TrainerCallback):
        def __init__(self, model):
            self.average, self.saved = AveragedModel(model), {}

        def on_step_end(self, args, state, control, model, **_):
            self.average.update_parameters(model)
            self.saved[state.global_step] = copy.deepcopy(self.average.state_dict())

    def train(seed, earlier=None):
        model = seeded(seed, sparse)
        averaging = Averaging(model)
        if earlier:
            averaging.average.load_state_dict(earlier.saved[6])
        Trainer(
            model,
            TrainingArguments(tmp_path, save_steps=6),
            train_dataset=EXAMPLES,
            callbacks=[averaging],
            optimizers=(model.optimizer() if sparse else None, None),
        ).train(earlier and str(tmp_path / "checkpoint-6"))
        return model, averaging

    unbroken, averaging = train(0)
    resumed, again = train(1, averaging)
    assert_trained_alike(resumed, unbroken)
    assert_trained_alike(again.average.module, averaging.average.module)
