"""The `h5feed` command: a module for each subcommand.

Each imports what it needs only when it runs, so that `--help` is prompt and a daemon's workers
boot while the daemon itself still loads.
"""
