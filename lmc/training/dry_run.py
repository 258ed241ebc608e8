"""A command's models, for `lmc plan`, `inspect` and `prepare`, which look at a run and never train it."""

from lmc.config import Config
from lmc.data.tokenizers import Tokenizer, load_tokenizer
from lmc.training.history import MODELS, TEACHER
from lmc.training.saved_run import SavedRun, open_teacher
from lmc.weights.init_base import apply_base, apply_saved
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.storage import is_remote


def with_models(command: Config) -> tuple[Config, Tokenizer | None]:
    """Its options under its bases, and the tokenizer of a base or teacher."""
    if command.init.fork:
        parent = run_on_disk(command) or SavedRun.open(parse_ref(command.init.fork)[0])
        return parent.on_own_models(command), load_tokenizer(parent.folder.tokenizer)
    run = run_on_disk(command) if any(command.flat()[name] for name in (*MODELS, TEACHER)) else None
    if run and run.began_like(command):
        config = apply_saved(command, run.config)
        tokenizer = load_tokenizer(run.folder.tokenizer) if command.init.base else None
    else:
        config, base = apply_base(command)
        tokenizer = base.tokenizer if base else None
    teacher = None if tokenizer or command.data.tokenizer else open_teacher(command, run)
    return config, teacher.tokenizer if teacher else tokenizer


def run_on_disk(command: Config) -> SavedRun | None:
    """The run that a command names, which knows its models. A bucket may be out of reach from where it is planned."""
    place = command.run.dir
    if not place or is_remote(place) or command.run.fresh or not RunFolder(place).steps():
        return None
    return SavedRun.open(RunFolder(place))
