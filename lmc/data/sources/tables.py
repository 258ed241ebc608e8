"""CSV and TSV as spreadsheets and scripts save them: rows under a header, with every value left as text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from lmc.data.files import BadFile, extension, numbered_lines, too_long
from lmc.data.listing import File
from lmc.data.records import MAX_RECORD, BadRecord, Record

DELIMITERS = ",;\t|"
HEAD = 20  # lines, in which the delimiter and the header are looked for
WORD = re.compile(r"\w+")


def read_table(path: File, lower_header: bool) -> Iterator[Record]:
    """Spreadsheets pad rows with empty cells, and scripts leave the last ones out. Neither is a fault."""
    delimiter, spaced = _dialect(path)
    rows = (row for row in _rows(path, delimiter, spaced) if "".join(row[1]).strip())
    head = list(islice(rows, HEAD))
    if not head:
        return
    (line, header), *first_rows = head[_title_rows([cells for _, cells in head]) :]
    names = [name.strip() for name in header]
    if lower_header:
        names = [name if name.lower() in names else name.lower() for name in names]
    if any(name and names.count(name) > 1 for name in names):
        raise BadFile(f"{path}, line {line}: the header names a column twice")
    for line, cells in chain(first_rows, rows):
        where = f"{path}, line {line}"
        if len(names) == 1:  # With one column, a delimiter can only be part of the text.
            cells = [delimiter.join(cells)]
        if "".join(cells[len(names) :]).strip():
            yield Record(where, BadRecord(f"{len(cells)} values stand under a header of {len(names)}"))
        else:
            yield Record(where, {name: value for name, value in zip(names, cells, strict=False) if name})


def _dialect(path: File) -> tuple[str, bool]:
    """The delimiter, and whether a space follows it."""
    lines = [line for _, line in islice(numbered_lines(path), HEAD) if line.strip()]
    hint = re.fullmatch(r"sep=(.) *", lines[0]) if lines else None  # as Excel reads and some exports write
    if hint:
        return hint[1], False
    unquoted = re.sub(r'"[^"]*("|\Z)', "x", "\n".join(lines)).split("\n")
    header = next((line for line in unquoted if WORD.fullmatch(line.strip()) or set(line) & set(DELIMITERS)), "")
    found = [delimiter for delimiter in DELIMITERS if delimiter in header]
    if extension(path) in (".tsv", ".tab") and ("\t" in header or not found):
        found = ["\t"]
    if len(found) > 1:
        from clevercsv import Detector  # slow to import, and seldom needed

        dialect = Detector().detect("\n".join(line[:1000] for line in unquoted), delimiters=found)
        found = [dialect.delimiter] if dialect and dialect.delimiter else found
    delimiter = found[0] if found else ","
    return delimiter, f"{delimiter} " in header


def _title_rows(rows: Sequence[list[str]]) -> int:
    """How many rows stand above the header. They fill only their first cell, and it is not a column's bare name."""
    for number, (first, *others) in enumerate(rows):
        if "".join(others).strip():
            return number
        if WORD.fullmatch(first.strip()) and (first.islower() or not others):
            return number if first.strip().lower() == "text" else 0  # In a lone column, any other word may be a value.
    return 0


def _rows(path: File, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row starts, and its cells."""
    taken: list[tuple[int, str]] = []  # the lines of the row being read, since quotes let it go on over any number

    def lines() -> Iterator[str]:
        size = 0
        for number, text in numbered_lines(path):
            if number == 1 and re.fullmatch(r"sep=. *", text):
                continue
            size = len(text) + (size + 1 if taken else 0)
            taken.append((number, text))
            if size > MAX_RECORD:
                raise too_long(path, taken[0][0])
            yield text + "\n"

    csv.field_size_limit(MAX_RECORD)
    reader, width = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=spaced), 0
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t":
                fix = "A value that has quotes in it must stand in quotes, with its own doubled"
                raise BadFile(f"{path}, line {taken[0][0]}: not valid CSV ({error}). {fix}") from None
            # Only spreadsheets quote in TSV, and they do it validly. These quotes are therefore text.
            yield from ((number, text.split("\t")) for number, text in taken)
            continue
        width = max(width, len(cells))
        if delimiter == "\t" and any("\n" in value and ("\t" in value or width == 1) for value in cells):
            raise BadFile(
                f"{path}, line {taken[0][0]}: a quote opens a value that runs over the rows up to line {taken[-1][0]}. "
                "If they are separate rows, put the value in quotes, with its own doubled. If not, save the file as CSV"
            )
        yield taken[0][0], cells
