"""Records from JSON Lines, JSON lists, CSV and Parquet, each with the place that it came from."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmc.data.files import BadFile, extension, read_text
from lmc.errors import UserError, import_extra, suggestion

MAX_RECORD = 2**24  # characters
MAX_ROW = 2**26  # bytes, on average over a row group of Parquet, where a row may hold media too
MAX_DEPTH = 32  # lists and objects inside one another
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TOO_DEEP = f"a record may nest lists and objects {MAX_DEPTH} deep at most"
SPACE = re.compile(r"\s*")


class BadRecord(UserError):
    """A fault in one record, which `data.skip_bad` may pass over. Whoever catches it adds the record's place."""

    def __init__(self, message: str) -> None:
        # It may quote a name or a value, which can be as long as the record.
        super().__init__(message if len(message) <= 1000 else f"{message[:500]} ... {message[-200:]}")


class Record(NamedTuple):
    where: str  # such as "talk.jsonl, line 7"
    value: Any  # what was read, or the BadRecord that says why nothing could be

    @property
    def fields(self) -> dict[str, Any]:
        if isinstance(self.value, BadRecord):
            raise self.value
        if not isinstance(self.value, dict):
            raise BadRecord(f"a record must be a JSON object, not {json.dumps(self.value)[:30]}")
        return self.value


def text_of(fields: dict[str, Any], name: str) -> str:
    """A field that must hold text."""
    if name not in fields:
        raise BadRecord(f"there is no field {name!r}, only {list(fields)[:10]}.{suggestion(name, fields)}".rstrip("."))
    value = fields[name]
    if isinstance(value, str | bytes) and len(value) > MAX_RECORD:  # Only readers of text files can tell sooner.
        raise BadRecord(f"the field {name!r} may have {MAX_RECORD:,} characters at most")
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            value.encode()
            return value
    except UnicodeError:
        raise BadRecord(f"the field {name!r} is not valid Unicode") from None
    raise BadRecord(f"the field {name!r} must be text, not {'null' if value is None else repr(value)[:30]}")


def read_records(path: Path | str) -> Iterator[Record]:
    """The records of a file. Any extension but .csv, .tsv and .parquet means JSON Lines or a JSON list."""
    path = Path(path)
    if extension(path) == ".parquet":
        return _parquet(path)
    if extension(path) in (".csv", ".tsv"):
        return _table(path)
    with closing(read_text(path)) as chunks:
        start = next((chunk.lstrip() for chunk in chunks if not chunk.isspace()), "") + next(chunks, "")
    return _json_values(path) if re.match(r"\[|\{\s*\n", start) else _json_lines(path)


def _too_long(path: Path, line: int, fix: str = "Split it up") -> BadFile:
    return BadFile(f"{path}, line {line}: a record may have {MAX_RECORD:,} characters at most. {fix}")


