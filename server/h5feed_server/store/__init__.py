"""The only code that touches data files: their versions, their bytes and their h5py handles.

A data file is local (`local`) or behind a URL (`remote`). `files.OpenFiles` gives either kind.
"""
