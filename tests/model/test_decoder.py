import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.config import Config, RopeConfig
from lmc.config.resolve import resolve
from lmc.model.accounting import count_parameters, flops_per_token
from lmc.model.parameters import bind, initialize, specs
from lmc.ops.dropout import row_keys
from lmc.ops.positions import rotate, rotation, sinusoids
from tests.support import LLAMA, MLA, MOE, as_batch, assert_close, build, logits, randomized, tiny_config

ROUTED_V3 = {"model.moe.router": "sigmoid", "model.moe.groups": 2, "model.moe.top_groups": 1, "model.moe.layers": [1]}
UNEVEN = {"model.window": 2, "model.window_layers": [0], "model.window_rope_base": 9, "model.norm_placement": "both"}
MODELS = {
    "gpt2": {"model.positions": "learned", "compute.attention": "plain"},
    "llama": LLAMA | {"model.qk_norm": True, "model.window": 3, "compute.attention": "blockwise"},
    "uneven": LLAMA | UNEVEN | {"compute.scan_layers": True, "model.attention_sinks": True},
    "latent": MLA | MOE | {"model.attention_bias": True, "compute.attention": "blockwise"},
    "mixed": MLA | MOE | ROUTED_V3 | {"model.mla.q_rank": 0, "model.mla.layers": [0], "compute.attention": "plain"},
}
LORA_BIAS = {"adapter.kind": "lora", "adapter.lora_bias": True, "init.base": "base", "model.attention_sinks": True}
CACHED = MODELS | {"biased latent": MLA | LORA_BIAS | {"model.layers": 1}}


@pytest.mark.parametrize("name", MODELS)
def test_a_token_sees_only_the_earlier_tokens_of_its_document(name):
    model = build(tiny_config(MODELS[name]))
    two, restarting = [1, 1, 1, 2, 2, 2, 0, 0], [0, 1, 2, 0, 1, 2, 0, 0]
    batch = as_batch(
        [[5, 6, 7, 8, 9, 3, 0, 0], [1, 2, 3, 8, 9, 3, 4, 4], [5, 6, 7, 8, 9, 4, 0, 0], [8, 9, 3, 0, 0, 0, 0, 0]],
        [two, two, two, [1, 1, 1, 0, 0, 0, 0, 0]],
        [restarting] * 4,
    )
    packed, other_neighbour, other_end, alone = logits(model, randomized(model), batch)
    assert_close(packed[3:6], alone[:3])
    assert_close(other_neighbour[3:6], alone[:3])
    assert_close(other_end[:5], packed[:5])
    assert np.abs(other_end[5] - packed[5]).max() > 1e-2


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "mixed")) for name in CACHED])
def test_decoding_from_the_cache_equals_one_pass(name):
    model = build(tiny_config(CACHED[name]))
    params = randomized(model)
    positions = [range(8), [0, 0, *range(6)]]
    batch = as_batch(np.random.default_rng(0).integers(0, 37, (2, 8)), [[1] * 8, [0, 0] + [1] * 6], positions)

    @jax.jit
    def extend(params, piece, cache):
        bound = bind(model, params)
        hidden, cache, _ = bound(piece, cache)
        return bound.logits(hidden), cache

    cache, pieces = model.empty_cache(2, 8), []
    for start in range(0, 8, 2):
        piece, cache = extend(params, jax.tree.map(lambda x, at=start: x[:, at : at + 2], batch), cache)
        pieces.append(piece)
    real = batch.segments > 0
    assert_close(np.concatenate(pieces, 1)[real], logits(model, params, batch)[real])


