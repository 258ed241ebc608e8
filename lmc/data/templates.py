"""Chat templates: turns as spans that say exactly what is trained, which is each answer and its end marker."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from lmc.data.example import Span
from lmc.data.records import BadRecord
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError, import_extra

ROLES = ("system", "user", "assistant")
# What stands for a medium in a turn's text: Unicode noncharacters, which no real text has.
MARKS = {"image": "\ufdd3", "video": "\ufdd4", "audio": "\ufdd5"}


class Turn(NamedTuple):
    role: str  # system, user or assistant
    content: str


def alternating(texts: Iterable[str]) -> list[Turn]:
    """A user's turn, an answer, and so on."""
    return [Turn("assistant" if number % 2 else "user", text) for number, text in enumerate(texts)]


class ChatLayout(NamedTuple):
    """A value of `data.prompt_format`. In `end`, {eos} is the tokenizer's end token."""

    headers: dict[str, str]  # before each role's text; a role that is absent is dropped
    close: str  # after a system or user turn
    end: str  # the trained marker after an answer
    gap: str = ""  # after that marker
    lead: str = ""  # between the header and an answer, and trained with it
    starts: bool = True  # whether the tokenizer's start token comes first
    trims: bool = False


CHATML = ChatLayout({role: f"<|im_start|>{role}\n" for role in ROLES}, "<|im_end|>\n", "<|im_end|>", "\n", starts=False)
LLAMA3_HEADERS = {role: f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ROLES}
LAYOUTS = {
    "plain": ChatLayout({role: f"{role.title()}:\n" for role in ROLES}, "\n", "{eos}", "\n"),
    "mistral": ChatLayout({"user": "[INST] ", "assistant": ""}, "[/INST]", "{eos}", lead=" "),
    "nvlm-yi-34b": CHATML._replace(starts=True),
    **dict.fromkeys(["llama3", "llama3p1"], ChatLayout(LLAMA3_HEADERS, "<|eot_id|>", "<|eot_id|>", trims=True)),
    **dict.fromkeys(["chatml", "qwen2p0", "qwen2p5"], CHATML),
}


class NamedTemplate:
    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self.layout = layout = LAYOUTS[name]
        self.start_ids = tokenizer.start_ids if layout.starts else []
        self.end = tokenizer.end_token if layout.end == "{eos}" else layout.end
        markers = dict.fromkeys(re.findall(r"<\|\w+\|>", layout.headers["user"] + layout.end))
        if missing := [f"'{marker}'" for marker in markers if marker not in tokenizer.specials]:
            raise UserError(
                f"data.prompt_format {name} needs tokens that this tokenizer lacks. "
                f"Add them with --data.special_tokens {' '.join(missing)}"
            )

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Span]:
        """The conversation's text. With `prompt`, the header of the next answer follows it."""
        layout, spans = self.layout, []
        for role, content in turns:
            if role in layout.headers:
                answer = role == "assistant"
                text = layout.lead * answer + (content.strip() if layout.trims else content)
                spans += [Span(layout.headers[role]), Span(text, answer, literal=True)]
                spans += [Span(self.end, True), Span(layout.gap)] if answer else [Span(layout.close)]
        return [*spans, Span(layout.headers["assistant"] * prompt)]


class JinjaTemplate:
    """The tokenizer's own template, run in Jinja's sandbox.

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
            probe = self._run([Turn("user", "a"), Turn("assistant", self.ANSWER)], False)
            if self.ANSWER not in probe:
                raise BadRecord("it leaves the answer out")
        except Exception as error:
            raise UserError(f"The tokenizer's chat template fails ({error}): choose a data.prompt_format") from None
        self.markers, tail = tokenizer.special_pattern, probe.partition(self.ANSWER)[2]
        marker = self.markers.search(tail)
        self.end = tail[: marker.end()] if marker else tail

    def _end_of(self, after: str) -> str:
        """The end marker that opens the text after an answer. Some templates end the last answer differently."""
        marker = self.markers.match(after)
        return self.end if after.startswith(self.end) else marker[0] if marker else ""

    def _content(self, text: str) -> Any:
        return text

    def _run(self, turns: Sequence[Turn], prompt: bool) -> str:
        messages = [{"role": role, "content": self._content(text)} for role, text in turns]
        try:
            return str(self.template.render(messages=messages, add_generation_prompt=prompt))
        except Exception as error:
            raise BadRecord(f"the chat template refuses it: {error}") from None

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Span]:
        """The conversation's text. With `prompt`, the header of the next answer follows it."""
        expected = self._run(turns, prompt)
        marks = [self.ANSWER if role == "assistant" else self.OTHER for role, _ in turns]
        for trim in (str, str.strip):  # Many templates trim each turn, which the marks would prevent.
            marked = [
                Turn(role, text and mark + trim(text) + self.CLOSE)
                for mark, (role, text) in zip(marks, turns, strict=True)
            ]
            first, *rest = self.MARKED.split(self._run(marked, prompt))
            spans = [Span(first)]
            for mark, text, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
                end = self._end_of(after) if mark == self.ANSWER else ""
                spans += [Span(text, mark == self.ANSWER, literal=True), Span(end, True), Span(after[len(end) :])]
            all_answers = rest[::3].count(self.ANSWER) == marks.count(self.ANSWER)
            if all_answers and "".join(span.text for span in spans) == expected:
                return spans
        if prompt:
            return [Span(expected)]
        raise BadRecord("the chat template rewrites its turns, so the answers cannot be found: set data.prompt_format")


