"""The embedding and the head as a PEFT adapter leaves them: resized, trained whole or by the row, tied or parted."""

from typing import NamedTuple

import numpy as np

from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights
from lmc.weights.huggingface.peft.settings import is_copied, is_named, rank_and_scale
from lmc.weights.huggingface.peft.tensors import AdapterTensors

TOKEN_ROWS = ".trainable_tokens_delta"  # despite its name, it holds the rows themselves
Modules = dict[str, str]  # their names for our `embed` and `head`


class Embeddings(NamedTuple):
    size: int
    tied: bool
    new_tokens: int
    values: Arrays  # what the base cannot supply


def read_tables(
    file: AdapterTensors, settings: Settings, base: LazyWeights, modules: Modules, tokens: int
) -> Embeddings:
    """`tokens` is the size of the adapter's tokenizer, if that has more than the base's."""
    tied, width = base.model.tie_embeddings, base.model.width
    stored, trained = _stored(file, settings, modules, tied), _trained_rows(settings, modules, tied)
    sizes = [file.shape(name)[0] for name in stored.values()]
    for name, axis in ((modules["embed"] + ".lora_embedding_A", 1), (modules["head"] + ".lora_B.weight", 0)):
        sizes += [file.shape(name)[axis]] if name in file else []
    size = sizes[0] if sizes else max(base.model.vocab_size or 0, tokens)
    file.expect({f"{module}.weight": (size, width) for module in modules.values() if is_copied(settings, module)})
    stays_tied = tied and not _adapted_apart(file, settings, modules)
    if not (stored or trained):
        return Embeddings(size, stays_tied, 0, {})

    tables, kept = {}, {}
    for ours, theirs in modules.items():
        name = "embed.table" if tied else f"{ours}.table"
        original = base.fetch([name])[name][:size]
        if ours in stored:
            table = file.take(stored[ours], (size, width))
        else:  # transformers, too, starts a new token as the average one
            table = np.concatenate([original, np.broadcast_to(original.mean(0), (size - len(original), width))])
        if ours in trained:
            module, rows = trained[ours]
            table[rows] = file.take(module + TOKEN_ROWS, (len(rows), width))
            if theirs + TOKEN_ROWS in file:
                file.expect({theirs + TOKEN_ROWS: (len(rows), width)})
        changed = np.flatnonzero((table[: len(original)] != original).any(1))
        tables[ours], kept[ours] = table, 0 if is_copied(settings, theirs) else int(changed.min(initial=len(original)))

    copied = any(is_copied(settings, module) for module in modules.values()) and not settings.get("ensure_weight_tying")
    if stays_tied and not copied and np.array_equal(tables["embed"], tables["head"]):
        del tables["head"]
    # Added tokens change only a table's last rows. The others then stay in the base, and frozen.
    partial = {ours: kept[ours] for ours in tables if 2 * kept[ours] > min(size, base.model.vocab_size or 0)}
    first = min(partial.values(), default=size)
    values = {f"{ours}.table": table[:first] for ours, table in tables.items() if ours not in partial}
    values |= {f"{ours}.added": table[first:].copy() for ours, table in tables.items() if first < size}
    return Embeddings(size, "head" not in tables, size - first, values)


def _stored(file: AdapterTensors, settings: Settings, modules: Modules, tied: bool) -> dict[str, str]:
    """The tensor that PEFT loads into each table. What a tied layer wraps is also the other layer's table."""
    own = {ours: f"{theirs}.weight" for ours, theirs in modules.items() if f"{theirs}.weight" in file}
    shared = [f"{theirs}.original_module.weight" for theirs in modules.values()]
    shared += [name for name in own.values() if ".base_layer." in file.keys[name]]
    if not is_copied(settings, modules["embed"]):
        shared.append(f"{modules['embed']}.weight")
    held = [name for name in shared if name in file]
    return dict.fromkeys(modules, held[0]) | own if tied and held else own


def _trained_rows(settings: Settings, modules: Modules, tied: bool) -> dict[str, tuple[str, list[int]]]:
    """For each table with trainable tokens: the module under which they are saved, and their ids."""
    given = settings.get("trainable_token_indices") or {}
    by_name = given if isinstance(given, dict) else {modules["embed"]: given}
    found = {
        ours: (theirs, rows)
        for ours, theirs in modules.items()
        for name, rows in by_name.items()
        if is_named(theirs, [name])
    }
    if tied and "embed" in found and found.get("head", found["embed"])[1] == found["embed"][1]:
        found["head"] = found["embed"]
    return found


def _adapted_apart(file: AdapterTensors, settings: Settings, modules: Modules) -> bool:
    """Whether LoRA changes the two tables differently. `ensure_weight_tying` saves one update under both names."""
    embed, head = modules["embed"], modules["head"]
    pairs = [(f"{embed}.lora_embedding_{x}", f"{head}.lora_{y}.weight") for x, y in ("AB", "BA")]
    held = [name in file for pair in pairs for name in pair]
    if not all(held) or settings.get("use_dora") or rank_and_scale(settings, embed) != rank_and_scale(settings, head):
        return any(held)
    return not all(np.array_equal(file[one], file[other].T) for one, other in pairs)
