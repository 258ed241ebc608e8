"""Writing a model as a folder that other tools load, or failing that as one that lmc does."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lmc.config import ModelConfig
from lmc.config.migration import FORMAT_VERSION, check_version
from lmc.data.templates import ChatTemplate, stop_ids, template_name
from lmc.errors import RunError, UserError
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.family import Conversion, decoder_modules, families, find_counterpart
from lmc.weights.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    NOTED_OPTIONS,
    NOTES,
    VIDEO_PROCESSOR,
    WEIGHTS,
    Folder,
    name_from_here,
    relative_name,
)
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights, in_halves, merged, paired_in_halves, weights_of
from lmc.weights.huggingface.native import native_config
from lmc.weights.huggingface.peft.writing import base_notes, peft_obstacles, to_peft
from lmc.weights.huggingface.tables import Link, TensorLayout, links, with_prefixes
from lmc.weights.huggingface.tokenizer import tokenizer_files, with_inherited
from lmc.weights.source import Source
from lmc.weights.storage import locate, writing

SHARD_BYTES = 2 * 2**30  # in float32; about twice this is in memory at once
DTYPES = ("float32", "bfloat16", "float16")
NO_TOWER = {"exclude_modules": r"model\.vision_(model|tower)\..*"}  # for PEFT; its modules are named as the decoder's


class Exported(NamedTuple):
    folder: str
    format: Literal["transformers", "peft", "lmc"]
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


def _write(folder: Path, destination: Path, source: Source, weights: LazyWeights, dtype: str) -> tuple[Any, list[str]]:
    theirs, prompting = paired_in_halves(weights), _prompting(source)
    base = source.base if weights.adapter.kind else None
    base = base and base._replace(name=relative_name(base.name, destination))
    own = sorted(source.names or ()) if base else list(weights.specs)
    found = _counterpart(theirs, source)
    lacking = peft_obstacles(theirs, own, found, source.tied_base) if base else found.lacking
    theirs, tokenizer = found.weights or theirs, found.tokenizer or source.tokenizer
    layout = prompting.get("prompt_format"), prompting.get("extend_template", False)
    files = source.tokenizer.files() if lacking else tokenizer_files(tokenizer, *layout, theirs.model.image.on)
    files = with_inherited(files, tokenizer, source.inherited)
    ids = _special_ids(source, prompting)
    files |= {} if lacking else {name: _json(content) for name, content in found.files.items()}
    files[GENERATION] = _json(source.inherited.generation | ids)
    written: Settings = {"format_version": FORMAT_VERSION, "data": prompting}

    if lacking:
        kind = "lmc"
        files[CONFIG] = _json(native_config(weights.model, weights.adapter, base))
        stored = {name: weights.specs[name] for name in own}
        same = {name: Link(TensorLayout(name, shape=spec.shape), {name: spec}) for name, spec in stored.items()}
        _write_shards(folder, ADAPTER_WEIGHTS if base else WEIGHTS, same, weights.fetch, dtype)
    elif base:
        kind, (settings, tensors) = "peft", to_peft(theirs, own, found.names, base, source.tied_base)
        if source.base and base.step is None and (from_here := name_from_here(source.base.name)):
            settings["base_model_name_or_path"], written["base"] = from_here, {from_here: base.name}
        if base.step is None and decoder_modules(source.inherited.model_type):
            settings |= NO_TOWER
        files[ADAPTER_CONFIG] = _json(settings | (_beside_a_tower(found.settings) if theirs.model.image.on else {}))
        tensors = {name: _cast(name, value, dtype) for name, value in tensors.items()}
        _save(folder / ADAPTER_WEIGHTS, tensors, base_notes(base))
    else:
        kind = "transformers"
        files[CONFIG] = _json(found.settings | ids | {"dtype": dtype})
        _write_shards(folder, WEIGHTS, links(found.names, theirs.specs), theirs.fetch, dtype)

    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if not lacking and (options := _beyond_config(source, kind)):
        written["model"] = options
    written["files"] = sorted(os.listdir(folder))
    written["checkpoint"] = source.fingerprint() if source.config else source.checkpoint
    if base and source.kept:
        written["kept_base"] = relative_name(source.kept, destination)
    (folder / NOTES).write_bytes(_json(written))
    return kind, lacking


def _beyond_config(source: Source, kind: str) -> dict[str, Any]:
    """The model's options that the other libraries' files cannot hold, although lmc reads prompts by them."""
    base = source.base_model if kind == "peft" else None
    ours, theirs = source.model.flat(), (base or ModelConfig(max_positions=source.model.max_positions)).flat()
    return {name: value for name, value in ours.items() if name.startswith(NOTED_OPTIONS) and value != theirs[name]}


def _counterpart(weights: LazyWeights, source: Source) -> Conversion:
    """Of equally near families for a model with a vision tower, the one that it came from."""
    known, origin = families(), str(source.inherited.model_type)
    base = source.base if weights.adapter.kind else None
    if not weights.model.image.on:
        found = find_counterpart(weights.model)
        if not (base and base.step is None and origin in known and not known[origin].architecture):
            return found
        if within := known[origin].decoder_modules:
            return found._replace(names=with_prefixes(found.names, within))
        return Conversion(["an adapter that leaves its base's vision tower out"])
    attempts = (known[name].convert(weights, source.tokenizer) for name in sorted(known, key=origin.__ne__))
    found = min(filter(None, attempts), key=lambda attempt: len(attempt.lacking))
    if found.settings.get("model_type") == origin and source.inherited.video_processor:
        found = found._replace(files={**found.files, VIDEO_PROCESSOR: source.inherited.video_processor})
    if not base or found.lacking:
        return found
    if found.tokenizer and found.tokenizer.vocab_size > source.tokenizer.vocab_size:
        return Conversion(["a base without a token for pictures"])
    own = find_counterpart(weights.model)
    unlike = _unlike_base(own, source)
    return Conversion(unlike) if unlike else found._replace(names=own.names, weights=None)


def _unlike_base(own: Conversion, source: Source) -> list[str]:
    """PEFT builds the model from its base's config.json, so an adapter can change only weights and the processor."""
    base = source.base_model or source.model
    if not base.image.on:
        return ["a vision tower that its base lacks"]
    lacking, settings, *_ = find_counterpart(in_halves(base))
    keys = sorted(own.settings.keys() - {"text_config", "tie_word_embeddings"})
    return lacking or [f"another {key} than its base's" for key in keys if own.settings[key] != settings.get(key)]


