"""A medium with its caption, transcript or label, which becomes the answer to a request."""

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._chats import chat_of, exchange
from lmc.data.formats._media import listed_media
from lmc.data.formats.questions import draw
from lmc.data.records import BadRecord, Fields, has, texts_of

CAPTIONS = ("caption", "captions", "text", "txt", "transcription", "sentence", "label")
DEFAULT_REQUESTS = {"image": "Describe the image.", "video": "Describe the video.", "audio": "Transcribe the audio."}


@detected("captions", 20, listed_media)
def captions(fields: Fields, context: FormatContext) -> Example:
    media = listed_media(fields)
    texts = texts_of(fields, *CAPTIONS)
    if not (media and (texts or context.asking)):
        raise BadRecord(
            f"it needs a medium and a caption. A caption is read from {', '.join(CAPTIONS)}, or as data.field_map "
            f"says; the record has {list(fields)[:10]}"
        )
    about = "\n".join(texts)
    request = "".join(texts_of(fields, "instruction", "prompt", "query", "problem")[:1])
    request = request or draw(context.requests or [DEFAULT_REQUESTS[next(iter(media))]], about[::-1]) + "\n"
    return chat_of(fields, exchange(fields, request, draw(texts or [""], about)), context, references=texts)


def has_caption(fields: Fields) -> bool:
    return has(fields, *CAPTIONS) and bool(listed_media(fields))
