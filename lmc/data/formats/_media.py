"""The media that a record lists, and the tags such as <image> that say where in its turns they stand."""

import base64
import io
import math
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lmc.data.example import Span
from lmc.data.media.audio import wav_bytes
from lmc.data.media.files import KINDS, MediaFile, Medium, Segment, kind_by_ending
from lmc.data.media.video import video_bytes
from lmc.data.records import BadRecord, Fields, from_cell, given_name, is_given
from lmc.data.templates import MARKS, Turn
from lmc.errors import import_extra

TURN_FIELDS = ("conversations", "messages")
MEDIA_FIELDS = {
    "image": ("image", "images", "img"),
    "video": ("video", "videos"),
    "audio": ("audio", "audios", "speech", "audio_filepath"),
}
MEDIA_NAMES = [name for names in MEDIA_FIELDS.values() for name in names]
# What says which part of a medium is meant: NeMo's names, and those of Qwen's parts.
SEGMENT_FIELDS = ("offset", "channel_selector", "video_start", "video_end")
MOVING = (".gif", ".webp", ".avif")  # A picture with such an ending may be a video in itself.
MARKS_AS_TAGS = {ord(mark): f"<{kind}>" for kind, mark in MARKS.items()}


def listed_turns(fields: Fields) -> Any:
    for name in TURN_FIELDS:
        if fields.get(name) is not None:
            return fields[name]
    other = dict.get(fields, "conversation")  # As a text, it is more often a transcript.
    is_listed = isinstance(other, list) or (isinstance(other, str) and other.startswith("[{"))
    return fields["conversation"] if is_listed else None


def part_kind(part: Any) -> str:
    return str(part.get("type")).removesuffix("_url").removeprefix("input_") if isinstance(part, dict) else ""


def listed_media(fields: Fields) -> dict[str, list[Any]]:
    """What a record's own fields and the parts of its turns give for each kind that it has."""
    found = {}
    for kind, names in MEDIA_FIELDS.items():
        name = given_name(fields, *names)
        given = from_cell(fields[name]) if name else []
        values = [value for value in (given if isinstance(given, list) else [given]) if not _is_null(value)]
        if kind == "video" and values and all(map(_is_still, values)):
            values = [values]  # the frames of one video
        # Outside NeMo's manifests, a duration with no offset only describes the file.
        if kind == "audio" and values and (name == "audio_filepath" or is_given(fields.get("offset"))):
            values = [_with_segment(value, fields) for value in values]
        found[kind] = list(values)
    for kind, values in _media_in_parts(listed_turns(fields)).items():
        if not (all(isinstance(value, str) for value in found[kind] + values) and found[kind] == values):
            found[kind] += values  # Otherwise the record only names the same files in both places.
    return {kind: values for kind, values in found.items() if values}


