"""A record with the place that it came from, and checked access to its fields."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

from lmc.errors import UserError, suggestion

MAX_RECORD = 2**24  # characters
Fields = dict[str, Any]
TAKEN = "__taken__"  # a tuple of the fields that a source added or made others from, which are not unused
LISTS = ("answers", "choices", "options", "captions")  # fields whose text may be a list in a table's cell
# In what NumPy prints: a text or a closing bracket, with any space that stands for a comma; or an array's name or type.
PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[})])(\s+(?=['"{]|array\())?|array(?=\()|,\s+dtype=\w+"""
)


class BadRecord(UserError):
    """A fault in one record, which `data.skip_bad` may pass over. Whoever catches it adds the record's place."""

    def __init__(self, message: str) -> None:
        # It may quote a name or a value, which can be as long as the record.
        super().__init__(message if len(message) <= 1000 else f"{message[:500]} ... {message[-200:]}")


class Record(NamedTuple):
    where: str  # such as "talk.jsonl, line 7"
    value: Any  # what was read, or the BadRecord that says why nothing could be

    @property
    def fields(self) -> Fields:
        if isinstance(self.value, BadRecord):
            raise self.value
        if not isinstance(self.value, dict):
            raise BadRecord(f"a record must be a JSON object, not {reprlib.repr(self.value)}")
        return self.value


def json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"not valid JSON ({'it nests too deeply' if isinstance(error, RecursionError) else error})"


def parse_json(text: str) -> Any:
    """A record's value, or the `BadRecord` that says why there is none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return BadRecord(json_fault(error))


def is_given(value: Any) -> bool:
    """Tables fill the cells that a record lacks with null, NaN, an empty text or an empty list."""
    if isinstance(value, (str, list)):
        return bool(value)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def has(fields: Fields, *names: str) -> bool:
    """Whether any of these fields is given. Asking does not count as using it."""
    return given_name(fields, *names) is not None


def given_name(fields: Fields, *names: str) -> str | None:
    for name in names:
        if name in fields and is_given(dict.get(fields, name)):
            return name
    return None


def first_given(fields: Fields, *names: str) -> Any:
    name = given_name(fields, *names)
    return None if name is None else fields[name]


def structured(value: Any) -> Any:
    """What a text spells as JSON, or as pandas writes a list into a cell. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    if not isinstance(parsed := parse_json(value), BadRecord):
        return parsed
    literal = PRINTED.sub(lambda found: found[1] + "," if found[2] else found[1] or "", value.strip())
    try:
        return json.loads(json.dumps(ast.literal_eval(literal)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise BadRecord(f"{reprlib.repr(value)} is {parsed}") from None


def from_cell(value: Any) -> Any:
    """As `structured`, for a field in which any other text stands for itself."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(BadRecord):
            return structured(value)
    return value


class WatchedFields(dict[str, Any]):
    """A record's fields, which note in `read` those that are looked up."""

    def __init__(self, fields: Fields, read: set[str]) -> None:
        super().__init__(fields)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        return self.get(name) if name in self else super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        if has(self, name):
            self.read.add(name)
        return super().get(name, default)

    def __or__(self, other: Fields) -> "WatchedFields":  # type: ignore[override]
        return WatchedFields({**self, **other}, self.read)


def text_of(fields: Fields, name: str) -> str:
    """A field that must hold text."""
    if name not in fields:
        raise BadRecord(f"there is no field {name!r}, only {list(fields)[:10]}.{suggestion(name, fields)}".rstrip("."))
    value = fields[name]
    if not isinstance(value, str | bytes):
        raise BadRecord(f"the field {name!r} must be text, not {'null' if value is None else reprlib.repr(value)}")
    if len(value) > MAX_RECORD:  # Only readers of text files can tell sooner.
        raise BadRecord(f"the field {name!r} may have {MAX_RECORD:,} characters at most")
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError:
        raise BadRecord(f"the field {name!r} is not valid Unicode") from None


def texts_of(fields: Fields, *names: str) -> list[str]:
    """The first of these fields that is given, as a list of texts. A number counts as its digits."""
    name = given_name(fields, *names)
    if name is None:
        return []
    value = from_cell(fields[name]) if name in LISTS else fields[name]
    if isinstance(value, dict) and "text" in value:  # as SQuAD and ARC list them
        value = value["text"]
    elif isinstance(value, dict) and name in ("choices", "options"):  # each under its letter
        value = list(filter(is_given, value.values()))
    values = value if isinstance(value, list) else [value]
    if name in ("answers", "answer"):  # as VQAv2 lists them
        values = [value.get("answer", value) if isinstance(value, dict) else value for value in values]
    return [str(v) if isinstance(v, Number) else text_of({name: v}, name) for v in values]


def map_fields(fields: Fields, field_map: Mapping[str, str]) -> Fields:
    """The record with more fields, each found as Energon does: `jpg`, `jpg,png` or `json[1][value]`."""
    return fields | {name: _look_up(fields, paths) for name, paths in field_map.items()}


def map_sources(field_map: Mapping[str, str]) -> set[str]:
    """The record's own fields that the map reads."""
    return {path.partition("[")[0].strip() for paths in field_map.values() for path in re.split(r"[,;]", paths)}


def _look_up(fields: Fields, paths: str) -> Any:
    for path in re.split(r"[,;]", paths):
        value: Any = fields
        try:
            for key in re.findall(r"[^\[\]]+", path.strip()):
                value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            continue
        return value
    raise BadRecord(f"the field map names {paths}, but the record has only {list(fields)[:10]}")


def mapped(records: Iterable[Record], field_map: Mapping[str, str]) -> Iterator[Record]:
    for record in records:
        try:
            yield Record(record.where, map_fields(record.fields, field_map))
        except BadRecord as error:
            yield Record(record.where, error)
