"""Finding files, and reading text as people save it."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, AnyStr

from xopen import xopen

from lmc.charsets import encoding_of
from lmc.data.listing import File, Folder, Place, is_listed
from lmc.data.records import MAX_RECORD
from lmc.data.remote import RemoteFile, open_file
from lmc.errors import TransientError, UserError, suggestion

CHUNK = 2**20
MAX_WORD = 2**16
IGNORED = re.compile(r"^(\.|~\$|desktop\.ini$|thumbs\.db$)|(~|\.bak|\.orig)$", re.IGNORECASE)
PACKED = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
EXTENSIONS = (".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv", ".tab", ".parquet")  # of records
# Extensions of binary files, each with its advice. Some would decode: 16-bit token ids look like UTF-16.
NOT_TEXT = {
    "Unpack it first, as only gzip, bzip2, xz and Zstandard are read packed": ".zip .7z .rar .tar .tgz .lz4 .br",
    "If it holds token ids, give it alone with --dataset tokens": ".bin .idx .ds",
    "Give the text that it was made from": ".npy .npz .pt .pkl",
    "Save it as plain text, CSV or JSON Lines": ".pdf .doc .docx .rtf .odt .xls .xlsx .ods .epub",
}


class BadFile(UserError):
    """A fault that stops the reading of a file. The message names the file."""


def existing(name: str, option: str = "data.path") -> Path:
    """The file or folder that an option names."""
    if not name:
        raise UserError(f"No data is given: set {option} (--data-path) to a file or folder")
    path = Path(os.path.expanduser(name))
    try:
        path.stat()
    except FileNotFoundError:
        nearby = (str(other) for other in path.parent.glob("*"))
        hint = suggestion(str(path), nearby)
        if is_listed(name):
            hint = " Patterns and addresses are read only as data of --dataset text, chat, tasks or hf"
        raise UserError(f"{option}: there is no file or folder {name}.{hint}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{option}: cannot open {name}: {error}") from None
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{option}: {name} is a pipe or device, but data is read more than once: save it to a file")
    return path


def last_extension(path: Place) -> str:
    """The lower-case extension, looking through that of a compression."""
    return Path(PACKED.sub("", path.name.lower())).suffix


def extension(path: Place) -> str:
    """The same, but that of records also shows through the .txt or .1 that an editor or a download adds."""
    inner = Path(re.sub(r"\.(txt|\d+)$", "", PACKED.sub("", path.name.lower()))).suffix
    return inner if inner in EXTENSIONS else last_extension(path)


def visible(folder: Path | Folder) -> list[Any]:
    """What a folder holds, in name order, without hidden files and the backups and locks that editors leave."""
    try:
        children = (child for child in folder.iterdir() if not IGNORED.search(child.name))
        return sorted(children, key=lambda child: child.name)
    except OSError as error:
        raise BadFile(f"Cannot read {folder}: {error.strerror}") from None


def files_under(path: Place) -> list[Any]:
    """A file itself, or the files that are `visible` below a folder, other than those of a run that lies there."""
    if isinstance(path, Folder):
        return [file for child in visible(path) for file in files_under(child)]
    if isinstance(path, RemoteFile) or not path.is_dir():
        return [path]
    if (path / "config.yaml").is_file() and (path / "tokenizer").is_dir():
        return []
    if path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        raise BadFile(f"{path} links to a folder that holds it: remove the link")
    return [file for child in visible(path) for file in files_under(existing(str(child)))]


def open_bytes(path: File) -> IO[bytes]:
    """The file object has no name."""
    return open_file(path) if isinstance(path, RemoteFile) else open(os.open(path, os.O_RDONLY), "rb")


@contextmanager
def unpacked(path: File) -> Iterator[IO[bytes]]:
    """A file, through its compression if it has one."""
    try:
        # Given no name, xopen goes by the contents. A browser may unpack a download and leave its name.
        with open_bytes(path) as packed, xopen(packed, "rb", threads=0) as file:
            yield file
    except (MemoryError, UserError, TransientError):
        raise
    except Exception as error:  # Each decompressor has its own type of error.
        raise BadFile(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_bytes(path: File) -> Iterator[bytes]:
    with unpacked(path) as file:
        yield from iter(partial(file.read, CHUNK), b"")


def _decoded(path: File) -> Iterator[str]:
    """A text in chunks, with no byte order mark and with \\n ending each line."""
    for advice, endings in NOT_TEXT.items():
        if extension(path) in endings.split():
            raise BadFile(f"{path} is not a text file. {advice}")
    chunks, newlines = read_bytes(path), io.IncrementalNewlineDecoder(None, translate=True)
    first = next(chunks, b"")
    marked = json.detect_encoding(first[:4])
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder(marked)()
    is_open = marked == "utf-8"
    for chunk in chain([first], chunks, [b""]):
        if is_open and not chunk.isascii():  # Until now, every encoding would have given the same.
            sample = [chunk] if isinstance(path, RemoteFile) else read_bytes(path)  # which may be read to its end
            decoder, is_open = codecs.getincrementaldecoder(encoding_of(sample, str(path)))(), False
        try:
            text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            fault = f"byte {error.object[error.start]:#04x} is not valid {error.encoding.upper()}"
            raise BadFile(f"{path}: {fault}. If this is text, save it as UTF-8") from None
        if text:
            yield text


def read_text(path: File) -> Iterator[str]:
    for chunk in _decoded(path):
        if "\0" in chunk:
            raise BadFile(f"{path} has a NUL byte, so it is not a text file. Unpack or remove it")
        yield chunk


def too_long(path: File, line: int) -> BadFile:
    fix = "Split it up, or close the quotes that open in it"
    return BadFile(f"{path}, line {line}: a record may have {MAX_RECORD:,} characters at most. {fix}")


def numbered_lines(path: File) -> Iterator[tuple[int, str]]:
    number, rest = 0, ""
    for chunk in _decoded(path):
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            number += 1
            if len(line) > MAX_RECORD:
                raise too_long(path, number)
            yield number, line
        if len(rest) > MAX_RECORD:
            raise too_long(path, number + 1)
    if rest:
        yield number + 1, rest


def read_joined(paths: Sequence[File], *, end_line: bool = False) -> Iterator[str]:
    """Several files as one text, each starting on a new line. With `end_line`, the last line ends too."""
    last = "\n"
    for path in paths:
        if not last.endswith("\n"):
            last = "\n"
            yield last
        for last in read_text(path):
            yield last
    if end_line and not last.endswith("\n"):
        yield "\n"


def between(chunks: Iterable[AnyStr], start: int, stop: int) -> Iterator[AnyStr]:
    """A slice of a text that comes in chunks."""
    offset = 0
    for chunk in chunks:
        if offset >= stop:
            return
        if piece := chunk[max(0, start - offset) : stop - offset]:
            yield piece
        offset += len(chunk)


def whole_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, in chunks that never end inside a word."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        rest = "" if text[-1:].isspace() or not text else text.rsplit(maxsplit=1)[-1]
        if len(rest) > MAX_WORD:
            raise UserError(f"a word of over {MAX_WORD:,} characters starts with {rest[:20]!r}; use --dataset text")
        if len(rest) < len(text):
            yield text[: len(text) - len(rest)]
    if rest:
        yield rest
