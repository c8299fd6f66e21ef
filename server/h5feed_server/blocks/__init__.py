"""Whatever is costly is made once, and kept under one key.

A *block* is the result of a *producer* (`producers`) on part of one array. `policy` says which
blocks are worth keeping and in which tier, and `keys` names them. The memory tier is `table` and
`arena`, which the dispatcher owns. The disk tier is `disk`, which the workers use by themselves.
"""
