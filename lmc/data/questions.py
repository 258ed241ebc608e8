"""Questions whose answers are known: the records being validated, a file of records, or one in TextVQA's format."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmc.data.chat import unanswered
from lmc.data.files import existing
from lmc.data.media.placeholders import Item
from lmc.data.media.roots import MediaRoot
from lmc.data.media.samples import KINDS, MARKS, Sample, listed_media, read_sample
from lmc.data.order import shuffled
from lmc.data.prompts import Prompt, Prompter, TooLong
from lmc.data.records import BadRecord, Record, read_records, text_of
from lmc.data.tasks import template_of
from lmc.errors import UserError

BRIEFLY = "Answer the question using a single word or phrase."
Located = tuple[Record, MediaRoot]  # a record, and the folder from which its paths start


class Question(NamedTuple):
    id: Any  # the record's own, or else its place
    text: str
    prompt: Prompt | None  # None if it is too long for the model, and so counts as unanswered
    references: list[str]
    sample: Sample | None  # None for a task

    @property
    def kind(self) -> str:
        """Such as `image`, `image_audio` or `text`."""
        return "_".join(kind for kind in KINDS if self.sample and kind in self.sample.files) or "text"

    @property
    def files(self) -> list[str]:
        return [item.file.label(item.root) for item in self.media]

    @property
    def media(self) -> Sequence[Item]:
        return self.prompt.media.items if self.prompt and self.prompt.media else ()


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
    """The sound records as questions. Every file is decoded once now, so that none fails after hours of training."""
    questions, bad = [], 0
    for record, root in records:
        try:
            questions.append(_question(record, root, prompter))
        except BadRecord as error:
            bad += 1
            if bad > prompter.config.skip_bad:
                fault = f"{record.where}: {error}".rstrip(".")
                raise UserError(f"{fault}. Fix it, or allow N bad records with --data.skip_bad N") from None
    return questions


def _question(record: Record, root: MediaRoot, prompter: Prompter) -> Question:
    fields, sample = record.fields, None
    if "taskname" in fields:
        answer = template_of(fields, prompter.config.task_templates).answer_field
        whole, references = prompter.prompt(record, root), [text_of(fields, answer)] if answer else []
        text, prompt = prompter.tokenizer.decode(whole.ids), whole if len(whole.ids) <= prompter.length else None
    else:
        sample = read_sample(fields, prompter.config, prompter.model.slot_tokens)
        prompt, references = _asked(sample, root, record.where, prompter), sample.references
        tags = {mark: f"<{kind}>" for kind, mark in MARKS.items()}
        text = re.sub(f"[{''.join(tags)}]", lambda match: tags[match[0]], unanswered(sample.turns)[-1].content)
    if not references:
        raise BadRecord("it has no answer to compare with")
    for decoded in prompter.media.filler.decode(prompt.media.items if prompt and prompt.media else []):
        if isinstance(decoded, BadRecord):
            raise decoded
    own = next((fields[name] for name in ("question_id", "id") if isinstance(fields.get(name), int | str)), None)
    return Question(record.where if own is None else own, text, prompt, references, sample)


def _asked(sample: Sample, root: MediaRoot, where: str, prompter: Prompter) -> Prompt | None:
    try:
        return prompter.ask(sample, root, where)
    except TooLong:
        return None


def shuffle_media(questions: Sequence[Question], prompter: Prompter, seed: int) -> list[Question]:
    """Each question with the media of another that has as many of each kind. Those with no such other are left out."""
    groups: dict[Any, list[Question]] = {}
    for question in questions:
        if question.sample and question.media:
            counts = sorted((kind, len(files)) for kind, files in question.sample.files.items())
            groups.setdefault(str(counts), []).append(question)
    swapped = []
    for group in (group for group in groups.values() if len(group) > 1):
        order = shuffled(np.arange(len(group)), len(group), seed).tolist()
        giver = dict(zip(order, order[1:] + order[:1], strict=True))  # one cycle, so that none keeps its own
        for number, question in enumerate(group):
            other = group[giver[number]]
            assert question.sample and other.sample
            sample, item = question.sample._replace(files=other.sample.files), other.media[0]
            swapped.append(question._replace(prompt=_asked(sample, item.root, item.where, prompter)))
    return swapped
