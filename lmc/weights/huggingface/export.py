"""Writing a model as a folder that other tools load, or failing that as one that lmc does."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lmc.config.migration import FORMAT_VERSION, check_version
from lmc.data.templates import ChatTemplate, stop_ids
from lmc.errors import UserError
from lmc.weights.huggingface.base_paths import name_from_here, relative_name
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.counterpart import counterpart_for_export
from lmc.weights.huggingface.export_notes import noted_options, prompting_of
from lmc.weights.huggingface.family import decoder_modules
from lmc.weights.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    NOTES,
    WEIGHTS,
    Folder,
    json_bytes,
)
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights, merged, paired_in_halves, weights_of
from lmc.weights.huggingface.native import native_config
from lmc.weights.huggingface.peft.writing import base_notes, peft_obstacles, to_peft
from lmc.weights.huggingface.safetensors_io import cast, write_shards, write_tensors
from lmc.weights.huggingface.tokenizer import tokenizer_files, with_inherited
from lmc.weights.huggingface.weight_names import Link, TensorLayout, links
from lmc.weights.source import Source
from lmc.weights.storage import locate, writing

Format = Literal["transformers", "peft", "lmc"]
DTYPES = ("float32", "bfloat16", "float16")
NO_TOWER = {"exclude_modules": r"model\.vision_(model|tower)\..*"}  # for PEFT; its modules are named as the decoder's


class Exported(NamedTuple):
    folder: str
    format: Format
    lacking: list[str]  # for "lmc": the settings that the other libraries cannot express

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply. PEFT reads only the base's, so its `generate` needs these as `eos_token_id`."""
        ends = Folder(self.folder).json(GENERATION)["eos_token_id"]
        return [ends] if isinstance(ends, int) else ends or []


def export(
    source: Source, out: str | os.PathLike[str], merge: bool = False, dtype: str = "float32", overwrite: bool = False
) -> Exported:
    """Write `source`, as `open_model` gives it, into a folder that appears whole or not at all. One host calls this."""
    if merge and not source.base:
        raise UserError(f"{source.name} is not an adapter, so there is nothing to merge.")
    if dtype not in DTYPES:
        raise UserError(f"The type of an export is one of {', '.join(DTYPES)}; got {dtype}.")
    weights = merged(weights_of(source)) if merge else weights_of(source)
    folder = check_destination(out, overwrite, source.base.name if source.base else None)
    with writing(folder, UserError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        with writing(folder):
            new = scratch / "new"
            new.mkdir()
            kind, lacking = _write(new, folder, source, weights, dtype)
            if folder.exists():
                folder.rename(scratch / "old")
            new.rename(folder)
    finally:
        if (scratch / "old").exists() and not folder.exists():  # stopped between the two renamings
            (scratch / "old").rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)
    return Exported(str(folder), kind, lacking)


def stop_advice(exported: Exported, source: Source) -> str | None:
    if exported.format != "peft" or set(exported.stop_ids) == set(source.base_stop_ids):
        return None
    return f"PEFT stops only where the base does. To stop as lmc does, give generate eos_token_id={exported.stop_ids}."


def check_destination(out: str | os.PathLike[str], overwrite: bool, base: str | None = None) -> Path:
    """Refuse a folder that holds anything but, with `overwrite`, the files of an earlier export other than `base`."""
    if "://" in os.fspath(out):
        raise UserError(f"An export goes to a local folder, and {out} is not one. Copy it there afterwards.")
    folder = Path(os.path.realpath(locate(out)))
    if base and folder == Path(os.path.realpath(os.path.expanduser(base))):
        raise UserError(f"{out} is the adapter's base, without which it cannot be loaded. Export to another folder.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{out} is a file. An export needs a new folder.")
    if folder == Path.cwd():
        raise UserError("An export replaces its folder, so that cannot be the current one. Name a new folder.")
    with writing(folder, UserError):
        held = set(os.listdir(folder)) if folder.exists() else set()
    try:
        notes = Folder(str(folder)).json(NOTES)
        ours = {NOTES, *notes["files"]}
    except (UserError, KeyError, TypeError):
        notes, ours = {}, set()
    check_version(notes, str(folder / NOTES))
    foreign = sorted(held - ours)
    if foreign:
        raise UserError(f"{out} already holds {foreign[0]}, which no export wrote. Choose a new or empty folder.")
    if held and not overwrite:
        raise UserError(f"{out} holds an earlier export. Choose another folder, or replace it with --overwrite.")
    return folder


