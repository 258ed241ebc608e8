"""Records from JSON Lines, JSON lists, CSV and Parquet. A record's place is part of the fingerprint of its media."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from lmc.data.files import (
    EXTENSIONS,
    BadFile,
    between,
    extension,
    last_extension,
    numbered_lines,
    open_bytes,
    read_text,
    too_long,
)
from lmc.data.listing import File
from lmc.data.records import MAX_RECORD, BadRecord, Record, json_fault, parse_json
from lmc.data.sources.tables import read_table
from lmc.errors import import_extra

MAX_ROW = 2**26  # bytes, on average over a row group of Parquet, where a row may hold media too
BETWEEN = re.compile(r"\s*(,?)\s*")
# How records begin: a list of objects, or an object that is alone or has another on the next line; or column names.
JSON_START = re.compile(r'\[\s*\{\s*"|\{ *".*(\}\s*(\{|\Z)|\Z)')
HEADER = re.compile(r'([\w "]*(\t[\w "]+)+|[\w"]*([,;][\w"]+)+)[\t,;]*\n')


def read_records(path: File | str, *, lower_header: bool = False) -> Iterator[Record]:
    """The records of a file. Where its name does not say otherwise, they are JSON unless it opens with a header."""
    path = Path(path) if isinstance(path, str) else path
    if extension(path) == ".parquet":
        return read_parquet(path)
    if extension(path) in (".csv", ".tsv", ".tab"):
        return read_table(path, lower_header)
    start = next(read_text(path), "")
    if extension(path) not in EXTENSIONS and HEADER.match(start[:4096].lstrip()):
        return read_table(path, lower_header)
    return _json_values(path) if re.match(r"\s*(\[|\{\s*\n)", start) else _json_lines(path)


def holds_records(path: File, text_field: str, raw_text: bool) -> bool:
    """Whether a file that could be plain text is not: by its name, or else by how it begins."""
    if raw_text:
        return last_extension(path) in EXTENSIONS
    if extension(path) in EXTENSIONS:
        return True
    start = next(read_text(path), "").lstrip()
    header = HEADER.match(start[:4096])
    names = [name.strip(' "\n').lower() for name in re.split("[\t,;]", header[0])] if header else []
    return text_field.lower() in names or bool(JSON_START.match(start))


def read_lines(path: File, text_field: str) -> Iterator[Record]:
    """Each line of a text as a document."""
    lines = ((number, line) for number, line in numbered_lines(path) if line.strip())
    return (Record(f"{path}, line {number}", {text_field: line}) for number, line in lines)


def read_whole(path: File, text_field: str) -> Iterator[Record]:
    """A text as one document. A file that is no text is a bad record, which can be skipped."""
    try:
        text = "".join(between(read_text(path), 0, MAX_RECORD + 1))
    except BadFile as error:
        yield Record(str(path), BadRecord(str(error).removeprefix(str(path)).lstrip(": ")))
        return
    fault = BadRecord(f"a document may have {MAX_RECORD:,} characters at most")
    yield Record(str(path), {text_field: text} if len(text) <= MAX_RECORD else fault)


def _json_lines(path: File) -> Iterator[Record]:
    # Files that were joined keep their byte order marks.
    lines = ((number, line.lstrip("\ufeff").rstrip()) for number, line in numbered_lines(path))
    return (Record(f"{path}, line {number}", parse_json(line)) for number, line in lines if line)


def _json_values(path: File) -> Iterator[Record]:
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
                raise too_long(path, first_line) from None
            line = first_line + text.count("\n", start, getattr(error, "pos", start))
            raise BadFile(f"{path}, line {line}: {json_fault(error)}") from None
        if end - start > MAX_RECORD:
            raise too_long(path, first_line)
        yield Record(f"{path}, line {first_line} (record {number})", value)
        number, line, last = number + 1, first_line, start


def read_parquet(path: File, part: int = 0, parts: int = 1) -> Iterator[Record]:
    """One of equal parts of the rows, a page at a time. Their size is checked in the index before any is unpacked."""
    arrow, parquet = import_extra("pyarrow", "datasets"), import_extra("pyarrow.parquet", "datasets")
    try:
        with open_bytes(path) as source, parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            size = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
            if size > MAX_ROW:
                raise BadFile(f"{path} has rows of {size:,} bytes, and the limit is {MAX_ROW:,}. Split them up")
            firsts = list(accumulate((group.num_rows for group in groups), initial=0))
            start, stop = firsts[-1] * part // parts, firsts[-1] * (part + 1) // parts
            own = [number for number in range(len(groups)) if firsts[number] < stop and firsts[number + 1] > start]
            batches = file.iter_batches(min(256, MAX_ROW // max(1, size)), own, use_threads=False) if own else ()
            rows, skipped = (row for batch in batches for row in batch.to_pylist()), firsts[min(own, default=0)]
            for number, row in enumerate(islice(rows, start - skipped, stop - skipped), start + 1):
                yield Record(f"{path}, row {number}", row)
    except (OSError, ValueError, OverflowError, arrow.ArrowException) as error:
        raise BadFile(f"Cannot read {path} as Parquet: {error}") from None
