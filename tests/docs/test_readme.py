"""The README's figures are those of the performance page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MULTIPLE = r"[\d.,]+\N{MULTIPLICATION SIGN}"
README = (ROOT / "README.md").read_text(encoding="utf-8")
HEADLINES = re.findall(
    rf"^\| \[(.+?)\]\(docs/performance.md#(.+?)\) \|.*\| ({MULTIPLE}) \|$", README, re.MULTILINE
)


def multiples_by_section():
    """For each section's anchor, the multiple that ends each row, by the row's first cell."""
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    sections = (part.split("\n", 1) for part in page.split("\n## ")[1:])
    row = rf"^\| (.+?) \|.*\| ({MULTIPLE}) \|$"
    return {
        heading.lower().replace(" ", "-"): dict(re.findall(row, text, re.MULTILINE))
        for heading, text in sections
    }


def test_each_headline_is_a_row_of_the_section_that_it_links_to():
    measured = multiples_by_section()
    assert HEADLINES
    assert [(name, at, measured[at].get(name)) for name, at, _ in HEADLINES] == HEADLINES


def test_the_readme_claims_no_multiple_outside_that_table():
    assert re.findall(rf"{MULTIPLE}(?!\d)", README) == [multiple for *_, multiple in HEADLINES]
