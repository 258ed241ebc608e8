"""Questions whose answers are known: the records being validated, a file of records, or one in TextVQA's format."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lmc.data.example import REJECTED, Example
from lmc.data.files import existing
from lmc.data.formats._media import listed_media
from lmc.data.media.files import KINDS, MediaRoot, Medium, PlacedMedium
from lmc.data.prompts import Prompt, Prompter
from lmc.data.records import BadRecord, Record, text_of
from lmc.data.rows.order import shuffled
from lmc.data.sources.readers import read_records
from lmc.data.tally import Tally

BRIEFLY = "Answer the question using a single word or phrase."
Located = tuple[Record, MediaRoot]  # a record, and the folder from which its paths start


class Question(NamedTuple):
    id: Any  # the record's own, or else its place
    text: str
    prompt: Prompt | None  # None if it is too long for the model, and so counts as unanswered
    example: Example  # without its answer
    references: list[str]

    @property
    def kind(self) -> str:
        """Such as `image`, `image_audio` or `text`."""
        return "_".join(kind for kind in KINDS if _media(self.example, kind)) or "text"

    @property
    def files(self) -> list[str]:
        return [item.file.label(item.root) for item in self.media]

    @property
    def media(self) -> Sequence[PlacedMedium]:
        return self.prompt.media if self.prompt else ()


def _media(example: Example, kind: str) -> list[Medium]:
    return [span.medium for span in example.spans if span.medium and span.medium.kind == kind]


def read_questions(path: str, media_root: str | None) -> Iterator[Located]:
    """The records of a file, which may all stand under one key, `data`."""
    file = existing(path, "answers.path")
    chosen = existing(media_root, "answers.media_root") if media_root else None
    root = MediaRoot(file.parent, chosen, "answers.media_root")
    for record in read_records(file):
        listed = record.value.get("data") if isinstance(record.value, dict) else None
        if not isinstance(listed, list):
            yield record._replace(value=_from_textvqa(record.value, root)), root
            continue
        for number, fields in enumerate(listed, 1):
            yield Record(f"{file}, question {number}", _from_textvqa(fields, root)), root


def _from_textvqa(fields: Any, root: MediaRoot) -> Any:
    if not (isinstance(fields, dict) and {"image_id", "question"} <= fields.keys()) or listed_media(fields):
        return fields
    names = [f"{fields['image_id']}{ending}" for ending in ("", ".jpg", ".png")]
    try:
        question = f"{text_of(fields, 'question')}\n{BRIEFLY}"
        return fields | {"image": next((n for n in names if root.place(n).is_file()), names[1]), "question": question}
    except (BadRecord, OSError) as error:
        return BadRecord(str(error))


def prepare(records: Iterable[Located], prompter: Prompter) -> list[Question]:
    """Every medium is decoded once now, so that none fails after hours of training."""
    tally = Tally(prompter.skip_bad)
    made = (each for record, root in records for each in tally.converted([record], partial(_question, prompter, root)))
    return [question for question in made if REJECTED not in question.example.notes]


def _question(prompter: Prompter, root: MediaRoot, record: Record) -> Question:
    fields = record.fields
    example = prompter.example(fields, "tasks" if "taskname" in fields else "chat")
    if not example.references:
        raise BadRecord("it has no answer to compare with")
    prompt = prompter.encode(example, root, record.where)
    ids = [fields[name] for name in ("question_id", "id") if isinstance(fields.get(name), int | str)]
    text = prompter.tokenizer.decode(prompt.ids) if example.question is None else example.question
    fitting = prompt if len(prompt.ids) <= prompter.length else None
    question = Question(ids[0] if ids else record.where, text, fitting, example, list(example.references))
    for decoded in prompter.collator.decode(question.media):
        if isinstance(decoded, BadRecord):
            raise decoded
    return question


def shuffle_media(questions: Sequence[Question], prompter: Prompter, seed: int) -> list[Question]:
    """Each question with the media of another that has as many of each kind. Those with no such other are left out."""
    groups: dict[Any, list[Question]] = {}
    for question in (question for question in questions if question.media):
        groups.setdefault(tuple(len(_media(question.example, kind)) for kind in KINDS), []).append(question)
    swapped = []
    for group in (group for group in groups.values() if len(group) > 1):
        order = shuffled(np.arange(len(group)), len(group), seed).tolist()
        giver = dict(zip(order, order[1:] + order[:1], strict=True))  # one cycle, so that none keeps its own
        for number, question in enumerate(group):
            other = group[giver[number]]
            given = {kind: iter(_media(other.example, kind)) for kind in KINDS}
            spans = [s._replace(medium=next(given[s.medium.kind])) if s.medium else s for s in question.example.spans]
            prompt = prompter.encode(question.example._replace(spans=spans), other.media[0].root, other.media[0].where)
            swapped.append(question._replace(prompt=prompt if len(prompt.ids) <= prompter.length else None))
    return swapped
