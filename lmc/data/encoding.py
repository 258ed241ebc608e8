"""A part as arrays of tokens, made in bounded memory.

Every part gives `tokens`. Records also give `ends`, the offset at which each one stops; chats and tasks also give
`trained`, which says whether each token is a target.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lmc.config.data import DataConfig
from lmc.data.cache import Build
from lmc.data.chat import chat_format, end_token, is_chat, read_turns
from lmc.data.files import BadFile
from lmc.data.records import BadRecord, Record, text_of
from lmc.data.splits import Part
from lmc.data.tasks import encode_task, template_of
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError, suggestion

log = logging.getLogger(__name__)

GROUP = 2**18  # Characters of documents to tokenise in one parallel call.
SHOWN = 5  # Records of each count to remember by place.
PROGRESS_SECONDS = 10
SKIPPED = "bad records skipped"
TRUNCATED = "records truncated"
TOO_LONG = "records left out as too long"
NO_TARGETS = "records left with nothing to train on"
IN_WINDOWS = "records scored in several windows"
OMISSIONS = (SKIPPED, TRUNCATED, TOO_LONG)


class Tally:
    """Keeps in `facts` how often each thing befell a part's records, and where it first did."""

    def __init__(self, facts: dict[str, Any], name: str) -> None:
        self.facts, self.where = facts, name  # the place of the record in hand
        self.counts: Counter[str] = Counter()
        facts.update(name=name, counts=self.counts, places={}, longest=0)

    def needs(self, length: int) -> None:
        """The record in hand is laid out alike in any row of this `length` or more."""
        self.facts["longest"] = max(self.facts["longest"], length)

    def note(self, what: str, why: str = "") -> None:
        self.counts[what] += 1
        place = f"{self.where}: {why}" if why else self.where
        if len(places := self.facts["places"].setdefault(what, [])) < SHOWN:
            places.append(place)
        if what == SKIPPED:
            self.facts["last_bad"] = place


class Example(NamedTuple):
    """A chat or task as tokens."""

    tokens: np.ndarray
    trained: np.ndarray
    more: dict[str, np.ndarray] | None = None  # further arrays to keep, such as those that list its media


def settings_of(part: Part, config: DataConfig, length: int, scoring: bool) -> Any:
    """The options on which a part's tokens depend, for its cache key."""
    tasks = [task.model_dump() for task in config.task_templates]
    layout = [length, scoring]
    settings = {"documents": config.text_field, "chat": [config.prompt_format, layout], "tasks": [tasks, layout]}
    return [part.kind, settings.get(part.kind)]


def check_skipped(facts: dict[str, Any], allowed: int) -> None:
    """Refuse a part with more bad records than `data.skip_bad` allows."""
    if facts["counts"].get(SKIPPED, 0) > allowed:
        first = facts["places"][SKIPPED][0]
        fault, advice = first, "Fix it, or allow N bad records with --data.skip_bad N"
        if allowed:
            fault, advice = facts["last_bad"], f"That is more than data.skip_bad ({allowed}). The first: {first}"
        raise UserError(f"{fault}{'' if fault.endswith(('.', '?')) else '.'} {advice}")


