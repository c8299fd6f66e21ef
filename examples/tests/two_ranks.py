"""One of the ranks that test_ranks.py starts. It writes down what each framework was given.

All cases share one launch, because importing the frameworks takes longer than running them.
"""

import functools
import json
import os
import sys
from pathlib import Path

import accelerate
import keras
import lightning
import torch
import torch.distributed as dist
import transformers

import h5feed.keras
import h5feed.torch

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[2])
dataset = h5feed.open(sys.argv[1], fields=["index", "x", "y"], workers=1)
Loader = functools.partial(h5feed.torch.Loader, dataset)


class KerasWitness(keras.Model):
    def __init__(self, notes):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.note = lambda stage, x: notes[stage].extend(x[:, 0].int().tolist())

    def call(self, x):
        return x * self.scale

    def train_step(self, data):
        self.note("trained", data[0])
        return super().train_step(data)

    def test_step(self, data):
        self.note("validated", data[0])
        return super().test_step(data)


def under_keras(notes, size, seed):
    model = KerasWitness(notes)
    model.compile(keras.optimizers.SGD(0.0), "mae")
    train = h5feed.keras.Loader(dataset, size, x="x", y="y", shuffle=True, seed=seed)
    validation = h5feed.keras.Loader(dataset, size, x="x", y="y", indices=range(49))
    model.fit(train, validation_data=validation, epochs=2, verbose=0)


class LightningWitness(lightning.LightningModule):
    def __init__(self, notes):
        super().__init__()
        self.layer, self.notes = torch.nn.Linear(1, 1), notes

    def training_step(self, batch):
        self.notes["trained"] += batch["index"].tolist()
        return self.layer(batch["x"]).sum()

    def validation_step(self, batch):
        self.log("mean", batch["x"].mean(), on_step=True, sync_dist=True, batch_size=1)
        if not self.trainer.sanity_checking:
            self.notes["validated"] += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def under_lightning(notes, size, seed):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    train, validation = Loader(size, shuffle=True, seed=seed), Loader(size, indices=range(49))
    trainer.fit(LightningWitness(notes), train, validation)


def under_accelerate(notes, size, seed):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    train, validation = Loader(size, shuffle=True, seed=seed), Loader(size, indices=range(49))
    for _ in range(2):
        for batch in train:
            accelerator.backward(model(batch["x"]).sum())
            notes["trained"] += batch["index"].tolist()
        # Both ranks gather all samples, so each notes half of them.
        notes["validated"] += gathered(accelerator, validation)[RANK::2]


class TrainerWitness(torch.nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.layer, self.notes = torch.nn.Linear(1, 1), notes

    def forward(self, index, x, y, **_):
        if self.training:
            self.notes["trained"] += index.tolist()
        return {"loss": self.layer(x).sum(), "logits": index}


def hugging_face(notes, train, validation, metrics=None, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return train

        def get_eval_dataloader(self, _=None):
            return validation

        get_test_dataloader = get_eval_dataloader

    arguments = transformers.TrainingArguments(
        FOLDER / "trainer",
        use_cpu=True,
        label_names=["y"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return Trainer(TrainerWitness(notes), arguments, eval_dataset=dataset, compute_metrics=metrics)


def under_the_trainer(notes, size, seed):
    def metrics(output):
        notes["validated"] += output.predictions.tolist()[RANK::2]
        return {}

    train, validation = Loader(size, shuffle=True, seed=seed), Loader(size, indices=range(49))
    options = {"num_train_epochs": 2, "eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    hugging_face(notes, train, validation, metrics, **options).train()


def gathered(accelerator, loader):
    return [n for batch in loader for n in accelerator.gather_for_metrics(batch["index"]).tolist()]


def evaluations(count, size, **options):
    loader = Loader(size, indices=range(count), **options)
    found = {"gather_for_metrics": gathered(accelerate.Accelerator(cpu=True), loader)}

    def metrics(output, compute_result):
        found.setdefault("batches", []).extend(output.predictions.tolist())
        if compute_result:
            found["evaluate"] = found.pop("batches")
        return {}

    hugging_face({}, None, loader, metrics, batch_eval_metrics=True).evaluate()
    found["predict"] = hugging_face({}, None, loader).predict(dataset).predictions.tolist()
    return found


def synchronised_steps(shuffle, taken):
    """Seven steps accumulate by threes. After each, a pass is left after `taken` calls."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    steps, kept = [], []
    for step, _ in enumerate(Loader(4, shuffle=shuffle), 1):
        gathered(accelerator, Loader(16))
        with accelerator.accumulate():
            steps += [step] * accelerator.sync_gradients
        kept.append(iter(Loader(16)))
        for _ in range(taken):
            next(kept[-1], None)
    return steps


dist.init_process_group("gloo")
report = {}
# An Accelerator changes how later passes end, so the frameworks that make none come first.
frameworks = under_keras, under_lightning, under_accelerate, under_the_trainer
for number, framework in enumerate(frameworks):
    report[framework.__name__] = notes = {"trained": [], "validated": []}
    framework(notes, 8, seed=42)
    try:
        # In an epoch of one step, both ranks raise before either waits in a collective call.
        framework({"trained": [], "validated": []}, 25 + number, seed=42 + RANK)
    except ValueError as error:
        notes["error"] = str(error)
    dist.barrier()

report["evaluations"] = {
    "50": evaluations(50, 8),
    "49": evaluations(49, 8),
    "48": evaluations(48, 8),
    "47": evaluations(47, 8),
    "1": evaluations(1, 8),
    "49 singly": evaluations(49, 1),
    "49 with meta": evaluations(49, 8, meta=True),
}
report["unsplit"] = gathered(accelerate.Accelerator(cpu=True), Loader(8, world_size=1))
report["shuffled"] = [synchronised_steps(True, taken) for taken in range(4)]
report["unshuffled"] = [synchronised_steps(False, taken) for taken in range(4)]
(FOLDER / f"{RANK}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
