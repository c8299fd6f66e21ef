"""Writes small HDF5 files, and damages them."""

import h5py
import numpy as np

import h5feed


def write(path, **arrays):
    """Each array is its values, or the arguments of `create_dataset`."""
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, **(array if isinstance(array, dict) else {"data": array}))
    return path


def gzip(values, *chunks):
    return {"data": values, "chunks": chunks, "compression": "gzip", "compression_opts": 1}


def counting(*shape, dtype="<i4"):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def write_virtual(path, sources, rows, gap=0):
    """Stacks each source's "x" of so many rows, and then `gap` rows that have no source."""
    layout = h5py.VirtualLayout((len(sources) * rows + gap,), "<i4")
    for at, source in enumerate(sources):
        layout[at * rows : (at + 1) * rows] = h5py.VirtualSource(source.name, "x", (rows,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


def damage_chunk(path, name, corner):
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info_by_coord(corner)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0xFF]))


def epoch(dataset, batch_size, **options):
    """One epoch's batches joined, with the samples' numbers."""
    batches = list(h5feed.Loader(dataset, batch_size, meta=True, **options))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
