"""Chats, captions, questions and multiple choices as one thing: turns, with a mark wherever a medium stands."""

import io
import json
import re
import string
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmc.config.data import DataConfig
from lmc.data.chat import TURN_FIELDS, Turn, is_chat, read_turns
from lmc.data.files import existing, read_text
from lmc.data.media.opening import MediaFile, media_file
from lmc.data.media.sound import wav_bytes
from lmc.data.media.video import video_bytes
from lmc.data.records import BadRecord, text_of
from lmc.errors import UserError, import_extra

KINDS = ("image", "video", "audio")
MARKS = dict(zip(KINDS, "\ufdd3\ufdd4\ufdd5", strict=True))  # Unicode noncharacters, which no real text has
FIELDS = {"image": ("image", "images", "img"), "video": ("video", "videos"), "audio": ("audio", "audios", "speech")}
CAPTIONS = ("caption", "captions", "text", "txt", "transcription", "sentence", "label")
REQUESTS = {"image": "Describe the image.", "video": "Describe the video.", "audio": "Transcribe the audio."}
CHOOSE = "Reply with the letter of the right option."


class Sample(NamedTuple):
    turns: list[Turn]
    files: dict[str, list[MediaFile]]  # for each kind, one for each of its marks, in reading order
    references: list[str]  # the right answers to the last question


def map_fields(fields: dict[str, Any], field_map: Mapping[str, str]) -> dict[str, Any]:
    """The record with more fields, each found as Energon does: `jpg`, `jpg,png` or `json[1][value]`."""
    return fields | {name: _look_up(fields, path) for name, path in field_map.items()}


def _look_up(fields: dict[str, Any], paths: str) -> Any:
    for path in re.split(r"[,;]", paths):
        value: Any = fields
        try:
            for key in re.findall(r"[^\[\]]+", path.strip()):
                value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            continue
        return value
    raise BadRecord(f"the field map names {paths}, but the record has only {list(fields)[:10]}")


def _given(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list) and not value)


