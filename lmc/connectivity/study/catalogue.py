"""The studies that are built in, and those that a user describes with `--variant`. Nothing here imports JAX."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from lmc.config.loading import flatten
from lmc.errors import UserError

# A built-in study's `parts` take these options, under any that the user gives with the same prefix.
PARTS: dict[str, dict[str, Any]] = {
    "moe": {"model.moe.experts": 4, "model.moe.expert_width": 128, "model.moe.balance_loss": 0.01},
    "mla": {
        "model.mla.q_rank": 32,
        "model.mla.kv_rank": 16,
        "model.mla.nope_size": 16,
        "model.mla.rope_size": 8,
        "model.mla.value_size": 16,
    },
    "rope": {"model.positions": "rope"},
}
FORKS = "forks"  # the folder of all forks, beside those of the studies


class Study(NamedTuple):
    title: str
    parts: tuple[str, ...] = ()  # those of PARTS to which the user's options apply
    base: str | None = None  # the study whose first run is the frozen base; None trains whole models
    redraw: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # a variant's own, which go on top of all others


STUDIES = {
    "moe-layer": Study("Redrawn MoE", ("moe",), "dense", "ffn"),
    "attention-layer": Study("Redrawn attention", (), "dense", "attention"),
    "rope-layer": Study("Redrawn RoPE attention", (), "rope", "attention"),
    "mla-layer": Study("Redrawn MLA", ("mla",), "dense", "attention"),
    "moe-mla-layer": Study("Redrawn MoE + MLA", ("moe", "mla"), "dense", "both"),
    "dense": Study("Whole dense models"),
    "moe-mla": Study("Whole MoE + MLA models", ("moe", "mla", "rope")),
    "rope": Study("Whole RoPE models", ("rope",)),
}
DEFAULT_STUDIES = [name for name in STUDIES if name != "rope"]
AS_GIVEN = Study("Base model", tuple(PARTS))  # what is forked if no study is named


def variants(given: Sequence[Sequence[str]]) -> dict[str, Study]:
    """Each of `given` is a name, then KEY=VALUE items."""
    found: dict[str, Study] = {}
    for name, *items in given:
        if not re.fullmatch(r"[^\W_][\w+-]*", name):
            raise UserError(f"--variant starts with a name for its folder, of letters, digits, - and +; got '{name}'.")
        if name.lower() in map(str.lower, (*STUDIES, *found, FORKS)):
            raise UserError(f"--variant {name}: that name is taken. Choose another.")
        try:
            found[name] = _variant(name, items)
        except UserError as error:
            raise UserError(f"--variant {name}: {error}") from None
    whole = [name for name, study in (STUDIES | found).items() if not study.base]
    for name, study in found.items():
        if study.base not in (None, *whole):
            raise UserError(f"--variant {name}: init.base names a study of whole models: {', '.join(whole)}.")
    return found


def _variant(name: str, items: Sequence[str]) -> Study:
    values = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"'{item}' is not KEY=VALUE.")
        if key in values:
            raise UserError(f"{key} is given twice.")
        values[key] = value
    options = flatten(values)
    if not options.keys() & {"init.base", "init.redraw", "init.layers"}:
        return Study(name, tuple(PARTS), options=options)
    parts = tuple(part for part in PARTS if any(key.startswith(f"model.{part}.") for key in options))
    base = str(options.pop("init.base", "dense"))
    return Study(name, parts, base, options=options)
