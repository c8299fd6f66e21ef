"""The README's figures are those of the performance page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MULTIPLE = r"[\d.,]+\N{MULTIPLICATION SIGN}(?!\d)"
README = (ROOT / "README.md").read_text(encoding="utf-8")


def multiples_by_row(page):
    """The multiples in each row of a table that has any, by the row's first cell."""
    rows = re.findall(r"^\| (.+?) \|(.*)$", page, re.MULTILINE)
    return {name: found for name, rest in rows if (found := re.findall(MULTIPLE, rest))}


def test_the_readmes_table_is_the_first_of_the_performance_page():
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    section = page.split("\n## Beside the strongest peer\n")[1].split("\n## ")[0]
    assert multiples_by_row(README) == multiples_by_row(section) != {}


def test_the_readme_claims_no_multiple_outside_that_table():
    listed = [multiple for row in multiples_by_row(README).values() for multiple in row]
    assert re.findall(MULTIPLE, README) == listed
