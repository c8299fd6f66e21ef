"""`Dataset.debug`, the one call that loads the server's stages into the trainer's process."""

from typing import Any

from h5feed._dataset.parts import Served
from h5feed_protocol.messages import Read, Start
from h5feed_protocol.permutation import Indices


def read_here(
    seed: int, epoch: int, served: Served, indices: Indices, as_samples: bool
) -> dict[str, Any]:
    connector, opened = served.connector, served.opened
    if not connector.definition:
        raise ValueError(
            "a daemon's code runs only in its workers; for debug, open its config with "
            'h5feed.open("feed.toml")'
        )
    if not len(indices):
        return served.read(indices, as_samples)
    from h5feed_server.tools.debugging import batch_made_here

    start = Start(opened.plan, seed=seed, as_samples=as_samples)
    read = Read(0, len(indices), epoch, indices=indices)
    return batch_made_here(connector.definition, connector.view, opened, start, read)
