"""Conversations as text, in pieces that say exactly what is trained: each answer and its end marker."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from lmc.data.records import BadRecord, text_of
from lmc.data.tokenizers import END, Piece, Tokenizer
from lmc.errors import UserError, import_extra

ROLES = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
TURN_FIELDS = ("conversations", "messages")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
# Fields of a turn with which other trainers change what is trained, so that passing over them would mislead.
ASIDE_FIELDS = ("tool_calls", "function_call", "reasoning_content", "thinking")
WEIGHT_FIELDS = ("weight", "loss", "train", "training")


class Turn(NamedTuple):
    role: str
    content: str


def is_chat(fields: dict[str, Any]) -> bool:
    return any(fields.get(name) is not None for name in TURN_FIELDS)


def read_turns(fields: dict[str, Any]) -> list[Turn]:
    """The turns of a record in either form. A final answer may be empty, as it often is in a file of questions."""
    listed = next((fields[name] for name in TURN_FIELDS if fields.get(name) is not None), None)
    if isinstance(listed, dict) and all(isinstance(column, list) for column in listed.values()):  # as TFDS stores them
        listed = [dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=False)]
    if not (isinstance(listed, list) and listed and all(isinstance(turn, dict) for turn in listed)):
        raise BadRecord(f"a chat needs a list of turns in 'conversations' or 'messages'; it has {list(fields)[:10]}")
    if media := [name for name in MEDIA_FIELDS if fields.get(name)]:
        raise BadRecord(f"it has the field {media[0]!r}, but the model reads only text")
    turns = [Turn("system", text_of(fields, "system"))] if fields.get("system") else []
    for number, turn in enumerate(listed, 1):
        role_field, text_field = ("from", "value") if "from" in turn else ("role", "content")
        role = ROLES.get(text_of(turn, role_field).strip().lower())
        if role is None:
            raise BadRecord(f"turn {number} is from {turn[role_field]!r}, which is none of {', '.join(ROLES)}")
        if aside := [name for name in ASIDE_FIELDS if turn.get(name)]:
            raise BadRecord(f"turn {number} has the field {aside[0]!r}: write that into its text")
        if role == "assistant" and (marks := [name for name in WEIGHT_FIELDS if turn.get(name) not in (None, 1)]):
            raise BadRecord(f"turn {number} sets {marks[0]!r}, but every answer is trained alike")
        parts = turn.get(text_field)
        if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
            content = "".join(text_of(part, "text") for part in parts)
        else:
            content = text_of(turn, text_field)
        if not content.strip() and role != "system" and not (role == "assistant" and number == len(listed)):
            raise BadRecord(f"turn {number} is empty")
        turns.append(Turn(role, content))
    return turns


def unanswered(turns: list[Turn]) -> list[Turn]:
    """Without any final answer."""
    if not (turns := turns[:-1] if turns[-1].role == "assistant" else turns):
        raise BadRecord("nothing comes before the answer")
    return turns


class Layout(NamedTuple):
    """A named prompt format. In `end`, {eos} is the tokenizer's end token."""

    headers: dict[str, str]  # before each role's text; a role that is absent is dropped
    close: str  # after a system or user turn
    end: str  # the trained marker after an answer
    gap: str = ""  # after that marker
    lead: str = ""  # between the header and an answer, and trained with it
    starts: bool = True  # whether the tokenizer's start token comes first
    trims: bool = False


def _headers(pattern: str) -> dict[str, str]:
    return {role: pattern.format(role) for role in ROLES.values()}


CHATML = Layout(_headers("<|im_start|>{}\n"), "<|im_end|>\n", "<|im_end|>", "\n", starts=False)
LLAMA3 = Layout(_headers("<|start_header_id|>{}<|end_header_id|>\n\n"), "<|eot_id|>", "<|eot_id|>", trims=True)
LAYOUTS = {
    "plain": Layout({role: f"{role.title()}:\n" for role in ROLES.values()}, "\n", "{eos}", "\n"),
    "mistral": Layout({"user": "[INST] ", "assistant": ""}, "[/INST]", "{eos}", lead=" "),
    "llama3": LLAMA3,
    "llama3p1": LLAMA3,
    "chatml": CHATML,
    "qwen2p0": CHATML,
    "qwen2p5": CHATML,
    "nvlm-yi-34b": CHATML._replace(starts=True),
}


def end_token(tokenizer: Tokenizer) -> str:
    if tokenizer.eos_id is None:
        raise UserError(
            f"This tokenizer has no token to end an answer. In training, add one with --data.special_tokens '{END}'"
        )
    return tokenizer.template_tokens["eos_token"]


