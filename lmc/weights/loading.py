"""Loading an opened model's weights onto a mesh, in the types in which they are held."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.config import ComputeConfig
from lmc.config.patterns import matches
from lmc.config.schema import QUANTIZED
from lmc.model.decoder import DEFAULT_COMPUTE, Decoder, shared_decoder
from lmc.model.parameters import Params, Spec, specs
from lmc.ops.quantized import held_as, is_quantized, quantized_shapes, unquantized
from lmc.parallel.axes import param_sharding
from lmc.weights.source import Abstract, Source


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


def load_weights(
    source: Source, mesh: Mesh | None = None, compute: ComputeConfig = DEFAULT_COMPUTE, dtype: str | None = None
) -> tuple[Decoder, Params]:
    """The abstract model and its weights, on `mesh` or on one device. `dtype` is as for `abstract_params`."""
    model = shared_decoder(source.model, source.adapter, compute)
    frozen = specs(model).keys() - (source.names or ())
    return model, read_held(source, abstract_params(model, mesh, frozen, dtype))
