"""Where a medium's bytes lie: in a file, in a stretch of a shard, or in the record itself. Nothing is fetched."""

import base64
import io
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lmc.config.data import DataConfig
from lmc.data.media.cut_short import cut_short
from lmc.data.media.roots import MediaRoot
from lmc.data.records import BadRecord
from lmc.errors import RunError, UserError, import_extra

# Left to itself, FFmpeg also reads playlists, which make it open other files and addresses.
CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,aac,mov,matroska,avi,gif"
CUT_SHORT = "it is cut short: it ends before its own header says that it does"


@dataclass(frozen=True)
class MediaFile:
    path: str = ""  # relative to the data's folder, or absolute; empty if the record holds the bytes
    member: str = ""  # its name, if `path` is a shard
    offset: int = 0
    size: int = 0
    content: Any = None  # bytes, or a view of the cache

    def label(self, root: MediaRoot) -> str:
        if self.member:
            return f"{self.member} in {self._shard(root)}"
        return str(root.place(self.path)) if self.path else "held in the record"

    def _shard(self, root: MediaRoot) -> Path:
        """No record names it: it is one of those being read."""
        return Path(root.own or "", self.path)

    def open(self, root: MediaRoot) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        place = self._shard(root) if self.member else root.checked(self.path)
        if not stat.S_ISREG(place.stat().st_mode):
            raise BadRecord("it is not a file")
        if not self.member:
            return place.open("rb")
        with place.open("rb") as shard:
            shard.seek(self.offset)
            return io.BytesIO(shard.read(self.size))


def media_file(value: Any) -> MediaFile:
    """What a record gives for one medium: a path, a data: URI, bytes, or Hugging Face's {"bytes", "path"}."""
    if isinstance(value, MediaFile):
        return value
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return MediaFile(content=value)
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise BadRecord(f"a medium must be a path or a file's bytes, not {repr(value)[:40]}")
    if embedded := re.match(r"data:[\w/.+-]*;base64,", value):
        try:
            return MediaFile(content=base64.b64decode(value[embedded.end() :]))
        except ValueError:
            raise BadRecord("its data: URI is not valid base64") from None
    if re.match(r"\s*[A-Za-z][\w+.-]+://", value):
        raise BadRecord(f"{value[:80]} is an address, and nothing is ever fetched: download it, and give its path")
    return MediaFile(value.strip().replace("\\", "/"))


@contextmanager
def reading(kind: str, file: MediaFile, root: MediaRoot) -> Iterator[IO[bytes]]:
    """The open file. Whatever goes wrong in reading it becomes a `BadRecord` that names it."""
    try:
        with file.open(root) as stream:
            yield stream
    except BadRecord as error:
        raise BadRecord(f"the {kind} {file.label(root)}: {error}") from None
    except UserError:
        raise
    except MemoryError:  # The file may not be at fault, so it must not be skipped as bad.
        raise RunError(
            f"Memory ran out while the {kind} {file.label(root)} was being decoded. Make it smaller, or decode fewer "
            "files at once with --data.workers."
        ) from None
    except FileNotFoundError:
        hint = "" if Path(file.path).is_absolute() else f" ({root.option} sets where relative paths start)"
        raise BadRecord(f"the {kind} {file.label(root)} does not exist{hint}") from None
    except Exception as error:  # Decoders raise many types of error on damaged bytes.
        reason = getattr(error, "strerror", None) or error
        raise BadRecord(f"the {kind} {file.label(root)} cannot be read ({reason})") from None


def check_limit(amount: float, unit: str, limits: DataConfig) -> None:
    if amount > (limit := getattr(limits, f"max_{unit}")):
        raise BadRecord(f"it has more than {limit:,.10g} {unit}, the limit that data.max_{unit} sets")


@contextmanager
def track(stream: IO[bytes], kind: str, limits: DataConfig) -> Iterator[Any]:
    """The main audio or video track of a container."""
    av = import_extra("av", "media")
    # FFmpeg may decode a frame to learn about a track, so it is told the limit too.
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", "max_pixels": str(limits.max_pixels)}
    stream.seek(0)
    try:
        container = av.open(stream, "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        formats = "WAV, FLAC, MP3, OGG or M4A" if kind == "audio" else "MP4, MOV, WebM, MKV, AVI or GIF"
        raise BadRecord(f"it is damaged, or is not {formats}") from None
    with container:
        if cut_short(stream, container.format.name):
            raise BadRecord(CUT_SHORT)
        if (chosen := container.streams.best(kind)) is None or chosen.codec_context is None:
            raise BadRecord(f"it has no {kind} track that can be decoded")
        chosen.codec_context.thread_count = 1  # Files are decoded side by side instead.
        yield chosen
