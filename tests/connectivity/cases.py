"""Tiny architectures that between them have every symmetry, and one compiled forward pass for each."""

import functools

import jax
import numpy as np

from lmc.connectivity.alignment.plan import make_plan
from lmc.connectivity.options import Alignment
from lmc.model.decoder import shared_decoder
from lmc.model.parameters import bind
from lmc.symmetry.groups import Gains, General, Length, Order, Orthogonal, Rotary, Scales, Signs
from tests.support import LLAMA, MLA, MOE, random_batch, randomized, tiny_config

ONE = {"model.layers": 1}
ADAPTED = ONE | {"init.base": "unused"}
CASES = {
    "dense": {"model.positions": "learned"},
    "moe": ONE | MOE | {"model.activation": "relu2", "model.moe.groups": 2, "model.moe.top_groups": 1},
    "rope": ONE | {"model.positions": "rope", "model.head_size": 8, "model.rope.dim": 4, "model.activation": "relu"},
    "grouped": ONE | LLAMA,
    "qk_norm": ONE | LLAMA | {"model.qk_norm": True, "model.head_size": 8, "model.rope.dim": 4},
    # Heads wider than the latents, as in the default sizes, so that every factor is rank deficient.
    "mla": ONE
    | MLA
    | MOE
    | {"model.mla.nope_size": 12, "model.mla.value_size": 10, "model.attention_bias": True, "model.positions": "rope"}
    | {"model.gated_mlp": True, "model.moe.router": "sigmoid", "model.moe.shared_experts": 2},
    "mla_direct": ONE | MLA | {"model.mla.q_rank": 0, "model.rope.pairing": "halves", "model.norm": "rms"},
    "sandwich": ONE | {"model.norm_placement": "both", "model.positions": "learned"},
    "post": LLAMA | {"model.norm_placement": "post", "model.rope_layers": (1,)},
    "clamped": ONE | LLAMA | {"model.qk_norm": True, "model.qk_norm_all_heads": True, "model.qkv_limit": 0.7},
    # With LayerNorm, whose bias is folded into those of the experts.
    "sinks": ONE
    | MOE
    | {"model.attention_sinks": True, "model.moe.biases": True, "model.gated_mlp": True, "model.glu_limit": 0.7}
    | {"model.parallel_branches": True, "model.positions": "rope", "model.scale_embeddings": True},
    "houlsby": ADAPTED | {"adapter.kind": "houlsby", "adapter.rank": 6},
    "lora": ADAPTED
    | MOE
    | {"model.gated_mlp": True, "adapter.kind": "lora", "adapter.rank": 3}
    | {"adapter.targets": ("qkv", "out", "gate_up", "down", "router", "embed")},
}
BATCH = random_batch()


@functools.cache
def model_of(case):
    config = tiny_config(CASES[case])
    return shared_decoder(config.model, config.adapter)


@functools.partial(jax.jit, static_argnums=0)
def _logits(model, weights):
    bound = bind(model, weights)
    return bound.logits(bound(BATCH)[0])


def logits(model, weights):
    return np.asarray(_logits(model, weights))[BATCH.segments > 0]


def two_runs(case):
    """Unrelated weights; for an adapter, on one base."""
    model = model_of(case)
    a, b = randomized(model, 0), randomized(model, 1)
    return a, {
        name: b[name] if not model.adapter.kind or "lora" in name or "adapter" in name else a[name] for name in a
    }


def planned(case, **options):
    """The plan for two unrelated runs, and the first of them in its form."""
    runs = two_runs(case)
    plan = make_plan(model_of(case), runs, Alignment(**options))
    return plan, plan.fold(runs[0])


def random_element(group, rng, count, size):
    match group:
        case Order():
            return group.best(rng.random((count, size, size)))
        case Signs():
            votes = rng.standard_normal((count, 1, size))
            return group.fit((votes, votes), (np.ones_like(votes),) * 2)
        case Scales():
            signs = rng.choice([-1.0, 1.0] if group.signed else [1.0], (count, size))
            return signs * np.exp(rng.uniform(-0.5, 0.5, (count, size)))
        case Gains() | Length():
            return group.near_identity(rng.uniform(-0.5, 0.5, (count, *group.generator_shape(size))))
        case Rotary():
            return group.near_identity(rng.uniform(-1, 1, (count, 2, size // 2)) * [[0.5], [np.pi]])
        case Orthogonal():
            return group.nearest(rng.standard_normal((count, size, size)))
        case General():
            left, right = (random_element(Orthogonal(), rng, count, size) for _ in range(2))
            return left * random_element(Scales(), rng, count, size)[:, None] @ right


def scrambled(symmetries, weights, seed=0):
    rng = np.random.default_rng(seed)
    for symmetry in symmetries:
        weights = symmetry.apply(weights, random_element(symmetry.group, rng, symmetry.count, symmetry.size))
    return weights


def gap(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()
