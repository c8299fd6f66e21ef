"""Whatever is costly is made once, and kept under one key.

A *block* is the result of a *producer* (`producers`) on part of one array. `policy` says which
blocks are worth keeping and in which tier, and `keys` names them. The memory tier is `table` and
`arena`, which the dispatcher owns. The disk tier is `disk`, which the workers use by themselves.

A *record* is one sample after `decode` and `prepare`. Its size is known only once it is made, so it
has modules of its own for the same jobs: `record_keys`, `record_table` and `record_files`, and
`record_format` for its bytes.
"""
