"""The encoding of a text file with no byte order mark: UTF-8, or a code page such as Windows still saves in."""

import codecs
import logging
from collections.abc import Iterable
from functools import lru_cache

log = logging.getLogger(__name__)

SAMPLE = 2**14  # bytes
WESTERN = "WINDOWS-1252"


def encoding_of(chunks: Iterable[bytes], name: str) -> str:
    """Only the lines that are not ASCII can tell, so they are the sample, however far apart they lie."""
    sample = b""
    for chunk in chunks:
        if not chunk.isascii():
            sample += b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
        if len(sample) > SAMPLE:
            break
    return _encoding(sample, name)


@lru_cache(maxsize=16)  # A file is read several times.
def _encoding(sample: bytes, name: str) -> str:
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    invalid = text.count("\ufffd") - sample.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # UTF-8 with a damaged byte must fail as such. A code page spells a valid character only by chance: now and then
    # if its own take two bytes, and hardly ever if they take one.
    if invalid <= 2 * valid:
        return "utf-8"
    import chardet  # slow to import, and seldom needed

    # A few accents fit several code pages about equally, and the Western one is by far the most common.
    guesses = chardet.detect_all(sample[:SAMPLE])
    best = max(guesses, key=lambda guess: guess["confidence"] + 0.1 * (guess["encoding"] == WESTERN))
    encoding = best["encoding"]
    if not encoding or (best["confidence"] < 0.25 and encoding != WESTERN):
        return "utf-8"
    if invalid <= 20 * valid and len(sample.decode(encoding, "replace")) == len(sample):
        return "utf-8"
    log.warning("%s is not UTF-8, and is read as %s. If its letters come out wrong, save it as UTF-8.", name, encoding)
    return encoding
