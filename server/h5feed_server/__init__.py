"""The daemon and the `h5feed` command. Internal: users reach it through the command alone.

A request flows one way: config, catalog, plan, storage, and out through the workers. `schedule`
decides what runs when, and `daemon` connects it to sockets and processes.
"""
