"""Data-parallel PyTorch, fed by a daemon:

h5feed serve feed.toml &
torchrun --nproc-per-node 2 train_torchrun.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import h5feed.torch

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device, backend = "cuda", "nccl"
else:
    device, backend = "cpu", "gloo"
dist.init_process_group(backend)
torch.manual_seed(0)

# No DistributedSampler: a loader finds its rank, and reads only that rank's share.
train = h5feed.torch.Loader(h5feed.connect("train"), batch_size=32, shuffle=True, device=device)
test = h5feed.torch.Loader(h5feed.connect("test"), batch_size=32, device=device)

model = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for epoch in range(3):
    for batch in train:
        logits = model(batch["images"] / 128 - 1)
        loss = nn.functional.cross_entropy(logits, batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}  loss: {loss.item():.3f}")

# Without `shuffle`, each sample comes once, so the ranks' last batches may differ in size.
score = torch.zeros(2, dtype=torch.int64, device=device)
with torch.no_grad():
    for batch in test:
        right = model(batch["images"] / 128 - 1).argmax(1) == batch["labels"]
        score += torch.tensor([right.sum(), len(right)], device=device)
dist.all_reduce(score)
if dist.get_rank() == 0:
    print(f"{score[0]} of {score[1]} test images are right")

# A rank that exits while gloo's threads still hold its tensors can abort.
dist.barrier()
dist.destroy_process_group()
