"""A medium with its caption, transcript or label, which becomes the answer to a request."""

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._media import listed_media
from lmc.data.formats.questions import draw
from lmc.data.records import BadRecord, Fields, texts_of
from lmc.data.templates import alternating

CAPTIONS = ("caption", "captions", "text", "txt", "transcription", "sentence", "label")
REQUESTS = {"image": "Describe the image.", "video": "Describe the video.", "audio": "Transcribe the audio."}


@detected("captions", 20, listed_media)
def captions(fields: Fields, context: FormatContext) -> Example:
    media = listed_media(fields)
    if media and texts_of(fields, "prompt"):
        answers = texts_of(fields, "answers", "answer")
        turns = alternating([texts_of(fields, "prompt")[0], answers[0] if answers else ""])
        return context.chat(turns, media, system=fields.get("system"), references=answers)
    texts = texts_of(fields, *CAPTIONS)
    if not (media and (texts or context.asking)):
        raise BadRecord(
            f"it needs a medium and a caption. A caption is read from {', '.join(CAPTIONS)}, or as data.field_map "
            f"says; the record has {list(fields)[:10]}"
        )
    about = "\n".join(texts)
    request = draw(context.requests or [REQUESTS[next(iter(media))]], about[::-1])
    return context.chat(alternating([request + "\n", draw(texts or [""], about)]), media, references=texts)
