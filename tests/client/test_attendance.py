"""Ranks that were looked up must split the same pass, and an unshuffled one repeats no sample."""

import contextlib

import pytest

from h5feed import Loader
from tests.client.data import order
from tests.client.trainers import Script

RANK = """
rank = int(os.environ["RANK"])
connect = lambda name: h5feed.connect(name, sys.argv[1], timeout=float(sys.argv[2]))
rows = connect("rows")
def take(loader):
    return sum(len(batch["y"]) for batch in loader)
print(flush=True), sys.stdin.readline()
try:
    print(eval(sys.argv[3]), flush=True)
except ValueError as error:
    print(error, flush=True)
sys.stdin.readline()
"""


def outcomes(daemon, expression, launch, timeout=1.5, ranks=(0, 1)):
    """What each rank gets. All are connected before any begins, and until all have ended."""
    variables = {"WORLD_SIZE": "2", "H5FEED_LAUNCH": str(launch)}
    with contextlib.ExitStack() as stack:
        arguments = RANK, daemon.ipc, str(timeout), expression
        scripts = [
            stack.enter_context(Script(*arguments, env=variables | {"RANK": str(rank)}))
            for rank in ranks
        ]
        for script in scripts:
            script.line()
        for script in scripts:
            print(file=script.stdin, flush=True)
        return [script.line() for script in scripts]


@pytest.mark.slow
def test_ranks_whose_seeds_differ_are_told(daemon, tmp_path):
    expression = "take(h5feed.Loader(rows, 10, shuffle=True, seed=42 + rank))"
    for outcome in outcomes(daemon, expression, tmp_path, timeout=60):
        assert "seed 42" in outcome and "seed 43" in outcome and "pass the same seed" in outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "told"),
    [
        ("take(h5feed.Loader(connect(['rows', 'noisy'][rank]), 10))", [True, True]),
        ("take(h5feed.Loader(rows, 10)) if rank == 0 else 0", [True, False]),
        ("[take(h5feed.Loader(rows, 10)) for _ in range(2 - rank)]", [True, False]),
    ],
    ids=["a file for each rank", "evaluating alone", "and after a shared pass"],
)
def test_a_pass_whose_other_share_nobody_takes_is_an_error(daemon, tmp_path, expression, told):
    assert [
        "rank=0, world_size=1" in line for line in outcomes(daemon, expression, tmp_path)
    ] == told


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "expression",
    [
        "take(h5feed.Loader(rows, 10, shuffle=True, seed=rank, rank=rank))",
        "take(h5feed.Loader(rows, 10, seed=rank))",
        "time.sleep(rank / 2) or take(h5feed.Loader(rows, 10, shuffle=True))",
        "[rank or next(iter(own := h5feed.Loader(rows, 10))), take(h5feed.Loader(rows, 10))][1]",
        "take(a for a, _ in zip(*(h5feed.Loader(rows, 10, shuffle=True, seed=n) for n in (1, 2))))",
    ],
    ids=["an explicit rank", "seeds without a shuffle", "a late rank", "a peek", "two loaders"],
)
def test_no_false_alarm(daemon, tmp_path, expression):
    assert outcomes(daemon, expression, tmp_path, timeout=30) == ["50", "50"]


def test_a_rank_that_has_the_daemon_to_itself_is_not_held_up(daemon, tmp_path):
    assert outcomes(daemon, "take(h5feed.Loader(rows, 10))", tmp_path, 600, ranks=[1]) == ["50"]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("samples", "size"), [(50, 4), (50, 7), (33, 4), (8, 3), (17, 2)])
def test_an_unshuffled_pass_gives_each_sample_once_in_equal_steps(rows, samples, size):
    subset = rows.subset(range(samples))
    loaders = [Loader(subset, size, rank=rank, world_size=8) for rank in range(8)]
    steps = list(zip(*loaders, strict=True))
    assert order(batch for step in steps for batch in step) == list(range(samples))
    assert len(steps) == len(loaders[0])
    assert all(0 < len(batch["y"]) <= size for step in steps for batch in step)


@pytest.mark.parametrize(("samples", "size"), [(5, 4), (50, 1)])
def test_too_few_samples_for_that_are_an_error_unless_repeats_are_marked(rows, samples, size):
    options = {"rank": 7, "world_size": 8, "indices": range(samples)}
    with pytest.raises(ValueError, match="pass meta=True"):
        next(iter(Loader(rows, size, **options)))
    assert not list(Loader(rows, size, meta=True, **options))[-1]["_valid"].any()
