"""The `h5feed` command, and what its subcommands do. Only these use the client."""
