"""TensorSocket: one DataLoader whose batches are broadcast to every job.

As shipped its producer listens on every interface and has no setting for that, so the module's
address constant is replaced with loopback's before any socket exists.
"""

import functools
import logging
import multiprocessing
import pickle
import signal
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler

from benchmarks.daemon import WORKERS, free_port
from benchmarks.peers import dataloader
from benchmarks.peers.readers import Reader
from benchmarks.processes import Start, together
from benchmarks.trainer import endless, rate

LOOPBACK = "tcp://127.0.0.1"


def _as_handles(tensors: tuple[object, ...]) -> bytes:
    """Send shared memory's handles, as it does for CUDA. By default it copies CPU tensors."""
    return bytes(ForkingPickler.dumps(tensors))


def rates(reader: Reader, batch_size: int, steps: Sequence[float], seconds: float) -> list[float]:
    """The samples a second of jobs whose training steps take `steps` seconds."""
    logging.basicConfig()  # Or the import turns on debug logging for everything.
    import torch
    from tensorsocket import consumer, producer

    if not all(hasattr(module, "LOCALHOST") for module in (producer, consumer)):
        raise RuntimeError("this TensorSocket cannot be kept to loopback")
    producer.LOCALHOST = consumer.LOCALHOST = LOOPBACK
    ports = {
        "port": free_port(),
        "ack_port": free_port(),
        "heart_ports": (free_port(), free_port()),
    }

    def produce() -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # An orderly exit ends the workers.
        torch.set_num_threads(1)
        loader = dataloader.build(reader, batch_size, WORKERS, by_batch=True)
        loader.collate_fn = lambda batch: tuple(map(torch.from_numpy, batch.values()))
        source = producer.TensorProducer(
            loader, pack_fn=_as_handles, producer_batch_size=2, **ports
        )
        # A late job would sit out the epoch. Polling also sends this socket's subscription,
        # without which the first acknowledgements are lost and the producer never recovers.
        while len(source.hb.consumers) < len(steps):
            source.ack_socket.poll(50)
        while True:
            for _ in source:
                pass

    def consume(step: float, start: Start) -> float:
        start()
        batches = consumer.TensorConsumer(batch_size=batch_size, unpack_fn=pickle.loads, **ports)
        return rate(({"x": batch[0]} for batch in endless(batches)), seconds, step)

    process = multiprocessing.get_context("fork").Process(target=produce)
    process.start()
    try:
        return together([functools.partial(consume, step) for step in steps])
    finally:
        process.terminate()
        process.join(10)
        process.kill()
