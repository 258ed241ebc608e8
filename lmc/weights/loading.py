"""Opening a model by name, and loading it onto a mesh."""

import dataclasses
import os
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.config import ComputeConfig
from lmc.errors import UserError
from lmc.model.decoder import DEFAULT_COMPUTE, Decoder
from lmc.model.parameters import Params, specs
from lmc.parallel.axes import param_sharding
from lmc.weights.source import Abstract, Source


def open_model(ref: str, base: str | None = None, adapter: bool = True) -> Source:
    """A run folder (RUN, RUN@best, RUN@last, RUN@STEP), a Hugging Face or PEFT folder, or a hub name.

    An adapter comes joined to its base, which `base` finds if it has moved; without `adapter`, the base comes alone.
    """
    source = _open(str(ref), base)
    if source.base is None:
        if base or not adapter:
            raise UserError(f"{ref} is not an adapter, so it has no base to point to and nothing to switch off.")
        return source
    under = _open_base(source, base)
    return _joined(source, under) if adapter else _alone(under, source)


def _alone(base: Source, adapter: Source) -> Source:
    """The base, to be given the same data and prompts as its adapter. Tokens that the adapter added are untrained."""
    if (tokens := adapter.tokenizer.vocab_size) > base.tokenizer.vocab_size:
        model = base.model.replace({"vocab_size": max(tokens, base.model.vocab_size or 0)})
        base = dataclasses.replace(base, model=model, tokenizer=adapter.tokenizer, read=partial(read_resized, base))
    shared = {name: getattr(adapter, name) for name in ("config", "step", "prompting", "trained_on")}
    return dataclasses.replace(base, **shared)


def _open(ref: str, base: str | None) -> Source:
    if "://" in ref or _is_local_run(ref):
        from lmc.weights.run_source import open_run

        return open_run(ref)
    if ref.lower().endswith(".nemo") and not os.path.isdir(os.path.expanduser(ref)):
        raise UserError(
            f"{ref}: .nemo checkpoints are not read. Give a Hugging Face folder, a hub name or a run folder."
        )
    from lmc.weights.huggingface import open_pretrained

    return open_pretrained(ref, base)


def _is_local_run(ref: str) -> bool:
    """Other trainers also leave a config.yaml, or a folder of checkpoints, beside a Hugging Face model."""

    def holds(folder: str, *names: str) -> list[bool]:
        return [os.path.exists(os.path.join(os.path.expanduser(folder), name)) for name in names]

    if any(holds(ref, "config.json", "adapter_config.json")):
        return all(holds(ref, "config.yaml", "checkpoints"))
    without_choice = re.sub(r"(?<=.)(@[^/@]*|/checkpoints(/\d+)?)/?$", "", ref)
    return any(any(holds(folder, "config.yaml", "checkpoints")) for folder in (ref, without_choice))


def _open_base(source: Source, moved: str | None) -> Source:
    wanted = source.base
    assert wanted is not None
    name = moved or wanted.name
    if moved and wanted.step is not None and (epath.Path(moved).expanduser() / "checkpoints").exists():
        name = f"{moved}@{wanted.step}"
    try:
        under = open_model(name)
    except UserError as error:
        hint = "" if moved else " If it has moved, point to it with --base."
        raise UserError(f"The base of the adapter {source.name} cannot be opened. {error}{hint}") from None
    if wanted.fingerprint not in (None, under.fingerprint()):
        raise UserError(
            f"{name} is not the model that the adapter {source.name} was trained on ({wanted.name}): "
            "its weights differ. Point to the original with --base."
        )
    return under


def _joined(adapter: Source, base: Source) -> Source:
    own = adapter.names or frozenset()

    def read(wanted: Abstract) -> Params:
        from_base = read_resized(base, {name: leaf for name, leaf in wanted.items() if name not in own})
        from_adapter = {name: leaf for name, leaf in wanted.items() if name in own}
        return from_base | (adapter.read(from_adapter) if from_adapter else {})

    assert adapter.base is not None
    return dataclasses.replace(adapter, read=read, base=adapter.base._replace(name=base.name), stop_ids=base.stop_ids)


def read_resized(source: Source, wanted: Abstract) -> Params:
    """Read parameters for a model whose vocabulary may differ in size. A new token starts as the average one.

    `TABLE.added` stands for the rows that follow `TABLE.table`.
    """
    saved = specs(Decoder(source.model, source.adapter))
    same = {name: leaf for name, leaf in wanted.items() if name in saved and saved[name].shape == leaf.shape}
    params = source.read(same) if same else {}
    for name in wanted.keys() - same.keys():
        leaf, origin = wanted[name], name.replace(".added", ".table")
        assert "vocab" in saved[origin].axes and isinstance(leaf.sharding, NamedSharding), name
        sharding = param_sharding(leaf.sharding.mesh, saved[origin].axes, saved[origin].shape)
        old = source.read({origin: jax.ShapeDtypeStruct(saved[origin].shape, leaf.dtype, sharding=sharding)})[origin]
        first = wanted[origin].shape[0] if name != origin else 0
        params[name] = jax.jit(_rows, static_argnums=(1, 2), out_shardings=leaf.sharding)(old, first, leaf.shape[0])
    return params


def _rows(table: jax.Array, first: int, count: int) -> jax.Array:
    extra = jnp.broadcast_to(table.mean(0), (max(first + count - len(table), 0), *table.shape[1:]))
    return jnp.concatenate([table, extra])[first : first + count]


def abstract_params(model: Decoder, mesh: Mesh | None, frozen: Collection[str] = ()) -> dict[str, Any]:
    """Each parameter's shape, type and place. Only frozen matrices are ever held in less than float32."""
    mesh = mesh or Mesh(jax.local_devices()[:1], ("data",))
    return {
        name: jax.ShapeDtypeStruct(
            spec.shape,
            model.compute.frozen_dtype if name in frozen and spec.role in ("kernel", "embedding") else "float32",
            sharding=param_sharding(mesh, spec.axes, spec.shape)
            if mesh.size > 1
            else NamedSharding(mesh, PartitionSpec()),
        )
        for name, spec in specs(model).items()
    }


def load_model(
    source: Source, mesh: Mesh | None = None, compute: ComputeConfig = DEFAULT_COMPUTE
) -> tuple[Decoder, Params]:
    """The abstract model and its weights, on `mesh` or on one device."""
    model = Decoder(source.model, source.adapter, compute)
    frozen = specs(model).keys() - (source.names or ())
    return model, source.read(abstract_params(model, mesh, frozen))
