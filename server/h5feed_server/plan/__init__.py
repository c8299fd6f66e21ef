"""Which bytes go where. Everything here is a pure function of the catalog, and does no I/O.

Rows, items, windows and crops differ only in how a sample becomes boxes (`samples`, `boxes`).
Past that point one code path serves them all.
"""
