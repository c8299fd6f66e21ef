"""Reads named columns of a CSV file, also in the forms that spreadsheets save.

The header is found by the names that are asked for, which also settles the separator. Nothing is
guessed: a line or a number with two readings is an error that names it.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import counted, listing, printable, quoted, size, suggestion

MAX_BYTES = 1 << 30
"""The cells that are asked for are held as Python strings, which take many times their bytes."""
HEADER_LINES = 100
"""The header must be among this many first lines."""

# The first wins a tie, as in a file of one column. A comma is then part of a value.
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none"])
_AS_ASCII = {0xFF00 + code: 0x20 + code for code in range(1, 0x5F)} | {0x2212: ord("-")}
"""For the full-width characters of East Asian keyboards, and the minus sign."""
_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
_PERHAPS_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FAILED_FORMULA = re.compile(r"#[a-z/0]+[!?]")
_FORMATTED = re.compile(
    r"[-+($€£¥\s]*([0-9]{1,3}([.,'\u2019\s][0-9]{3})+|[0-9]+)([.,][0-9]+)?[-%)$€£¥\s]*"
)


@dataclass(frozen=True)
class CsvColumns:
    """Some columns of a CSV file, with a cell for each record. Cells have no outer spaces."""

    path: Path
    separator: str
    lines: list[int]
    """The line on which each record starts, counted from 1."""
    cells: Mapping[str, list[str]]

    def place(self, name: str, record: int) -> str:
        """A cell, as messages name it."""
        return f"the column {quoted(name)} on line {self.lines[record]} of {printable(self.path)}"

    def without_remarks(self, key: str, used: NDArray[np.int64]) -> "CsvColumns":
        """Without what a row of units or a note would do to the columns' types and categories.

        Such a record is not among the `used` ones, and either has no key or has text where those
        have numbers. It gets the cells of a used one, so that all records keep their numbers.
        """
        wanted = set(used[used >= 0].tolist())
        unused = [record for record in range(len(self.lines)) if record not in wanted]
        if not (wanted and unused):
            return self
        remarks = {record for record in unused if not self.cells[key][record]}
        for cells in (cells for name, cells in self.cells.items() if name != key):
            odd = {record for record, cell in enumerate(cells) if not _may_be_number(cell)}
            if odd.isdisjoint(wanted) and len(odd) <= len(cells) / 2:
                # Units stand right below the header, with an empty cell where there is none.
                remarks |= odd | ({0} if unused[0] == 0 and not cells[0] else set())
        stand_in = min(wanted)
        records = [stand_in if record in remarks else record for record in range(len(self.lines))]
        columns = {name: [cells[n] for n in records] for name, cells in self.cells.items()}
        return CsvColumns(self.path, self.separator, [self.lines[n] for n in records], columns)

    def given(self, name: str, as_text: bool) -> NDArray[np.bool_]:
        """Which cells hold a value. Among numbers, a mark such as `NA` is none."""
        cells = self.cells[name]
        numbers = not as_text and all(map(_may_be_number, cells))
        lacking = _MISSING if numbers else {""}
        return np.array([cell.translate(_AS_ASCII).lower() not in lacking for cell in cells], bool)

    def with_empty_record(self) -> "CsvColumns":
        columns = {name: [*cells, ""] for name, cells in self.cells.items()}
        return CsvColumns(self.path, self.separator, [*self.lines, 0], columns)

    def without_gaps(self, given: Mapping[str, NDArray[np.bool_]]) -> "CsvColumns":
        """Each cell that is not given repeats one that is, so that it leaves the type alone."""
        columns = dict(self.cells)
        for name, mask in given.items():
            if not mask.any():
                raise ConfigError(
                    f"the column {quoted(name)} of {printable(self.path)} has no value at all; "
                    "fill some in, or leave it out"
                )
            stand_in = columns[name][int(mask.argmax())]
            columns[name] = [c if m else stand_in for c, m in zip(columns[name], mask, strict=True)]
        return CsvColumns(self.path, self.separator, self.lines, columns)

    def values(self, name: str) -> NDArray[np.int64] | NDArray[np.float64] | list[str]:
        """The column as numbers if it holds nothing else, and otherwise as text.

        Among numbers, an empty cell or a mark such as `NA` is NaN.
        """
        cells = self.cells[name]
        spelled = [cell.translate(_AS_ASCII).lower() for cell in cells]
        if all(map(_INTEGER.fullmatch, spelled)):
            try:
                return np.array(list(map(int, spelled)), np.int64)
            except (OverflowError, ValueError):  # Such long numbers are names, and keep each digit.
                return cells
        present = {record: cell for record, cell in enumerate(spelled) if cell not in _MISSING}
        odd = [record for record, cell in present.items() if not _NUMBER.fullmatch(cell)]
        failed = [record for record in odd if _FAILED_FORMULA.fullmatch(present[record])]
        if failed and len(failed) == len(odd):
            raise ConfigError(
                f"{_place(self.path, self.lines[failed[0]])}: the column {quoted(name)} has the "
                f"spreadsheet error {quoted(cells[failed[0]])}; mend the formula or empty the cell"
            )
        if not present or not all(_FORMATTED.fullmatch(present[record]) for record in odd):
            return cells
        if odd:
            raise self._unclear(name, odd[0], "is a number with grouped digits, a unit or brackets")
        self._check_decimal_marks(name, present)
        numbers = np.full(len(cells), np.nan)
        numbers[list(present)] = [float(cell.replace(",", ".")) for cell in present.values()]
        return numbers

    def _check_decimal_marks(self, name: str, numbers: Mapping[int, str]) -> None:
        commas = [record for record, cell in numbers.items() if "," in cell]
        points = [record for record, cell in numbers.items() if "." in cell]
        if commas and points:
            why = f"has a comma, but the number in line {self.lines[points[0]]} has a point"
            raise self._unclear(name, commas[0], why)
        if commas and self.separator == ",":
            raise self._unclear(name, commas[0], "may be one number or a list of two")
        # Semicolons separate cells in the countries where a point groups thousands.
        doubtful = commas or (points if self.separator == ";" else [])
        if doubtful and all(_PERHAPS_THOUSANDS.fullmatch(numbers[record]) for record in doubtful):
            raise self._unclear(name, doubtful[0], "may have decimals or grouped thousands")

    def _unclear(self, name: str, record: int, why: str) -> ConfigError:
        return ConfigError(
            f"{_place(self.path, self.lines[record])}: {quoted(self.cells[name][record])} in the "
            f"column {quoted(name)} {why}; save the file with commas between the cells, and with "
            "plain numbers such as 1234.5"
        )


class _Header(NamedTuple):
    """A record that may be the header, as one separator divides it."""

    separator: str
    line: int
    names: list[str]


def read_csv_columns(path: Path, names: Sequence[str]) -> CsvColumns:
    """The columns of these names. Empty rows, and whatever is above the header, are skipped."""
    try:
        if (length := path.stat().st_size) > MAX_BYTES:
            raise ConfigError(
                f"{printable(path)} has {size(length)}, and a CSV file may have {size(MAX_BYTES)}; "
                "remove the columns that are not needed, or store the values in an HDF5 file"
            )
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = _find_header(path, list(itertools.islice(file, HEADER_LINES)), names)
            file.seek(0)
            return _read_records(path, file, header, names)
    except OSError as error:
        raise ConfigError(
            f"{printable(path)} cannot be read: {error.strerror}; check the path under `csv`"
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f'{printable(path)} is not UTF-8 text; save it as "CSV UTF-8"') from None


def _find_header(path: Path, lines: Sequence[str], names: Sequence[str]) -> _Header:
    """The record with the most of the names. A title may repeat one, but has fewer cells."""

    def likeness(header: _Header) -> tuple[int, int, int]:
        return len(set(names) & set(header.names)), sum(map(bool, header.names)), -header.line

    candidates = [found for separator in _SEPARATORS for found in _first_records(lines, separator)]
    if not candidates:
        raise ConfigError(
            f"{printable(path)} has no header in its first {HEADER_LINES} lines; begin it with a "
            f"line that names the columns, {listing(names)} among them"
        )
    header = max(candidates, key=likeness)
    for name in names:
        if name not in header.names:
            raise ConfigError(
                f"{_place(path, header.line)} is most like a header, but names no column "
                f"{quoted(name)}; {suggestion(name, filter(None, header.names))}"
            )
        if header.names.count(name) > 1:
            raise ConfigError(
                f"{_place(path, header.line)}: several columns are named {quoted(name)}; "
                "rename all but one"
            )
    return header


def _first_records(lines: Sequence[str], separator: str) -> Iterator[_Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                yield _Header(separator, line, names)
            line = reader.line_num + 1
    except csv.Error:  # If this is the right separator, reading the records reports the error.
        return


def _read_records(path: Path, file: TextIO, header: _Header, names: Sequence[str]) -> CsvColumns:
    above = header.line - 1
    rest = itertools.islice(file, above, None)
    reader = csv.reader(rest, delimiter=header.separator, skipinitialspace=True, strict=True)
    width = max(place for place, name in enumerate(header.names, start=1) if name)
    cells: dict[str, list[str]] = {name: [] for name in names}
    wanted = [(header.names.index(name), column) for name, column in cells.items()]
    lines: list[int] = []
    line = header.line
    try:
        for record in reader:
            if line > header.line and "".join(record).strip():
                if len(record) < width or "".join(record[width:]).strip():
                    raise ConfigError(
                        f"{_place(path, line)} has {counted(len(record), 'cell')}, but the header "
                        f"in line {header.line} names {width}; give each line a cell for each "
                        f"column, put values with {_SEPARATORS[header.separator]} in quotes, and "
                        "remove notes below the table"
                    )
                if record[0].strip() == header.names[0] and _repeats(record, header):
                    raise ConfigError(f"{_place(path, line)} repeats the header; remove that line")
                lines.append(line)
                for place, column in wanted:
                    column.append(record[place].strip())
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{_place(path, line)}: {printable(error)}; close each quote at the end of its cell, "
            f"double the quotes within it, and keep it under {csv.field_size_limit():,} characters"
        ) from None
    if not lines:
        raise ConfigError(
            f"{_place(path, header.line)}: nothing follows the header; add the records below it"
        )
    return CsvColumns(path, header.separator, lines, cells)


def _may_be_number(cell: str) -> bool:
    spelled = cell.translate(_AS_ASCII).lower()
    return spelled in _MISSING or bool(_NUMBER.fullmatch(spelled) or _FORMATTED.fullmatch(spelled))


def _repeats(record: Sequence[str], header: _Header) -> bool:
    return [cell.strip() for cell in record] == header.names


def _place(path: Path, line: int) -> str:
    return f"{printable(path)}, line {line}"
