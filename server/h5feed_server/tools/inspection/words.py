"""What people mean by the names that they give to arrays and files. Every guess is made here."""

import os
import re
from collections.abc import Sequence

LABELS = {"y", "label", "labels", "target", "targets", "mask", "masks", "seg", "segmentation", "gt"}
INPUTS = {"x", "image", "images", "img", "imgs", "data", "input", "inputs", "raw", "features"}
FACTS = LABELS - {"y"} | {"class", "category", "task", "arrival", "magnitude", "diagnosis", "score"}
EPISODES = {"demo", "episode", "ep", "traj", "trajectory", "action", "actions", "rewards"}
PICTURES = {"image", "img", "picture", "photo"}
VOLUMES = {"raw", "volume", "vol", "ct", "mri", "scan", "voxels", "density"}
STACKS = {"x", "images", "imgs", "masks", "frames", "slices", "samples", "inputs", "features"}
SIGNALS = {"signal", "signals", "series", "waveform", "audio", "trace", "recording", "strain"}
SIGNALS |= {"time", "times", "timestamps", "eeg", "ecg", "emg", "lfp", "voltage", "acquisition"}
PATCHES = {"patch", "patches", "tile", "tiles", "coords"}
IDS = {"id", "ids", "name", "names", "key", "keys"}
ACTIONS = {"action", "actions"}
BOUNDS = {
    "ends": {"end", "ends", "stops", "index", "offsets", "bounds", "boundaries"},
    "starts": {"start", "starts", "offset", "offsets", "ptr", "indptr", "bounds", "boundaries"},
    "lengths": {"length", "lengths", "len", "lens", "sizes", "n", "num", "node", "edge"},
}
LAST_STEPS = {"done", "dones", "terminal", "terminals", "terminated", "terminations", "is_last"}
LAST_STEPS |= {"timeout", "timeouts", "truncated", "truncations", "is_terminal"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W\x00-\x7f]+")
_DIGITS = re.compile(r"[0-9]+")
_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?<=\b[xyXY])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval))"
    r"(?:(?![a-z])|(?=[xy]\b))"
)


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def says(name: str, meaning: set[str]) -> bool:
    return not meaning.isdisjoint(words(name))


def is_numbered(name: str) -> bool:
    return bool(_DIGITS.search(name))


def without_numbers(name: str) -> str:
    return _DIGITS.sub("#", name)


def split_of(name: str) -> str:
    """The "train" of "x_train", or "" where a name is not that of a split."""
    found = _SPLIT.search(name)
    return found[1].lower() if found else ""


def is_training(name: str) -> bool:
    return split_of(name).startswith("train")


def without_split(name: str) -> str:
    return re.sub(r"([_. -])[_. -]+", r"\1", _SPLIT.sub("", name)).strip("_. -/") or name


def shared_start(names: Sequence[str]) -> str:
    """The names' common start, without final digits, which may be part of a longer number."""
    return os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071


def shared_end(names: Sequence[str]) -> str:
    return shared_start([name[::-1] for name in names])[::-1]
