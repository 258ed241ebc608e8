"""Opening a run folder as a model: RUN, RUN@best, RUN@last or RUN@STEP."""

from etils import epath

from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.parameters import Params
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import Checkpoint, open_all
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_ref import split_ref
from lmc.weights.run_status import best_of
from lmc.weights.source import Abstract, BaseRef, Source
from lmc.weights.storage import exists, files_in, locate


def parse_ref(ref: str) -> tuple[RunFolder, str | None]:
    """As `split_ref`, with the folder as a `RunFolder`."""
    folder, choice = split_ref(ref)
    return RunFolder(folder), choice


def is_run(ref: str) -> bool:
    """Other trainers also leave a config.yaml, or a folder of checkpoints, beside a Hugging Face model."""
    if "://" in ref:
        return True
    pretrained = any((locate(ref) / name).exists() for name in ("config.json", "adapter_config.json"))
    folder = RunFolder(ref) if pretrained else parse_ref(ref)[0]
    signs = folder.config_file.exists(), folder.checkpoints.exists()
    return all(signs) if pretrained else any(signs)


def choose_checkpoint(folder: RunFolder, choice: str | None) -> Checkpoint:
    """`choice` is "best", "last", a step, or None for the best if any was scored and else the last."""
    steps = folder.steps()
    if not steps:
        raise UserError(f"{folder.path} has no checkpoint yet.")
    if choice == "last" or (choice and choice.isdecimal() and int(choice) in steps):
        return Checkpoint.open(folder.checkpoints / str(steps[-1] if choice == "last" else int(choice)))
    if choice not in (None, "best"):
        raise UserError(f"{folder.path} has no checkpoint '{choice}'. It has best, last, {str(steps)[1:-1]}.")
    intact = open_all(folder.checkpoints, steps)
    if not intact:
        raise Damaged(f"Every checkpoint in {folder.path} is damaged.")
    best = best_of(intact)
    if choice and not best:
        raise UserError(f"No checkpoint in {folder.path} has a validation score, so none is best. Use @last.")
    return best or intact[-1]


def open_run(ref: str) -> Source:
    """An adapter's run holds only what trained: `base` and `names` say where the rest is."""
    folder, choice = parse_ref(ref)
    config = folder.config()
    checkpoint = choose_checkpoint(folder, choice)

    def read(wanted: Abstract) -> Params:
        try:
            return checkpoint.read_params(wanted)
        except Damaged as error:
            others = [f"@{step}" for step in folder.steps() if step != checkpoint.step]
            raise Damaged(f"{error} The run's other checkpoints: {', '.join(others) or 'none'}.") from None

    def files() -> dict[str, epath.Path]:
        settings = filter(exists, [folder.inherited_file])
        paths = [*files_in(checkpoint.path), *files_in(folder.tokenizer), *settings, folder.config_file]
        return {str(path.relative_to(folder.path)): path for path in paths}

    base = names = None
    if config.adapter.kind:
        # config.yaml knows where the base was last seen, which may be newer than the checkpoint.
        base = BaseRef(**checkpoint.notes.get("stands_on", checkpoint.notes["base"] | {"name": config.init.base}))
        names = checkpoint.param_names
    return Source(
        name=f"{folder.path}@{checkpoint.step}",
        model=config.model.without_mtp(),
        adapter=config.adapter,
        tokenizer=load_tokenizer(folder.tokenizer),
        read=read,
        fingerprint=lambda: checkpoint.fingerprint,
        step=checkpoint.step,
        config=config,
        base=base,
        names=names,
        inherited=folder.inherited(),
        trained_on=checkpoint.notes.get("data"),
        files=files,
    )
