"""Trains with other people's libraries, on the device that is named and on the CPU.

`python libraries.py DEVICE JOB...` fails unless each job has the same losses on both.
"""

import inspect
import sys
import tempfile
import textwrap

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def regression():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), DataLoader(
        data, 8, pin_memory=True
    )


def timm(device, waits=True):
    from timm import create_model
    from timm.data import loader

    torch.manual_seed(0)
    data = TensorDataset(
        torch.randint(256, (12, 3, 32, 32), dtype=torch.uint8), torch.randint(5, (12,))
    )
    model = create_model("test_resnet", num_classes=5).to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    prefetcher = loader.PrefetchLoader
    if not waits:
        source = textwrap.dedent(inspect.getsource(prefetcher))
        head, _, tail = source.rpartition("wait_stream(")
        exec(f"{head}__eq__({tail}", names := dict(vars(loader)))
        prefetcher = names["PrefetchLoader"]
    for images, labels in prefetcher(
        DataLoader(data, 4, pin_memory=True), device=torch.device(device)
    ):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    return losses


def timm_without_its_wait(device):
    return timm(device, waits=False)


def lightning(device, precision="32-true"):
    import lightning

    losses, (model, loader) = [], regression()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            out = self.model(batch[0])
            assert out.dtype == (torch.float32 if precision == "32-true" else torch.bfloat16)
            losses.append(nn.functional.mse_loss(out, batch[1]))
            self.log("loss", losses[-1])
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    (module := Module()).model = model
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "accelerator": "gpu" if device == "cuda" else device,
            "devices": 1,
            "precision": precision,
        }
        options |= {"default_root_dir": folder, "enable_progress_bar": False}
        (first := lightning.Trainer(max_epochs=1, **options)).fit(module, loader)
        saved = first.checkpoint_callback.best_model_path
        lightning.Trainer(max_epochs=2, **options).fit(module, loader, ckpt_path=saved)
    return losses


def lightning_mixed(device):
    return lightning(device, "bf16-mixed")


def accelerate(device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator, losses, (model, loader) = Accelerator(cpu=device == "cpu"), [], regression()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), loader
    )
    for x, y in loader:
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), y))
        accelerator.backward(losses[-1])
        optimizer.step()
    return losses


def trainer(device):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 8))]
    losses = []
    model.register_forward_hook(lambda _, __, out: losses.append(out.loss))
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "use_cpu": device == "cpu",
            "max_steps": 4,
            "save_steps": 2,
            "learning_rate": 0.01,
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, report_to=[], **options
        )
        job = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        job.train()
        job.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        job.evaluate()
    return losses


def main(device, *jobs):
    for job in jobs:
        losses = globals()[job](device)
        assert {loss.device.type for loss in losses} == {device}
        expected = globals()[job]("cpu")
        tolerance = 2e-2 if "mixed" in job else 1e-4
        torch.testing.assert_close(
            losses, expected, check_device=False, atol=tolerance, rtol=tolerance
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
