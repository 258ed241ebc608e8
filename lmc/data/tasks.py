"""NeMo's task records as text: named fields that fill the slots of their task's template."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmc.config.data import SLOT, TaskTemplate
from lmc.data.records import BadRecord, text_of
from lmc.data.tokenizers import Piece, Tokenizer
from lmc.errors import UserError, suggestion


def template_of(fields: dict[str, Any], templates: Sequence[TaskTemplate]) -> TaskTemplate:
    if not templates:
        raise UserError("Task records need data.task_templates, given in a YAML file")
    known, name = {template.taskname: template for template in templates}, text_of(fields, "taskname")
    if name not in known:
        raise BadRecord(f"data.task_templates has no task {name!r}.{suggestion(name, known)}".rstrip("."))
    slots = SLOT.findall(known[name].prompt_template)
    if extra := [field for field, value in fields.items() if field not in (*slots, "taskname") and value is not None]:
        raise BadRecord(
            f"the template of task {name} has no slot {{{extra[0]}}}.{suggestion(extra[0], slots)}".rstrip(".")
        )
    return known[name]


def encode_task(
    fields: dict[str, Any], task: TaskTemplate, tokenizer: Tokenizer, limit: int | None, end: str | None
) -> tuple[np.ndarray, np.ndarray, bool]:
    """A record's ids, which of them are trained, and whether its `truncate_field` was cut to fit `limit` ids.

    With no `end` marker, this is a prompt: it stops before the answer. The result may still exceed the limit.
    """
    names: list[str | None] = []
    texts: list[str] = []
    template = task.prompt_template.rstrip() if task.answer_only_loss else task.prompt_template
    for index, part in enumerate(SLOT.split(template)):
        name = part if index % 2 else None
        if name is not None and name == task.answer_field:
            # The spaces before an answer are part of it, as most tokenizers join them to the next word.
            before = texts[-1].rstrip(" ")
            texts[-1], spaces = before, texts[-1][len(before) :]
            if end is None:
                break
            part = spaces + text_of(fields, name)
        elif name is not None:
            part = "" if fields.get(name) is None else text_of(fields, name)
        if name and limit is not None and (end is not None or name == task.truncate_field):
            part = tokenizer.shortened(part, limit)
        names.append(name)
        texts.append(part)
    for order, trim in ((1, str.lstrip), (-1, str.rstrip)):
        for index in range(len(texts))[::order]:
            texts[index] = trim(texts[index], " ")
            if texts[index]:
                break

    def encode() -> tuple[np.ndarray, np.ndarray]:
        pieces = [
            Piece(text, not task.answer_only_loss or name == task.answer_field, name is not None)
            for text, name in zip(texts, names, strict=True)
        ]
        return tokenizer.encode_pieces([*pieces, Piece(end or "", True)])

    (ids, trained), cut = encode(), False
    spare = names.index(task.truncate_field) if task.truncate_field and task.truncate_field in names else None
    while limit is not None and len(ids) > limit and spare is not None and texts[spare]:
        # Tokens join differently at the new end, so the shorter text is measured again.
        kept = tokenizer.decode(tokenizer.encode(texts[spare])[: limit - len(ids)]).rstrip("\ufffd")
        texts[spare] = texts[spare][: min(len(kept), len(texts[spare]) - 1)]
        (ids, trained), cut = encode(), True
    return ids, trained, cut
