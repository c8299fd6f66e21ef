"""A small ResNet on a GPU, in a loop that ends each step with `loss.item()`.

That call leaves the GPU idle until the next batch is there, so any copy that was not made during
the step shows in the step rate.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import data
from benchmarks.daemon import WORKERS, serve
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio
from benchmarks.peers import dataloader
from benchmarks.peers.readers import Rows
from benchmarks.trainer import Batch, Stream, endless

CLASSES, STEPS, LEAD_IN = 10, 100, 10
ON_DEVICE = "data on the device"


def _training_step(device: str) -> Callable[[Batch], float]:
    """One step of a ResNet of 18 layers."""
    import torch
    from torch import nn

    def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Residual(nn.Module):
        """Two convolutions, and a shortcut around them."""

        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = layer(inputs, outputs, 3, stride), layer(outputs, outputs, 3)
            self.shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    blocks = itertools.starmap(Residual, itertools.pairwise(widths))
    model = nn.Sequential(*stem, *blocks, *head).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Batch) -> float:
        x, y = (batch[name].to(device, non_blocking=True) for name in ("x", "y"))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.permute(0, 3, 1, 2) / 255), y % CLASSES)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _train(step: Callable[[Batch], float], stream: Stream, steps: int) -> tuple[float, float]:
    """Steps a second, and the percentage of the time that was spent in `next()`."""
    for batch in itertools.islice(stream, min(LEAD_IN, steps)):
        step(batch)
    waited, began = 0.0, time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(stream)
        waited += time.perf_counter() - asked
        step(batch)
    seconds = time.perf_counter() - began
    return steps / seconds, 100 * waited / seconds


def race_on(device: str, bench: Bench) -> Iterator[Figure]:
    import h5feed.torch

    stack, step = data.IMAGES.warmed(bench), _training_step(device)
    train = functools.partial(_train, step, steps=bench.scaled(STEPS))
    reader = Rows(stack.path(bench), stack.fields)
    peers: dict[str, Stream] = {
        f"{workers} workers, by {'batch' if by_batch else 'sample'}": endless(
            dataloader.build(reader, stack.batch_size, workers, by_batch, pin_memory=True)
        )
        for workers, by_batch in itertools.product((0, WORKERS), (False, True))
    }
    set_up = max(peers, key=lambda name: train(peers[name])[0])
    with (
        serve(stack.config(bench)) as daemon,
        daemon.connect() as dataset,
        h5feed.torch.Loader(dataset, stack.batch_size, shuffle=True, device=device) as loader,
    ):
        streams: dict[str, Any] = {"pinned DataLoader": peers[set_up], "h5feed": endless(loader)}
        streams[ON_DEVICE] = itertools.repeat(next(streams["h5feed"]))

        def run() -> dict[str, float]:
            seen = {}
            for name, stream in streams.items():
                seen[name], seen[f"{name}: waiting"] = train(stream)
            return seen

        seen = bench.medians(run)
    for name in streams:
        yield Figure(name, seen[name], "steps/s", note=set_up * ("DataLoader" in name))
        yield Figure(f"{name}: waiting", seen[f"{name}: waiting"], "%")
    yield ratio(f"h5feed over {ON_DEVICE}", seen["h5feed"], seen[ON_DEVICE], at_least=0.99)
    yield ratio("h5feed over the DataLoader", seen["h5feed"], seen["pinned DataLoader"])


@case
def gpu(bench: Bench) -> Iterator[Figure]:
    """A ResNet-18 on images in batches of 64: its step rate, and its wait for data"""
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no GPU")
    return race_on("cuda", bench)