class PartsTemplate(JinjaTemplate):
    """A multimodal model's template, which takes a turn as a list of parts and writes <image> for an image part.

    A kind of medium that it does not know stays in the text, as a mark.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.known: dict[str, str] = {}  # the kind of each mark
        super().__init__(tokenizer)
        for kind, mark in MARKS.items():
            self.known[mark] = kind
            try:
                written = f"<{kind}>" in self._run([Turn("user", mark + "a")], False)
            except BadRecord:
                written = False
            if not written:
                del self.known[mark]
        start = tokenizer.decode(tokenizer.start_ids)
        self.start_ids = [] if self._run([Turn("user", "a")], False).startswith(start) else tokenizer.start_ids
        # LLaVA's template ends an answer with a space, from which a model could not learn to stop.
        self.closing = None if self.markers.search(self.end) else tokenizer.end_token

    def _content(self, text: str) -> Any:
        """The template supplies the line breaks around media, so those that a record has there are dropped."""
        wrapped = text[:1] in (self.OTHER, self.ANSWER) and text.endswith(self.CLOSE)
        opening, text, closing = (text[0], text[1:-1], self.CLOSE) if wrapped else ("", text, "")
        pieces = re.split(f"\n?([{''.join(self.known)}])\n?", text) if self.known else [text]
        parts = [
            {"type": self.known[piece]} if piece in self.known else {"type": "text", "text": opening + piece + closing}
            for piece in filter(None, pieces)
        ]
        return parts or [{"type": "text", "text": ""}]

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Span]:
        spans: list[Span] = []
        for span in super().render(turns, prompt=prompt):
            ends_answer = span == Span(self.end, True) and spans[-1].trained
            if self.closing and ends_answer and not prompt:
                span = Span(self.closing, True)
            for mark, kind in () if span.literal else self.known.items():
                span = span._replace(text=span.text.replace(f"<{kind}>", mark))
            spans.append(span)
        return spans


def _refuse(message: str) -> NoReturn:
    raise BadRecord(message)


ChatTemplate = NamedTemplate | JinjaTemplate


def template_name(tokenizer: Tokenizer, prompt_format: str | None) -> str:
    """The one that is named, or else the tokenizer's own, or else the plain one."""
    if prompt_format == "template" and not tokenizer.chat_template:
        raise UserError("data.prompt_format is template, but this tokenizer has no chat template: choose another")
    return prompt_format or ("template" if tokenizer.chat_template else "plain")


def chat_template(tokenizer: Tokenizer, prompt_format: str | None, media: bool = False) -> ChatTemplate:
    """With `media`, the turns may hold marks."""
    name = template_name(tokenizer, prompt_format)
    if name != "template":
        return NamedTemplate(name, tokenizer)
    takes_parts = media and re.search(r"""['"]image['"]""", str(tokenizer.chat_template))
    return PartsTemplate(tokenizer) if takes_parts else JinjaTemplate(tokenizer)


def stop_ids(tokenizer: Tokenizer, template: ChatTemplate | None = None) -> list[int]:
    """The tokens that end a text, or an answer in this template."""
    markers = tokenizer.special_pattern.findall(template.end if template else "")
    ids = [tokenizer.eos_id, *(tokenizer.specials[marker] for marker in markers)]
    return [index for index in dict.fromkeys(ids) if index is not None]