class NamedFormat:
    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self.layout = layout = LAYOUTS[name]
        self.start_ids = tokenizer.start_ids if layout.starts else []
        self.end = end_token(tokenizer) if layout.end == "{eos}" else layout.end
        markers = dict.fromkeys(re.findall(r"<\|\w+\|>", layout.headers["user"] + layout.end))
        if missing := [f"'{marker}'" for marker in markers if marker not in tokenizer.specials]:
            raise UserError(
                f"data.prompt_format {name} needs tokens that this tokenizer lacks. "
                f"Add them with --data.special_tokens {' '.join(missing)}"
            )

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Piece]:
        """The conversation's text. With `prompt`, the header of the next answer follows it."""
        layout, pieces = self.layout, []
        for role, content in turns:
            if role in layout.headers:
                answer = role == "assistant"
                text = layout.lead * answer + (content.strip() if layout.trims else content)
                pieces += [Piece(layout.headers[role]), Piece(text, answer, literal=True)]
                pieces += [Piece(self.end, True), Piece(layout.gap)] if answer else [Piece(layout.close)]
        return [*pieces, Piece(layout.headers["assistant"] * prompt)]


class TemplateFormat:
    """The tokenizer's own Jinja template, run in Jinja's sandbox.

    Templates seldom mark the answers, so each turn's text is wrapped in Unicode noncharacters and found again in the
    output. A second rendering without them proves that they changed nothing.
    """

    OTHER, ANSWER, CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
    MARKED = re.compile(f"([{OTHER}{ANSWER}])(.*?){CLOSE}", re.DOTALL)

    def __init__(self, tokenizer: Tokenizer) -> None:
        sandbox = import_extra("jinja2.sandbox", "hf")
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        # The date is fixed, or the same records would give other tokens tomorrow.
        jinja.globals.update(raise_exception=_refuse, strftime_now=datetime(2025, 1, 1).strftime)
        jinja.globals.update(tokenizer.template_tokens, tools=None, documents=None)
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", str(tokenizer.chat_template))
        self.start_ids: list[int] = []
        try:
            self.template = jinja.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))
            _, found, tail = self._run([Turn("user", "a"), Turn("assistant", self.ANSWER)], False).partition(
                self.ANSWER
            )
            if not found:
                raise BadRecord("it leaves the answer out")
        except Exception as error:
            raise UserError(f"The tokenizer's chat template fails ({error}): choose a data.prompt_format") from None
        self.markers = tokenizer.special_pattern
        marker = self.markers.search(tail)
        self.end = tail[: marker.end()] if marker else tail

    def _end_of(self, after: str) -> str:
        """The end marker that opens the text after an answer. Some templates end the last answer differently."""
        marker = self.markers.match(after)
        return self.end if after.startswith(self.end) else marker[0] if marker else ""

    def _run(self, turns: Sequence[Turn], prompt: bool) -> str:
        try:
            return str(self.template.render(messages=[turn._asdict() for turn in turns], add_generation_prompt=prompt))
        except Exception as error:
            raise BadRecord(f"the chat template refuses it: {error}") from None

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Piece]:
        """The conversation's text. With `prompt`, the header of the next answer follows it."""
        text = self._run(turns, prompt)
        for trim in (str, str.strip):  # Many templates trim each turn, which the marks would prevent.
            marked = [
                Turn(
                    role, content and (self.ANSWER if role == "assistant" else self.OTHER) + trim(content) + self.CLOSE
                )
                for role, content in turns
            ]
            first, *rest = self.MARKED.split(self._run(marked, prompt))
            pieces = [Piece(first)]
            for mark, content, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
                end = self._end_of(after) if mark == self.ANSWER else ""
                pieces += [
                    Piece(content, mark == self.ANSWER, literal=True),
                    Piece(end, True),
                    Piece(after[len(end) :]),
                ]
            answers = sum(role == "assistant" for role, _ in turns)
            if "".join(piece.text for piece in pieces) == text and rest[::3].count(self.ANSWER) == answers:
                return pieces
        if prompt:
            return [Piece(text)]
        raise BadRecord("the chat template rewrites its turns, so the answers cannot be found: set data.prompt_format")


def _refuse(message: str) -> NoReturn:
    raise BadRecord(message)


ChatFormat = NamedFormat | TemplateFormat
_template_format = lru_cache(maxsize=4)(TemplateFormat)


def format_name(tokenizer: Tokenizer, name: str | None) -> str:
    """The format that is named, or else the tokenizer's template, or else the plain one."""
    if name == "template" and not tokenizer.chat_template:
        raise UserError("data.prompt_format is template, but this tokenizer has no chat template: choose another")
    return name or ("template" if tokenizer.chat_template else "plain")


def chat_format(tokenizer: Tokenizer, name: str | None) -> ChatFormat:
    name = format_name(tokenizer, name)
    return _template_format(tokenizer) if name == "template" else NamedFormat(name, tokenizer)


def stop_ids(tokenizer: Tokenizer, layout: ChatFormat | None = None) -> list[int]:
    """The tokens that end a text, or an answer in this format."""
    markers = [tokenizer.specials[token] for token in tokenizer.special_pattern.findall(layout.end if layout else "")]
    return [index for index in dict.fromkeys([tokenizer.eos_id, *markers]) if index is not None]
