"""Parts of a file of records, which different workers read."""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from lmc.data.files import CHUNK, BadFile, between, extension, open_bytes, read_bytes
from lmc.data.listing import File, size_of
from lmc.data.records import MAX_RECORD, Record, parse_json
from lmc.data.sources.readers import read_parquet

ReadFile = Callable[[File], Iterator[Record]]
AFTER_BYTE = re.compile(r"(?<=, line )(\d+) after byte (\d+)")
LONGEST_LINE = 4 * MAX_RECORD  # bytes


class Piece(NamedTuple):
    """The records that start from `start` to `stop`. Shares are so many of `parts` of a table's rows."""

    file: File
    unit: Literal["all", "bytes", "shares", "records"] = "all"
    start: int = 0
    stop: int = 0
    parts: int = 0


def even_ranges(total: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(total * part // parts for part in range(parts + 1)))


def divided(file: File, parts: int, read: ReadFile, *, worth_a_pass: bool) -> list[Piece]:
    """JSON Lines and Parquet are entered anywhere. Other files are counted first, and each piece skips to its start."""
    if extension(file) == ".parquet":
        return [Piece(file, "shares", part, part + 1, parts) for part in range(parts)]
    if _is_plain_json_lines(file):
        return [Piece(file, "bytes", *bounds) for bounds in even_ranges(size_of(file), parts)]
    if not worth_a_pass:
        return [Piece(file)]
    return [Piece(file, "records", *bounds) for bounds in even_ranges(sum(1 for _ in read(file)), parts)]


def _is_plain_json_lines(file: File) -> bool:
    with open_bytes(file) as stream:
        head = stream.read(CHUNK)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        return False
    return bool(re.match(r'\s*\{ *".*\}\s*\n', text)) and extension(file) not in (".csv", ".tsv", ".tab")


def read_piece(piece: Piece, read: ReadFile) -> Iterator[Record]:
    if piece.unit == "bytes":
        return _json_lines(piece.file, piece.start, piece.stop)
    if piece.unit == "shares":
        return read_parquet(piece.file, piece.start, piece.parts)
    return read(piece.file) if piece.unit == "all" else islice(read(piece.file), piece.start, piece.stop)


def _json_lines(file: File, start: int, stop: int) -> Iterator[Record]:
    with open_bytes(file) as stream:
        if start:  # The line that is under way belongs to the piece before.
            stream.seek(start - 1)
            start += len(stream.readline(LONGEST_LINE)) - 1
        place, number, after = start, 0, f" after byte {start}" * bool(start)
        while place < stop and (stored := stream.readline(LONGEST_LINE)):
            place += len(stored)
            for line in stored.splitlines():
                number += 1
                where = f"{file}, line {number}{after}"
                try:
                    text = line.decode() if len(line) < LONGEST_LINE else None
                except UnicodeDecodeError as error:
                    raise BadFile(f"{where}: byte {line[error.start]:#04x} is not valid UTF-8. Save it so") from None
                if text is None or len(text) > MAX_RECORD:
                    raise BadFile(f"{where}: a record may have {MAX_RECORD:,} characters at most. Split it up")
                if text := text.lstrip("\ufeff").rstrip():
                    yield Record(where, parse_json(text))


def with_line_numbers(message: str, file: File) -> str:
    """A fault's message, with lines counted from the file's start. That takes a pass, so only a fault is worth it."""

    def counted(match: re.Match[str]) -> str:
        before = between(read_bytes(file), 0, int(match[2]))
        return str(int(match[1]) + sum(chunk.count(b"\n") for chunk in before))

    return AFTER_BYTE.sub(counted, message)
