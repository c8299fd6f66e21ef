"""What a field's table refers to, before it is divided among the items."""

from collections.abc import Collection
from typing import NamedTuple

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.catalog.bounds import Pieces
from h5feed_server.catalog.columns import ColumnChoice
from h5feed_server.catalog.dimensions import NamedAxis
from h5feed_server.catalog.finder import Location
from h5feed_server.catalog.model import Source
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import FieldConfig, Label
from h5feed_server.ints import Ints
from h5feed_server.kernels.arithmetic import Unpacking


class TableEntries(NamedTuple):
    """How the items find their entries in a column that all of them share."""

    name: str
    """The column, as messages name it."""
    of_match: Ints | None = None
    """For each match, its entry, or -1. None where entries go to rows or items in order."""
    keys: list[str] | None = None
    """For each match, the key by which its entry was looked for."""


class Content(NamedTuple):
    """The arrays of one field, and how their elements become values."""

    config: FieldConfig
    source: Source
    dtype: DType
    shape: tuple[Ints, ...]
    """For each match, with the axes inside an element. A run of stored rows counts as one row."""
    location: Location | None = None
    """Where the source lies in the files, unless the catalog holds its `values`."""
    values: Values | None = None
    categories: tuple[Label, ...] | None = None
    unpacking: Unpacking | None = None
    pieces: Pieces | None = None
    """The runs of a ragged field or of a sparse matrix."""
    indices: Source | None = None
    """The column numbers of a sparse matrix, whose values are in `source`."""
    table: TableEntries | None = None
    member: str | tuple[str, ...] | None = None
    """The member of a compound that it takes, or those that it stacks."""
    columns: ColumnChoice | None = None
    axes: tuple[NamedAxis, ...] = ()
    units: str = ""
    absent: Ints = 0
    """For each match, whether it lacks the array, so that it gets the default."""
    default: Label | None = None
    """That of the config as it is served: for a categorical field, a code."""
    empty: Ints = 0
    """For each match, whether its format marks the array as empty."""
    short: Ints = 0
    """For each match, whether less is stored than `shape` says."""
    is_presence: bool = False
    """Whether it is the field that says where another has its default."""


def check_is_field(key: str, name: str, fields: Collection[str]) -> None:
    """For the keys of a dataset that name one of its fields."""
    if name not in fields:
        raise ConfigError(
            f"{key} names {quoted(name)}, which is not among the fields; add it to them, or "
            + suggestion(name, fields)
        )
