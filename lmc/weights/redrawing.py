"""Drawing the layers of `init.layers` afresh within a base, perhaps with experts or latent attention."""

from lmc.config import Config


def redrawn(config: Config, name: str) -> bool:
    """Whether a parameter lies in a part of the base that is drawn afresh. The norm in front of the part stays."""
    parts = ("attention", "ffn") if config.init.redraw in ("both", None) else (config.init.redraw,)
    prefixes = tuple(f"layers.{layer}.{part}." for layer in config.init.layers for part in parts)
    return bool(config.init.base) and name.startswith(prefixes)
