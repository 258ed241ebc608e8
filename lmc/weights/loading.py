"""Opening a model by name, and loading it onto a mesh."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.config import ComputeConfig
from lmc.config.patterns import matches
from lmc.config.schema import QUANTIZED
from lmc.data.fingerprint import hash_of
from lmc.errors import UserError
from lmc.model.decoder import DEFAULT_COMPUTE, Decoder
from lmc.model.parameters import Params, Spec, specs
from lmc.ops.quantized import held_as, is_quantized, quantized_shapes, unquantized
from lmc.parallel import hosts
from lmc.parallel.axes import param_sharding
from lmc.weights.arrays import Damaged
from lmc.weights.run_source import is_run, open_run, parse_ref
from lmc.weights.source import Abstract, Source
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
        from lmc.weights.huggingface.opening import kept_base_of

        return kept_base_of(ref) if os.path.isdir(locate(ref)) else None
    folder = parse_ref(ref)[0]
    if not folder.keeps_base():
        return None
    needs_disk = is_remote(folder.path) and exists(folder.kept_base / "config.json")
    base = open_run(ref).base if needs_disk else None
    return _fetched(folder.kept_base, str(base.fingerprint)) if base else str(folder.kept_base)


def on_disk(kept: epath.Path, fingerprint: str) -> str:
    """The name by which a run's copy of a model opens."""
    return _fetched(kept, fingerprint) if is_remote(kept) and exists(kept / "config.json") else str(kept)


def _fetched(kept: epath.Path, fingerprint: str) -> str:
    """Safetensors are read from a disk, so each machine fetches them from the bucket once."""
    cache = locate(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lmc/bases"
    folder = cache / hash_of(fingerprint)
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
    under = adapter.base._replace(name=base.name)
    adapter = dataclasses.replace(adapter, base_model=base.model, base_stop_ids=() if base.config else base.stop_ids)
    inherited = adapter.inherited.over(base.inherited)
    return dataclasses.replace(adapter, read=read, base=under, inherited=inherited, files=base.files, kept=base.kept)


def read_resized(source: Source, wanted: Abstract) -> Params:
    """Read parameters for a model whose vocabulary may differ in size. A new token starts as the average one.

    `TABLE.added` stands for the rows that follow `TABLE.table`. A head that was tied starts as the embedding.
    """
    saved = specs(Decoder(source.model, source.adapter))
    same = {name: leaf for name, leaf in wanted.items() if name in saved and saved[name].shape == leaf.shape}
    params = read_held(source, same)
    for name in wanted.keys() - same.keys():
        leaf, table = unquantized(wanted[name]), name.replace(".added", ".table")
        origin = "embed.table" if table == "head.table" and source.model.tie_embeddings else table
        assert "vocab" in saved[origin].axes and isinstance(leaf.sharding, NamedSharding), name
        parts = [part for part in saved if part.replace(".added", ".table") == origin]
        old = source.read({part: _abstract(saved[part], leaf.dtype, leaf.sharding.mesh) for part in parts})
        first = wanted[table].shape[0] if name != table else 0
        rows = jax.jit(_rows, static_argnums=(1, 2), out_shardings=leaf.sharding)
        params[name] = held_as(rows([old.pop(origin), *old.values()], first, leaf.shape[0]), wanted[name])
    return params


def read_held(source: Source, wanted: Abstract) -> Params:
    """`source.read`, with what is to be quantised read one tensor at a time, so that no more is ever held whole."""
    plain = {name: like for name, like in wanted.items() if not is_quantized(like)}
    params = source.read(plain) if plain else {}
    for name in sorted(wanted.keys() - plain.keys()):
        value = source.read({name: unquantized(wanted[name])}).pop(name)
        params[name] = jax.block_until_ready(held_as(value, wanted[name]))
    return params


def _rows(parts: list[jax.Array], first: int, count: int) -> jax.Array:
    table = jnp.concatenate(parts)
    extra = jnp.broadcast_to(table.mean(0), (max(first + count - len(table), 0), *table.shape[1:]))
    return jnp.concatenate([table, extra])[first : first + count]


def abstract_params(
    model: Decoder, mesh: Mesh | None, frozen: Collection[str] = (), dtype: str | None = None
) -> dict[str, Any]:
    """Each parameter's shape, type and place. Frozen matrices are held in `dtype`, or else `compute.frozen_dtype`."""
    mesh = mesh or Mesh(jax.local_devices()[:1], ("data",))
    all_specs = specs(model)
    narrow = {name for name, spec in all_specs.items() if name in frozen and spec.role in ("kernel", "embedding")}
    held = dtype or model.compute.frozen_dtype
    return {name: _held(name, spec, held if name in narrow else "float32", mesh) for name, spec in all_specs.items()}


def _held(name: str, spec: Spec, dtype: str, mesh: Any) -> Any:
    """Tables suffer more than kernels in 4 bits, and take 8. Encoders are small, and a checkpoint may hold them."""
    if dtype not in QUANTIZED:
        return _abstract(spec, dtype, mesh)
    if not matches("decoder", name):
        return _abstract(spec, "bfloat16", mesh)
    axis, kind = (spec.inputs[-1], dtype) if spec.role == "kernel" else (len(spec.shape) - 1, "int8")
    parts = quantized_shapes(spec.shape, axis, kind)
    return jax.tree.map(lambda part: _abstract(dataclasses.replace(spec, shape=part.shape), part.dtype, mesh), parts)


def _abstract(spec: Spec, dtype: Any, mesh: Any) -> jax.ShapeDtypeStruct:
    sharding = param_sharding(mesh, spec.axes, spec.shape) if mesh.size > 1 else NamedSharding(mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=sharding)


def load_model(
    source: Source, mesh: Mesh | None = None, compute: ComputeConfig = DEFAULT_COMPUTE, dtype: str | None = None
) -> tuple[Decoder, Params]:
    """The abstract model and its weights, on `mesh` or on one device. `dtype` is as for `abstract_params`."""
    model = Decoder(source.model, source.adapter, compute)
    frozen = specs(model).keys() - (source.names or ())
    return model, read_held(source, abstract_params(model, mesh, frozen, dtype))
