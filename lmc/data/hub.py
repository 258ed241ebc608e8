"""Names on the Hugging Face hub, and the small files that they lead to."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmc.errors import UserError, import_extra


def is_hub_name(name: str) -> bool:
    """Whether to ask the hub for a name that is no folder. One that leads into a local folder is a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name):
        return False
    owner, _, model = name.partition("/")
    if not (model and (owner == "runs" or Path(owner).is_dir())):
        return True
    try:
        cache = import_extra("huggingface_hub.constants", "hf").HF_HUB_CACHE
    except UserError:
        return False
    return Path(cache, f"models--{owner}--{model}").is_dir()


def small_files(name: str, files: Sequence[str], revision: str | None = None) -> str:
    """The local folder with those of `files` that a hub repository has, fetched without a progress bar."""

    class Silent(import_extra("huggingface_hub.utils", "hf").tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    hub = import_extra("huggingface_hub", "hf")
    return str(hub.snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=Silent))
