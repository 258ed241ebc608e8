"""What a model computes for one prompt, layer by layer."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int

from lmc.batch import Batch
from lmc.config.patterns import select
from lmc.data.prompts import Prompt
from lmc.inference.generation import prefill_batch
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind
from lmc.parallel.mesh import rows_for

USUAL = ("logits", "embed.output", "stream", "attention.weights", "ffn.choices", "ffn.gates")


class Routing(NamedTuple):
    experts: Int[np.ndarray, "T k"]  # that each token chose
    gates: Float[np.ndarray, "T k"]  # their weights


class Forward(NamedTuple):
    tokens: list[int]
    logits: Float[np.ndarray, "T V"]
    hidden_states: list[Float[np.ndarray, "T D"]]  # the embeddings, and then each layer's output
    attention: dict[int, Float[np.ndarray, "H T T"]]  # by layer
    routing: dict[int, Routing]  # by layer
    activations: dict[str, np.ndarray]  # those that were asked for, by name


def forward(model: Decoder, params: Params, mesh: Mesh, prompt: Prompt, more: tuple[str, ...]) -> Forward:
    """Every host must call this, and gets it all."""
    batch, length = prefill_batch([prompt] * rows_for(mesh, 1)), len(prompt.ids)
    with jax.set_mesh(mesh):
        usual, extra = jax.device_get(_first_row(model, params, batch, more, NamedSharding(mesh, PartitionSpec())))

    def unpadded(name: str, x: np.ndarray) -> np.ndarray:
        x = x[:, -length:, -length:] if name.endswith("attention.weights") else x[-length:]
        return x if x.dtype.kind in "iub" else x.astype(np.float32)

    def by_layer(name: str) -> dict[int, np.ndarray]:
        names = {layer: f"layers.{layer}.{name}" for layer in range(model.config.layers)}
        return {layer: unpadded(full, usual[full]) for layer, full in names.items() if full in usual}

    gates = by_layer("ffn.gates")
    return Forward(
        tokens=list(prompt.ids),
        logits=unpadded("logits", usual["logits"]),
        hidden_states=[unpadded("embed.output", usual["embed.output"]), *by_layer("stream").values()],
        attention=by_layer("attention.weights"),
        routing={layer: Routing(experts, gates[layer]) for layer, experts in by_layer("ffn.choices").items()},
        activations={name: unpadded(name, x) for name, x in extra.items()},
    )


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _first_row(
    model: Decoder, params: Params, batch: Batch, more: tuple[str, ...], whole: NamedSharding
) -> tuple[Params, Params]:
    found = {name: x[0] for name, x in bind(model, params).activations(batch).items()}
    usual = {name: x for name, x in found.items() if name.endswith(USUAL)}
    extra = {name: found[name] for name in select(more, found, "activations")}
    return jax.lax.with_sharding_constraint((usual, extra), whole)
