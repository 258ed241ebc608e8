"""A prompt and its completion, as TRL has them: two texts that are joined as they stand, or two lists of turns."""

from typing import Any

from lmc.data.example import Example, Span
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._chats import ANSWERS, CHAT_FIELDS, OUTPUTS, as_context, chat_of, exchange, user
from lmc.data.formats._media import listed_media
from lmc.data.formats._turns import as_turns
from lmc.data.records import BadRecord, Fields, has, text_of, texts_of


def _fits(fields: Fields) -> bool:
    if has(fields, "instruction") or "prompt" not in fields:
        return False
    return "completion" in fields or bool(as_turns(fields["prompt"]) and not has(fields, *OUTPUTS, *ANSWERS))


@detected("completions", 7, _fits)
def completions(fields: Fields, context: FormatContext) -> Example:
    answer = as_turns(fields.get("completion")) or "".join(texts_of(fields, "completion"))
    if not (answer or context.asking):
        raise BadRecord("its completion is empty")
    prompt = as_turns(fields.get("prompt")) or text_of(fields, "prompt")
    return completed(fields, prompt, answer, context)


def completed(fields: Fields, prompt: Any, answer: Any, context: FormatContext) -> Example:
    """Each of the two is a text or a list of turns. Texts make a chat only beside a field that needs one."""
    # An empty one counts too, or the rows of one table would be laid out in two ways.
    needs_chat = listed_media(fields) or any(name in fields for name in CHAT_FIELDS)
    if isinstance(prompt, str) and isinstance(answer, str) and not needs_chat:
        # They may have been through a template already, so their markers count.
        text = context.tokenizer.without_end(answer)
        return Example([Span(prompt), Span(text, trained=True), Span(context.tokenizer.end_token, trained=True)])
    asked = [user(prompt)] if isinstance(prompt, str) else as_context(prompt)
    return chat_of(fields, asked + (exchange(fields, "", answer)[1:] if isinstance(answer, str) else answer), context)
