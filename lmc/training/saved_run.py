"""A run that exists, as a command that may go on with it sees it. It needs none of the models that it began from."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from lmc.config import Config
from lmc.config.loading import WORKED_OUT
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import RunError, UserError
from lmc.parallel import hosts
from lmc.training.history import MODELS, TEACHER, HistoryLine, as_given, read_history
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import Checkpoint
from lmc.weights.frozen_models import reopen_teacher
from lmc.weights.init_base import decided_by_bases
from lmc.weights.opening import open_model, open_together
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import choose_checkpoint, is_run, parse_ref
from lmc.weights.source import BaseRef, Source

CANNOT_OPEN = (UserError, RunError, OSError)


class SavedRun(NamedTuple):
    folder: RunFolder
    config: Config
    history: list[HistoryLine]
    checkpoint: Checkpoint | None  # the newest whose manifest is sound

    @classmethod
    def open(cls, folder: RunFolder) -> "SavedRun":
        config, history = folder.config(), read_history(folder)
        for step in reversed(folder.steps()):
            with suppress(Damaged):
                return cls(folder, config, history, Checkpoint.open(folder.checkpoints / str(step)))
        return cls(folder, config, history, None)

    @property
    def first_command(self) -> dict[str, Any] | None:
        """The options that it began with, if its history goes back that far."""
        return self.history[0]["options"] if self.history and self.history[0]["step"] == 0 else None

    @property
    def finished(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.step >= (self.config.optim.steps or 0))

    @property
    def base_fingerprint(self) -> str | None:
        return self.fingerprints[1]

    @property
    def teacher(self) -> BaseRef | None:
        noted = self.checkpoint.notes.get("teacher") if self.checkpoint else None
        return BaseRef(**noted | {"name": self.config.objective.teacher}) if noted else None

    @property
    def fingerprints(self) -> tuple[str | None, str | None, str | None]:
        return fingerprints_in(self.checkpoint.notes if self.checkpoint else {})

    @property
    def fork(self) -> dict[str, Any] | None:
        """The `name`, `step` and `fingerprint` of the checkpoint that it was forked from."""
        return self.checkpoint.notes.get("fork") if self.checkpoint else None

    def forked_like(self, command: Config) -> bool:
        """Whether a command forks where the run did, or neither forks. A moved parent is known by its weights."""
        ref, own = command.init.fork, self.config.init.fork
        if not (ref and own):
            return ref == own
        if ref in [own, *(line["options"].get("init.fork") for line in self.history)]:
            return True
        return bool(self.fork and self.fork["step"] and fingerprint_now(ref) == self.fork["fingerprint"])

    def outdated_by(self, command: Config) -> str | None:
        """Which of a command's local models, or its tokenizer, is no longer what the run began from.

        One that cannot be opened says nothing. A model that lends an encoder or a projector is known only by its step.
        """
        given, saved = command.flat(), self.config.flat()
        base, tokenizer = command.init.base, command.data.tokenizer
        if base and fingerprint_now(base) not in (None, self.base_fingerprint):
            return f"{base} now means other weights"
        parent, began = command.init.fork, self.fork and self.fork["fingerprint"]
        if parent and began and fingerprint_now(parent) not in (None, began):
            return f"{parent} now means other weights"
        teacher = command.objective.teacher
        if teacher and self.teacher and fingerprint_now(teacher) not in (None, self.teacher.fingerprint):
            return f"{teacher} now means other weights"
        for name in (name for name in MODELS if name != "init.base"):
            for ref, pinned in zip(_as_list(given[name]), _as_list(saved[name]), strict=False):
                with suppress(*CANNOT_OPEN):
                    if is_run(ref) and not pinned.endswith(f"@{choose_checkpoint(*parse_ref(ref)).step}"):
                        return f"{ref} now means other weights"
        if tokenizer not in (None, "char", "byte") and not base and os.path.exists(os.path.expanduser(tokenizer)):
            with suppress(*CANNOT_OPEN):
                now = load_tokenizer(tokenizer).with_tokens(command.data.special_tokens)
                if now.fingerprint != load_tokenizer(self.folder.tokenizer).fingerprint:
                    return f"{tokenizer} now holds another tokenizer"
        return None

    def own_models(self, command: Config, names: Iterable[str] = MODELS) -> dict[str, Any]:
        """Those of a command's options with these `names` that mean the models that the run began from, as it has them.

        RUN or a hub name means what it meant then, whatever is found under that name today.
        """
        given, saved, own = command.flat(), self.config.flat(), {}
        for name in names:
            refs, pinned = _as_list(given[name]), _as_list(saved[name])
            known = [pinned, *(_as_list(line["options"].get(name)) for line in self.history)]
            if command.run.dir or command.run.restore:  # the folder leaves no doubt
                known += [[place_of(ref) + choice for ref in pinned] for choice in ("", "@best", "@last")]
            elif self.first_command is None:
                known.append([place_of(ref) for ref in pinned])
            if refs and (refs in known or [os.path.abspath(os.path.expanduser(ref)) for ref in refs] in known):
                own[name] = saved[name]
        return own

    def keeps_revisions(self, command: Config) -> bool:
        """Whether a command's `data.revisions` mean the commits that they meant before, wherever a branch is today."""
        given = list(command.data.revisions)
        if not given and (command.run.dir or command.run.restore):
            return True
        return given in [_as_list(line["options"].get("data.revisions")) for line in self.history]

    def has_models_of(self, command: Config) -> bool:
        given, saved = command.flat(), self.config.flat()
        return {name for name in MODELS if given[name] or saved[name]} == self.own_models(command).keys()

    def on_own_models(self, command: Config) -> Config:
        """A fork's command spells out all that the models under `init` decided, so none of them need be opened."""
        saved = self.config.flat()
        return command.replace(self.own_models(command) | {name: saved[name] for name in WORKED_OUT})

    def began_like(self, command: Config) -> bool:
        """Whether a command says of the models and the architecture what the run has been told before."""

        def part(options: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in options.items() if decided_by_bases(name) and name not in others}

        others, given, saved = {*MODELS, *WORKED_OUT}, command.flat(), self.config.flat()
        if not self.has_models_of(command):
            return False
        return part(given) == part(saved) or part(as_given(command)) in [part(line["options"]) for line in self.history]

    def openable_models(self, command: Config) -> dict[str, Any]:
        """As `own_models`, without a run's step that has since been pruned. Its other steps have the same shapes.

        A base that has moved is tried at the step that the run began from.
        """

        def openable(ref: str) -> str:
            folder, step = parse_ref(ref)
            return str(folder.path) if step and is_run(ref) and step not in map(str, folder.steps()) else ref

        own, base, began = self.own_models(command), command.init.base, self.config.init.base
        if base and began and "init.base" not in own and command.run.dir and is_run(base):
            (folder, choice), step = parse_ref(base), began.rpartition("@")[2]
            if step.isdecimal() and not (choice or "").isdecimal():
                own["init.base"] = f"{folder.path}@{step}"
        return {name: openable(x) if isinstance(x, str) else tuple(map(openable, x)) for name, x in own.items()}


