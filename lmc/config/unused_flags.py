"""The reference trainer's scripts pass every flag in every run, so a flag of its that a run has no use for is dropped.

The same option in lmc's own spelling, or in a file, was chosen for that run, and is refused.
"""

import logging
from collections.abc import Iterable
from typing import Any

from lmc.config.aliases import COMMON, canonical
from lmc.config.section import Options

log = logging.getLogger(__name__)

# In the layer of a command line: the flag that gave each of the options below, where it is the reference trainer's.
AS_FLAGS = "reference flags"
EXPERTS = ("model.moe.shared_experts", "model.moe.top_k", "model.moe.scaling_factor")
LATENT = tuple(f"model.mla.{name}" for name in ("q_rank", "kv_rank", "nope_size", "rope_size", "value_size"))
ADAM = ("optim.beta1", "optim.beta2", "optim.eps")
# Each option that may be dropped, with the prefixes of the options that decide whether it is.
DROPPABLE = {
    **dict.fromkeys(EXPERTS, ("model.moe.experts",)),
    **dict.fromkeys(LATENT, ("model.attention",)),
    **dict.fromkeys(ADAM, ("optim.name",)),
    "model.rope.dim": ("model.positions", "model.attention", "model.mla."),
    "optim.min_learning_rate": ("optim.schedule",),
}
SPELLINGS = {canonical(flag): (flag, option) for flag, option in COMMON.items() if option in DROPPABLE}


def reference_flags(words: Iterable[str]) -> dict[str, str]:
    """The droppable options that a command line gives in the reference trainer's spelling alone, with their flags."""
    names = [canonical(word[2:].partition("=")[0]) for word in words if word.startswith("--")]
    found = (SPELLINGS[name] for name in names if name in SPELLINGS)
    return {option: f"--{flag}" for flag, option in found if option not in names}


def without_unused(values: Options, layers: Iterable[Options], base: Options) -> dict[str, Any]:
    """The merged `values` of `layers`, less the unused flags. `base` has the options of `init.base`, if it is a run."""
    flags: dict[str, str] = {}
    other_attention = False
    for layer in layers:
        flags = {option: flag for option, flag in flags.items() if option not in layer} | layer.get(AS_FLAGS, {})
        # The sizes ask for latent attention, so only a choice that stands beside them overrules them.
        other_attention |= AS_FLAGS in layer and layer.get("model.attention") not in (None, "mla")
    kept = {name: value for name, value in values.items() if name != AS_FLAGS}
    remarks = []
    for options, reason in _unused(kept, base, other_attention) if flags else ():
        if dropped := [option for option in options if option in flags and option in kept]:
            kept = {name: value for name, value in kept.items() if name not in dropped}
            remarks.append(f"{', '.join(flags[option] for option in dropped)} ({reason})")
    if remarks:
        log.info("Unused in this run: %s.", "; ".join(remarks))
    return kept


def _unused(values: Options, base: Options, other_attention: bool) -> Iterable[tuple[tuple[str, ...], str]]:
    """What an unopened base may have is not taken for absent."""
    defaults = {} if values.get("init.base") else {"model.moe.experts": 0, "model.positions": "sinusoidal"}
    known = defaults | dict(base) | dict(values)
    if str(known.get("model.moe.experts")) == "0":
        yield EXPERTS, "there are no routed experts"
    if other_attention:
        yield LATENT, f"the attention is {values['model.attention']}"
    if (positions := known.get("model.positions", "rope")) != "rope":
        yield ("model.rope.dim",), f"the positions are {positions}"
    elif not other_attention and _all_latent(values, base):
        yield ("model.rope.dim",), "latent attention rotates --qk_rope_head_dim values"
    if values.get("optim.name") == "sgd":
        yield ADAM, "the optimiser is sgd"
    if values.get("optim.schedule") == "constant":
        yield ("optim.min_learning_rate",), "the schedule is constant"


def _all_latent(values: Options, base: Options) -> bool:
    if base.get("model.attention") == "mla" and base.get("model.mla.layers") is None:
        return values.get("model.attention") in (None, "mla")
    redrawn = values.get("init.layers") if values.get("init.base") else None
    chosen = redrawn or values.get("model.mla.layers")
    layers = values.get("model.layers", base.get("model.layers"))
    return asks_for_mla(values) and (not chosen or str(len(chosen)) == str(layers))


def asks_for_mla(values: Options) -> bool:
    kind = values.get("model.attention")
    return kind == "mla" if kind else any(name.startswith("model.mla.") for name in values)
