"""An image classifier from JPEGs, which are decoded in the first epoch only.

python make_photos.py
h5feed pack photos/train photos-train.h5 --encoded
h5feed pack photos/test photos-test.h5 --encoded
python train_jpeg.py
"""

import torch
from torch import nn

import h5feed.torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


def flip(sample, rng):
    if rng.random() < 0.5:
        sample["images"] = sample["images"][:, ::-1]
    return sample


def fields(resize):
    return {"images": {"path": "image", "decode": "image", "resize": resize}, "labels": "label"}


# The cache keeps each image with its shorter side at 40. The crop and the flip are new each epoch.
train = h5feed.open("photos-train.h5", fields=fields(40), crop=[32, 32], transform=flip)
test = h5feed.open("photos-test.h5", fields=fields([40, 40]))
loader = h5feed.torch.Loader(train, batch_size=32, shuffle=True, device=device)

model = nn.Sequential(
    *(nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def predict(batch):
    return model(batch["images"].permute(0, 3, 1, 2) / 128 - 1)  # The channels come last.


for epoch in range(3):
    total = 0.0
    for batch in loader:
        loss = nn.functional.cross_entropy(predict(batch), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}  loss: {total / len(loader):.3f}")

with torch.no_grad():
    batches = h5feed.torch.Loader(test, batch_size=100, device=device)
    right = sum((predict(batch).argmax(1) == batch["labels"]).sum().item() for batch in batches)
print(f"{right} of {len(test)} test images are right")
