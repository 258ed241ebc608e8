"""How a run and one of its checkpoints are named. This loads quickly, since it runs before the flags are checked."""

import re

from lmc.weights.storage import locate


def split_ref(ref: str) -> tuple[str, str | None]:
    """The run's folder, which need not exist, and the checkpoint chosen if any.

    Besides RUN and RUN@CHOICE, RUN/checkpoints and RUN/checkpoints/STEP are understood.
    """
    path = locate(ref)
    if not (path / "config.yaml").exists():  # a folder's own name may hold an @, or be "checkpoints"
        if match := re.fullmatch(r"(.+)@([^/@]*)/?", ref):
            return match[1], match[2]
        if path.name == "checkpoints":
            return str(path.parent), None
        if path.parent.name == "checkpoints" and path.name.isdecimal():
            return str(path.parent.parent), path.name
    return ref, None
