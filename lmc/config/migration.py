"""The version of what lmc saves, and all that it knows of earlier versions.

Format 2 changed defaults. A config of format 1 is read with the former ones, and so is the command of a run that began
in format 1. Such a run has `data.holdout: tail` for life, and keeps the folder name that format 1 gave it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from lmc.config.identity import digest, identity
from lmc.config.schema import Config
from lmc.errors import UserError

FORMAT_VERSION = 2
READABLE = (1, 2)
# What format 1 did, as the options that format 2 added to do otherwise.
FORMER_DEFAULTS = {
    "data.holdout": "tail",
    "data.skip_other_files": True,
    "data.fit_length": False,
    "data.skip_sample_loader": True,
    "data.raw_text": True,
}
FORMER_ANSWER_TOKENS = 32
FORMER_CROP = {"crop_share": 1.0}  # whatever a tower's image processor said
READ_DIFFERENTLY = (
    "If the files are unchanged, this lmc reads them differently from the one that began the run: it takes splits only "
    "from clear names, and keeps the questions of shards with llava in their names. CHANGELOG.md says how to go on."
)


def check_version(tree: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What a file holds, without its format version, which must be one that this lmc reads."""
    version = str(tree.get("format_version", FORMAT_VERSION))
    if version not in map(str, READABLE):
        raise UserError(
            f"{name} has format version {version[:20]}, and this lmc reads up to {FORMAT_VERSION}: upgrade lmc."
        )
    return {key: value for key, value in tree.items() if key != "format_version"}


def _is_format_1(tree: Mapping[str, Any]) -> bool:
    return str(tree.get("format_version")) == "1"


def current_options(tree: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The options of a config file in any format, as they are spelt today."""
    options = check_version(tree, name)
    if _is_format_1(tree):
        for option, value in FORMER_DEFAULTS.items():
            section, key = option.split(".")
            if isinstance(given := options.get(section) or {}, dict):
                options[section] = {key: value} | given
        if isinstance(model := options.get("model"), dict) and isinstance(model.get("image"), dict):
            options["model"] = model | {"image": FORMER_CROP | model["image"]}
        if isinstance(answers := options.get("answers"), dict) and not _scores_answers(answers):
            options["answers"] = answers | {"max_new_tokens": None}  # It was written out even where it had no use.
    return options


def _scores_answers(answers: Mapping[str, Any]) -> bool:
    return any(map(answers.get, ("scores", "best", "path"))) or str(answers.get("shuffle_media")).lower() == "true"


def current_notes(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The notes of a checkpoint in any format. `other_data` adds a cause for which its data may seem to differ."""
    return dict(manifest["notes"]) | ({"other_data": READ_DIFFERENTLY} if _is_format_1(manifest) else {})


def stray_arrays(folder: str) -> str:
    """Where format 1 wrote the arrays of a checkpoint whose path holds a backslash."""
    return folder.replace("\\", "/") + ".orbax-checkpoint-tmp"


def continuing_measure(measure: str, earlier: str | None) -> str:
    """Format 1 knew a whole validation set by its size alone. A run of its goes on so, and keeps its best."""
    return earlier if earlier and earlier == measure.rpartition(" (data ")[0] else measure


def with_former_defaults(command: Config) -> Config:
    """The options of a command, as format 1 understood them."""
    given = command.flat(given=True)
    kept = {name: given[name] for name in ("data.holdout", "data.skip_other_files") if given.get(name) is not None}
    if command.answers.on:
        kept["answers.max_new_tokens"] = command.answers.max_new_tokens or FORMER_ANSWER_TOKENS
    if command.init.image or command.init.base:
        kept |= {f"model.image.{name}": given.get(f"model.image.{name}", value) for name, value in FORMER_CROP.items()}
    return command.replace(FORMER_DEFAULTS | kept)


def continuing(command: Config, saved: Config) -> Config:
    """The options with which a command goes on with a saved run."""
    if saved.data.holdout != "tail":
        return command
    given, init = command.flat(given=True), command.init
    moe = any(name.startswith("model.moe.") for name in given)
    mla = any(name.startswith("model.mla.") or name == "model.attention" for name in given)
    if moe and mla and init.base and init.layers and not init.redraw and saved.init.redraw == "both":
        command = command.replace({"init.redraw": "both"})  # format 1 counted options that only repeated the base's
    return command if command.data.holdout else with_former_defaults(command)


def former_tables(command: Config, saved: Config) -> dict[str, Any]:
    """Going on from a PEFT folder, format 1 trained its tables whole, even where only their last rows were new."""
    whole = {"embed.table", "head.table"} & set(saved.optim.train) - set(command.optim.train)
    if saved.data.holdout != "tail" or not whole or not set(command.optim.train) <= set(saved.optim.train):
        return {}
    kept = ("optim.train", "adapter.new_tokens", "model.vocab_size", "model.tie_embeddings")
    return {name: saved.flat()[name] for name in kept}


def is_former_name(name: str, config: Config, fingerprints: Iterable[str | None]) -> bool:
    """Whether format 1 gave this default folder to a resolved config. The schedule had no part in that."""
    options = {option: value for option, value in identity(config).items() if option not in FORMER_DEFAULTS}
    return config.data.holdout == "tail" and name.endswith(digest(options, fingerprints))
