"""Scoring the answers that a model generates."""

import os
from typing import Literal, Self

from pydantic import ValidationError, model_validator

from lmc.config.section import Section, setting
from lmc.errors import UserError

PATHS = ("path", "media_root", "megatron_config", "dir")


class AnswersConfig(Section):
    scores: tuple[Literal["exact_match", "vqa", "wer"], ...] = setting(
        (), "Generate answers at each evaluation and score them: exact_match, vqa, wer"
    )
    best: Literal["exact_match", "vqa_official", "vqa_megatron", "wer"] | None = setting(
        None, "The score that chooses the best checkpoint, in place of the loss"
    )
    path: str | None = setting(None, "Questions, as records or in TextVQA's format; default those being validated")
    media_root: str | None = setting(None, "Folder of the media of answers.path; default that file's own")
    megatron_config: str | None = setting(None, "Megatron's YAML file of TextVQA questions and sampling options")
    limit: int | None = setting(None, "Ask only this many questions, evenly spread", gt=0)
    max_new_tokens: int = setting(32, "Longest answer", gt=0, le=2**20)
    temperature: float | None = setting(None, "0 is greedy; default 0, or 1 with top_k or top_p", ge=0)
    top_k: int | None = setting(None, "Sample among this many of the likeliest tokens", gt=0)
    top_p: float | None = setting(None, "Sample among the fewest tokens that hold this probability", gt=0, le=1)
    shuffle_media: bool = setting(False, "Also score each question with another's media, which should give chance")
    dir: str | None = setting(None, "Folder for the answers; default answers/ in the run, and none for lmc eval")

    @property
    def on(self) -> bool:
        return bool(self.scores or self.best or self.path or self.megatron_config or self.shuffle_media)

    @property
    def chosen(self) -> tuple[str, ...]:
        """`scores`, and the one that `best` needs."""
        return (*self.scores, "vqa" if "vqa" in self.best else self.best) if self.best else self.scores

    def anchored(self) -> dict[str, str]:
        """The paths that are given, made absolute, by dotted name."""
        paths = {name: path for name in PATHS if (path := getattr(self, name)) and "://" not in path}
        return {f"answers.{name}": os.path.abspath(os.path.expanduser(path)) for name, path in paths.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        changed = [name for name, value in self if value != AnswersConfig.model_fields[name].default]
        if changed and not self.on:
            raise ValueError(f"answers.{changed[0]} needs answers.scores")
        if self.media_root and not self.path:
            raise ValueError("answers.media_root needs answers.path")
        own = ("path", "max_new_tokens", "temperature", "top_k", "top_p")
        for name in (name for name in own if name in changed and self.megatron_config):
            raise ValueError(f"answers.megatron_config sets what answers.{name} would: give only one of them")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("answers.top_k and answers.top_p need an answers.temperature above 0")
        return self


class MegatronEvaluation(Section):
    """The file of `--online-evaluation-config`. As in Megatron, its defaults sample."""

    task: Literal["TextVQA"]
    gt_path: str
    input_image_path: str
    output_path: str | None = None
    out_seq_length: int = setting(32, "", gt=0, le=2**20)
    temperature: float = setting(1.0, "", ge=0)
    top_k: int = setting(0, "", ge=0)
    top_p: float = setting(0.0, "", ge=0, le=1)
    num_partitions: int = setting(1, "", ge=0)
    partition_id: int = setting(0, "", ge=0)
    num_samples_per_partition: int = setting(0, "", ge=0)

    @staticmethod
    def read(path: str) -> "MegatronEvaluation":
        from lmc.config.files import read_yaml  # which imports the whole schema

        try:
            file = MegatronEvaluation.model_validate(read_yaml(path))
        except ValidationError as error:
            first = error.errors()[0]
            why = "there is no such key" if first["type"] == "extra_forbidden" else first["msg"]
            raise UserError(f"{path}: {first['loc'][0]}: {why}.") from None
        if file.num_partitions and file.partition_id >= file.num_partitions:
            raise UserError(f"{path}: partition_id counts from 0, and must be below num_partitions.")
        return file

    def as_answers(self) -> dict[str, object]:
        """What the file says, as options of `AnswersConfig`."""
        greedy = self.top_k == 1 or not self.temperature
        sampling = {"temperature": self.temperature, "top_k": self.top_k or None, "top_p": self.top_p or None}
        own = {"path": self.gt_path, "media_root": self.input_image_path, "max_new_tokens": self.out_seq_length}
        return {"megatron_config": None, **own, **({} if greedy else sampling)}

    def partition(self, questions: int) -> slice:
        size = self.num_samples_per_partition or -(-questions // (self.num_partitions or 1))
        return slice(self.partition_id * size, (self.partition_id + 1) * size)
