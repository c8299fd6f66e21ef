"""Ctrl-C and `break` are prompt and clean, and a pass can go on after either."""

import itertools
import signal
import sys
import threading

import numpy as np
import pytest

from h5feed import Loader, ServerUnavailable
from tests.client.data import HOSTILE, ROWS, labels, order
from tests.client.trainers import Script, run_script


class Interrupt(BaseException):
    pass


def interrupted(call, after):
    """Whether `call` was stopped at that many calls and returns within the client."""
    events = itertools.count()

    def hook(frame, event, _):
        # What Python calls for a dying object cannot raise into the program.
        dying = {"_close"} & {frame.f_code.co_name, frame.f_back.f_code.co_name}
        ours = frame.f_globals.get("__name__", "").startswith("h5feed.") and not dying
        if ours and event in ("call", "c_return") and next(events) == after:
            raise Interrupt

    sys.setprofile(hook)
    try:
        call()
    except Interrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.fixture
def alarm():
    """`alarm()` interrupts whatever runs 50 ms later."""

    def interrupt(*_):
        raise Interrupt

    handler = signal.signal(signal.SIGUSR1, interrupt)
    main = threading.main_thread().ident
    yield lambda: threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGUSR1]).start()
    signal.signal(signal.SIGUSR1, handler)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "prefetch"), [("rows", 1), ("hostile", 3)])
def test_an_interrupt_anywhere_in_next_mixes_up_no_batch(connect, name, prefetch):
    loader = Loader(connect(name), 16, shuffle=True, fixed_epoch=0, prefetch=prefetch)
    expected = order(loader)
    for after in itertools.count():
        next(batches := iter(loader))
        if not interrupted(batches.__next__, after):
            break
        position = loader.state_dict()["position"]
        assert position in (16, 32)
        assert order(itertools.islice(batches, 2)) == expected[position : position + 32], after
    assert after > 20


@pytest.mark.slow
def test_an_interrupt_anywhere_in_direct_access_mixes_up_no_batch(rows):
    for after in itertools.count():
        assert labels(rows[4:8]) == [4, 5, 6, 7]
        if not interrupted(lambda: rows[:4], after):
            break
    assert after > 20


def test_an_interrupted_wait_loses_nothing_that_a_sampler_has_given(connect, gate, alarm):
    sampler = ([at, at + 1] for at in range(4, 60, 2))
    batches = iter(Loader(connect("gated"), batch_sampler=sampler))
    with pytest.raises(Interrupt):
        alarm()
        next(batches)
    gate.unlink()
    assert order(batches) == list(range(4, 60))


@pytest.mark.slow
def test_a_pass_goes_on_after_its_daemon_was_unavailable(serve, daemon):
    own = serve({"rows": {"files": daemon.folder / "rows.h5"}}, workers=1)
    with own.connect("rows", timeout=1) as rows:
        batches, seen = iter(Loader(rows, 4, prefetch=2)), []
        own.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ServerUnavailable):
            for batch in batches:
                seen += labels(batch)
        own.process.send_signal(signal.SIGCONT)
        assert seen + order(batches) == list(range(ROWS))


def test_an_iterator_that_was_interrupted_is_not_followed_from_elsewhere(rows):
    def sampler():
        yield from np.arange(8).reshape(4, 2)
        raise Interrupt

    batches = iter(Loader(rows, batch_sampler=sampler(), prefetch=1))
    with pytest.raises(Interrupt):
        list(batches)
    with pytest.raises(ValueError, match="cannot be replayed"):
        next(batches)


@pytest.mark.slow
def test_real_signals_at_random_moments_mix_up_no_batch(daemon, transport):
    code = """
        import random, signal
        dataset = h5feed.connect("hostile", sys.argv[1])
        loader = h5feed.Loader(dataset, 8, shuffle=True, fixed_epoch=0)
        expected = sum(map(labels, loader), [])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python drops an interrupt that meets a finaliser.
        random.seed(0)
        interrupts = 0
        while interrupts < 40:
            next(batches := iter(loader))
            while position := loader.state_dict()["position"]:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -3))
                    batch = next(batches)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupts += 1
                    position = loader.state_dict()["position"]
                    if position:
                        assert labels(next(batches)) == expected[position : position + 8]
                else:
                    assert labels(batch) == expected[position : position + 8]
        print(len(expected))
    """
    with Script(code, daemon.address(transport)) as script:
        output, complaints = script.communicate(timeout=100)
    assert output == f"{HOSTILE}\n", complaints


@pytest.mark.quick_cases(1)
def test_ctrl_c_ends_a_wait_with_nothing_but_its_traceback(daemon, transport, gate):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for batch in h5feed.Loader(h5feed.connect("gated", sys.argv[1]), 4, prefetch=1):
            print(labels(batch), flush=True)
    """
    with Script(code, daemon.address(transport)) as script:
        assert script.line() == "[0, 1, 2, 3]"
        script.send_signal(signal.SIGINT)
        complaints = script.communicate(timeout=30)[1]
    assert complaints.endswith("\nKeyboardInterrupt\n")
    assert complaints.count("Traceback") == 1 and "Warning" not in complaints


@pytest.mark.quick_cases(1)
def test_a_script_that_breaks_off_and_closes_nothing_ends_quietly(daemon, transport, gate):
    code = """
        rows, gated = (h5feed.connect(name, sys.argv[1]) for name in ("rows", "gated"))
        for dataset in (rows, gated):
            for batch in (loader := h5feed.Loader(dataset, 4, prefetch=1)):
                break
        print(labels(batch))
    """
    assert run_script(code, daemon.address(transport)) == "[0, 1, 2, 3]\n"
