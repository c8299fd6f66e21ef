"""`Dataset.debug`, the one call that loads the server's stages into the trainer's process."""

from collections.abc import Sequence
from typing import Any

from h5feed._dataset.parts import Part, partner_draws, seed_at
from h5feed_protocol.messages import Read, Start
from h5feed_protocol.permutation import Indices


def read_here(
    parts: Sequence[Part], seed: int, epoch: int, place: int, indices: Indices, as_samples: bool
) -> dict[str, Any]:
    served, samples, _ = parts[place]
    connector, opened = served.connector, served.opened
    if not connector.definition:
        raise ValueError(
            "a daemon's code runs only in its workers; for debug, open its config with "
            'h5feed.open("feed.toml")'
        )
    if not len(indices):
        return served.read(indices, as_samples)
    from h5feed_server.tools.debugging import batch_made_here

    start = Start(opened.plan, seed=seed_at(place, seed), as_samples=as_samples)
    draws = partner_draws(parts[0].samples.at(indices)) if place else None
    read = Read(0, len(indices), epoch, indices=samples.at(indices), draws=draws)
    return batch_made_here(connector.definition, connector.view, opened, start, read)
