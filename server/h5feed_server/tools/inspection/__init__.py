"""Explains files and configs, and proposes a config for bare files.

A file is surveyed into a `tree`, and `served` takes out what is only a format's bookkeeping.
Alike files form `families`, alike members `series` and equally long arrays `rows`. From these
follow the `layouts`, their `fields` and the `proposals`. The `figures` come from the daemon's own
catalog and plan. `report` gathers it all, and `as_text` writes it for people.
"""
