"""Record formats: functions from a record's fields to an `Example`. Each file here registers one, as a plug-in does."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

from lmc import plugins
from lmc.config.data import TaskTemplate
from lmc.data.example import REJECTED, Example, Span
from lmc.data.files import existing, read_text
from lmc.data.formats._media import MARKS_AS_TAGS, listed_turns, mark_media, place_media
from lmc.data.records import TAKEN, BadRecord, Fields, WatchedFields, has, parse_json, text_of
from lmc.data.templates import ROLES, Chat, ChatTemplate, Turn, stop_ids
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError

# What a split holds. Text and documents can be cut anywhere. Chats are all that a template or a plug-in lays out.
SplitKind = Literal["text", "documents", "chat", "tasks"]
TYPED = "__typed__"  # marks a prompt in a user's own words, which the format that a run names would not read
DETECTED: dict[int, tuple[str, Callable[[Fields], Any]]] = {}  # by rank, a format's name and its test of a record
# Fields of a turn that only some templates read, and without which the turn would mean something else.
TELLING_FIELDS = {
    *("functions", "function_calls", "tools", "tool_plan", "tool_responses"),
    *("reasoning_training_detail", "mask"),
}
GOOD, BAD = ("true", "1", "1.0"), ("false", "0", "0.0")  # labels, also as a table spells them
F = TypeVar("F")


@dataclass(frozen=True)
class FormatContext:
    """What a format may use besides the record. The fields from `prompt_format` on are options of `data`."""

    tokenizer: Tokenizer
    asking: bool  # whether the example is for a prompt, so that its last answer may be missing
    pairs: bool  # whether the objective needs a rejected answer too
    format: str | None  # the one that is named
    options: Any  # that format's own, as an instance of the class that it registered
    media_kinds: Collection[str]  # those that the model reads
    prompt_format: str | None
    extend_template: bool
    text_field: str
    task_templates: Sequence[TaskTemplate]
    question_system: str
    caption_prompts: str | None

    @cached_property
    def template(self) -> ChatTemplate:
        as_trained = self.extend_template or not self.asking
        return ChatTemplate(self.tokenizer, self.prompt_format, as_trained=as_trained, media=bool(self.media_kinds))

    @cached_property
    def requests(self) -> list[str]:
        """Those of `data.caption_prompts`."""
        if not self.caption_prompts:
            return []
        path = existing(self.caption_prompts, "data.caption_prompts")
        listed = parse_json("".join(read_text(path)))
        if isinstance(listed, dict) and isinstance(listed.get("CaptioningPretraining"), dict):
            listed = listed["CaptioningPretraining"].get("raw")
        if not (isinstance(listed, list) and listed and all(isinstance(text, str) and text.strip() for text in listed)):
            raise UserError(f"data.caption_prompts: {path} needs a JSON list of texts, or CaptioningPretraining.raw")
        return listed

    @property
    def key(self) -> str:
        """The options on which examples depend."""
        options = [self.format, self.options, self.media_kinds, self.prompt_format, self.text_field]
        return repr([*options, self.task_templates, self.question_system, self.requests, self.pairs])

    def chat(
        self,
        turns: Sequence[Turn],
        media: Mapping[str, Sequence[Any]] | None = None,
        *,
        system: str | None = None,
        references: Sequence[str] = (),
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> Example:
        """The turns in the run's chat template. `media` lists each kind's files, which stand at tags like <image>."""
        answered = bool(turns) and turns[-1].role == "assistant"
        shown = list(turns[:-1] if answered and self.asking else turns)
        unused = self._check(shown, variables or {})
        if system and (not shown or shown[0][:2] != ("system", system)):
            shown.insert(0, Turn("system", text_of({"system": system}, "system")))
        if not shown:
            raise BadRecord("nothing comes before the answer")
        shown, placed = mark_media(shown, media or {}, self.media_kinds)
        chat = Chat(shown, tools, variables or {})
        spans, notes = self.template.render(chat, prompt=self.asking)
        spans = place_media(spans, placed)
        question = next((turn.content for turn in reversed(shown) if turn.role != "assistant"), "")
        if self.asking:
            answer = self.template.answer_text(chat, turns[-1]) if answered else ""
            spans.append(Span(answer, trained=True, literal=True))
        question, ends = question.translate(MARKS_AS_TAGS), stop_ids(self.tokenizer, self.template)
        return Example(spans, references, question, self.template.start_ids, ends, notes=notes, unused=unused)

    def _check(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> list[str]:
        """Refuse what the template cannot honour, and give the lesser fields that it does not read."""
        reads, unused = self.template.renderer.mentions, list[str]()
        for number, turn in enumerate(turns, 1):
            if turn.role not in ROLES:
                raise BadRecord(f"turn {number} is from {turn.role!r}, which is none of {', '.join(ROLES)}")
            telling = turn.extra.keys() & TELLING_FIELDS
            for name in sorted(telling):
                if not reads(name):
                    raise BadRecord(f"turn {number} has the field {name!r}, which this chat template does not read")
            if turn.role in ("user", "assistant") and not (turn.content.strip() or turn.calls or telling):
                last = turn.role == "assistant" and number == len(turns)
                raise BadRecord("the last answer is empty" if last else f"turn {number} is empty")
            unused += [f"a turn's {name}" for name in turn.extra if turn.role != "tool" and not reads(name)]
        for name in (name for name in variables if not reads(name)):
            if not isinstance(variables[name], bool) and variables[name]:
                raise BadRecord(f"its chat_template_kwargs set {name!r}, which this chat template does not read")
            unused.append(f"chat_template_kwargs[{name}]")
        return unused

    def example(self, fields: Fields, kind: SplitKind) -> tuple[Example, str]:
        """A record of this kind, by the format that is named or else the one that fits it, and that format's name."""
        named = None if TYPED in fields and self.asking else self.format
        name = named or ((detect(fields) or "chat") if kind == "chat" else kind)
        table = plugins.TABLES["format"]  # `find` is too slow to call for each record.
        watched = WatchedFields(fields, set())
        try:
            example = (table[name].value if name in table else plugins.find("format", name))(watched, self)
        except RecursionError:
            raise BadRecord("it nests too deeply") from None
        if not (isinstance(example, Example) and set(map(type, example.spans)) == {Span}):
            raise UserError(f"The format {name} must return an Example of one or more Spans, not {example!r:.80}")
        if is_rejected(watched, name):
            example = example._replace(notes=[REJECTED])
        used = watched.read.union([TAKEN], fields[TAKEN] if isinstance(fields.get(TAKEN), tuple) else ())
        unused = [name for name in fields if name not in used and has(fields, name)]
        return example._replace(unused=[*unused, *example.unused]) if unused else example, name


