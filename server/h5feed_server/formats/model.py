"""The values in which a format says what an object means. They can be saved with an index."""

import enum

import msgspec

Number = int | float
StoredLabel = bool | int | float | bytes
"""Text is bytes here, since it need not be valid UTF-8."""


class Kind(enum.Enum):
    """What lies at a path. The values are as messages name them."""

    ABSENT = "missing"
    ARRAY = "a dense array"
    GROUP = "a plain group"
    SPARSE = "a sparse matrix"
    CATEGORICAL = "a categorical"
    NULLABLE = "an array with a mask"
    FRAME = "a table of columns"


class Packing(msgspec.Struct, frozen=True, omit_defaults=True):
    """How stored numbers become values: times `scale`, plus `offset`, and NaN where missing."""

    dtype: str
    """The type in which the format's own reader gives the values."""
    scale: float = 1.0
    offset: float = 0.0
    gains: tuple[float, ...] = ()
    """A further factor for each index of the second axis."""
    missing: tuple[Number, ...] = ()
    """The stored numbers that stand for no value."""
    low: Number | None = None
    high: Number | None = None
    """Stored numbers beyond these two stand for no value either."""

    @property
    def scales(self) -> bool:
        return self.scale != 1 or self.offset != 0 or bool(self.gains)

    @property
    def masks(self) -> bool:
        return bool(self.missing) or self.low is not None or self.high is not None


class ColumnNames(msgspec.Struct, frozen=True, omit_defaults=True):
    """The names along one axis, such as a matrix's genes."""

    axis: int
    names: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    """A second name for each, as a gene has a symbol beside its identifier."""
    elsewhere: tuple[str, ...] = ()
    """The columns of the same table that lie in other arrays."""
    local: bool = False
    """Whether another file may well have other names here, as it has for other places."""
    digest: str = ""
    """Stands for the names in an answer that leaves them out."""


class Dimension(msgspec.Struct, frozen=True, array_like=True):
    """A named axis, and what its numeric coordinates are like."""

    name: str = ""
    direction: int = 0
    """1 where they ascend, -1 where they descend, and else 0."""
    members: str = ""
    """A digest of the coordinates, whatever their order."""
    order: str = ""
    """A digest of the coordinates as they are stored."""


class TableColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column of a table, and where it is stored."""

    name: str
    member: str
    """The member of a compound, or under `Kind.FRAME` the array in the group."""
    index: int | None = None
    """Its place in a member that holds several columns."""
    categories: tuple[StoredLabel, ...] | None = None
    units: str = ""


class Referents(msgspec.Struct, frozen=True):
    """What the object references of an array lead to."""

    dtype: str
    """Empty for text."""
    shape: tuple[int | None, ...]
    """None on the axes along which they differ."""
    blank: bool = False
    """Whether all are empty, so that their type and their axes say little."""


class Meaning(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one object stands for. The defaults are those of plain HDF5."""

    kind: Kind = Kind.ARRAY
    format: str = ""
    """The format's name, for people. Empty where no format has a say."""
    problem: str = ""
    """Why it cannot be served, worded to follow its name."""
    parts: dict[str, str] = {}
    """By role, the paths from it to the arrays that it consists of: "values", unless it holds them
    itself, and "mask", or "indices" and "pointers"."""
    shape: tuple[int, ...] | None = None
    """Where it is not the stored one. What lies beyond the stored shape is missing."""
    empty: bool = False
    """Whether it has no elements, so that what is stored is only a placeholder."""
    dtype: str = ""
    """The type that the stored bytes really have, where it is not HDF5's."""
    characters: bool = False
    """Whether its first axis runs over the UTF-16 code units of strings."""
    categories: tuple[StoredLabel, ...] | None = None
    keeps_type: bool = False
    """Whether its codes are served in their stored type."""
    packing: Packing | None = None
    unpack_problem: str = ""
    """As `problem`, for what stands in the way of only its packing or its units."""
    units: str = ""
    """For times and durations, as `times` reads them."""
    columns: ColumnNames | None = None
    table: tuple[TableColumn, ...] = ()
    dimensions: tuple[Dimension, ...] = ()
    legend: dict[str, str] = {}
    """What it says of its numbers that cannot be aligned, and so must agree between files: what
    each flag stands for or, by member, a digest of names that cannot be read."""
    referents: Referents | None = None
    sample_axis: int | None = None
    """The axis along which the format keeps its samples, where it has one."""
    item_axis: int | None = None
    """The axis whose entries are each a sequence of samples, where the format has one."""
    reversed_axes: bool = False
    """Whether the format's own reader shows the axes in the reverse of HDF5's order."""

    def as_stored(self) -> "Meaning":
        """Without all that would change a stored number. Names and dimensions stay."""
        if self.kind is Kind.SPARSE:
            return self
        return Meaning(
            Kind.ARRAY if self.kind in (Kind.CATEGORICAL, Kind.NULLABLE) else self.kind,
            self.format,
            self.problem,
            self.parts,
            columns=None if self.empty else self.columns,
            table=tuple(TableColumn(c.name, c.member, c.index) for c in self.table),
            dimensions=self.dimensions,
            referents=self.referents,
        )

    def applied(self) -> list[str]:
        """What is done to the stored values by default, in a few words each."""
        packing = self.packing or Packing("")
        steps = {
            f"times {packing.scale:g}": packing.scale != 1,
            "times each channel's gain": packing.gains,
            f"plus {packing.offset:g}": packing.offset,
            "NaN where missing": packing.masks,
            "masked where missing": self.kind is Kind.NULLABLE,
            f"codes of {len(self.categories or ())} categories": self.categories is not None,
            f"counts {self.units}": self.units,
            "read as text": self.characters,
            "empty": self.empty,
            f"filled up to {self.shape}": self.shape and self.kind is Kind.ARRAY and not self.empty,
            f"read as {self.dtype}": self.dtype,
            "references are followed": self.referents,
        }
        return [step for step, done in steps.items() if done]
