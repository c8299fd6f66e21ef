"""`help()` explains every public name, and names each of its arguments."""

import inspect
import re

import pytest

import h5feed

PUBLIC = {name: getattr(h5feed, name) for name in h5feed.__all__}
PUBLIC |= {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for member in vars(kind)
    if not member.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_argument(name):
    public = PUBLIC[name]
    assert public.__doc__
    if inspect.isfunction(public) or name in ("Loader", "Results", "Writer"):
        arguments = inspect.signature(public).parameters.keys() - {"self"}
        assert arguments - set(re.findall(r"\w+", public.__doc__)) == set()
