"""Questions with answers, as Megatron lays them out: one, several in turn, or a multiple choice."""

import string
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._chats import chat_of, exchange
from lmc.data.formats._media import listed_media
from lmc.data.records import BadRecord, Fields, first_given, from_cell, has, texts_of

CHOICES = ("choices", "options")
RIGHT_CHOICE = ("correct_choice_idx", "answer", "answerKey", "label")
CHOOSE = "Reply with the letter of the right option."


@detected("questions", 10, lambda fields: has(fields, "context", "question"))
def questions(fields: Fields, context: FormatContext) -> Example:
    asked, answers = texts_of(fields, "context", "question"), texts_of(fields, "answers", "answer")
    media, system = listed_media(fields), context.question_system
    if not asked:
        raise BadRecord(f"it needs a 'question' or a 'context'; it has {list(fields)[:10]}")
    passages = isinstance(fields.get("context"), str) or (len(asked) != len(answers) and has(fields, "context"))
    if passages and len(texts_of(fields, "question")) == 1:
        asked = ["\n".join(dict.fromkeys(asked + texts_of(fields, "question")))]
    elif asked[1:] or isinstance(fields.get("context"), list):
        if len(asked) != len(answers):
            raise BadRecord(f"it has {len(asked)} turns of questions, but {len(answers)} answers")
        return chat_of(
            fields, [turn for pair in zip(asked, answers, strict=True) for turn in exchange({}, *pair)], context
        )
    if has(fields, *CHOICES):
        return chat_of(fields, exchange(fields, *multiple_choice(asked[0], fields)), context, system=system)
    answer = draw(answers, "\n".join(asked + answers), from_cell(fields.get("answer_weights"))) if answers else ""
    if fields.get("is_llava_training") and media:  # LLaVA's first stage drops the question.
        asked, system = [f"<{next(iter(media))}>\n"], ""
    return chat_of(fields, exchange(fields, asked[0], answer), context, system=system, references=answers)


def multiple_choice(question: str, fields: Fields) -> tuple[str, str]:
    """The question with its lettered choices, and the right letter. The record may give its number, label or text."""
    choices, right = texts_of(fields, *CHOICES), texts_of(fields, *RIGHT_CHOICE)
    letters = string.ascii_uppercase[: len(choices)]
    by_text = dict(zip(choices, letters, strict=False))
    known = by_text | {key: letter for n, letter in enumerate(letters) for key in (letter, f"{n}", f"{n}.0")}
    given = first_given(fields, *CHOICES)
    # Only a table has to spell the number of a choice as a text.
    if isinstance(given, list) and not has(fields, "correct_choice_idx") and isinstance(fields.get("answer"), str):
        known |= {text: letter for text, letter in by_text.items() if text.isdigit()}
    if isinstance(listed := from_cell(given), dict):  # ARC lists its labels, and others have them as keys.
        known |= dict(zip(texts_of(listed, "label") if "text" in listed else listed, letters, strict=False))
    if len(choices) > len(letters) or (right and right[0] not in known):
        raise BadRecord("it needs at most 26 choices, and a correct_choice_idx that counts among them from 0")
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
    return "\n".join([question, *lines, CHOOSE]), known[right[0]] if right else ""


def draw(texts: Sequence[str], about: str, weights: Any = None) -> str:
    """One of the texts, by a hash of what the record is `about`, so that it reads the same every time."""
    try:
        shares = np.ones(len(texts)) if weights is None else np.asarray(weights, float)
    except (TypeError, ValueError):
        shares = np.zeros(0)
    if shares.shape != (len(texts),) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise BadRecord("answer_weights needs a weight for each answer: none negative, and not all zero")
    point = zlib.crc32(about.encode(errors="replace")) / 2**32 * shares.sum()
    return texts[int(np.searchsorted(np.cumsum(shares), point, "right"))]
