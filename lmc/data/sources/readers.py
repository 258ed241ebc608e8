"""Records from JSON Lines, JSON lists, CSV and Parquet. A record's place is part of the fingerprint of its media."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmc.data.files import BadFile, extension, open_text, read_text
from lmc.data.records import MAX_RECORD, BadRecord, Record, json_fault, parse_json
from lmc.errors import import_extra

MAX_ROW = 2**26  # bytes, on average over a row group of Parquet, where a row may hold media too
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
BETWEEN = re.compile(r"\s*(,?)\s*")


def read_records(path: Path | str) -> Iterator[Record]:
    """The records of a file. Any extension but .csv, .tsv and .parquet means JSON Lines or a JSON list."""
    path = Path(path)
    if extension(path) == ".parquet":
        return _parquet(path)
    if extension(path) in (".csv", ".tsv"):
        return _table(path)
    return _json_values(path) if re.match(r"\s*(\[|\{\s*\n)", next(read_text(path), "")) else _json_lines(path)


def _too_long(path: Path, line: int) -> BadFile:
    fix = "Split it up, or close the quotes that open in it"
    return BadFile(f"{path}, line {line}: a record may have {MAX_RECORD:,} characters at most. {fix}")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_RECORD + 1), ""), 1):
            if len(line.removesuffix("\n")) > MAX_RECORD:
                raise _too_long(path, number)
            yield number, line.removesuffix("\n")


def read_lines(path: Path) -> Iterator[Record]:
    """Each line of a text as a document."""
    return (Record(f"{path}, line {number}", {"text": line}) for number, line in _lines(path) if line.strip())


def _json_lines(path: Path) -> Iterator[Record]:
    lines = ((number, line.lstrip("\ufeff").rstrip()) for number, line in _lines(path))  # Joined files keep their BOMs.
    return (Record(f"{path}, line {number}", parse_json(line)) for number, line in lines if line)


def _json_values(path: Path) -> Iterator[Record]:
    """The items of a JSON list, or objects that each span lines, without holding the whole file."""
    chunks, decode = read_text(path), json.JSONDecoder().raw_decode
    text = next(chunks)
    listed = text.lstrip().startswith("[")
    last, end = 0, text.index("[") + 1 if listed else 0  # where the last record starts and ends
    number, line, ahead = 1, 1, MAX_RECORD // 256
    while True:
        while len(text) - end <= ahead and (chunk := next(chunks, "")):
            text, last, end = text[last:] + chunk, 0, end - last
        gap: Any = BETWEEN.match(text, end)
        start = gap.end()
        first_line = line + text.count("\n", last, start)
        if text[start : start + 1] == "]" * listed and not text[start + 1 :].strip():
            return
        if listed and (start == len(text) or bool(gap[1]) != (number > 1) or text[start] == "]"):
            raise BadFile(f"{path}, line {first_line}: the list is cut short, lacks a comma, or has more after its end")
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            if ahead < MAX_RECORD:  # The record may go on beyond what has been read.
                ahead = MAX_RECORD
                continue
            if len(text) - end > MAX_RECORD and "Unterminated" in str(error):
                raise _too_long(path, first_line) from None
            line = first_line + text.count("\n", start, getattr(error, "pos", start))
            raise BadFile(f"{path}, line {line}: {json_fault(error)}") from None
        if end - start > MAX_RECORD:
            raise _too_long(path, first_line)
        yield Record(f"{path}, line {first_line} (record {number})", value)
        number, line, last = number + 1, first_line, start


def _table(path: Path) -> Iterator[Record]:
    """Rows under a header, with every value left as text."""
    header = next((line.strip() for _, line in _lines(path) if line.strip()), "")
    hint = re.fullmatch("sep=(.)", header)  # as Excel reads and some exports write
    delimiter = hint[1] if hint else "\t" if extension(path) == ".tsv" else max(",;\t", key=header.count)
    csv.field_size_limit(MAX_RECORD)
    names, line = list[str](), 1

    def lines() -> Iterator[str]:
        """Counted, as quotes let a row go on over any number of them."""
        size = 0
        for number, text in _lines(path):
            size = len(text) + (size + 1 if number > line else 0)
            if size > MAX_RECORD:
                raise _too_long(path, line)
            yield text + "\n"

    rows = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header)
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
                if any(name and names.count(name) > 1 for name in names):
                    raise BadFile(f"{where}: the header names a column twice")
            elif len(row) != len(names):
                yield Record(where, BadRecord(f"{len(row)} values stand under a header of {len(names)}"))
            else:
                yield Record(where, {name: value for name, value in zip(names, row, strict=True) if name})
    except csv.Error as error:
        fix = "A value that has quotes in it must stand in quotes, with its own doubled"
        raise BadFile(f"{path}, line {line}: not valid CSV ({str(error).expandtabs(1)}). {fix}") from None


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
