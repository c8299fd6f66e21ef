"""The one way of a batch through a worker: a chain of stages, each drawing on the one before.

    select -> decode and prepare, kept as records -> crop -> transform -> batch_transform

A stage that a dataset lacks is not in its chain, and the last one writes into the slot.
`normalize` is no pass of its own: it is how the stage before `batch_transform` writes.
"""
