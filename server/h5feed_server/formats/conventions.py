"""The one way to ask the formats. The first that knows an object says what it means."""

import re

from msgspec.structs import replace

from h5feed_server.formats import (
    anndata,
    loom,
    matlab,
    netcdf,
    nwb,
    packed,
    pandas,
    references,
    tenx,
    well,
)
from h5feed_server.formats.model import Kind, Meaning
from h5feed_server.formats.node import Format, Node

_FORMATS: tuple[Format, ...] = (packed, anndata, tenx, loom, matlab, pandas, nwb, netcdf, well)
MARKS = frozenset[str]().union(*(format.MARKS for format in _FORMATS))
"""An array with one of these attributes may mean more than it stores."""
_OWN_ATTRIBUTES = re.compile(
    r"_.*|MATLAB_.*|DIMENSION_.*|FIELD_[0-9].*|IMAGE_.*|encoding-.*"
    r"|CLASS|NAME|REFERENCE_LIST|TITLE|VERSION|FLAVOR|NROWS|EXTDIM|PYTABLES_FORMAT_VERSION"
)


def meaning_of(node: Node, unpack: bool = False) -> Meaning:
    """With `unpack`, a plain array's attributes count as they would in a netCDF file.

    Raises `Unservable`, or one of `hdf5.FAULTS`, where a file breaks its format's rules.
    """
    if not node:
        return Meaning(Kind.ABSENT)
    found = next(filter(None, (format.meaning(node) for format in _FORMATS)), None)
    if references.holds_references(node):
        return replace(found or Meaning(), referents=references.referents_of(node))
    if found is None and unpack and node.is_array and node.handle.shape is not None:
        return netcdf.variable(node, [])
    return found or Meaning(Kind.ARRAY if node.is_array else Kind.GROUP)


def why_no_data(node: Node) -> str:
    """Why an object is only a format's bookkeeping, worded to follow its name, or else ""."""
    if node.name.endswith(".__table_column_meta__"):
        return "is Astropy's description of a table"
    return next(filter(None, (format.why_no_data(node) for format in _FORMATS)), "")


def offers_unpacking(node: Node) -> bool:
    """Whether an array has attributes that `unpack` applies, whatever file it lies in."""
    return node.is_array and any(map(node.has, netcdf.PACKING))


def is_own_attribute(name: str) -> bool:
    """Whether a library writes an attribute of this name for its own use."""
    return bool(_OWN_ATTRIBUTES.fullmatch(name))
