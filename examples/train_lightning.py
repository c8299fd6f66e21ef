"""Lightning on two ranks, with checkpoints that go on at the very next batch:

python train_lightning.py
python train_lightning.py checkpoints/step=40.ckpt
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import h5feed.torch


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        logits = self.net(batch["images"] / 128 - 1)
        loss = nn.functional.cross_entropy(logits, batch["labels"])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(logits))
        return loss

    def validation_step(self, batch):
        right = self.net(batch["images"] / 128 - 1).argmax(1) == batch["labels"]
        self.log("accuracy", right.float().mean(), sync_dist=True, batch_size=len(right))

    def on_train_epoch_end(self):
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        self.print(f"epoch {self.current_epoch}  loss: {loss:.3f}  accuracy: {accuracy:.3f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


torch.manual_seed(0)

# Both ranks run these lines, and share one server. Lightning moves the batches to the device.
train = h5feed.open("patterns.h5", items="/train")
loader = h5feed.torch.Loader(train, batch_size=32, shuffle=True)
validation = h5feed.torch.Loader(h5feed.open("patterns.h5", items="/test"), batch_size=32)

trainer = lightning.Trainer(
    devices=2,
    strategy="ddp",
    max_epochs=3,
    logger=False,
    enable_progress_bar=False,
    callbacks=[  # Lightning saves the loader's position with the model.
        ModelCheckpoint("checkpoints", "{step}", save_top_k=-1, every_n_train_steps=40),
        ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1),
    ],
)
trainer.fit(Classifier(), loader, validation, ckpt_path=sys.argv[1] if len(sys.argv) > 1 else None)