def _media_in_parts(turns: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for turn in turns if isinstance(turns, list) else ():
        parts = (turn.get("content") or turn.get("value")) if isinstance(turn, dict) else None
        for part in parts if isinstance(parts, list) else ():
            if (kind := part_kind(part)) in KINDS:
                keys = (kind, f"{kind}_url", f"input_{kind}", "path", "url", "source")
                if name := given_name(part, *keys):
                    found.setdefault(kind, []).append(_with_segment(part[name], part))
    return found


def _is_null(value: Any) -> bool:
    """As Parquet fills in a medium that a record lacks."""
    return value is None or (isinstance(value, dict) and all(inner is None for inner in value.values()))


def _is_still(value: Any) -> bool:
    name = value.get("path") if isinstance(value, dict) else value.member if isinstance(value, MediaFile) else value
    return isinstance(name, str) and kind_by_ending(name) == "image" and not name.lower().endswith(MOVING)


def _with_segment(value: Any, fields: Fields) -> Any:
    given = {name: fields[name] for name in (*SEGMENT_FIELDS, "duration") if is_given(fields.get(name))}
    return {"path": value, "offset": 0} | given if given else value


def medium(kind: str, value: Any) -> Medium:
    """From a file, a list of a video's frames, or {"path", "offset", "duration"} for part of a recording."""
    if kind == "video" and isinstance(value, list) and value:
        return Medium(kind, MediaFile(frames=tuple(_file("image", frame) for frame in value)))
    if not (isinstance(value, dict) and any(is_given(value.get(name)) for name in SEGMENT_FIELDS)):
        return Medium(kind, _file(kind, value))
    if kind == "audio":
        return Medium(kind, _file(kind, value)._replace(segment=_segment(value)))
    for name in ("offset", "video_start", "video_end"):
        if value.get(name):
            raise BadRecord(f"its {kind} sets {name!r}, but only whole ones are read: cut the file")
    return medium(kind, value.get("bytes") or value.get("path") or value.get("url"))


def _segment(fields: Fields) -> Segment:
    """A duration of 0 means all the rest, as in NeMo. A table gives its numbers as text."""
    chosen = fields.get("channel_selector")
    listed = [] if chosen in (None, "average") else chosen if isinstance(chosen, list) else [chosen]
    try:
        offset, duration = (float(fields.get(name) or 0) for name in ("offset", "duration"))
        channels = tuple(map(int, listed))
        if all(0 <= number < math.inf for number in (offset, duration, *channels)):
            return Segment(offset, duration or None, channels)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord("its offset and duration must be seconds, and its channels numbers, and none of them negative")


def _file(kind: str, value: Any) -> MediaFile:
    """From a path, a data: URI, a file's bytes, an array, Hugging Face's {"bytes", "path"} or OpenAI's {"data"}."""
    try:
        value = _array_as_file(kind, value)
    except (TypeError, ValueError, OSError) as error:
        raise BadRecord(f"its {kind} is an array that cannot be read ({error})") from None
    if isinstance(value, dict) and (inner := value.get("bytes") or value.get("path") or value.get("url")):
        return _file(kind, inner)
    if isinstance(value, dict) and isinstance(value.get("data"), str):
        value = f"data:;base64,{value['data']}"
    if isinstance(value, MediaFile | bytes):
        return MediaFile(content=value) if isinstance(value, bytes) else value
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise BadRecord(f"a medium must be a path or a file's bytes, not {reprlib.repr(value)}")
    if header := re.match(r"data:[\w/.+-]*;base64,", value):
        try:
            return MediaFile(content=base64.b64decode(value[header.end() :]))
        except ValueError:
            raise BadRecord("its data: URI is not valid base64") from None
    if re.match(r"\s*+(?!file://)[A-Za-z][\w+.-]+://", value):
        raise BadRecord(f"{value[:80]} is an address, and nothing is ever fetched: download it, and give its path")
    # Qwen's records spell a path as a file: URI.
    return MediaFile(value.strip().removeprefix("file://").replace("\\", "/"))


def _array_as_file(kind: str, value: Any) -> Any:
    """Arrays, as TFDS and older Hugging Face data hold them, become PNG, lossless video and 16-bit WAV files."""
    if kind == "audio" and isinstance(value, dict) and "array" in value:
        if not value.get("sampling_rate"):
            raise BadRecord("its audio has no sampling rate")
        array = np.asarray(value["array"])
        loudest = 2**15 if array.dtype.kind == "i" else 2  # Resampling can overshoot 1 a little.
        if array.ndim not in (1, 2) or not (np.abs(array.astype(float)) <= loudest).all():
            raise BadRecord("its audio must be an array of signed 16-bit values or of floats within ±1, in 1 or 2 axes")
        return wav_bytes(array.T if array.shape[0] < array.shape[-1] else array, int(value["sampling_rate"]))
    if kind == "video" and isinstance(value, np.ndarray):
        return video_bytes(np.broadcast_to(value, (*value.shape[:3], 3)))
    if kind == "image" and isinstance(value, np.ndarray):
        pixels, buffer = value[..., 0] if value.shape[2:] == (1,) else value, io.BytesIO()
        import_extra("PIL.Image", "media").fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()
    return value


def mark_media(
    turns: list[Turn], listed: Mapping[str, Sequence[Any]], kinds: Collection[str]
) -> tuple[list[Turn], dict[str, list[Medium]]]:
    """The turns with a mark for each tag of the `kinds` that the model reads, and each kind's media in order."""
    if unread := listed.keys() - set(kinds):
        raise BadRecord(f"it has {min(unread)}, but the model reads only {', '.join(['text', *kinds])}")
    if kinds and any(re.search("[\ufdd0-\ufdd6]", turn.content) for turn in turns):
        raise BadRecord("its text has a Unicode noncharacter (U+FDD0 to U+FDD6)")
    if list(listed) == ["video"] and not any("<video" in turn.content for turn in turns):  # as LLaVA's data has it
        turns = [t._replace(content=t.content.replace("<image>", "<video>")) if t.role == "user" else t for t in turns]
    media = {}
    for kind in reversed([kind for kind in KINDS if kind in kinds]):
        given = [medium(kind, value) for value in listed.get(kind, ())]
        turns, order = _mark(turns, kind, len(given))
        media[kind] = [given[number] for number in order]
    return turns, media


def place_media(spans: list[Span], media: Mapping[str, Sequence[Medium]]) -> list[Span]:
    """A template's spans, with a medium in place of each mark."""
    for kind, given in media.items():
        room = sum(span.text.count(MARKS[kind]) for span in spans)
        if room != len(given):
            raise BadRecord(f"the prompt format leaves room for {room} of its {len(given)} {kind} file(s)")
    waiting = {MARKS[kind]: iter(given) for kind, given in media.items() if given}
    if not waiting:
        return spans
    pieces = [span._replace(text=text) for span in spans for text in re.split(f"([{''.join(waiting)}])", span.text)]
    return [Span(medium=next(waiting[span.text])) if span.text in waiting else span for span in pieces]


def _mark(turns: list[Turn], kind: str, count: int) -> tuple[list[Turn], list[int]]:
    """Turn the tags of one kind into marks, and say which medium each stands for. In an answer, a tag is text."""
    tag, numbers = re.compile(rf"(\\?)<{kind}(?:-(\d{{1,6}}))?>"), list[int | None]()

    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if kind == "audio" and count == 1 and numbers:  # A lone clip is heard once.
            return ""
        numbers.append(int(match[2]) - 1 if match[2] else None)
        return MARKS[kind]

    turns = [t if t.role == "assistant" else t._replace(content=tag.sub(replace, t.content)) for t in turns]
    if chosen := [number for number in numbers if number is not None]:
        if len(chosen) < len(numbers) or not all(0 <= number < count for number in chosen):
            raise BadRecord(f"number all of its <{kind}-N> tags or none, with N from 1 to {count}")
        order = [number for number in range(count) if number not in chosen] + chosen
    elif len(numbers) > count != 1:
        raise BadRecord(
            f"it has {len(numbers)} <{kind}> tag(s) but {count} {kind} file(s). To keep a tag as text, write \\<{kind}>"
        )
    else:
        order = [0] * len(numbers) if len(numbers) > count else list(range(count))
    if len(order) > len(numbers):
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise BadRecord(f"it has no user's turn to hold its {kind}")
        opening = f"{MARKS[kind]}\n" * (len(order) - len(numbers))
        turns[first] = turns[first]._replace(content=opening + turns[first].content)
    return turns, order
