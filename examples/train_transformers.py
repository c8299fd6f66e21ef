"""Hugging Face's Trainer, with checkpoints that go on at the very next batch:

python train_transformers.py
python train_transformers.py checkpoints/checkpoint-40
"""

import sys

import torch
import transformers

import h5feed.torch


def inputs(batch):
    return {"pixel_values": batch["images"][:, None] / 128 - 1, "labels": batch["labels"]}


class Classifier(torch.nn.Module):
    """The smallest model that a Trainer takes: it is given a batch's keys, and returns a loss."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16 * 16, 10)

    def forward(self, pixel_values, labels):
        logits = self.linear(pixel_values.flatten(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        train = h5feed.open("patterns.h5", items="/train")
        size, seed = self.args.per_device_train_batch_size, self.args.seed
        return h5feed.torch.Loader(train, size, shuffle=True, seed=seed, map=inputs)


torch.manual_seed(0)
arguments = transformers.TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=64,
    num_train_epochs=3,
    learning_rate=0.03,
    save_steps=40,
    logging_strategy="epoch",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(Classifier(), arguments)
trainer.train(resume_from_checkpoint=sys.argv[1] if len(sys.argv) > 1 else None)

for entry in trainer.state.log_history[:-1]:
    print(f"epoch {entry['epoch']:.0f}  loss: {entry['loss']:.3f}")