def _write(
    folder: Path, destination: Path, source: Source, weights: LazyWeights, dtype: str
) -> tuple[Format, list[str]]:
    """Fill `folder`, which is to become `destination`. Returns the format, and what kept it from being another's."""
    base = source.base if weights.adapter.kind else None
    base = base and base._replace(name=relative_name(base.name, destination))
    own = sorted(source.names or ()) if base else list(weights.specs)
    theirs = paired_in_halves(weights)
    found = counterpart_for_export(theirs, source)
    lacking = peft_obstacles(theirs, own, found, source.tied_base) if base else found.lacking
    theirs, tokenizer = found.weights or theirs, found.tokenizer or source.tokenizer

    prompting = prompting_of(source)
    layout = prompting.get("prompt_format"), prompting.get("extend_template", False)
    files = source.tokenizer.files() if lacking else tokenizer_files(tokenizer, *layout, theirs.model.image.on)
    files = with_inherited(files, tokenizer, source.inherited)
    ids = _special_ids(source, prompting)
    configs = {GENERATION: source.inherited.generation | ids, **({} if lacking else found.files)}
    notes: Settings = {"format_version": FORMAT_VERSION, "data": prompting}

    kind: Format = "lmc" if lacking else "peft" if base else "transformers"
    if lacking:
        configs[CONFIG] = native_config(weights.model, weights.adapter, base)
        stored = {name: weights.specs[name] for name in own}
        same = {name: Link(TensorLayout(name, shape=spec.shape), {name: spec}) for name, spec in stored.items()}
        _write_weights(folder / (ADAPTER_WEIGHTS if base else WEIGHTS), same, weights, dtype)
    elif base:
        settings, tensors = to_peft(theirs, own, found.names, base, source.tied_base)
        if source.base and base.step is None and (from_here := name_from_here(source.base.name)):
            settings["base_model_name_or_path"], notes["base"] = from_here, {from_here: base.name}
        if base.step is None and decoder_modules(source.inherited.model_type):
            settings |= NO_TOWER
        configs[ADAPTER_CONFIG] = settings | (_beside_a_tower(found.settings) if theirs.model.image.on else {})
        tensors = {name: cast(name, value, dtype) for name, value in tensors.items()}
        write_tensors(folder / ADAPTER_WEIGHTS, tensors, base_notes(base))
    else:
        configs[CONFIG] = found.settings | ids | {"dtype": dtype}
        _write_weights(folder / WEIGHTS, links(found.names, theirs.specs), theirs, dtype)

    files |= {name: json_bytes(config) for name, config in configs.items()}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if not lacking and (options := noted_options(source.model, source.base_model if base else None)):
        notes["model"] = options
    notes["files"] = sorted(os.listdir(folder))
    notes["checkpoint"] = source.fingerprint() if source.config else source.checkpoint
    if base and source.kept:
        notes["kept_base"] = relative_name(source.kept, destination)
    (folder / NOTES).write_bytes(json_bytes(notes))
    return kind, lacking


def _write_weights(path: Path, linked: Mapping[str, Link], weights: LazyWeights, dtype: str) -> None:
    def fetch(names: list[str]) -> Arrays:
        values, tensors = weights.fetch({member for name in names for member in linked[name].members}), {}
        for name in names:
            link = linked[name]
            parts = [values[member] if link.expert is None else values[member][link.expert] for member in link.members]
            # A balancing bias moves in steps too small for 16 bits.
            exact = any(spec.role == "buffer" for spec in link.members.values())
            tensors[name] = cast(name, link.join(parts), "float32" if exact else dtype)
        return tensors

    write_shards(path, {name: link.shape for name, link in linked.items()}, fetch)


def _beside_a_tower(config: Settings) -> Settings:
    """What the PEFT config of a vision-language model adds."""
    model_class = {"base_model_class": config["architectures"][0], "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": model_class} | NO_TOWER


def _special_ids(source: Source, prompting: Mapping[str, Any]) -> dict[str, Any]:
    """The ids with which transformers starts and stops."""
    tokenizer = source.tokenizer
    layout = ChatTemplate(tokenizer, prompting.get("prompt_format")) if prompting.get("dataset") == "chat" else None
    ends = list(dict.fromkeys([*stop_ids(tokenizer, layout), *source.stop_ids]))
    start = tokenizer.specials.get(tokenizer.template_tokens.get("bos_token", ""), tokenizer.eos_id)
    start = source.inherited.generation.get("bos_token_id", start)
    return {"bos_token_id": start, "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}
