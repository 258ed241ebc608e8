"""Opening a model by name, and joining an adapter to its base. No weight is read."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NoReturn

from etils import epath

from lmc.data.fingerprint import hash_of
from lmc.errors import UserError
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.weights.arrays import Damaged
from lmc.weights.loading import read_resized
from lmc.weights.run_source import is_run, open_run, parse_ref
from lmc.weights.source import Abstract, BaseRef, Source
from lmc.weights.storage import copy_tree, exists, is_remote, locate, writing


def open_model(ref: str, base: str | None = None, adapter: bool = True) -> Source:
    """A run folder (RUN, RUN@best, RUN@last, RUN@STEP), a Hugging Face or PEFT folder, or a hub name.

    An adapter comes joined to its base: `base`, or else the copy that its run keeps, or else the one that it names.
    Without `adapter`, the base comes alone.
    """
    ref = str(ref)
    kept = None if base else _find_kept_base(ref)
    if kept:
        with suppress(UserError, Damaged):
            return _open_whole(ref, None, adapter, kept)
    return _open_whole(ref, base, adapter, None)


def open_together(ref: str, base: str | None = None, adapter: bool = True) -> Source:
    """As `open_model`, on every host of a job. All get the commit or the step that the leader found."""
    first = hosts.together(lambda: open_model(ref, base, adapter) if hosts.is_leader() else None)
    pinned = hosts.gather(first.name if first and adapter else ref)[0]
    return hosts.together(lambda: first or open_model(pinned, base, adapter))


def _open_whole(ref: str, base: str | None, adapter: bool, kept: str | None) -> Source:
    open_base = cache(partial(_open_base, ref, bool(base), kept))
    source = _open(ref, base, open_base)
    wanted = source.base
    if wanted is None:
        if base or not adapter:
            raise UserError(f"{ref} is not an adapter, so it has no base to point to and nothing to switch off.")
        return source
    name = base or wanted.name
    if base and wanted.step is not None and is_run(base) and not parse_ref(base)[1]:
        name = f"{parse_ref(base)[0].path}@{wanted.step}"
    under = open_base(name)
    if wanted.fingerprint not in (None, under.fingerprint()):
        raise UserError(
            f"{name} is not the model that the adapter {source.name} was trained on ({wanted.name}): "
            "its weights differ. Point to the original with --base."
        )
    return _joined(source, under) if adapter else _alone(under, source)


def _open(ref: str, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    if is_run(ref):
        return open_run(ref)
    if ref.lower().endswith(".nemo") and not os.path.isdir(locate(ref)):
        raise UserError(
            f"{ref}: .nemo checkpoints are not read. Give a Hugging Face folder, a hub name or a run folder."
        )
    from lmc.weights.huggingface.opening import open_pretrained

    return open_pretrained(ref, moved, open_base)


def _open_base(adapter: str, moved: bool, kept: str | None, name: str) -> Source:
    """With `kept`, that copy of the base is opened under the original's name."""

    def refuse(_: str) -> NoReturn:
        raise UserError(f"{name} is itself an adapter.")

    try:
        found = _open(kept or name, name, refuse)
        if found.base:
            refuse(name)
    except UserError as error:
        hint = "" if moved else " If it has moved, point to it with --base."
        raise UserError(f"The base of the adapter {adapter} cannot be opened. {error}{hint}") from None
    return dataclasses.replace(found, name=name, kept=found.name) if kept else found


def _find_kept_base(ref: str) -> str | None:
    """The copy's path, if `ref` is an adapter's run that keeps one, or an export of such a run."""
    if not is_run(ref):
        from lmc.weights.huggingface.export_notes import kept_base_of

        return kept_base_of(ref) if os.path.isdir(locate(ref)) else None
    folder = parse_ref(ref)[0]
    return on_disk(folder.kept_base, lambda: open_run(ref).base) if folder.keeps_base() else None


def on_disk(kept: epath.Path, original: Callable[[], BaseRef | None]) -> str:
    """The name by which a run's copy of a model opens. Each machine fetches safetensors from a bucket once."""
    known = original() if is_remote(kept) and exists(kept / "config.json") else None
    if known is None:
        return str(kept)
    cache = locate(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lmc/bases"
    folder = cache / hash_of(str(known.fingerprint))
    with writing(cache):
        if not exists(folder):
            os.makedirs(cache, 0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                copy_tree(kept, epath.Path(scratch, "model"))
                with suppress(OSError):  # another process was quicker
                    os.rename(f"{scratch}/model", folder)
    return str(folder)


def _alone(base: Source, adapter: Source) -> Source:
    """The base, to be given the same data and prompts as its adapter. Tokens that the adapter added are untrained."""
    if adapter.tokenizer.vocab_size > base.tokenizer.vocab_size:
        model = base.model.replace({"vocab_size": max(adapter.tokenizer.vocab_size, base.model.vocab_size or 0)})
        base = dataclasses.replace(base, model=model, tokenizer=adapter.tokenizer, read=partial(read_resized, base))
    shared = {name: getattr(adapter, name) for name in ("config", "step", "prompting", "trained_on")}
    return dataclasses.replace(base, **shared)


def _joined(adapter: Source, base: Source) -> Source:
    own = adapter.names or frozenset()

    def read(wanted: Abstract) -> Params:
        from_base = read_resized(base, {name: leaf for name, leaf in wanted.items() if name not in own})
        from_adapter = {name: leaf for name, leaf in wanted.items() if name in own}
        return from_base | (adapter.read(from_adapter) if from_adapter else {})

    assert adapter.base is not None
    return dataclasses.replace(
        adapter,
        read=read,
        base=adapter.base._replace(name=base.name),
        base_model=base.model,
        base_stop_ids=() if base.config else base.stop_ids,
        inherited=adapter.inherited.over(base.inherited),
        files=base.files,
        kept=base.kept,
    )
