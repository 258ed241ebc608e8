"""The layers of a config that come from runs: one that is named as a file is, and the one that a new run starts from.

Nothing here imports JAX, since it runs before the flags are checked.
"""

import os
from collections.abc import Sequence

from lmc.config import Config
from lmc.config.data import DATA_SET
from lmc.config.files import parse_saved_config
from lmc.config.loading import WORKED_OUT, read_options
from lmc.config.merging import merge
from lmc.config.section import Options
from lmc.config.unused_flags import AS_FLAGS
from lmc.errors import UserError

PARENT_FILE = "parent.yaml"
# Where a run reads and writes. A fork that took these over would write into its parent.
NOT_INHERITED = (
    *("run.dir", "run.save_dir", "run.restore", "run.fresh", "run.profile", "adapter.output", "answers.dir"),
    *("init.fork", "wandb.name", "hosts."),
)
# A base brings its tokenizer whole, and a new run's lanes follow its own hosts.
NOT_DATA = ("data.tokenizer", "data.special_tokens", "data.stream_lanes")
NAME_DATA = ("data.path", "data.mixture", "dataset_provider", "model_provider")  # Megatron's providers bring mock data


def options_in(name: str) -> Options:
    """Those of a recipe, a file, or a run, which may lie in a bucket."""
    if "://" not in name:
        return read_options(name)
    folder = name.removesuffix("config.yaml").rstrip("/")
    saved = _saved_options(f"{folder}/config.yaml")
    if saved is None:
        raise UserError(f"{folder} is not a run folder: it has no config.yaml.")
    return {**saved, "run.dir": folder}


def layered(layers: Sequence[Options]) -> Config:
    """As `merge`, over the options of the run to fork, or over the data of a base that is a run if none is given."""
    given = {name: value for layer in layers for name, value in layer.items()}
    if fork := given.get("init.fork"):
        folder, choice = _located(fork)
        parent = _parent_options(folder, given)
        if parent is None:
            raise UserError(f"--fork-from takes RUN@STEP, and {folder} is not a run folder: it has no config.yaml.")
        inherited = {name: value for name, value in parent.items() if not name.startswith(NOT_INHERITED)}
        return merge([inherited, *layers, {"init.fork": f"{folder}@{choice}" if choice else folder}], parent)
    has_data = any(map(given.get, NAME_DATA)) or given.get("data.dataset") == "mock"
    # A bucket may be out of reach from where a job is launched, so it is read only for data that is needed.
    local = not any("://" in str(given.get(name)) for name in ("init.base", "run.dir", "run.restore", "run.save_dir"))
    base = _base_options(given) if not has_data or (AS_FLAGS in given and local) else {}
    if has_data or given.get("data.dataset") not in (None, base.get("data.dataset")):
        return merge(layers, base)
    data = {name: value for name, value in base.items() if name.startswith("data.") and name not in NOT_DATA}
    if base:
        data["data.revisions"] = [item for item in base.get("data.revisions", ()) if item.startswith(DATA_SET)]
    return merge([data, *layers], base)


def fork_step(fork: str | None) -> int:
    """The step in a saved run's `init.fork`, which is always spelt RUN@STEP there. Any other run begins at 0."""
    return int(fork.rpartition("@")[2]) if fork else 0


def _base_options(given: Options) -> Options:
    if not given.get("init.base"):
        return {}
    folder = _located(given["init.base"])[0]
    if os.path.exists(f"{folder}/config.json"):  # other trainers leave a config.yaml beside a Hugging Face model
        return {}
    return _parent_options(folder, given) or {}


def _located(ref: object) -> tuple[str, str | None]:
    """A run's absolute folder, and the checkpoint chosen if any."""
    from lmc.weights.run_ref import split_ref
    from lmc.weights.storage import locate, reading

    with reading(ref):
        folder, choice = split_ref(str(ref))
    return str(locate(folder)), choice


def _parent_options(parent: str, given: Options) -> Options | None:
    """A run with a checkpoint has a copy of them, so its command means the same whatever becomes of the parent."""
    from lmc.weights.storage import listing, locate, reading

    def kept_in(run: object) -> Options | None:
        options = _saved_options(f"{run}/{PARENT_FILE}")
        if not options or options["run.dir"] != parent:
            return None
        with reading(run):
            return options if any(name.isdecimal() for name in listing(locate(f"{run}/checkpoints"))) else None

    fresh = Config().run.replace({"fresh": given.get("run.fresh", False)}).fresh
    named = [] if fresh else [given.get("run.dir"), given.get("run.restore")]
    for run in filter(None, named):
        if options := kept_in(_located(run)[0]):
            return options
    if options := _saved_options(f"{parent}/config.yaml"):
        return options
    if any(named) or fresh:
        return None
    save_dir = locate(given.get("run.save_dir") or Config().run.save_dir)
    with reading(save_dir):
        return next(filter(None, (kept_in(save_dir / name) for name in listing(save_dir))), None)


def _saved_options(name: str) -> Options | None:
    from lmc.weights.storage import exists, locate, reading

    file = locate(name)
    with reading(file):
        if not exists(file):
            return None
        saved = parse_saved_config(file.read_bytes(), str(file)).flat(given=True)
    return {option: value for option, value in saved.items() if option not in WORKED_OUT}
