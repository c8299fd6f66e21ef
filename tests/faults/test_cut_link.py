import subprocess
import sys
from pathlib import Path

import pytest

from tests.namespaces import INTERFACE, linked_hosts

TRAINER = """
import h5feed, sys
from tests.faults.streams import LENGTH, digest, endless, loader_of

loader = loader_of(h5feed.connect("noisy", sys.argv[1], timeout=float(sys.argv[2])))
for number, batch in zip(range(LENGTH), endless(loader)):
    print(digest(batch), flush=True)
    if number == 9:
        input()
print(loader.stats["reconnects"])
"""


@pytest.mark.slow
def test_a_stream_is_unchanged_by_a_cut_link_and_the_timeout_holds(serve, datasets, undisturbed):
    with linked_hosts() as (near, far):
        address = f"tcp://{far.address}:7555"
        serve(datasets, prefix=far.prefix, listen=[address], insecure=True, workers=1)
        # The second gives up after TCP has, and its end is the sign to mend the link.
        patient, impatient = trainers = [
            subprocess.Popen(
                [*near.prefix, sys.executable, "-c", TRAINER, address, timeout],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                cwd=Path(__file__).parents[2],
            )
            for timeout in ("60", "7")
        ]
        try:
            before = [[one.stdout.readline().strip() for _ in range(10)] for one in trainers]
            far.ip(f"link set {INTERFACE} down")
            print(file=patient.stdin, flush=True)
            output = impatient.communicate("\n", timeout=15)[1]
            assert f"ServerUnavailable: no daemon answered within 7 s at {address}" in output
            far.ip(f"link set {INTERFACE} up")
            *after, reconnects = patient.stdout.read().splitlines()
        finally:
            for trainer in trainers:
                trainer.kill()
                trainer.wait()
    assert before[0] + after == undisturbed["noisy"]
    assert int(reconnects) >= 1
