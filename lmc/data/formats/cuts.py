"""Lhotse's cuts: a stretch of some channels of a recording, with the supervisions that say what is heard in it."""

import reprlib
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats.captions import captions
from lmc.data.formats.questions import questions
from lmc.data.records import BadRecord, Fields, text_of

TYPES = ("MonoCut", "MultiCut", "Cut")
MADE_UP = ("MixedCut", "PaddingCut")  # Lhotse computes their sound as it loads them.
SAVE = "write the sound out with Lhotse's save_audios"
TOLERANCE = 0.05  # seconds


@detected("cuts", -10, lambda fields: fields.get("type") in TYPES + MADE_UP)
def cuts(fields: Fields, context: FormatContext) -> Example:
    if fields.get("type") in MADE_UP:
        raise BadRecord(f"it is a {fields['type']}, which is not read: {SAVE}")
    if not fields.get("recording"):
        raise BadRecord("the cut has no recording. Its precomputed features are not read")
    try:
        channels = _listed(fields.get("channel") or 0)
        audio = _source(fields["recording"], channels) | {"offset": fields["start"], "duration": fields["duration"]}
        text = _transcript(fields.get("supervisions") or [], channels, float(fields["duration"]))
        asked = (fields.get("custom") or {}).get("context") or (fields.get("custom") or {}).get("question")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadRecord(f"it is not laid out as a Lhotse cut ({type(error).__name__}: {error})") from None
    if not (text or context.asking):
        raise BadRecord("no supervision of the cut has a text")
    if asked:  # as NeMo's speech language models keep their prompts
        return questions({"audio": audio, "question": asked, "answer": text}, context)
    return captions({"audio": audio, "text": text}, context)


def _listed(channel: Any) -> list[Any]:
    return channel if isinstance(channel, list) else [channel]


def _source(recording: Fields, channels: list[Any]) -> Fields:
    """The file that holds these channels, and their numbers within it."""
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":
            raise BadRecord(f"its recording has the transform {transform['name']}, which is not applied: {SAVE}")
    source = next((own for own in recording["sources"] if set(channels) <= set(own["channels"])), None)
    if source is None:
        raise BadRecord(f"no one source of its recording has the channels {reprlib.repr(channels)}: {SAVE}")
    if source["type"] != "file":
        raise BadRecord(f"its recording has a source of the type {source['type']!r}, and only files are read: {SAVE}")
    return {"path": source["source"], "channel_selector": list(map(source["channels"].index, channels))}


def _transcript(supervisions: list[Fields], channels: list[Any], duration: float) -> str:
    """What is said on these channels, in order. A supervision's start counts from the cut's."""
    heard = [own for own in supervisions if own.get("text") and set(_listed(own.get("channel") or 0)) & set(channels)]
    for own in heard:
        if own["start"] < -TOLERANCE or own["start"] + own["duration"] > duration + TOLERANCE:
            raise BadRecord(
                f"its supervision {own.get('id')} reaches outside the cut, so not all of its text is heard: "
                "use Lhotse's trim_to_supervisions"
            )
    return " ".join(text_of(own, "text") for own in sorted(heard, key=lambda own: own["start"]))
