"""Chat templates: a chat as spans that say exactly what is trained, which is each answer and its end marker."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

from lmc.data.example import Span
from lmc.data.records import BadRecord
from lmc.data.templates.answers import UNFINDABLE, Answer, AnswerFinder
from lmc.data.templates.extension import extended, taking_parts
from lmc.data.templates.named import LAYOUTS, named_source, quoted
from lmc.data.templates.rendering import ANSWER, PROBE, QUESTION, Renderer
from lmc.data.templates.tracing import UNWRAPPED, Fragment, Traced, Tracer
from lmc.data.templates.turns import MARKS, ROLES, Chat, ToolCall, Turn
from lmc.data.tokenizers import Tokenizer
from lmc.data.tokenizers.base import any_of
from lmc.errors import UserError

__all__ = ["MARKS", "ROLES", "Chat", "ChatTemplate", "ToolCall", "Turn", "stop_ids", "template_name"]

EXTENDED = "records with tools or a system message that lmc laid out, as the template does not"
SHORTENED = "records with reasoning or text in an answer that the template leaves out"
UNLIKE_PROMPT = "records whose last answer does not follow on from the template's generation prompt"


class LaidOut(NamedTuple):
    spans: list[Span]
    notes: list[str]  # what its user should know, as `Example.notes`

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


class ChatTemplate:
    """The template that `prompt_format` names. See `Renderer` for `as_trained` and `media`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_format: str | None, *, as_trained: bool = True, media: bool = False
    ) -> None:
        self._tokenizer, self.name = tokenizer, template_name(tokenizer, prompt_format)
        self._media, layout = media, LAYOUTS.get(self.name)
        source = named_source(self.name, tokenizer) if layout else str(tokenizer.chat_template)
        markers = [token for token in tokenizer.specials if token.strip() and not UNWRAPPED.fullmatch(token)]
        self._markers = re.compile(any_of(markers))
        try:
            self.renderer = Renderer(source, tokenizer.template_tokens, as_trained=as_trained, media=media)
            head, answer, tail = self.renderer.text(Chat([QUESTION, ANSWER._replace(content=PROBE)])).partition(PROBE)
            if not answer:
                raise BadRecord("it leaves the answer out")
            bare, prompt = (self.renderer.text(Chat([QUESTION]), prompt) for prompt in (False, True))
        except Exception as error:
            raise UserError(f"The tokenizer's chat template fails ({error}): choose a data.prompt_format") from None
        # A template may forget `add_generation_prompt`. The header of an answer belongs to its prompt all the same.
        self._header = head[len(bare) :].rstrip(" ") if prompt == bare and head.startswith(bare) else ""
        marker = self._markers.search(tail)
        self.end = marker[0] if marker else ""
        # A processor adds the start token that its template lacks. A tokenizer does not.
        starts = layout.starts if layout else self.renderer.takes_parts
        written = bool(not layout and bare.startswith(tokenizer.decode(tokenizer.start_ids)))
        self.start_ids = tokenizer.start_ids if starts and not written else []

    @cached_property
    def endings(self) -> list[str]:
        """The markers at which an answer may end. A call, or an answer that is not the last, can have its own."""
        call = ANSWER._replace(content="", calls=[ToolCall("c", {})])
        endings = [self.end]
        for turns in ([QUESTION, call, Turn("tool", "d")], [QUESTION, ANSWER, QUESTION])[: 1 if self.end else 2]:
            with suppress(UserError):
                trained = "".join(span.text for span in self.render(Chat(turns)).spans if span.trained)
                endings += self._markers.findall(trained)[-1:]
        return endings

    def source(self, extend: bool) -> str:
        """A template with which transformers gives the same prompts. `extend` adds a layout for what it lacks."""
        start = self._tokenizer.decode(self.start_ids) if self.name in LAYOUTS else ""
        source = f"{{{{- {quoted(start)} -}}}}" * bool(start) + self.renderer.source
        if self._header:
            source = source.removesuffix("\n") + f"{{{{ {quoted(self._header)} if add_generation_prompt else '' }}}}"
        source = extended(source, self.renderer.lacks if extend or self.name in LAYOUTS else ())
        return taking_parts(source) if self._media and not self.renderer.takes_parts else source

    def render(self, chat: Chat, *, prompt: bool = False) -> LaidOut:
        """With `prompt`, nothing is trained, and the header of the next answer follows."""
        chat, extend = self.renderer.adapted(chat)
        tracer = Tracer(chat, self._markers)
        traced, fragments = tracer.chat, tracer.fragments

        def part(indices: Iterable[int], asking: bool) -> Traced:
            text = self.renderer.text(traced._replace(turns=[traced.turns[index] for index in indices]), asking, extend)
            return Traced.of(text + self._header * asking)

        expected = self.renderer.text(chat, prompt, extend) + self._header * prompt
        if not expected.isascii() and re.search("[\ud800-\udfff]", expected):
            raise BadRecord("its tools, calls or other fields are not valid Unicode")
        whole = part(range(len(chat.turns)), prompt)
        if whole.text != expected:  # The wrapping changed the result, so no fragment can be followed.
            if self._markers.search(repr(chat)) and not prompt:
                raise BadRecord(UNFINDABLE)
            traced, fragments, whole = chat, [], Traced(expected, [])
        notes = [EXTENDED] * (extend and self.name not in LAYOUTS)
        notes += [SHORTENED] * _leaves_out(chat.turns, fragments, whole, prompt)
        ends = self.end, self._tokenizer.template_tokens.get("eos_token", "")
        answers: list[Answer] = []
        if not prompt:
            answers += AnswerFinder(chat.turns, fragments, part, whole, self._markers, *ends).answers()
        notes += [UNLIKE_PROMPT] * bool(answers and not answers[-1].as_prompted)
        return LaidOut(self._spans(whole, answers), notes)

    def answer_text(self, asked: Chat, answer: Turn) -> str:
        """What a right reply would say. Its calls are spelt as the template spells them."""
        if not answer.calls:
            return answer.content
        turns = [turn._replace(trained=False) for turn in asked.turns]
        whole = self.render(asked._replace(turns=[*turns, answer._replace(trained=True, untrained=())]))
        text = "".join(span.text for span in whole.spans if span.trained)
        return next((text.removesuffix(end) for end in self.endings if end and text.endswith(end)), text)

    def _spans(self, whole: Traced, answers: Sequence[Answer]) -> list[Span]:
        literal = [edge for found in whole.found for edge in (found.start, found.stop)]
        trained = sorted(edge for answer in answers for stretch in answer.stretches for edge in stretch)
        gaps = dict(answer.unended for answer in answers if answer.unended)
        edges = sorted({0, len(whole.text), *literal, *trained, *chain(*gaps.items())})
        spans = []
        for start, stop in pairwise([*edges, edges[-1]]):
            if start in gaps:  # With no end marker, a model could not learn to stop.
                spans.append(Span(self._tokenizer.end_token, True))
            text = whole.text[gaps.get(start, start) : stop]
            is_literal = bisect_right(literal, start) % 2 == 1
            for mark, kind in () if is_literal else self.renderer.kinds.items():
                text = text.replace(f"<{kind}>", mark)
            if text:
                spans.append(Span(text, bisect_right(trained, start) % 2 == 1, is_literal))
        return spans


