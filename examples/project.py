"""A whole project: split, normalize, train, and store the validation set's predictions.

torchrun --nproc-per-node 2 project.py

Kill it at any moment and run it again. It ends with the weights and the file of an unbroken run.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import h5feed.torch


def augment(sample, rng):
    return sample | {"x": sample["x"] * rng.uniform(0.95, 1.05, (3, 1, 1)).astype("float32")}


if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device, backend = "cuda", "nccl"
else:
    device, backend = "cpu", "gloo"
dist.init_process_group(backend)
torch.manual_seed(0)

data = h5feed.open("project.toml")
train, val = data.split([0.9, 0.1], stratify="label")
scale = {"x": train.statistics("x", per_axis=0)}
train, val = train.view(normalize=scale, transform=augment), val.view(normalize=scale)

loader = h5feed.torch.Loader(train, 32, shuffle=True, device=device)
model = nn.Sequential(nn.Flatten(), nn.Linear(768, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
parts = {"model": model, "optimizer": optimizer, "loader": loader}

checkpoint = Path("checkpoints/project.pt")
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)


def save():
    """The checkpoint is replaced in one step, so that a kill never leaves half of one."""
    if dist.get_rank() == 0:
        checkpoint.parent.mkdir(exist_ok=True)
        new = checkpoint.with_suffix(".new")
        torch.save({name: part.state_dict() for name, part in parts.items()}, new)
        new.replace(checkpoint)


parallel = nn.parallel.DistributedDataParallel(model)
for epoch in range(loader.epoch, 3):
    for step, batch in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(parallel(batch["x"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            save()
    save()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}  loss: {loss.item():.3f}")

with h5feed.Results("predictions.h5", val) as results, torch.no_grad():
    for batch in h5feed.torch.Loader(val, 32, indices=results.missing, meta=True, device=device):
        results.write(batch, score=model(batch["x"]))
dist.barrier()  # The last rank to close has made the file.

if dist.get_rank() == 0:
    scored = h5feed.zip([val, h5feed.open("predictions.h5")])
    right = scored.column("score").argmax(1) == scored.column("label")
    print(f"{right.sum()} of {len(right)} validation images are right")
dist.destroy_process_group()
