"""Finding the copy of its base that an adapter's run keeps."""

import os
import tempfile
from contextlib import suppress

from etils import epath

from lmc.data.fingerprint import hash_of
from lmc.weights.run_source import is_run, open_run, parse_ref
from lmc.weights.storage import exists, files_in, is_remote, link_or_copy, locate, writing


def find_kept_base(ref: str) -> str | None:
    """The copy's path, if `ref` is an adapter's run that keeps one, or an export of such a run."""
    if not is_run(ref):
        from lmc.weights.huggingface.opening import kept_base_of

        return kept_base_of(ref) if os.path.isdir(locate(ref)) else None
    folder = parse_ref(ref)[0]
    if not folder.keeps_base():
        return None
    needs_disk = is_remote(folder.path) and exists(folder.kept_base / "config.json")
    base = open_run(ref).base if needs_disk else None
    return _fetched(folder.kept_base, str(base.fingerprint)) if base else str(folder.kept_base)


def _fetched(kept: epath.Path, fingerprint: str) -> str:
    """Safetensors are read from a disk, so each machine fetches them from the bucket once."""
    cache = locate(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lmc/bases"
    folder = cache / hash_of(fingerprint)
    with writing(cache):
        if not exists(folder):
            os.makedirs(cache, 0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                for file in files_in(kept):
                    link_or_copy(file, epath.Path(scratch, "model", file.name))
                with suppress(OSError):  # another process was quicker
                    os.rename(f"{scratch}/model", folder)
    return str(folder)
