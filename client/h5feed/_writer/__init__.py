"""Writing HDF5 that is fast to shuffle: samples → arrays → a draft → the disk.

`Results` collects rows in journals first, and then gives them to a `Writer` in order.
This package loads h5py, so `h5feed` imports it on first use only.
"""

from h5feed._writer.results import Results
from h5feed._writer.writer import Writer

__all__ = ["Results", "Writer"]
