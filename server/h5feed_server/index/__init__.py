"""What one file holds: its items, and its arrays' shapes, chunk tables and attributes.

HDF5 is asked in the workers (`queries`, `scan`), once for each version of a file. The answers are
plain values (`model`), which `indexer` saves and loads again. Nothing here knows of datasets.
"""
