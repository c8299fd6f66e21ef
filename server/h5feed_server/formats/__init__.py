"""What the arrays of a file mean, by the conventions of the library that wrote it.

Each format has one module, and `conventions` is the only way to them. Its answers are plain values
(`model`) that name no format, so neither the catalog nor `inspect` knows one.
"""
