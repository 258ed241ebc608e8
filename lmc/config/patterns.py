"""The one way to name parameters: freezing, rates and adapter targets all use it."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from lmc.errors import UserError, suggestion


def matches(pattern: str, name: str) -> bool:
    """Whether a glob covers one or more whole, neighbouring parts of a dotted name.

    `layers.3`, `attention` and `*norm` all match `layers.3.attention.query_norm.scale`; `query` does not.
    The decoder's names have no prefix, so `decoder` stands for all that are not an encoder's or a projector's.
    """
    if pattern == "decoder":
        return not name.startswith(("image.", "audio."))
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(patterns: Iterable[str], names: Collection[str], option: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is a mistake in `option`."""
    chosen = set()
    for pattern in patterns:
        found = {name for name in names if matches(pattern, name)}
        if not found:
            parts = sorted({part for name in names for part in name.split(".") if not part.isdecimal()})
            raise UserError(
                f"{option}: '{pattern}' matches nothing.{suggestion(pattern, parts)} "
                f"Names look like {min(names, default='(none)')}, and are made of: {', '.join(parts)}."
            )
        chosen |= found
    return chosen
