import random

import numpy as np
import pytest

from h5feed_server.config.selection import parse_selection

ARRAY = np.arange(7 * 6 * 5 * 4).reshape(7, 6, 5, 4)
TOKENS = ["0", "1", "3", "-1", "-2", "+2", ":", ":", "::", ",", ",", ", ", " ", "...", "[", "]"]
TOKENS += ["[0, 2]", "[-1]", "1:3", ".", "None"]


def outcome(index):
    try:
        return ARRAY[index].tolist()
    except IndexError:
        return IndexError


def test_whatever_is_accepted_selects_what_numpy_selects():
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        text = "".join(rng.choices(TOKENS, k=rng.randint(1, 7)))
        try:
            terms = parse_selection(text)
        except ValueError as error:
            assert "[0, 4, 7], ::2" in str(error)
            continue
        try:
            expected = eval(f"np.s_[{text}]")
        except SyntaxError as error:
            assert "leading zeros" in str(error)
            continue
        parsed = tuple(list(term) if isinstance(term, tuple) else term for term in terms)
        assert outcome(parsed) == outcome(expected), text
        accepted += 1
    assert accepted > 2000


def test_every_index_of_the_documented_kinds_is_accepted():
    rng = random.Random(1)
    for _ in range(1000):
        bounds = [[rng.choice([None, -9, -2, 1, 3, 50]) for _ in range(3)] for _ in range(2)]
        written = {
            ":".join("" if b is None else f" {b}" for b in one): slice(*one) for one in bounds
        }
        written |= {"...": ..., "-3": -3, " 2 ": 2, "[4, -1,0,]": (4, -1, 0)}
        chosen = rng.sample(sorted(written), rng.randint(1, 4))
        assert parse_selection(",".join(chosen)) == tuple(written[text] for text in chosen)


@pytest.mark.parametrize(
    "text",
    ["", "::0", "[]", "[1], [2]", "..., ...", "None", "1.5", "1+1", "[[1]]", "len('a')", "9" * 30],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="select"):
        parse_selection(text)
