"""A dataset's samples and fields, joined from its files' indexes.

The result is a few flat arrays that all workers share (`model`), so that most reads never open a
file through HDF5 again.
"""
