"""Whether a run that exists is the one that a command asks for, and whether any of its work is left."""

from lmc.config import Config
from lmc.config.identity import SCHEDULE, differences, listed
from lmc.parallel.mesh import build_mesh
from lmc.training.default_folder import Start
from lmc.training.prepare import prepare
from lmc.training.resume import changed_settings
from lmc.training.saved_run import SavedRun
from lmc.training.step_lines import read_lines
from lmc.weights.run_folder import RunFolder
from lmc.weights.storage import listing, locate, reading


def resolved(command: Config) -> Start:
    """What a command would train. This opens its data and models, and so finds most mistakes, but compiles nothing."""
    return prepare(command, build_mesh(command.mesh))


def conflict(run: SavedRun, command: Config, start: Start) -> str | None:
    """Why the run is not the command's. Unlike a resume, this allows no other schedule, type or starting point."""
    changes, settings = differences(run.config, start.config)
    decisive = (*SCHEDULE, "run.restore", "init.fork", *["compute.dtype"] * bool(command.compute.dtype))
    changes |= {name: pair for name, pair in settings.items() if name in decisive}
    if changes:
        return listed(changes)
    if run.checkpoint:
        parts = "data or tokenizer", "base", "teacher"
        for part, old, new in zip(parts, run.fingerprints, start.fingerprints, strict=True):
            if old != new:
                return f"its {part} is not what this command gives"
    return None


def is_complete(run: SavedRun, start: Start) -> bool:
    """A run can be killed after its last step, with its final scores or its export still to come."""
    if not (run.checkpoint and run.finished) or run.checkpoint.notes.get("eval_owed"):
        return False
    splits, output = start.data.splits, start.config.adapter.output
    last = (read_lines(run.folder.metrics) or [{}])[-1]
    with reading(run.folder.path):
        exported = not output or bool(listing(locate(output)))
    scored = "valid" not in splits or run.checkpoint.score is not None
    has_finals = "test" in splits or ("valid" in splits and run.config.run.eval_batches)
    return exported and scored and ("best_step" in last or not has_finals)


def already_trained(command: Config) -> bool:
    """Whether the folder that a command names holds all that it asks for."""
    if not command.run.dir or command.run.fresh or not RunFolder(command.run.dir).steps():
        return False
    run = SavedRun.open(RunFolder(command.run.dir))
    if not run.finished:
        return False
    start = resolved(command)
    differs = conflict(run, command, start) or changed_settings(run.config, start.config)
    return not differs and is_complete(run, start)