def _leaves_out(turns: Sequence[Turn], fragments: Sequence[Fragment], whole: Traced, prompt: bool) -> bool:
    """Whether an answer lost a part, as templates do to earlier reasoning. Any other loss is refused."""
    shown = {found.number for found in whole.found}
    present = {fragments[number].turn for number in shown}
    lost = [fragment for number, fragment in enumerate(fragments) if number not in shown and fragment.field != "other"]
    for fragment in lost:
        turn = turns[fragment.turn]
        if fragment.field == "call" or (fragment.turn not in present and not (prompt and turn.role == "assistant")):
            what = "a call" if fragment.field == "call" else "the text"
            raise BadRecord(
                f"the chat template leaves out {what} of turn {fragment.turn + 1} ({turn.role}): set data.prompt_format"
            )
    return bool(lost)


def template_name(tokenizer: Tokenizer, prompt_format: str | None) -> str:
    """The one that is named, or else the tokenizer's own, or else the plain one."""
    if prompt_format == "template" and not tokenizer.chat_template:
        raise UserError("data.prompt_format is template, but this tokenizer has no chat template: choose another")
    if prompt_format in (None, "none"):
        return "template" if tokenizer.chat_template else "plain"
    return str(prompt_format)


def stop_ids(tokenizer: Tokenizer, template: ChatTemplate | None = None) -> list[int]:
    """The tokens that end a text, or an answer in this template."""
    ids = [tokenizer.eos_id, *(tokenizer.specials.get(marker) for marker in (template.endings if template else ()))]
    return [index for index in dict.fromkeys(ids) if index is not None]