def _lines(path: Path) -> Iterator[str]:
    rest, count = "", 0
    for chunk in read_text(path):
        lines = (rest + chunk).split("\n")
        if len(lines[0]) > MAX_RECORD:
            raise _too_long(path, count + 1)
        rest = lines.pop()
        count += len(lines)
        yield from lines
    yield rest


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | BadRecord:
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    return BadRecord(f"the field {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _checked(value: Any) -> Any:
    """A decoded value, or the fault that lies somewhere inside it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if fault := next((item for item in level if isinstance(item, BadRecord)), None):
            return fault
        inner = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not inner:
            return value
        level = list(chain.from_iterable(inner))
    return BadRecord(TOO_DEEP)


def parse_json(text: str) -> Any:
    """A record's value, or the `BadRecord` that says why there is none."""
    try:
        return _checked(DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return BadRecord(_why(error))


def read_lines(path: Path) -> Iterator[Record]:
    """Each line of a text as a document."""
    lines = enumerate(_lines(path), 1)
    return (Record(f"{path}, line {number}", {"text": line}) for number, line in lines if line.strip())


def _json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        # Files that were joined keep their byte order marks.
        if line := line.lstrip("\ufeff").rstrip():
            yield Record(f"{path}, line {number}", parse_json(line))


def _json_values(path: Path) -> Iterator[Record]:
    """The items of a JSON list, or objects that each span lines, without holding the whole file."""
    chunks = read_text(path)
    text, at, line, count = "", 0, 1, 0

    def more() -> bool:
        nonlocal text, at
        if chunk := next(chunks, ""):
            text, at = text[at:] + chunk, 0
        return bool(chunk)

    def skip(to: int) -> str:
        """Move to `to` and past white space, and return the character there."""
        nonlocal at, line
        while True:
            to = SPACE.match(text, to).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, to), to
            if at < len(text) or not more():
                return text[at : at + 1]
            to = 0

    listed = (ahead := skip(0)) == "["
    ahead = skip(at + 1) if listed else ahead
    while ahead and not (listed and ahead == "]"):
        try:
            value, end = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            # A value that a chunk cuts short fails near the end of the text, or at the start of its last string.
            if len(text) - stop < 16 or "Unterminated" in str(error):
                if len(text) - at > MAX_RECORD:
                    raise _too_long(path, line) from None
                if more():
                    continue
            line += text.count("\n", at, stop)
            raise BadFile(f"{path}, line {line}: {_why(error)}") from None
        if end - at > MAX_RECORD:
            raise _too_long(path, line)
        count += 1
        yield Record(f"{path}, line {line} (record {count})", _checked(value))
        ahead = skip(end)
        if listed and ahead == ",":
            ahead = skip(at + 1)
        elif listed and ahead not in "]":
            raise BadFile(f"{path}, line {line}: not valid JSON (a comma is missing between records)")
    if listed and (not ahead or skip(at + 1)):
        problem = "more follows the list of records. In JSON Lines, each line must be an object, {...}"
        problem = problem if ahead else "the list never closes, so the file is cut short"
        raise BadFile(f"{path}, line {line}: {problem}")


def _table(path: Path) -> Iterator[Record]:
    """Rows under a header, with every value left as text."""
    header = next((line.strip() for line in _lines(path) if line.strip()), "")
    hint = re.fullmatch("sep=(.)", header)  # as Excel reads and some exports write
    delimiter = hint[1] if hint else "\t" if extension(path) == ".tsv" else max(",;\t", key=header.count)
    csv.field_size_limit(MAX_RECORD)

    def lines() -> Iterator[str]:
        """Counted, as quotes let a row go on over any number of them."""
        size = 0
        for number, text in enumerate(_lines(path), 1):
            if (size := len(text) + (size + 1 if number > line else 0)) > MAX_RECORD:
                raise _too_long(path, line, "Split it up, or close the quotes that open in it")
            yield text + "\n"

    rows = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header)
    names: list[str] = []
    line = 1
    try:
        for row in rows:
            where, line = f"{path}, line {line}", rows.line_num + 1
            if not "".join(row).strip() or (hint and not names and row[0].strip() == "sep="):
                continue
            if delimiter == "\t" and any("\n" in value and ("\t" in value or len(names) == 1) for value in row):
                raise BadFile(
                    f"{where}: a quote opens a value that runs over the rows up to line {line - 1}. If they are "
                    "separate rows, put the value in quotes, with its own doubled. If not, save the file as CSV"
                )
            if not names:
                names = [name.strip() for name in row]
                if len(set(filter(None, names))) < len(list(filter(None, names))):
                    raise BadFile(f"{where}: the header names a column twice")
            elif len(row) != len(names):
                yield Record(where, BadRecord(f"{len(row)} values stand under a header of {len(names)}"))
            else:
                yield Record(where, {name: value for name, value in zip(names, row, strict=True) if name})
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise BadFile(
            f"{path}, line {line}: not valid CSV ({reason}). A value that has quotes in it must stand in quotes, "
            "with its own doubled"
        ) from None


def _parquet(path: Path) -> Iterator[Record]:
    """Rows, a page at a time. Their size is checked against the file's index before any is unpacked."""
    arrow, parquet = import_extra("pyarrow", "datasets"), import_extra("pyarrow.parquet", "datasets")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
            if size > MAX_ROW:
                raise BadFile(f"{path} has rows of {size:,} bytes, and the limit is {MAX_ROW:,}. Split them up")
            batches = file.iter_batches(min(256, MAX_ROW // max(1, size)))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(f"{path}, row {number}", row)
    except (OSError, ValueError, OverflowError, arrow.ArrowException) as error:
        raise BadFile(f"Cannot read {path} as Parquet: {error}") from None