def listed_media(fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    """What a record's own fields and the parts of its turns give for each kind."""
    found = {}
    for kind, names in FIELDS.items():
        value: Any = next((fields[name] for name in names if _given(fields.get(name))), [])
        found[kind] = list(value) if isinstance(value, list) else [value]
    for turn in _turn_list(fields):
        parts = turn.get("content", turn.get("value"))
        for part in parts if isinstance(parts, list) else ():
            if own := _part_kind(part):
                keys = (own, f"{own}_url", "path", "url")
                found[own] += [part[key] for key in keys if _given(part.get(key))][:1]
    return {kind: values for kind, values in found.items() if values}


def _turn_list(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    listed = next((fields[name] for name in TURN_FIELDS if fields.get(name) is not None), None)
    return listed if isinstance(listed, list) and all(isinstance(turn, dict) for turn in listed) else []


def _part_kind(part: Any) -> str | None:
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, dict) else None
    return kind if kind in KINDS else None


def _samples(array: np.ndarray) -> np.ndarray:
    """[samples] or [samples, channels], whichever way round they were stored. Resampling can overshoot 1 a little."""
    if array.ndim not in (1, 2) or not (np.abs(array.astype(float)) <= (2**15 if array.dtype.kind == "i" else 2)).all():
        raise BadRecord("its audio must be an array of signed 16-bit values or of floats within ±1, in 1 or 2 axes")
    return array.T if array.shape[0] < array.shape[-1] else array


def _file(kind: str, value: Any) -> MediaFile:
    """Arrays, as TFDS and older Hugging Face data hold them, become PNG, lossless video and 16-bit WAV files."""
    try:
        if kind == "audio" and isinstance(value, dict) and "array" in value:
            if not value.get("sampling_rate"):
                raise BadRecord("its audio has no sampling rate")
            value = wav_bytes(_samples(np.asarray(value["array"])), int(value["sampling_rate"]))
        elif kind == "video" and isinstance(value, np.ndarray):
            value = video_bytes(np.broadcast_to(value, (*value.shape[:3], 3)))
        elif kind == "image" and isinstance(value, np.ndarray):
            picture = import_extra("PIL.Image", "media").fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
            picture.save(buffer := io.BytesIO(), "PNG")
            value = buffer.getvalue()
    except (TypeError, ValueError, OSError) as error:
        raise BadRecord(f"its {kind} is an array that cannot be read ({error})") from None
    return media_file(value)


def read_sample(fields: dict[str, Any], config: DataConfig, kinds: Collection[str]) -> Sample:
    """Any record, for a model that reads these kinds of media."""
    media = listed_media(fields)
    for kind in sorted(media.keys() - set(kinds)):
        raise BadRecord(f"it has {kind}, but the model reads only {', '.join(['text', *kinds])}")
    chat, references = (fields, []) if is_chat(fields) else _as_chat(fields, list(media), config)
    flat = {name: chat.get(name) for name in (*TURN_FIELDS, "system")}
    if listed := _turn_list(chat):
        flat |= {TURN_FIELDS[0]: [_with_tags(turn) for turn in listed]}
    turns = read_turns(flat)
    if any(re.search("[\ufdd0-\ufdd6]", turn.content) for turn in turns):
        raise BadRecord("its text has a Unicode noncharacter (U+FDD0 to U+FDD6)")
    if list(media) == ["video"] and not any("<video" in turn.content for turn in turns):  # as LLaVA's data has it
        turns = [t._replace(content=t.content.replace("<image>", "<video>")) if t.role == "user" else t for t in turns]
    files = {}
    for kind in reversed([kind for kind in KINDS if kind in kinds]):
        turns, order = _mark(turns, kind, len(media.get(kind, ())))
        if order:
            own = [_file(kind, value) for value in media[kind]]
            files[kind] = [own[number] for number in order]
    answered = turns[-1].role == "assistant" and turns[-1].content.strip()
    return Sample(turns, files, references or ([turns[-1].content] if answered else []))


def _with_tags(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn whose parts are all text."""
    name = "value" if "from" in turn else "content"
    if not (isinstance(parts := turn.get(name), list) and any(map(_part_kind, parts))):
        return turn
    if str(turn.get("from", turn.get("role"))).lower() in ("gpt", "assistant"):
        raise BadRecord("an answer holds a medium, but a model writes only text")
    return turn | {name: [{"text": f"<{kind}>"} if (kind := _part_kind(part)) else part for part in parts]}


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
        missing = [number for number in range(count) if number not in chosen]
        order = missing + chosen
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
        turns[first] = Turn("user", f"{MARKS[kind]}\n" * (len(order) - len(numbers)) + turns[first].content)
    return turns, order


def _texts(fields: dict[str, Any], names: Sequence[str]) -> list[str]:
    """The first of these fields that is there, as a list of texts. A number counts as its digits."""
    name = next((name for name in names if _given(fields.get(name))), None)
    values = [] if name is None else fields[name] if isinstance(fields[name], list) else [fields[name]]
    values = [value.get("answer") if isinstance(value, dict) else value for value in values]  # as VQAv2 lists them
    numbers = (int, float, np.number)
    return [str(value) if isinstance(value, numbers) else text_of({str(name): value}, str(name)) for value in values]


def _draw(texts: Sequence[str], about: str, weights: Any = None) -> str:
    """One of the texts, by a hash, so that a record reads the same every time."""
    try:
        shares = np.ones(len(texts)) if weights is None else np.asarray(weights, float)
    except (TypeError, ValueError):
        shares = np.zeros(0)
    if shares.shape != (len(texts),) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise BadRecord("answer_weights needs a weight for each answer: none negative, and not all zero")
    point = zlib.crc32(about.encode(errors="replace")) / 2**32 * shares.sum()
    return texts[int(np.searchsorted(np.cumsum(shares), point, "right"))]


def _as_chat(fields: dict[str, Any], kinds: list[str], config: DataConfig) -> tuple[dict[str, Any], list[str]]:
    """Megatron's kinds of sample, laid out as it does, and the answers that count as right."""
    system = fields.get("system", config.question_system)

    def chat(system: Any, *texts: str) -> dict[str, Any]:
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        return {"system": system, "messages": turns}

    for name in ("texts", "context"):
        if isinstance(turns := fields.get(name), list) and turns and all(isinstance(turn, dict) for turn in turns):
            if "user" in turns[0]:  # pairs, as in The Cauldron
                return chat(None, *(text_of(pair, role) for pair in turns for role in ("user", "assistant"))), []
            return {"system": system, "messages": turns}, []
    questions, answers = _texts(fields, ("context", "question")), _texts(fields, ("answers", "answer"))
    if isinstance(fields.get("context"), str) and len(asked := _texts(fields, ("question",))) == 1:
        questions = ["\n".join(dict.fromkeys(questions + asked))]  # a passage or a hint, and then the question
    if questions[1:] or (questions and isinstance(fields.get("context"), list)):
        if len(questions) != len(answers):
            raise BadRecord(f"it has {len(questions)} turns of questions, but {len(answers)} answers")
        return chat(None, *(text for pair in zip(questions, answers, strict=True) for text in pair)), []
    if questions and (choices := _texts(fields, ("choices",))):
        letters = list(string.ascii_uppercase[: len(choices)])
        right = _texts(fields, ("correct_choice_idx", "answer"))[:1]
        known = {key: letter for n, letter in enumerate(letters) for key in (letter, f"{n}", f"{n}.0")}
        if len(choices) > len(letters) or (right and right[0] not in known):
            raise BadRecord("it needs at most 26 choices, and a correct_choice_idx that counts among them from 0")
        lines = [questions[0], *(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))]
        return chat(system, "\n".join([*lines, CHOOSE]), known[right[0]] if right else ""), []
    if questions:
        answer = _draw(answers, "\n".join(questions + answers), fields.get("answer_weights")) if answers else ""
        if fields.get("is_llava_training") and kinds:
            return chat(None, f"<{kinds[0]}>\n", answer), answers
        return chat(system, questions[0], answer), answers
    if not kinds:
        return fields, []
    if prompts := _texts(fields, ("prompt",)):
        return chat(fields.get("system"), prompts[0], answers[0] if answers else ""), answers
    captions = _texts(fields, CAPTIONS)
    requests = caption_prompts(config.caption_prompts) if config.caption_prompts else [REQUESTS[kinds[0]]]
    about = "\n".join(captions)
    return chat(None, _draw(requests, about[::-1]) + "\n", _draw(captions or [""], about)), captions


@lru_cache(maxsize=2)
def _read_prompts(path: Path, changed: int) -> list[str]:
    try:
        listed = json.loads("".join(read_text(path)))
        listed = listed["CaptioningPretraining"]["raw"] if isinstance(listed, dict) else listed
    except (ValueError, LookupError, TypeError, RecursionError):
        listed = None
    if not (isinstance(listed, list) and listed and all(isinstance(text, str) and text.strip() for text in listed)):
        raise UserError(f"data.caption_prompts: {path} must be a JSON list of texts, or have CaptioningPretraining.raw")
    return listed


def caption_prompts(name: str) -> list[str]:
    path = existing(name, "data.caption_prompts")
    return _read_prompts(path.absolute(), path.stat().st_mtime_ns)
