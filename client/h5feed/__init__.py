"""Shuffled, resumable batches from HDF5 files."""

from h5feed_protocol.errors import ConfigError, DataError, Error

__all__ = ["ConfigError", "DataError", "Error"]
