"""Whether a recording or a video was cut short, which FFmpeg passes over in silence.

The sizes that a container states are compared with the file's. A file written as a stream may state none, and passes.
"""

import os
import re
from collections.abc import Callable
from typing import IO, Literal

Read = Callable[[int, int], bytes]  # so many bytes from an offset, or fewer at the end of the file

MAX_BLOCKS = 2**20  # A file with more is checked only that far.
LEEWAY = 128  # Bytes of a header or a tag, which some writers of WAV and MP3 count among the sound's.
# Where a writer cannot go back to fill in a size, it leaves one near 2 or 4 GiB.
UNKNOWN = (range(0x7F000000, 0x80001000), range(0xFFFFF000, 2**32))


def cut_short(stream: IO[bytes], container: str) -> bool:
    """`container` is FFmpeg's name for the format. The stream is left where it was."""

    def read(offset: int, count: int) -> bytes:
        stream.seek(offset)
        return stream.read(count)

    place, size = stream.tell(), stream.seek(0, os.SEEK_END)
    stated = STATED_ENDS.get(container.partition(",")[0])
    end = stated(read, size) if stated else 0
    stream.seek(place)
    return end > size


def _chunks(read: Read, size: int, content: bytes, order: Literal["little", "big"] = "little") -> int:
    """WAV, AVI and AIFF: the end of the chunk that holds the content. The outermost size is too often wrong."""
    at = 12
    for _ in range(MAX_BLOCKS):
        if at + 12 > size:
            break
        head = read(at, 12)
        length = int.from_bytes(head[4:8], order)
        if content in (head[:4], head[8:]):
            return 0 if any(length in sizes for sizes in UNKNOWN) else at + 8 + length - LEEWAY
        at += 8 + length + length % 2
    return 0


def _boxes(read: Read, size: int) -> int:
    """MP4: the end of the last box of media. Phones append data of their own, which is not boxes."""
    at = end = 0
    for _ in range(MAX_BLOCKS):
        if at + 8 > size:
            break
        head = read(at, 16)
        if (length := int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])) < 8:
            break
        at += length
        end = at if head[4:8] in (b"mdat", b"moof", b"moov") else end
    return end


def _segment(read: Read, size: int) -> int:
    """Matroska: a size's leading zeros give its width, and all ones mean unknown."""
    if not (found := re.search(rb"\x18\x53\x80\x67([^\0].{7})", read(0, 1024), re.DOTALL)):
        return 0
    width = 9 - found[1][0].bit_length()
    ones = 2 ** (7 * width) - 1
    length = int.from_bytes(found[1][:width]) & ones
    return 0 if length == ones else found.start(1) + width + length


def _pages(read: Read, size: int) -> int:
    """Ogg: the end of the last page. Voice notes often lack the flag that marks it as the last."""
    at = 0
    for _ in range(MAX_BLOCKS):
        if not (head := read(at, 27 + 255)).startswith(b"OggS"):
            break
        count = int.from_bytes(head[26:27])
        at += 27 + count + sum(head[27 : 27 + count])
    return at


def _xing(read: Read, size: int) -> int:
    """MP3: most encoders count the bytes in the first frame. Some count the ID3 tag too, so it is not added."""
    tag = read(0, 10)
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[6:]))) if tag.startswith(b"ID3") else 0
    found = re.search(rb"(?:Xing|Info)\0\0\0[\3\7\13\17].{4}(.{4})", read(start, 64), re.DOTALL)
    return int.from_bytes(found[1]) - LEEWAY if found else 0


def _blocks(read: Read, size: int) -> int:
    """GIF: extensions and frames, each of which ends in a chain of counted pieces."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 128 else 0

    at, chained = 13 + palette(int.from_bytes(read(10, 1))), False
    for _ in range(MAX_BLOCKS):
        head = read(min(at, size), 10).ljust(10, b"\0")
        if chained:
            at, chained = at + 1 + head[0], head[0] > 0
        elif head[:1] in b"!,":
            at, chained = at + (2 if head[:1] == b"!" else 11 + palette(head[9])), True
        else:
            break
    return at


STATED_ENDS: dict[str, Callable[[Read, int], int]] = {
    "wav": lambda read, size: _chunks(read, size, b"data"),
    "avi": lambda read, size: _chunks(read, size, b"movi"),
    "aiff": lambda read, size: _chunks(read, size, b"SSND", "big"),
    "mov": _boxes,
    "matroska": _segment,
    "ogg": _pages,
    "mp3": _xing,
    "gif": _blocks,
}
