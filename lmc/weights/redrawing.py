"""Drawing the layers of `init.layers` afresh within a base, perhaps with experts or latent attention.

A model has one group of options for its experts, `moe`, and one for latent attention, `mla`. Each lists its layers.
"""

from collections.abc import Collection
from typing import Any

from lmc.config import Config, ModelConfig

Options = dict[str, Any]  # by dotted name


def redrawn(config: Config, name: str) -> bool:
    """Whether a parameter lies in a part of the base that is drawn afresh. The norm in front of the part stays."""
    parts = ("attention", "ffn") if config.init.redraw in ("both", None) else (config.init.redraw,)
    prefixes = tuple(f"layers.{layer}.{part}." for layer in config.init.layers for part in parts)
    return bool(config.init.base) and name.startswith(prefixes)


def redrawn_options(
    base: ModelConfig, given: Options, layers: Collection[int], part: str | None
) -> tuple[str, Options]:
    """The part of `layers` to redraw, which is ffn, attention or both, and the options in which the base changes.

    Unless `part` is named, it is the one that the `given` options change. Those that repeat the base's do not count.
    """
    moe = {name: value for name, value in given.items() if name.startswith("moe.")}
    mla = {name: value for name, value in given.items() if name.startswith("mla.") or name == "attention"}
    if not {base.attention, given.get("attention")} <= {None, "ordinary", "mla"}:
        mla = {}  # a plug-in's attention is that of every layer, so it cannot be swapped in some
    if not part:
        ffn, attention = _differ(base, "moe", moe, layers), _differ(base, "mla", mla, layers)
        if not (ffn or attention):
            ffn, attention = bool(moe), bool(mla)
        part = "both" if ffn == attention else "ffn" if ffn else "attention"

    changes: Options = {}
    if moe and part != "attention":
        changes |= _swapped(base, "moe", moe, layers, wanted=moe.get("moe.experts", base.moe.experts) > 0)
    if mla and part != "ffn":
        latent = mla.pop("attention", None) != "ordinary"
        changes |= _swapped(base, "mla", mla, layers, wanted=latent)
        changes["attention"] = "mla" if changes["mla.layers"] else "ordinary"
    return part, changes


def _differ(base: ModelConfig, group: str, given: Options, layers: Collection[int]) -> bool:
    """Whether the given options of a group change its sizes, or bring it to layers that lack it."""
    if any(value not in (None, base.flat()[name]) for name, value in given.items()):
        return True
    present = getattr(base, f"{group}_layers")
    return bool(given and present) and f"{group}.layers" not in given and not set(layers) <= set(present)


def _swapped(base: ModelConfig, group: str, given: Options, layers: Collection[int], wanted: bool) -> Options:
    """The group's options once it is in `layers`, or out of them. If other layers have it, they fix its sizes."""
    others = set(getattr(base, f"{group}_layers")) - set(layers)
    if not (others or wanted):
        return {name: value for name, value in ModelConfig().flat().items() if name.startswith(f"{group}.")}
    chosen = others | set(layers) if wanted else others
    return ({} if others else given) | {f"{group}.layers": tuple(sorted(chosen))}
