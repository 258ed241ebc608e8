"""What a run reads, and how it becomes rows."""

import os
import re
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from lmc.config.addresses import is_address, is_pattern, refuse_secrets
from lmc.config.section import OpenSection, Section, option, setting

Dataset = Literal[
    "wt103", "wt2", "ptb", "lm1b", "enwik8", "text8", "text", "chat", "tasks", "hf", "tfds", "webdataset", "mock",
    "tokens",
]  # fmt: skip
PromptFormat = Literal[
    "template", "plain", "none", "mistral", "llama3", "llama3p1", "chatml", "qwen2p0", "qwen2p5", "nvlm-yi-34b"
]
MAX_LENGTH = 2**24
MIN_SHARE = 0.001
BPE_SIZES = range(257, 2**20 + 1)  # at least the bytes and the end token
DATA_SET = "datasets/"  # before its name in data.revisions, as on the hub, since a model may have the same name
SLOT = re.compile(r"\{([^\W\d][\w-]*)\}")


class TaskTemplate(Section):
    """How the records of one task become text. The names are NeMo's."""

    taskname: str
    prompt_template: str
    answer_field: str | None = None
    answer_only_loss: bool = False
    truncate_field: str | None = None
    total_virtual_tokens: int = Field(0, ge=0, le=0)
    virtual_token_splits: tuple[()] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        name, slots = f"data.task_templates, task {self.taskname}", SLOT.findall(self.prompt_template)
        if not slots:
            raise ValueError(f"{name}: prompt_template has no {{field}} slot")
        if "<|VIRTUAL_PROMPT" in self.prompt_template:
            raise ValueError(f"{name}: remove the virtual prompt from prompt_template, as adapters use none")
        for field in (self.answer_field, self.truncate_field):
            if field is not None and slots.count(field) != 1:
                raise ValueError(f"{name}: prompt_template must have the slot {{{field}}} once")
        if self.answer_only_loss and not self.prompt_template.rstrip().endswith(f"{{{self.answer_field}}}"):
            raise ValueError(f"{name}: answer_only_loss needs an answer_field whose slot ends prompt_template")
        return self


