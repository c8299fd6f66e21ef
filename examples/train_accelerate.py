"""Accelerate, with checkpoints that go on at the very next batch:

torchrun --nproc-per-node 2 train_accelerate.py
torchrun --nproc-per-node 2 train_accelerate.py checkpoints/step-40
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

import h5feed.torch

torch.manual_seed(0)
accelerator = Accelerator(cpu=not torch.cuda.is_available())

# The loader finds its rank and moves its batches, so it needs neither `prepare` nor, after a
# resume, `skip_first_batches`.
train = h5feed.open("patterns.h5", items="/train")
loader = h5feed.torch.Loader(train, batch_size=32, shuffle=True, device=accelerator.device)
accelerator.register_for_checkpointing(loader)

model = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
model, optimizer = accelerator.prepare(model, optimizer)

step = 0
if len(sys.argv) > 1:
    accelerator.load_state(sys.argv[1])
    step = int(sys.argv[1].rpartition("-")[2])

for epoch in range(loader.epoch, 3):
    for batch in loader:
        logits = model(batch["images"] / 128 - 1)
        loss = nn.functional.cross_entropy(logits, batch["labels"])
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        step += 1
        if step % 40 == 0:
            accelerator.save_state(f"checkpoints/step-{step}")
    accelerator.print(f"epoch {epoch}  loss: {loss.item():.3f}")

# Repeats pad the last step, and `gather_for_metrics` drops them.
test = h5feed.open("patterns.h5", items="/test")
right = []
with torch.no_grad():
    for batch in h5feed.torch.Loader(test, batch_size=32, device=accelerator.device):
        guesses = model(batch["images"] / 128 - 1).argmax(1)
        right += accelerator.gather_for_metrics(guesses == batch["labels"]).tolist()
accelerator.print(f"{sum(right)} of {len(right)} test images are right")

# A rank that exits while gloo's threads still hold its tensors can abort.
accelerator.wait_for_everyone()
accelerator.end_training()