def open_teacher(command: Config, run: SavedRun | None) -> Source | None:
    """The command's teacher, as `run` knows it if it began with that one. All hosts call this."""
    if not command.objective.teacher:
        return None
    if run and (known := run.teacher) and run.own_models(command, [TEACHER]):
        return hosts.together(lambda: reopen_teacher(run.folder, known))
    return open_together(command.objective.teacher)


def fingerprints_in(notes: dict[str, Any]) -> tuple[str | None, str | None, str | None]:
    """Of the data, the base and the teacher, in a checkpoint's notes."""
    base, teacher = ((notes.get(name) or {}).get("fingerprint") for name in ("base", "teacher"))
    return notes.get("data"), base, teacher


def fingerprint_now(ref: str) -> str | None:
    """Of the weights that a run or a folder holds today, if it opens. The hub is not asked what a name means now."""
    with suppress(*CANNOT_OPEN):
        if is_run(ref):
            return choose_checkpoint(*parse_ref(ref)).fingerprint
        if os.path.isdir(os.path.expanduser(ref)):
            return open_model(ref).fingerprint()
    return None


def place_of(ref: str) -> str:
    """A model's name without its step or commit."""
    return re.sub("@[^/@]+$", "", ref)


def _as_list(refs: Any) -> list[str]:
    return [refs] if isinstance(refs, str) else list(refs or ())
