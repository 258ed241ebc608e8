"""Opening a medium: a file, a stretch of a shard, or bytes in the record itself. Nothing is fetched."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from lmc.data.records import BadRecord
from lmc.errors import RunError, UserError, import_extra

KINDS = ("image", "video", "audio")
# The usual endings of each kind. They count only where nothing else says what a file is meant as.
ENDINGS = {
    "image": "jpg jpeg jfif png webp avif gif bmp tif tiff jp2 ppm pgm pbm pnm img image",
    "video": "mp4 mov m4v webm mkv avi mpg mpeg flv wmv ogv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a aac aiff aif wma amr sph",
}
# Those that hold all of their own data. FFmpeg also reads playlists, which make it open other files and addresses.
CONTAINERS = (
    "wav,w64,aiff,flac,mp3,ogg,aac,loas,caf,au,amr,ac3,eac3,dts,wv,ape,tta,shn,mpc,mpc8,nistsphere,voc,sox,ircam,"
    "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,mxf,nut,rm,dv,ivf,yuv4mpegpipe,h264,hevc,obu,m4v,mpegvideo"
)
CUT_SHORT = "it is cut short: it ends before its own header says that it does"


class Limits(NamedTuple):
    max_pixels: int
    max_seconds: float

    def check(self, amount: float, unit: str) -> None:
        limit = getattr(self, f"max_{unit}")
        if amount > limit:
            raise BadRecord(f"it has more than {limit:,.10g} {unit}, the limit that data.max_{unit} sets")


@dataclass(frozen=True)
class MediaRoot:
    """Where the paths in records start, and where they may lead. A downloaded data set must not name private files."""

    own: Path | None  # the data's folder, unless it is on the hub
    chosen: Path | None = None  # the folder that `option` names, which is tried first
    option: str = "data.media_root"
    also: tuple[Path, ...] = ()  # further folders into which a path may lead

    @cached_property
    def _bounds(self) -> list[Path]:
        folders = [Path(os.path.realpath(folder)) for folder in (self.own, self.chosen, *self.also) if folder]
        # In Hugging Face's cache, each file of a snapshot is a link into the blobs beside it.
        snapshots = [parent for folder in folders for parent in folder.parents if parent.name == "snapshots"]
        return folders + [parent.with_name("blobs") for parent in snapshots]

    def place(self, path: str) -> Path:
        """The file that a record means, which may be missing or out of bounds."""
        places = [folder / path for folder in (self.chosen, self.own) if folder] or [Path(path)]
        return next((place for place in places if os.path.exists(place)), places[0])

    def checked(self, path: str) -> Path:
        place = self.place(path)
        real = Path(os.path.realpath(place))
        if not any(map(real.is_relative_to, self._bounds)):
            raise BadRecord(
                f"it lies outside the data's folder, in {real.parent}. To allow that, give {self.option} a folder "
                "that holds it"
            )
        return place

    def state(self, path: str) -> list[int] | None:
        """A file's size and time, which tell the cache when it has changed."""
        try:
            status = self.checked(path).stat()
        except (OSError, BadRecord):
            return None
        return [status.st_size, status.st_mtime_ns]


ANYWHERE = MediaRoot(Path(), also=(Path("/"),))  # for the files that a user names in a command or a call


class Segment(NamedTuple):
    """Part of a recording."""

    offset: float = 0.0  # seconds
    duration: float | None = None  # by default, to the end
    channels: tuple[int, ...] = ()  # by default, all


class MediaFile(NamedTuple):
    """These fields, in this order, are part of the data fingerprint."""

    path: str = ""  # relative to the data's folder, or absolute; empty if the record holds the bytes
    member: str = ""  # its name, if `path` is a shard
    offset: int = 0
    size: int = 0
    content: Any = None  # bytes, or a view of the cache
    segment: Segment | None = None
    frames: tuple[Any, ...] = ()  # a MediaFile for each picture of a video, in place of all the above

    @property
    def key(self) -> Any:
        """Small, and equal for the same file."""
        digest = self.content is not None and hashlib.sha256(self.content).digest()
        return self[:4] if self.path else digest, self.segment, tuple(frame.key for frame in self.frames)

    def label(self, root: MediaRoot) -> str:
        if self.frames:
            return f"{self.frames[0].label(root)} and {len(self.frames) - 1} more frames"
        if self.member:
            return f"{self.member} in {Path(root.own or '', self.path)}"
        return str(root.place(self.path)) if self.path else "held in the record"

    def open(self, root: MediaRoot) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        # A shard needs no check, since it is one of those being read and no record names it.
        place = Path(root.own or "", self.path) if self.member else root.checked(self.path)
        if not stat.S_ISREG(place.stat().st_mode):
            raise BadRecord("it is not a file")
        if not self.member:
            return place.open("rb")
        with place.open("rb") as shard:
            shard.seek(self.offset)
            return io.BytesIO(shard.read(self.size))


class Medium(NamedTuple):
    kind: str  # image, video or audio
    file: MediaFile


class PlacedMedium(NamedTuple):
    """A medium among the tokens of an encoded example, not yet decoded."""

    kind: str
    file: MediaFile
    shape: tuple[int, int]  # an image's columns and rows of tiles; a video's frames, or a clip's samples, and 1
    starts: Sequence[int]  # for each slot, the first token that it fills
    root: MediaRoot
    where: str  # the record

    def moved(self, by: int) -> "PlacedMedium":
        return self._replace(starts=[start + by for start in self.starts])


def kind_by_ending(name: str) -> str | None:
    ending = name.rpartition(".")[2].lower()
    return next((kind for kind, endings in ENDINGS.items() if ending in endings.split()), None)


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


@contextmanager
def track(stream: IO[bytes], kind: str, limits: Limits, start: int = 0) -> Iterator[Any]:
    """The main audio or video track of the container that begins at the byte `start`."""
    av = import_extra("av", "media")
    # FFmpeg may decode a frame to learn about a track, so it is told the limit too.
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", "max_pixels": str(limits.max_pixels)}
    options["skip_initial_bytes"] = str(start)
    stream.seek(0)
    try:
        container = av.open(stream, "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        formats = "WAV, FLAC, MP3, OGG, M4A" if kind == "audio" else "MP4, MOV, WebM, MKV, AVI, GIF"
        raise BadRecord(f"it is damaged, or is not {formats} or another format that FFmpeg reads") from None
    with container:
        chosen = container.streams.best(kind)
        if chosen is None or chosen.codec_context is None:
            raise BadRecord(f"it has no {kind} track that can be decoded")
        chosen.codec_context.thread_count = 1  # Files are decoded side by side instead.
        yield chosen


def packets(chosen: Any) -> Iterator[Any]:
    """A track's packets. FFmpeg passes over a missing end in silence, so they must last as long as the file states."""
    container, end, broken = chosen.container, 0.0, False
    for packet in container.demux():
        broken |= packet.is_corrupt
        if packet.pts is not None:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index == chosen.index:
            yield packet
    name = container.format.name.partition(",")[0]
    # Of other files FFmpeg only estimates the duration. An MP3's estimate never needs more bytes than there are.
    needed = (container.duration or 0) / 1e6 * (chosen.bit_rate or 0) / 8
    states_duration = name in ("aiff", "flac", "matroska", "mov") or (name == "mp3" and needed > 1.02 * container.size)
    ends_early = states_duration and (container.duration or 0) / 1e6 > 1.1 * end + 0.05
    if ends_early or (broken and name in ("mov", "avi")):
        raise BadRecord(CUT_SHORT)
