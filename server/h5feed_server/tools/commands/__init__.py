"""The `h5feed` command: its subcommands, with their options.

Each imports what it needs only when it runs, so that `--help` is prompt and a daemon's workers
boot while the daemon itself still loads.
"""
