"""Work on the weights that every microbatch would otherwise repeat: casting them, and stacking scanned layers."""

import itertools

import jax
import jax.numpy as jnp

from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, specs
from lmc.ops.stack import form

Names = tuple[str, ...]
Stacked = dict[Names, jax.Array]


class WorkingCopy:
    """Turns weights by name into the arrays that the layers read, and those arrays or their gradients back.

    The model takes weights by name, so within a microbatch each stack is split, and stacked again for the scan. The
    compiler cancels the two.
    """

    def __init__(self, model: Decoder, scanned: bool) -> None:
        self.dtype = model.dtype
        all_specs = specs(model)
        in_layers = [name for name in all_specs if name.startswith("layers.")]
        self.matrices = {name for name in in_layers if name.endswith(".kernel") and all_specs[name].role == "kernel"}
        self.stacks: list[Names] = []
        for _, group in itertools.groupby(range(len(model.layers)), lambda layer: form(model.layers[layer])):
            layers = list(group)
            if scanned and len(layers) > 1:
                parts = specs(model.layers[layers[0]])
                self.stacks += [tuple(f"layers.{layer}.{part}" for layer in layers) for part in parts]

    def make(self, params: Params, cast: bool) -> Stacked:
        """With `cast`, the layers' matrices take the compute type."""
        left = {name: x.astype(self.dtype) if cast and name in self.matrices else x for name, x in params.items()}
        stacks = [names for names in self.stacks if all(name in left for name in names)]
        stacked = {names: jax.tree.map(lambda *parts: jnp.stack(parts), *map(left.pop, names)) for names in stacks}
        return stacked | {(name,): x for name, x in left.items()}

    @staticmethod
    def by_name(stacked: Stacked) -> Params:
        params: Params = {}
        for names, array in stacked.items():
            parts, structure = jax.tree.flatten(array)  # a quantised matrix has two
            by_layer = zip(*map(jnp.unstack, parts), strict=True) if len(names) > 1 else [parts]
            params |= {name: jax.tree.unflatten(structure, own) for name, own in zip(names, by_layer, strict=True)}
        return params