def test_a_block_equals_its_definition():
    """Partial RoPE, grouped heads with a norm, a gated squared ReLU and a head with a bias, which no peer combines."""
    options = {"model.positions": "rope", "model.rope.dim": 2, "model.kv_heads": 2, "model.qk_norm": True}
    options |= {"model.gated_mlp": True, "model.activation": "relu2", "model.layers": 1}
    model = build(tiny_config(options, {"model.tie_embeddings": False, "model.head_bias": True}))
    params, tokens = randomized(model), np.array([3, 1, 4, 1, 5])
    p = {name.removeprefix("layers.0."): value.astype(float) for name, value in params.items()}

    def rms(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p[f"{name}.scale"]

    def norm(x, name):
        return rms(x - x.mean(-1, keepdims=True), name) + p[f"{name}.bias"]

    def linear(x, name, axes=1):
        return np.tensordot(x, p[f"{name}.kernel"], axes) + p[f"{name}.bias"]

    def turned(x):
        z = (x[..., 0] + 1j * x[..., 1]) * np.exp(1j * np.arange(5))[:, None]
        return np.concatenate([z.real[..., None], z.imag[..., None], x[..., 2:]], -1)

    x = p["embed.table"][tokens]
    h = norm(x, "attention_norm")
    q, k = (turned(rms(linear(h, f"attention.{name}"), f"attention.{name}_norm")) for name in ("query", "key"))
    weights = np.tril(np.exp(np.einsum("thk,shk->hts", q, k.repeat(2, 1)) / 2))
    weights /= weights.sum(-1, keepdims=True)
    x = x + linear(np.einsum("hts,shk->thk", weights, linear(h, "attention.value").repeat(2, 1)), "attention.out", 2)
    h = norm(x, "ffn_norm")
    x = x + linear(np.maximum(linear(h, "ffn.gate"), 0) ** 2 * linear(h, "ffn.up"), "ffn.down")
    expected = norm(x, "final_norm") @ p["head.table"].T + p["head.bias"]
    assert_close(logits(model, params, as_batch([tokens]))[0], expected)


@pytest.mark.parametrize("placement", ["post", "both"])
def test_a_norm_after_a_sublayer_acts_on_its_output_with_the_bias(placement):
    model = build(tiny_config({"model.layers": 1, "model.norm": "rms", "model.norm_placement": placement}))
    p = randomized(model)
    seen = jax.jit(lambda p: bind(model, p).activations(as_batch([[3, 1, 4]])))(p)

    def rms(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p[f"layers.0.{name}.scale"]

    x = seen["embed.output"] + seen["layers.0.attention.output"]
    up = (rms(x, "ffn_norm") if placement == "both" else x) @ p["layers.0.ffn.up.kernel"] + p["layers.0.ffn.up.bias"]
    down = jax.nn.gelu(up) @ p["layers.0.ffn.down.kernel"] + p["layers.0.ffn.down.bias"]
    assert_close(seen["layers.0.stream"], x + rms(down, "ffn_post_norm"))


@pytest.mark.parametrize("site", ["dropout", "attention_dropout", "embedding_dropout"])
def test_each_dropout_differs_by_row(site):
    off = {"model.layers": 1, "model.dropout": 0, "model.attention_dropout": 0, "model.embedding_dropout": 0}
    model = build(tiny_config(off, {f"model.{site}": 0.3}))
    keys = row_keys(0, 0, jnp.array([0, 1, 0]))
    first, second, first_again = logits(model, randomized(model), as_batch([[1, 2, 3, 4]] * 3), keys)
    assert_close(first_again, first)
    assert np.abs(first - second).max() > 1e-2


def test_sines_come_before_cosines():
    expected = [np.sin(3), np.sin(0.03), np.cos(3), np.cos(0.03)]
    np.testing.assert_allclose(sinusoids(jnp.array([[3]]), 4)[0, 0], expected, atol=1e-6)


def test_rotary_angles_are_exact_in_bfloat16():
    by = rotation(jnp.array([[257]]), RopeConfig(), 2)
    turned = rotate(jnp.array([[[[1, 0]]]], jnp.bfloat16), by, "adjacent")
    assert turned.dtype == jnp.bfloat16 and float(turned[0, 0, 0, 0]) == pytest.approx(0.819, abs=0.01)


def test_the_two_pairings_are_one_rotation_in_two_layouts():
    x, order = np.random.default_rng(0).normal(size=(1, 3, 2, 8)).astype("f4"), [0, 2, 4, 1, 3, 5, 6, 7]
    by = {name: rotation(jnp.array([[0, 5, 9]]), RopeConfig(pairing=name), 6) for name in ("adjacent", "halves")}
    adjacent = np.asarray(rotate(x, by["adjacent"], "adjacent"))
    assert_close(rotate(x[..., order], by["halves"], "halves"), adjacent[..., order])
    assert (adjacent[..., 6:] == x[..., 6:]).all() and (adjacent[:, 1:, :, :6] != x[:, 1:, :, :6]).all()


def test_latent_attention_at_the_reference_sizes():
    config = Config().replace({"model.attention": "mla", "model.layers": 1})
    model = build(resolve(config, vocab_size=9, steps_per_epoch=None, accelerator=False))
    assert sum(np.prod(spec.shape) for name, spec in specs(model).items() if ".attention." in name) == 380_496
    assert sum(leaf.size for leaf in jax.tree.leaves(model.empty_cache(1, 1).layers)) == 72
    small = build(tiny_config(MLA, {"model.mla.nope_size": 16, "model.mla.rope_size": 8}))
    assert small.layers[0].attention.scale == pytest.approx(0.2041, abs=1e-4)


def test_initial_weights_follow_the_seed_and_the_options():
    def draw(seed, changes):
        wanted = specs(build(tiny_config({"model.width": 64, "model.init_std": 0.1}, changes)))
        return jax.device_get(initialize(wanted, seed))

    first, up, down = draw(0, {}), "layers.0.ffn.up.kernel", "layers.0.ffn.down.kernel"
    assert (first[up].std(), first[down].std()) == pytest.approx((0.1, 0.05), rel=0.1)
    assert (first[up] != draw(1, {})[up]).all() and (first[up] != first["layers.1.ffn.up.kernel"]).all()
    zeroed = draw(0, {"model.zero_init_outputs": True})
    assert (zeroed[up] == first[up]).all() and not zeroed[down].any()


def test_only_chosen_experts_count_as_work():
    few, many = (build(tiny_config({"model.moe.experts": experts})) for experts in (4, 32))
    routers, experts = 2 * 16 * 28, 2 * 28 * 2 * 16 * 24
    assert np.subtract(count_parameters(many), count_parameters(few)).tolist() == [routers + experts, routers]
    assert flops_per_token(many, 8) - flops_per_token(few, 8) == 6 * routers
