"""A text that is trained whole or, as a prompt, continued."""

from lmc.data.example import Example, Span
from lmc.data.formats import FormatContext, detect, is_chat, kind_of
from lmc.data.records import BadRecord, Fields, text_of
from lmc.errors import UserError, suggestion
from lmc.plugins import register


@register("format", "documents")
def documents(fields: Fields, context: FormatContext) -> Example:
    wanted = context.text_field
    if context.asking:
        return Example([Span(text_of(fields, wanted if wanted in fields and "prompt" not in fields else "prompt"))])
    if wanted not in fields and (is_chat(fields) or "taskname" in fields):
        kind = kind_of(fields)
        raise UserError(f"this is not a document: use --dataset {kind}, or {kind}:PATH in a mixture")
    name = wanted if wanted in fields else next((name for name in fields if name.lower() == wanted.lower()), None)
    if name is None:
        hint = f" To read it as {detect(fields)}, use --dataset chat." if detect(fields) else suggestion(wanted, fields)
        raise BadRecord(f"there is no field {wanted!r} (--data.text_field), only {list(fields)[:10]}.{hint}")
    return Example([Span(text_of(fields, name), trained=True)])
