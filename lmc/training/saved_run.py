"""A run that exists, as a command that may go on with it sees it. It needs none of the models that it began from."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from lmc.config import Config
from lmc.config.loading import WORKED_OUT
from lmc.training.history import MODELS, Line, as_given, read_history
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import Checkpoint
from lmc.weights.init_base import decided_by_bases
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import is_run, parse_ref


class SavedRun(NamedTuple):
    folder: RunFolder
    config: Config
    history: list[Line]
    checkpoint: Checkpoint | None  # the newest whose manifest is sound

    @classmethod
    def open(cls, folder: RunFolder) -> "SavedRun":
        config, history = folder.config(), read_history(folder)
        for step in reversed(folder.steps()):
            with suppress(Damaged):
                return cls(folder, config, history, Checkpoint.open(folder.checkpoints / str(step)))
        return cls(folder, config, history, None)

    def own_models(self, command: Config) -> dict[str, Any]:
        """Those of a command's options under `init` that mean the models that the run began from, as it has them.

        RUN or a hub name means what it meant then, whatever is found under that name today.
        """
        given, saved, own = command.flat(), self.config.flat(), {}
        for name in MODELS:
            refs, pinned = _listed(given[name]), _listed(saved[name])
            known = [pinned, *(_listed(line["options"].get(name)) for line in self.history)]
            if command.run.dir or command.run.restore:  # the folder leaves no doubt
                known += [[place_of(ref) + choice for ref in pinned] for choice in ("", "@best", "@last")]
            if refs and (refs in known or [os.path.abspath(os.path.expanduser(ref)) for ref in refs] in known):
                own[name] = saved[name]
        return own

    def keeps_revisions(self, command: Config) -> bool:
        """Whether a command's `data.revisions` mean the commits that they meant before, wherever a branch is today."""
        given = list(command.data.revisions)
        if not given and (command.run.dir or command.run.restore):
            return True
        return given in [_listed(line["options"].get("data.revisions")) for line in self.history]

    def began_like(self, command: Config) -> bool:
        """Whether a command says of the models and the architecture what the run has been told before."""

        def part(options: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in options.items() if decided_by_bases(name) and name not in others}

        others, given, saved = {*MODELS, *WORKED_OUT}, command.flat(), self.config.flat()
        if {name for name in MODELS if given[name] or saved[name]} != self.own_models(command).keys():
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


def place_of(ref: str) -> str:
    """A model's name without its step or commit."""
    return re.sub("@[^/@]+$", "", ref)


def _listed(refs: Any) -> list[str]:
    return [refs] if isinstance(refs, str) else list(refs or ())