def encoder(
    part: Part,
    tokenizer: Tokenizer,
    config: DataConfig,
    length: int,
    scoring: bool,
    own: "Callable[[Tally], Renderer] | None" = None,
) -> Build:
    """How to build a part's arrays. `own` renders chats in place of the usual way.

    A chat or task that is longer than a row of `length` is cut short for training, and into windows for `scoring`.
    """
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32

    def text(tally: Tally) -> Iterator[dict[str, np.ndarray]]:
        yield {"tokens": np.array(tokenizer.start_ids, dtype)}
        try:
            for ids in tokenizer.encode_stream(part.read(), tally.counts):
                yield {"tokens": ids.astype(dtype)}
        except BadFile:
            raise
        except UserError as error:
            raise UserError(f"{part.name}: {error}") from None

    def records(tally: Tally) -> Iterator[dict[str, np.ndarray]]:
        yield {"tokens": np.empty(0, dtype), "ends": np.empty(0, np.int64)}
        end = 0
        if part.kind == "documents":
            texts = _sound(part.read(), _document_reader(config.text_field, tally), tally, config.skip_bad)
            for group in _documents(filter(None, texts), tokenizer, tally.counts, part.name):
                ends = end + np.cumsum([len(ids) for ids in group])
                yield {"tokens": np.concatenate(group).astype(dtype), "ends": ends}
                end = ends[-1]
            return
        usual = {"chat": _chat_renderer, "tasks": _task_renderer}[part.kind]
        render = own(tally) if own else usual(tokenizer, config, length, scoring, tally)
        examples = filter(None, _sound(part.read(), render, tally, config.skip_bad))
        for tokens, trained, more in (piece for whole in examples for piece in _windows(whole, length, tally)):
            if len(targets := np.flatnonzero(trained[1:])) == 0:
                tally.note(NO_TARGETS)
                continue
            size = targets[-1] + 2  # Nothing after the last target has any effect.
            end += size
            yield {"tokens": tokens[:size].astype(dtype), "trained": trained[:size], "ends": np.array([end], np.int64)}
            if more:
                yield more

    def build(facts: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        total, reported, tally = 0, time.monotonic(), Tally(facts, part.name)
        unknown = None if own else tokenizer.unknown_id  # The places of media hold an arbitrary id.
        for arrays in (text if part.kind == "text" else records)(tally):
            yield arrays
            if unknown is not None:
                tally.counts["unknown tokens"] += int(np.count_nonzero(arrays["tokens"] == unknown))
            total += len(arrays.get("tokens", ()))
            if time.monotonic() > reported + PROGRESS_SECONDS:
                log.info("Tokenising %s: %s tokens so far", part.name, f"{total:,}")
                reported = time.monotonic()

    return build


def _windows(example: Example, length: int, tally: Tally) -> Iterator[Example]:
    """Rows that hold each of an example's targets once. In all but the first, half a row or more is context."""
    tokens, trained, _ = example
    if not trained[length + 1 :].any():
        yield example
        return
    tally.note(IN_WINDOWS)
    targets = np.flatnonzero(trained[1:]) + 1
    while len(targets):
        first = targets[0]
        stop = length + 1 if first <= length else min(first + max(1, length // 2), targets[-1] + 1)
        places = np.arange(stop - length - 1, stop)
        yield Example(tokens[places], trained[places] & (places >= first))
        targets = targets[np.searchsorted(targets, stop) :]


def _sound(
    records: Iterable[Record], convert: Callable[[dict[str, Any]], Any], tally: Tally, allowed: int
) -> Iterator[Any]:
    """Each record converted, while up to `allowed` bad ones are skipped."""
    for record in records:
        tally.counts["records read"] += 1
        tally.where = record.where
        try:
            yield convert(record.fields)
        except BadRecord as error:
            tally.note(SKIPPED, str(error))
            check_skipped(tally.facts, allowed)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None


def _document_reader(field: str, tally: Tally) -> Callable[[dict[str, Any]], str | None]:
    def read(fields: dict[str, Any]) -> str | None:
        if field not in fields and (is_chat(fields) or "taskname" in fields):
            kind = "chat" if is_chat(fields) else "tasks"
            raise UserError(f"this is not a document: use --dataset {kind}, or {kind}:PATH in a mixture")
        name = field if field in fields else next((name for name in fields if name.lower() == field.lower()), field)
        if name not in fields:
            raise BadRecord(
                f"there is no field {name!r} (--data.text_field), only {list(fields)[:10]}.{suggestion(name, fields)}"
            )
        if (text := text_of(fields, name)).strip():
            return text
        tally.note(NO_TARGETS)
        return None

    return read


def _documents(
    texts: Iterator[str], tokenizer: Tokenizer, counts: Counter[str], name: str
) -> Iterator[list[np.ndarray]]:
    """Groups of tokenised documents, each between the tokenizer's start and end markers."""
    start = np.array(tokenizer.start_ids, np.int64)
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
    while True:
        group, size = [], 0
        while size < GROUP and (text := next(texts, None)) is not None:
            group.append(text)
            size += len(text) + 64  # A short document still takes room.
        if not group:
            return
        try:
            encoded = tokenizer.encode_all(group)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        kept = [np.concatenate([start, ids, end]) for ids in encoded if len(ids) > (len(start) + len(end) == 0)]
        counts[NO_TARGETS] += len(group) - len(kept)
        if kept:
            yield kept


Renderer = Callable[[dict[str, Any]], Example | None]


def _started(start: list[int], tokens: np.ndarray, trained: np.ndarray) -> Example:
    return Example(
        np.concatenate([start, tokens]).astype(np.int64), np.concatenate([np.zeros(len(start), bool), trained])
    )


def _chat_renderer(tokenizer: Tokenizer, config: DataConfig, length: int, scoring: bool, tally: Tally) -> Renderer:
    layout = chat_format(tokenizer, config.prompt_format)

    def render(fields: dict[str, Any]) -> Example:
        turns = read_turns(fields)
        if turns[-1].role == "assistant" and not turns[-1].content.strip():
            raise BadRecord("the last answer is empty")
        if scoring:
            return _started(layout.start_ids, *tokenizer.encode_pieces(layout.render(turns)))
        pieces = [piece._replace(text=tokenizer.shortened(piece.text, length)) for piece in layout.render(turns)]
        tokens, trained, _ = _started(layout.start_ids, *tokenizer.encode_pieces(pieces))
        tally.needs(int(np.flatnonzero(trained).max(initial=0)))
        if trained[length + 1 :].any():
            tally.note(TRUNCATED)
        return Example(tokens[: length + 1], trained[: length + 1])

    return render


def _task_renderer(tokenizer: Tokenizer, config: DataConfig, length: int, scoring: bool, tally: Tally) -> Renderer:
    end, limit = end_token(tokenizer), length + 1 - len(tokenizer.start_ids)

    def render(fields: dict[str, Any]) -> Example | None:
        task = template_of(fields, config.task_templates)
        tokens, trained, cut = encode_task(fields, task, tokenizer, limit, end)
        tally.needs(length if cut else len(tokenizer.start_ids) + len(tokens) - 1)
        if len(tokens) > limit and scoring:
            tokens, trained, cut = encode_task(fields, task, tokenizer, None, end)
        elif len(tokens) > limit:
            tally.note(TOO_LONG)
            return None
        if cut:
            tally.note(TRUNCATED)
        return _started(tokenizer.start_ids, tokens, trained)

    return render
