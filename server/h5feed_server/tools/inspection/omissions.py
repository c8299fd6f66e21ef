"""Words the notes that say what a proposal leaves out, and why."""

from collections.abc import Mapping

from h5feed_protocol.text import abridged, listing

_MOST_REASONS = 8


def omission_notes(reasons: Mapping[str, str]) -> list[str]:
    """Takes a reason for each path, worded to follow its name. Gives a note for each reason."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_reason.setdefault(reason, []).append(path)
    shown = abridged(list(by_reason.items()), _MOST_REASONS)
    notes = []
    for reason, paths in shown:
        which = "which" if len(paths) == 1 else "each of which"
        notes.append(f"Left out: {listing(paths, 4)}, {which} {reason}.")
    if rest := [path for paths in list(by_reason.values())[len(shown) :] for path in paths]:
        notes.append(f"Left out for such reasons too: {listing(rest, 4)}.")
    return notes
