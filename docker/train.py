"""Stands in for a training script in compose.yaml: one shuffled epoch of the dataset "train"."""

import h5feed

with h5feed.connect("train") as dataset:
    loader = h5feed.Loader(dataset, batch_size=64, shuffle=True, meta=True)
    samples = sum(len(batch["_index"]) for batch in loader)
    print(f"Read {samples} samples of {list(dataset.fields)} in {len(loader)} batches.")