class DataConfig(OpenSection):
    section = "data"
    dataset: Dataset = option("wt103", "The kind of data")
    path: str = setting(
        "", "A folder with train.*, valid.* and test.*, a pattern or one file; also gs://, s3://, hf://"
    )
    mixture: tuple[str, ...] = setting((), "[DATASET:]PATH=WEIGHT items to train on together, in place of data.path")
    valid: tuple[str, ...] = setting((), "NAME=[DATASET:]PATH items: further validation sets, as eval_loss/NAME")
    subset: str | None = option(None, "The configuration of a Hugging Face data set")
    revisions: tuple[str, ...] = setting(
        (), "datasets/NAME=REVISION and TOKENIZER=REVISION items, for the hub; a run records the commits here"
    )
    splits: tuple[str, ...] = option((), "An hf or tfds data set's own names, such as train=train_sft valid=test_sft")
    holdout: Literal["hash", "tail"] | None = option(
        None, "The tenth that validates where no split does; default records by a hash of their content, text's tail"
    )
    skip_other_files: bool = setting(False, "In a folder of splits, pass over the files that belong to none")
    skip_sample_loader: bool = setting(
        False, "Read Energon shards by their fields' usual names, though they have a loader"
    )
    raw_text: bool = setting(False, "Read a .txt file, or one with no known ending, as text even if it holds records")
    format: str | None = option(None, "How a record becomes an example; default by its fields", kind="format")
    text_field: str = option("text", "The field or column that holds a document")
    documents: Literal["file"] | None = option(None, "Take each file of a folder as one document; default join them")
    streaming: bool = option(False, "Read an hf data set, an address or a pattern as training goes, and not first")
    stream_lanes: int | None = option(
        None, "Parts of a stream, each for its own rows of a batch; default the hosts that begin the run", gt=0
    )
    stream_buffer: int = option(1000, "Records of a stream that are read and shuffled together", ge=10, le=2**20)
    skip_bad: int = setting(0, "Bad records that a split may have; they are skipped and counted", ge=0)
    tokenizer: str | None = option(None, "char, byte, bpe:SIZE, or a hub name or folder; default by data and base")
    token_dtype: Literal["uint8", "uint16", "uint32"] | None = option(
        None, "The ids in a file of tokens with no header; default uint16, or uint32 above 65,536 ids"
    )
    join_documents: bool = option(False, "In a file of tokens with no index, attend and predict across end tokens")
    special_tokens: tuple[str, ...] = option((), "Tokens to add to the tokenizer")
    prompt_format: PromptFormat | None = option(None, "Layout of chats; default the tokenizer's template, else plain")
    extend_template: bool = setting(
        False,
        "Export the chat template with a layout for the tools or system messages it lacks; on if training met any",
    )
    task_templates: tuple[TaskTemplate, ...] = option((), "For tasks: how each task's records become text (in YAML)")
    batch_size: int = option(96, "Rows in one step, over all devices", gt=0, le=2**20)
    length: int = option(256, "Targets in a training row", gt=0, le=MAX_LENGTH)
    fit_length: bool | None = setting(
        None, "Lengthen the rows to hold the longest chat or task; default on unless data.length is given"
    )
    context: int = option(0, "Unscored tokens before a window's targets", ge=0, le=MAX_LENGTH)
    shuffle: bool | None = option(None, "Shuffle the rows; default off for the ordered corpora and on otherwise")
    packing_buffer: int = option(0, "Pack whole records into rows, choosing among this many at a time", ge=0, le=2**20)
    eval_length: int | None = setting(None, "Targets in an evaluation row; default data.length", gt=0, le=MAX_LENGTH)
    eval_stride: int | None = setting(None, "Slide evaluation windows by this many tokens, for more context", gt=0)
    eval_batch_size: int | None = setting(None, "Rows in an evaluation batch; default one microbatch", gt=0, le=2**20)
    cache_dir: str | None = setting(None, "Folder for tokenised text; default lmc/tokens in the user's cache")
    cache_gb: float | None = setting(None, "Gigabytes that the token cache may hold; default half of its room", ge=0)
    media_root: str | None = setting(
        None, "A folder besides the data's own in which media may lie; paths start there first"
    )
    field_map: tuple[str, ...] = option((), "FIELD=SOURCE items, such as image=photo or caption=json[title]")
    caption_prompts: str | None = setting(None, "JSON file of requests, one of which comes before each caption")
    question_system: str = option("Answer the questions.", "System message of questions and multiple choices")
    image_slots: int | None = option(None, "Most tiles in a row; default what the fullest row needs", gt=0)
    video_slots: int | None = option(None, "Most frames in a row; default what the fullest row needs", gt=0)
    audio_slots: int | None = option(None, "Most audio windows in a row; default what the fullest row needs", gt=0)
    max_pixels: int = setting(80_000_000, "Refuse a larger picture or frame", gt=0, le=175_000_000)
    max_seconds: float = setting(600.0, "Refuse a longer recording or video", gt=0)
    workers: int | None = setting(
        None,
        "Processes that tokenise and threads that decode media; default one for each core, up to 32",
        gt=0,
        le=1024,
    )

    @field_validator("path", "mixture", "valid")
    @classmethod
    def _without_secrets(cls, places: str | tuple[str, ...]) -> str | tuple[str, ...]:
        for place in [places] if isinstance(places, str) else places:
            refuse_secrets(place)
        return places

    @field_validator("splits")
    @classmethod
    def _in_order(cls, splits: tuple[str, ...]) -> tuple[str, ...]:
        """The order in which they are written must not make another run."""
        return tuple(sorted(splits))

    @property
    def fields(self) -> dict[str, str]:
        return {item.partition("=")[0]: item.partition("=")[2] for item in self.field_map}

    @property
    def split_names(self) -> dict[str, str]:
        return {item.partition("=")[0]: item.partition("=")[2] for item in self.splits}

    @property
    def revision_of(self) -> dict[str, str]:
        return {item.partition("=")[0]: item.partition("=")[2] for item in self.revisions}

    @property
    def path_option(self) -> str:
        return "data.path" if self.path or not self.mixture else "data.mixture"

    @property
    def chats(self) -> bool:
        """Whether prompts are turns of a chat. Where the kind of data does not say, a run records its prompt format."""
        by_kind = not self.format and any(kind in ("chat", "webdataset", "mock") for kind, _, _ in self.sources)
        return self.prompt_format != "none" if self.prompt_format else by_kind

    @property
    def fits_length(self) -> bool:
        return "length" not in self.model_fields_set if self.fit_length is None else self.fit_length

    @property
    def row_length(self) -> int:
        return self.context + self.length

    @property
    def eval_row_length(self) -> int:
        return self.context + (self.eval_length or self.length)

    @property
    def sources(self) -> list[tuple[str, str, float]]:
        """The kind, path and weight of each source. A mixture's items and a format's files are by default `text`."""
        if self.path or not self.mixture:
            return [("text" if self.format and self.dataset == "wt103" else self.dataset, self.path, 1.0)]
        sources = []
        for item in self.mixture:
            place, _, weight = item.rpartition("=")
            sources.append((*self._kind_and_path(place), float(weight)))
        return sources

    @property
    def valid_sources(self) -> dict[str, tuple[str, str]]:
        """The kind and path of each further validation set."""
        return {item.partition("=")[0]: self._kind_and_path(item.partition("=")[2]) for item in self.valid}

    @property
    def bpe_size(self) -> int | None:
        """That of a tokenizer which is to be trained."""
        match = re.fullmatch(r"bpe:([1-9]\d{0,8})", self.tokenizer or "")
        return int(match[1]) if match else None

    def _kind_and_path(self, place: str) -> tuple[str, str]:
        kind, _, path = place.partition(":")
        if kind in get_args(Dataset) and not place.startswith("hf://"):
            return kind, path
        return "text" if self.dataset == "wt103" else self.dataset, place

    def anchored(self) -> Self:
        """With absolute paths in place of those that exist, so that a run finds its data from any folder."""

        def absolute(path: str) -> str:
            full = os.path.expanduser(path)
            is_there = os.path.exists(full) or os.path.exists(f"{full}.idx")  # Megatron's data goes by a prefix.
            is_local = is_there or (is_pattern(path) and not is_address(path))
            return os.path.abspath(full) if is_local else path

        others: dict[str, Any] = {
            name: absolute(path) for name in ("media_root", "caption_prompts") if (path := getattr(self, name))
        }
        others["valid"] = [
            f"{name}={kind}:{path if kind == 'mock' else absolute(path)}"
            for name, (kind, path) in self.valid_sources.items()
        ]
        sources = [(kind, path if kind == "mock" else absolute(path), weight) for kind, path, weight in self.sources]
        if self.path or not self.mixture:
            return self.replace(others | {"path": sources[0][1]})
        return self.replace(others | {"mixture": [f"{kind}:{path}={weight}" for kind, path, weight in sources]})

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            sources = self.sources
        except ValueError:
            sources = [("", "", 0.0)]
        total = sum(weight for *_, weight in sources)
        if self.mixture and not all(path and 0 < total * MIN_SHARE <= w < float("inf") for _, path, w in sources):
            raise ValueError(
                f"data.mixture takes items such as books.txt=3 or chat:talk.jsonl=1, each at least {MIN_SHARE:.1%} "
                "of the total weight"
            )
        named = [name for name, (_, path) in self.valid_sources.items() if path and re.fullmatch(r"[\w.-]+", name)]
        if len(named) < len(self.valid):
            raise ValueError(
                "data.valid takes items such as wiki=wiki.txt or talk=chat:talk.jsonl, each with its own name"
            )
        if (self.tokenizer or "").startswith("bpe:") and (self.bpe_size or 0) not in BPE_SIZES:
            raise ValueError(f"data.tokenizer bpe: takes a size from {BPE_SIZES[0]} to {BPE_SIZES[-1]}, as in bpe:8192")
        if self.eval_stride and self.eval_stride > self.eval_row_length:
            raise ValueError(
                f"data.eval_stride ({self.eval_stride}) would skip text: a window has {self.eval_row_length} tokens"
            )
        if len({task.taskname for task in self.task_templates}) < len(self.task_templates):
            raise ValueError("data.task_templates names a task twice")
        if not all(name and source for name, source in self.fields.items()):
            raise ValueError("data.field_map takes FIELD=SOURCE items, such as image=photo")
        if not all(name and revision for name, revision in self.revision_of.items()):
            raise ValueError("data.revisions takes NAME=REVISION items, such as datasets/Salesforce/wikitext=main")
        names = {name for split, name in self.split_names.items() if name and split in ("train", "valid", "test")}
        if len(names) < len(self.splits):
            raise ValueError("data.splits takes train=NAME, valid=NAME and test=NAME, each once and with its own name")
        if any(token.split() != [token] for token in self.special_tokens):
            raise ValueError("data.special_tokens cannot be empty or contain white space")
        return self
