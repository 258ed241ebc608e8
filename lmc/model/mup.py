"""The maximal update parametrisation (muP), under which the best rate of a narrow model serves a wide one.

Its multipliers are folded into the stored weights: a weight that muP multiplies by c starts c times as large, and the
optimiser sees the gradient of the unmultiplied weight and takes steps c times as long. Training is the same as with
multipliers in the forward pass, and the model stays an ordinary one.
"""

from dataclasses import replace
from typing import NamedTuple

from lmc.config import OptimConfig
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs


class Scaling(NamedTuple):
    """What muP does to one stored parameter."""

    multiplier: float
    init: float  # this and the next include the multiplier
    step: float


def scalings(model: Decoder, optim: OptimConfig) -> dict[str, Scaling]:
    """For each parameter, or for none without muP."""
    if not optim.mup_base_width:
        return {}
    growth = model.config.width / optim.mup_base_width
    multipliers, found = _multipliers(model, growth), {}
    for name, spec in specs(model).items():
        multiplier = multipliers.get(name.rpartition(".")[0], 1.0)
        # The ranks of latents have no named axis, and are taken to stay as they are.
        widens = spec.role == "router" or any(spec.axes[axis] for axis in spec.inputs)
        fan_in = growth if widens else 1.0
        orthogonal = optim.name == "muon" and spec.role == "kernel"  # its steps have one spectral norm at any width
        found[name] = Scaling(multiplier, multiplier / fan_in**0.5, multiplier / (1.0 if orthogonal else fan_in))
    return found


def _multipliers(model: Decoder, growth: float) -> dict[str, float]:
    """By module. Logits shrink with the width, through the last norm, and scores are divided by the head size."""
    config = model.config
    embed = growth**-0.5 if model.embedding_gain != 1 else 1.0  # cancels the growth of that sqrt(width)
    logits = 1 / growth / (embed if config.tie_embeddings else 1.0)
    multipliers = {"embed": embed, "final_norm": logits}
    for prefix, block in model.named_blocks().items():
        if not block.attention.linear_query:
            raise UserError("optim.mup_base_width needs ordinary or latent attention, without model.qkv_limit.")
        multipliers[f"{prefix}.attention.{block.attention.linear_query}"] = block.attention.kernel_shape.key_size**-0.5
    return multipliers | {f"mtp.{number}.final_norm": logits for number in model.mtp_layers}


def initial_specs(model: Decoder, optim: OptimConfig) -> dict[str, Spec]:
    """The model's specs, with the sizes at which a run draws them."""
    found = specs(model)
    for name, scaling in scalings(model, optim).items():
        kind, size = found[name].init
        found[name] = replace(found[name], init=(kind, size * scaling.init))
    return found
