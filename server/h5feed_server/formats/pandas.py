"""The frames that pandas writes through PyTables, in its fixed format and as tables.

It pickles the names of a table's columns. They are read from the pickle's opcodes, and nothing in
it is run.
"""

import hashlib
import pickletools
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from h5feed_server.formats.model import ColumnNames, Kind, Meaning, StoredLabel, TableColumn
from h5feed_server.formats.node import Node, as_name, as_names

MARKS = frozenset({"transposed", "index_kind", "value_type"})
_PLAIN = Meaning(format="pandas", sample_axis=0)
_LABELS = re.compile(r"axis[0-9].*|block[0-9]+_items.*|index(_.*)?|meta")
_BLOCK = re.compile(r"(block[0-9]+)_values")
_TIME = re.compile(r"(datetime|timedelta)64(?:\[(\w+)(?:,.*)?\])?")
_STEPS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def meaning(node: Node) -> Meaning | None:
    if not node.is_array:
        return _of_frame(node) if node.text("pandas_type").startswith("frame") else None
    if not node.parent.has("pandas_type"):
        return None
    if node.name == "table" and node.handle.dtype.names:
        table = tuple(_table_columns(node))
        unread = (c.member for c in table if c.index is None and node.handle.dtype[c.member].shape)
        legend = {member: _digest(node.attribute(f"{member}_kind")) for member in unread}
        return replace(_PLAIN, table=table, legend=legend)
    found = replace(_PLAIN, units=_units(node.text("value_type") or node.text("kind")))
    shape = _literal(node.attribute("shape")) if node.has("value_type") else None
    if isinstance(shape, list) and 0 in shape and all(type(n) is int and n >= 0 for n in shape):
        found = replace(found, shape=tuple(shape[::-1]), empty=True)
    block = _BLOCK.fullmatch(node.name)
    if block and node.handle.rank == 2 and (names := _index(node.parent, f"{block[1]}_items")):
        by_row = found.empty or node.numbers("transposed").any()
        others = [
            column.name for column in _of_frame(node.parent).table if column.member != node.name
        ]
        columns = ColumnNames(int(by_row), names, elsewhere=tuple(others))
        return replace(found, columns=columns, sample_axis=int(not by_row))
    if block and (items := node.parent / f"{block[1]}_items").text("PSEUDOATOM") == "object":
        return replace(found, legend={node.name: _digest(b"".join(map(bytes, items.read())))})
    return found


def why_no_data(node: Node) -> str:
    if node.name.startswith("_i_") and node.has("CLASS"):
        return "is an index of PyTables"
    if _LABELS.fullmatch(node.name) and node.parent.has("pandas_type"):
        return "holds pandas' labels of rows, columns or categories"
    if node.text("PSEUDOATOM") == "object":
        return "holds pickled objects, which h5feed never unpickles"
    return ""


def _of_frame(group: Node) -> Meaning:
    if (group / "table").is_array:
        columns = [TableColumn(column.name, "table") for column in _table_columns(group / "table")]
        return replace(_PLAIN, kind=Kind.FRAME, table=tuple(columns))
    columns, number = [], 0
    while group.holds(values := f"block{number}_values"):
        columns += [TableColumn(name, values) for name in _index(group, f"block{number}_items")]
        number += 1
    return replace(_PLAIN, kind=Kind.FRAME, table=tuple(columns))


def _index(group: Node, key: str) -> tuple[str, ...]:
    """The names in an index of the fixed format. Several levels are joined with slashes."""
    if group.text(f"{key}_variety") != "multi":
        plain = (group / key).is_array and (group / key).text("kind") != "object"
        return as_names((group / key).labels()) if plain else ()
    levels: list[list[str]] = []
    while codes := group / f"{key}_label{len(levels)}":
        names = dict[StoredLabel, str](enumerate(_index(group, f"{key}_level{len(levels)}")))
        levels.append([names.get(code, "") for code in codes.labels()])
    return tuple(map("/".join, zip(*levels, strict=True)))


def _table_columns(table: Node) -> Iterator[TableColumn]:
    """In the frame's order, and then the index. A block holds its columns in another."""
    found = []
    for member in table.handle.dtype.names or ():
        names, width = _literal(table.attribute(f"{member}_kind")), table.handle.dtype[member].shape
        units = _units(table.text(f"{member}_dtype") or table.text(f"{member}_kind"))
        column = TableColumn(member, member, None, _categories(table, member), units)
        if isinstance(names, list) and (len(names),) == (width or (1,)):
            found += [
                replace(column, name=_name(name), index=at if width else None)
                for at, name in enumerate(names)
            ]
        else:
            found.append(column)
    match _literal(table.parent.attribute("non_index_axes")):
        case [[_, list(names)]]:
            places = {_name(name): place for place, name in enumerate(names)}
            found.sort(key=lambda column: places.get(column.name, len(places)))
    return iter(found)


def _categories(table: Node, member: str) -> tuple[StoredLabel, ...] | None:
    if table.text(f"{member}_meta") != "category":
        return None
    listed = table.parent / f"meta/{member}/meta/table"
    return listed.labels("values") if listed else ()


def _digest(pickled: object) -> str:
    """Stands for names that are pickled objects."""
    digest = hashlib.sha256(pickled if isinstance(pickled, bytes) else b"").hexdigest()
    return f"names that cannot be read ({digest[:8]})"


def _name(name: Any) -> str:
    return "/".join(map(as_name, name)) if isinstance(name, list) else as_name(name)


def _units(dtype: str) -> str:
    if not (found := _TIME.fullmatch(dtype)) or (step := _STEPS.get(found[2] or "ns")) is None:
        return ""
    return f"{step} since 1970-01-01 (proleptic_gregorian)" if found[1] == "datetime" else step


def _literal(pickled: object) -> Any:
    """The strings, numbers and lists in a pickle. None where it holds anything else.

    Tuples come as lists. Only text may be used twice, so nothing is larger than its pickle.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(
            pickled if isinstance(pickled, bytes) else b""
        ):
            match opcode.name:
                case "UNICODE" | "STRING" | "INT" | "LONG" | "FLOAT" | "NONE" | "GLOBAL":
                    stack.append(argument)
                case "MARK":
                    marks.append(len(stack))
                case "LIST" | "TUPLE":
                    start = marks.pop()
                    stack[start:] = [stack[start:]]
                case "APPEND":
                    stack[-2].append(stack.pop())
                case "REDUCE":
                    stack[-2:] = [_numpy_part(*stack[-2:])]
                case "BUILD":
                    stack.pop()
                case "PUT":
                    memo[argument] = None if isinstance(stack[-1], list) else stack[-1]
                case "GET":
                    stack.append(memo[argument])
                case "STOP":
                    return stack.pop()
                case _:
                    return None
    except (ValueError, LookupError, AttributeError, TypeError):
        pass
    return None


def _numpy_part(function: object, arguments: object) -> str | bytes | int:
    """What the calls give by which NumPy pickles a string or an integer. None of them is made."""
    match function.rpartition(" ")[2] if isinstance(function, str) else "", arguments:
        case "dtype", [str(code), *_]:
            return code
        case "encode", [str(text), "latin1"]:
            return text.encode("latin1")
        case "scalar", [str(code), bytes(data)] if code[:1] == "U":
            return data.decode("utf-32-le").rstrip("\0")
        case "scalar", [str(code), bytes(data)] if code[:1] in "iu" and len(data) <= 8:
            return int.from_bytes(data, "little", signed=code[0] == "i")
    raise ValueError("it holds other objects")
