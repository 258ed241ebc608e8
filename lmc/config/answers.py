"""Scoring the answers that a model generates."""

import os
from typing import Literal, Self

from pydantic import model_validator

from lmc.config.section import Section, setting

PATHS = ("path", "media_root", "dir")


class AnswersConfig(Section):
    scores: tuple[Literal["exact_match", "vqa", "wer"], ...] = setting(
        (), "Generate answers at each evaluation and score them: exact_match, vqa, wer"
    )
    best: Literal["exact_match", "vqa_official", "vqa_megatron", "wer"] | None = setting(
        None, "The score that chooses the best checkpoint, in place of the loss"
    )
    path: str | None = setting(None, "Questions, as records or in TextVQA's format; default those being validated")
    media_root: str | None = setting(None, "Folder of the media of answers.path; default that file's own")
    limit: int | None = setting(None, "Ask only this many questions, spread over every source", gt=0)
    max_new_tokens: int | None = setting(
        None, "Longest answer; default the longest reference, or 32 if that is more", gt=0, le=2**20
    )
    temperature: float | None = setting(None, "0 is greedy; default 0, or 1 with top_k or top_p", ge=0)
    top_k: int | None = setting(None, "Sample among this many of the likeliest tokens", gt=0)
    top_p: float | None = setting(None, "Sample among the fewest tokens that hold this probability", gt=0, le=1)
    shuffle_media: bool = setting(False, "Also score each question with another's media, which should give chance")
    dir: str | None = setting(None, "Folder for the answers; default answers/ in the run, and none for lmc eval")

    @property
    def on(self) -> bool:
        return bool(self.scores or self.best or self.path or self.shuffle_media)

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
        self.refuse_unused("answers.", ("*", self.on, "answers.scores"), ("media_root", self.path, "answers.path"))
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("answers.top_k and answers.top_p need an answers.temperature above 0")
        return self
