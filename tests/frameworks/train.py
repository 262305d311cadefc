"""Trains one model on two ranks with a framework, and saves each rank's weights and backend.

    train.py FRAMEWORK FOLDER [init]

It knows nothing of commlayer, unless the last word has it call init() first.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

framework, folder, *calls_init = sys.argv[1:]
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(32, 4), torch.randn(32, 1))


class Model(torch.nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


MODEL = Model(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=0.1, momentum=0.9)


def save():
    torch.save((MODEL.state_dict(), str(dist.get_backend())), Path(folder) / f"{dist.get_rank()}.pt")


def loop(model, optimizer, batches, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(*batch)["loss"])
        optimizer.step()
    save()


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(*batch)["loss"], sync_dist=True)
            return loss

        def configure_optimizers(self):
            return OPTIMIZER

        def on_train_end(self):
            save()

    (module := Module()).model = MODEL
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=folder)
    trainer.fit(module, DataLoader(DATA, 4))


def fabric():
    from lightning import Fabric

    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    loop(*fabric.setup(MODEL, OPTIMIZER), fabric.setup_dataloaders(DataLoader(DATA, 4)), fabric.backward)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loop(*accelerator.prepare(MODEL, OPTIMIZER, DataLoader(DATA, 4)), accelerator.backward)
    assert len(accelerator.gather(torch.ones(1))) == 2
    accelerator.end_training()


def transformers():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(folder, per_device_train_batch_size=4, use_cpu=True, report_to="none")
    samples = [{"x": x, "labels": labels} for x, labels in DATA]
    Trainer(MODEL, arguments, train_dataset=samples, optimizers=(OPTIMIZER, None)).train()
    save()


def ignite():
    import ignite.distributed as idist

    with idist.Parallel(None if calls_init else "gloo") as parallel:
        parallel.run(
            lambda _: loop(
                idist.auto_model(MODEL), idist.auto_optim(OPTIMIZER), idist.auto_dataloader(DATA, batch_size=8)
            )
        )


if calls_init:
    import commlayer

    commlayer.init()
globals()[framework]()
