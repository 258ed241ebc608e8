"""A part as arrays of tokens, made in bounded memory.

Every part gives `tokens`. Records also give `ends`, the offset at which each one stops; chats and tasks also give
`trained`, which says whether each token is a target.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lmc.config.data import DataConfig
from lmc.data.cache import Build
from lmc.data.chat import chat_format, end_token, read_turns
from lmc.data.parts import Part
from lmc.data.records import BadRecord, Record, text_of
from lmc.data.tasks import encode_task, template_of
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError

GROUP = 2**18  # Characters of documents to tokenise in one parallel call.
SHOWN = 5  # Skipped records to remember by name.
NO_TARGETS = "records left with nothing to train on"


class Example(NamedTuple):
    """A chat or task as tokens."""

    tokens: np.ndarray
    trained: np.ndarray


def settings_of(part: Part, config: DataConfig, length: int) -> Any:
    """The options on which a part's tokens depend, for its cache key."""
    tasks = [task.model_dump() for task in config.task_templates]
    settings = {"documents": config.text_field, "chat": [config.prompt_format, length], "tasks": [tasks, length]}
    return [part.kind, settings.get(part.kind)]


def check_skipped(facts: dict[str, Any], allowed: int) -> None:
    """Refuse a part with more bad records than `data.skip_bad` allows."""
    count = facts["counts"].get("bad records skipped", 0)
    if count > allowed:
        advice = f"that makes more bad records than data.skip_bad ({allowed}); the first was at {facts['first_bad']}"
        advice = advice if allowed else "fix it, or allow N bad records with --data.skip_bad N"
        raise UserError(f"{facts['last_bad']}; {advice}")


def encoder(part: Part, tokenizer: Tokenizer, config: DataConfig, length: int) -> Build:
    """How to build a part's arrays. Chats and tasks are cut to `length` targets."""
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32

    def text(facts: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        facts["counts"] = Counter()
        yield {"tokens": np.array(tokenizer.start_ids, dtype)}
        try:
            for ids in tokenizer.encode_stream(part.read(), facts["counts"]):
                yield {"tokens": ids.astype(dtype)}
        except UserError as error:
            raise (
                error
                if str(error).startswith("Cannot") or ", line " in str(error)
                else UserError(f"{part.name}: {error}")
            ) from None

    def records(facts: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        counts = facts["counts"] = Counter()
        facts["skipped"] = []
        yield {"tokens": np.empty(0, dtype), "ends": np.empty(0, np.int64)}
        end = 0
        if part.kind == "documents":
            texts = _sound(part.read(), lambda fields: text_of(fields, config.text_field), facts, config.skip_bad)
            for group in _documents(texts, tokenizer, counts, part.name):
                ends = end + np.cumsum([len(ids) for ids in group])
                yield {"tokens": np.concatenate(group).astype(dtype), "ends": ends}
                end = ends[-1]
            return
        render = {"chat": _chat_renderer, "tasks": _task_renderer}[part.kind](tokenizer, config, length, counts)
        for tokens, trained in filter(None, _sound(part.read(), render, facts, config.skip_bad)):
            if len(targets := np.flatnonzero(trained[1:])) == 0:
                counts[NO_TARGETS] += 1
                continue
            size = targets[-1] + 2  # Nothing after the last target has any effect.
            end += size
            yield {"tokens": tokens[:size].astype(dtype), "trained": trained[:size], "ends": np.array([end], np.int64)}

    return text if part.kind == "text" else records


def _sound(
    records: Iterable[Record], convert: Callable[[dict[str, Any]], Any], facts: dict[str, Any], allowed: int
) -> Iterator[Any]:
    """Each record converted, while bad ones are noted in `facts`."""
    for record in records:
        facts["counts"]["records read"] += 1
        try:
            yield convert(record.fields)
        except BadRecord as error:
            facts["counts"]["bad records skipped"] += 1
            facts.setdefault("first_bad", record.where)
            facts["last_bad"] = f"{record.where}: {error}"
            if len(facts["skipped"]) < SHOWN:
                facts["skipped"].append(facts["last_bad"])
            check_skipped(facts, allowed)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None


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
            size += len(text) + 1
        if not group:
            return
        try:
            encoded = tokenizer.encode_all([text for text in group if text.strip()])
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        kept = [
            np.concatenate([start, ids, end]) for ids in encoded if len(ids) and len(start) + len(ids) + len(end) > 1
        ]
        counts[NO_TARGETS] += len(group) - len(kept)
        if kept:
            yield kept


Renderer = Callable[[dict[str, Any]], Example | None]


def _started(start: list[int], tokens: np.ndarray, trained: np.ndarray) -> Example:
    return Example(
        np.concatenate([start, tokens]).astype(np.int64), np.concatenate([np.zeros(len(start), bool), trained])
    )


def _chat_renderer(tokenizer: Tokenizer, config: DataConfig, length: int, counts: Counter[str]) -> Renderer:
    layout = chat_format(tokenizer, config.prompt_format)

    def render(fields: dict[str, Any]) -> Example:
        turns = read_turns(fields)
        if turns[-1].role == "assistant" and not turns[-1].content.strip():
            raise BadRecord("the last answer is empty")
        tokens, trained = _started(layout.start_ids, *tokenizer.encode_pieces(layout.render(turns)))
        counts["records truncated"] += int(trained[length + 1 :].any())
        return Example(tokens[: length + 1], trained[: length + 1])

    return render


def _task_renderer(tokenizer: Tokenizer, config: DataConfig, length: int, counts: Counter[str]) -> Renderer:
    end, limit = end_token(tokenizer), length + 1 - len(tokenizer.start_ids)

    def render(fields: dict[str, Any]) -> Example | None:
        tokens, trained, cut = encode_task(fields, template_of(fields, config.task_templates), tokenizer, limit, end)
        if len(tokens) > limit:
            counts["records left out as too long"] += 1
            return None
        counts["records truncated"] += cut
        return _started(tokenizer.start_ids, tokens, trained)

    return render