def detected(name: str, rank: int, test: Callable[[Fields], Any]) -> Callable[[F], F]:
    """Register a built-in format of chats, for the records that pass its `test` and none of a lower `rank`.

    A plug-in's format has to be named, or installing a package could change what a run trains on.
    """
    DETECTED[rank] = name, test
    return plugins.register("format", name)


@cache
def _tests() -> list[tuple[str, Callable[[Fields], Any]]]:
    plugins.everything("format")
    return [DETECTED[rank] for rank in sorted(DETECTED)]


def detect(fields: Fields) -> str | None:
    return next((name for name, test in _tests() if test(fields)), None)


def is_rejected(fields: Fields, format: str | None) -> bool:
    """Unpaired preference data labels each record as good or bad. To other formats, a label is an answer."""
    if format not in ("chat", "completions", "instructions", "questions"):
        return False
    picks_a_choice = format in ("instructions", "questions") and has(fields, "choices", "options")
    names = ["kto_tag"] if picks_a_choice else ["label", "kto_tag"]
    labels = {str(fields[name]).lower() for name in names if str(dict.get(fields, name)).lower() in GOOD + BAD}
    return bool(labels & set(BAD))


def is_chat(fields: Fields) -> bool:
    return listed_turns(fields) is not None


def kind_of(fields: Fields, *text_fields: str) -> SplitKind:
    """What a record is, to judge by its fields."""
    if is_chat(fields) or isinstance(fields.get("prompt"), list):
        return "chat"
    if "taskname" in fields:
        return "tasks"
    has_text = {name.lower() for name in fields} & {name.lower() for name in text_fields}
    return "chat" if not has_text and detect(fields) else "documents"