def _beside_a_tower(config: Settings) -> Settings:
    """What the PEFT config of a vision-language model adds."""
    model_class = {"base_model_class": config["architectures"][0], "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": model_class} | NO_TOWER


def _write_shards(
    folder: Path, name: str, linked: Mapping[str, Link], fetch: Callable[[set[str]], Arrays], dtype: str
) -> None:
    shards: list[list[str]] = [[]]
    filled = total = 0
    for key, link in linked.items():
        size = 4 * math.prod(link.shape)
        if filled and filled + size > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(key)
        filled += size
    places: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        file = name if len(shards) == 1 else name.replace(".", f"-{number:05}-of-{len(shards):05}.")
        values, tensors = fetch({member for key in keys for member in linked[key].members}), {}
        for key in keys:
            link = linked[key]
            parts = [values[member] if link.expert is None else values[member][link.expert] for member in link.members]
            # A balancing bias moves in steps too small for 16 bits.
            exact = any(spec.role == "buffer" for spec in link.members.values())
            tensors[key] = _cast(key, link.join(parts), "float32" if exact else dtype)
        _save(folder / file, tensors, {})
        places |= dict.fromkeys(keys, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        (folder / f"{name}.index.json").write_bytes(_json({"metadata": {"total_size": total}, "weight_map": places}))


def _cast(name: str, value: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(value).max() > np.finfo(np.float16).max:
        raise UserError(f"{name} has values too large for float16. Export in bfloat16 or float32.")
    return np.asarray(value, dtype, "C")  # safetensors writes memory as it lies, whatever the strides


def _save(path: Path, tensors: Arrays, notes: dict[str, str]) -> None:
    try:
        save_file(tensors, path, {"format": "pt"} | notes)
    except SafetensorError as error:
        raise RunError(f"Cannot write {path.name} ({error}). Put that right, and export again.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library's temporary file is private


def _prompting(source: Source) -> dict[str, Any]:
    """The data options with which `lmc generate` lays prompts out as in training."""
    if source.config is None:
        return dict(source.prompting)
    data, tokenizer = source.config.data, source.tokenizer
    layout = {
        "format",
        "extend_template",
        "question_system",
        *(data.model_extra or ()),
    }  # The extra options are the format's own.
    options = data.model_dump(mode="json", include=layout, exclude_defaults=True)
    can_end = tokenizer.eos_id is not None or tokenizer.chat_template  # as every turn of a chat must
    if (data.chats or source.model.slot_tokens) and can_end:
        options |= {"dataset": "chat", "prompt_format": template_name(tokenizer, data.prompt_format)}
    if data.task_templates:
        options |= data.model_dump(mode="json", include={"task_templates", "length"})
    return options


def _special_ids(source: Source, prompting: Mapping[str, Any]) -> dict[str, Any]:
    """The ids with which transformers starts and stops."""
    tokenizer = source.tokenizer
    layout = ChatTemplate(tokenizer, prompting.get("prompt_format")) if prompting.get("dataset") == "chat" else None
    ends = list(dict.fromkeys([*stop_ids(tokenizer, layout), *source.stop_ids]))
    start = tokenizer.specials.get(tokenizer.template_tokens.get("bos_token", ""), tokenizer.eos_id)
    start = source.inherited.generation.get("bos_token_id", start)
    return {"bos_token_id": start, "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}


def _json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
