"""Plain PyTorch, with no daemon to start: python train_torch.py"""

import torch
from torch import nn

import h5feed.torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

train = h5feed.open("patterns.h5", items="/train")
loader = h5feed.torch.Loader(train, batch_size=64, shuffle=True, device=device)

model = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for epoch in range(3):
    for batch in loader:  # Each pass is the next epoch, in a new order.
        logits = model(batch["images"] / 128 - 1)
        loss = nn.functional.cross_entropy(logits, batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}  loss: {loss.item():.3f}")
