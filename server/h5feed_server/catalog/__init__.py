"""Which samples exist, and where their bytes are.

HDF5 is asked once, in parallel (`items`, `scan`). The answers become a few flat arrays that all
workers share (`model`), so that most reads never open a file through HDF5 again.
"""
