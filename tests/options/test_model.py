"""model.* without its media, and adapter.*. `TINY` has 37 tokens, a width of 16, 4 heads and 24 hidden units."""

from functools import cache
from math import cos, erf, exp, log, sin, tanh

import jax
import numpy as np
from pytest import approx

from lmc.model.parameters import bind
from lmc.ops.activations import ACTIVATIONS
from tests.options.cases import TINY, cases, resolved, shown_by
from tests.options.probes import calls, shapes, watching, zeros
from tests.support import as_batch, build

shown_by("test_initial_weights_follow_the_seed_and_the_options", "model.init_std", "model.zero_init_outputs")
shown_by(
    "test_the_balance_loss_reaches_a_top_1_router_in_proportion_and_is_taken_layer_by_layer", "model.moe.balance_loss"
)
shown_by("test_a_step_clips_balances_donates_and_compiles_once", "model.moe.bias_rate")
shown_by("test_a_file_of_plug_ins_brings_its_options", "model.ffn")
shown_by(
    "test_logits_are_those_that_transformers_gave",
    "model.qkv_limit",
    "model.glu_limit",
    "model.logit_cap",
    "model.parallel_branches",
    "model.scale_embeddings",
)
shown_by("test_lora_is_scaled_by_alpha_over_rank", "adapter.alpha")
shown_by("test_houlsby_equals_its_definition", "adapter.norm_position")
shown_by("test_houlsby_starts_as_in_nemo", "adapter.type", "adapter.column_init", "adapter.row_init")
shown_by("test_two_hosts_export_the_best_adapter_at_the_end", "adapter.output")

A, F = "layers.0.attention.", "layers.0.ffn."
MLA, MOE = "--model.attention mla", "--model.moe.experts 4"
ROPE = "--model.layers 2 --model.positions rope"
LORA, HOULSBY = (f"--init.base base --adapter.kind {kind}" for kind in ("lora", "houlsby"))


@cases(
    {
        "--model.layers 3": {"layers.2.ffn.up.kernel": (16, 24), "layers.3.ffn.up.kernel": None},
        "--model.heads 2": {A + "query.kernel": (16, 2, 8)},
        "--model.width 20": {"embed.table": (37, 20), F + "up.kernel": (20, 24)},
        "--model.ffn_width 7": {F + "up.kernel": (16, 7), F + "down.kernel": (7, 16)},
        "--model.kv_heads 2": {A + "query.kernel": (16, 4, 4), A + "value.kernel": (16, 2, 4)},
        "--model.head_size 6": {A + "query.kernel": (16, 4, 6), A + "out.kernel": (4, 6, 16)},
        "--model.vocab_size 50": {"embed.table": (50, 16)},
        "--model.positions learned --model.max_positions 20": {"positions.table": (20, 16)},
        "--model.qk_norm": {A + "query_norm.scale": (4,), A + "key_norm.scale": (4,)},
        "--model.kv_heads 2 --model.qk_norm --model.qk_norm_all_heads": {A + "key_norm.scale": (2, 4)},
        "--model.attention_sinks": {A + "sinks": (4,)},
        f"{MOE} --model.moe.biases": {
            F + "router.bias": (4,),
            F + "experts.up.bias": (4, 24),
            F + "shared.down.bias": (16,),
        },
        "--model.norm_placement post": {"layers.0.ffn_norm.scale": None, "layers.0.ffn_post_norm.scale": (16,)},
        "--model.gated_mlp": {F + "gate.kernel": (16, 24)},
        "--model.bias false": {A + "query.bias": None, F + "up.bias": None, "final_norm.bias": None},
        "--model.attention_bias false": {A + "query.bias": None, A + "out.bias": None, F + "up.bias": (24,)},
        f"{MLA} --model.attention_bias true": {A + "kv_down.bias": (72,), A + "out.bias": (16,)},
        "--model.attention_out_bias false": {A + "query.bias": (4, 4), A + "out.bias": None},
        "--model.tie_embeddings false": {"head.table": (37, 16)},
        "--model.tie_embeddings false --model.head_bias": {"head.bias": (37,)},
        MLA: {A + "kv_down.kernel": (16, 8 + 64), A + "query_down.kernel": (16, 8)},
        f"{MLA} --model.mla.q_rank 3": {A + "query_down.kernel": (16, 3), A + "query.kernel": (3, 4, 64 + 64)},
        f"{MLA} --model.mla.q_rank 0": {A + "query_down.kernel": None, A + "query.kernel": (16, 4, 64 + 64)},
        f"{MLA} --model.mla.kv_rank 3": {A + "kv_down.kernel": (16, 3 + 64), A + "key.kernel": (3, 4, 64)},
        f"{MLA} --model.mla.nope_size 3": {A + "query.kernel": (8, 4, 3 + 64), A + "key.kernel": (8, 4, 3)},
        f"{MLA} --model.mla.rope_size 2": {A + "query.kernel": (8, 4, 64 + 2), A + "kv_down.kernel": (16, 8 + 2)},
        f"{MLA} --model.mla.value_size 3": {A + "value.kernel": (8, 4, 3), A + "out.kernel": (4, 3, 16)},
        f"{MLA} --model.layers 2 --model.mla.layers 1": {
            A + "kv_norm.scale": None,
            "layers.1.attention.kv_norm.scale": (8,),
        },
        MOE: {F + "experts.up.kernel": (4, 16, 24), F + "router.kernel": (16, 4), F + "up.kernel": None},
        f"{MOE} --model.moe.shared_experts 3": {F + "shared.up.kernel": (16, 3 * 24)},
        f"{MOE} --model.moe.expert_width 5": {F + "experts.up.kernel": (4, 16, 5), F + "shared.up.kernel": (16, 5)},
        f"{MOE} --model.layers 2 --model.moe.layers 1": {
            F + "router.kernel": None,
            "layers.1.ffn.router.kernel": (16, 4),
        },
        LORA: {A + "query.lora_a": (16, 8), A + "query.lora_b": (8, 4, 4)},
        HOULSBY: {"layers.0.attention_adapter.down.kernel": (16, 32), "layers.0.ffn_adapter.up.kernel": (32, 16)},
        "--init.base base --adapter.kind ia3": {A + "key.ia3": (4, 4), F + "down.ia3": (24,)},
        "--init.base base --adapter.kind dora": {A + "query.lora_magnitude": (4, 4), A + "out.lora_magnitude": (16,)},
        f"{LORA} --adapter.lora_bias": {A + "query.lora_bias": (4, 4)},
        f"{LORA} --adapter.rank 3": {A + "query.lora_a": (16, 3)},
        f"{HOULSBY} --adapter.rank 3": {"layers.0.ffn_adapter.down.kernel": (16, 3)},
        f"{LORA} --adapter.targets up": {F + "up.lora_b": (8, 24), A + "query.lora_b": None},
        f"{LORA} --model.layers 2 --adapter.layers 1": {
            A + "query.lora_a": None,
            "layers.1.attention.query.lora_a": (16, 8),
        },
    },
    TINY,
)
def test_parameters(case):
    case.assert_shown(shapes)


@cases(
    {
        "--model.window 3": {"window": [3]},
        "--model.layers 2 --model.window 3 --model.window_layers 1": {"window": [None, 3]},
        f"{ROPE} --model.rope_layers 1": {"rotated": [4] * 2},
        f"{ROPE} --model.window 3 --model.window_layers 1 --model.window_rope_base 9": {"rope bases": [10000, 9]},
        f"{MLA} --model.window 3": {"window": [3]},
        f"{MLA} --model.mla.scale_factor 3": {"scale": [approx(3 / (64 + 64) ** 0.5)]},
        "--model.attention_scale 3": {"scale": [3]},
        "--model.norm rms": {"norm": ["rms"] * 3},
        "--model.norm_eps 0.5": {"eps": [0.5] * 3},
        "--model.activation relu2": {"activation": ["relu2"]},
        "--model.dropout 0.3": {"embedding dropout": [0.3], "attention dropout": [0.3], "branch dropout": [0.3] * 2},
        "--model.attention_dropout 0.3": {"embedding dropout": [0], "attention dropout": [0.3]},
        "--model.embedding_dropout 0.3": {"embedding dropout": [0.3], "attention dropout": [0]},
        f"{LORA} --adapter.dropout 0.3": {"lora dropout": [0.3] * 4, "branch dropout": [0] * 2},
        f"{HOULSBY} --adapter.dropout 0.3": {"houlsby dropout": [0.3] * 2},
    },
    TINY,
)
def test_operations(case):
    case.assert_shown(calls)


def test_each_activation_is_the_function_that_it_names():
    x = -0.8
    expected = {
        "gelu": x * (1 + erf(x / 2**0.5)) / 2,
        "gelu_tanh": x * (1 + tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "quick_gelu": x / (1 + exp(-1.702 * x)),
        "silu": x / (1 + exp(-x)),
    }
    expected = {name: [value, value - x] for name, value in expected.items()} | {"relu": [0, -x], "relu2": [0, x * x]}
    found = jax.jit(lambda x: {name: function(x) for name, function in ACTIVATIONS.items()})(np.float32([x, -x]))
    assert {name: values.tolist() for name, values in found.items()} == {n: approx(v) for n, v in expected.items()}


@cache
def second_token(*words):
    """What position 1 adds to an embedding, and how it turns a query of 1, 0, 1, 0 and so on."""
    model = build(resolved(*words))
    params = zeros(model) | {A + "query.bias": np.tile(np.float32([1, 0]), (2, 4))}
    params["positions.table"] = np.arange(8 * 16, dtype=np.float32).reshape(8, 16)

    def watched():
        with watching() as seen:
            bind(model, params)(as_batch([[0, 0]]))
        return seen["embedded"][0][0, 1], seen["query"][0][0, 1, 0]

    added, query = jax.device_get(jax.jit(watched)())
    pairs = query[::2] + 1j * query[1::2]
    facts = {"added": added[::8], "query": query, "angles": np.angle(pairs), "lengths": abs(pairs)}
    return {name: values.tolist() for name, values in facts.items()}


def angles(*values):
    return {"angles": approx(list(values), rel=1e-3)}


# In 628 positions, the four pairs of a head make 100, 10, 1 and 0.1 turns.
LLAMA3 = "--model.rope.scaling llama3 --model.rope.original_length 628 --model.rope.factor 4"
# The text has two tokens.
DYNAMIC = "--model.rope.scaling dynamic --model.rope.original_length 1"
LONGROPE = "--model.rope.scaling longrope --model.rope.short_factors 1 1 1 1 --model.rope.long_factors 1 1 1 1"
LONGROPE += " --model.rope.original_length"


@cases(
    {
        "--model.positions learned": {"added": [16, 24], "angles": [0] * 4},
        "--model.positions sinusoidal": {"added": approx([sin(1), cos(1)]), "angles": [0] * 4},
        "--model.positions learned --model.positions rope": {"added": [0, 0]} | angles(1, 0.1, 0.01, 0.001),
        "--model.positions none": {"added": [0, 0], "angles": [0] * 4},
        "--model.rope.dim 4": angles(1, 0.01, 0, 0),
        "--model.rope.base 16": angles(1, 1 / 2, 1 / 4, 1 / 8),
        "--model.rope.dim 4 --model.rope.pairing halves": {
            "query": approx([cos(1) - sin(1), 0, cos(1) + sin(1), 0, 1, 0, 1, 0], rel=1e-5)
        },
        "--model.rope.amplitude 3": {"lengths": approx([3] * 4)},
        LLAMA3: angles(1, 0.1, 0.01 / 4, 0.001 / 4),
        f"{LLAMA3} --model.rope.original_length 6283": angles(1, 0.1, 0.01, 0.001 / 4),
        f"{LLAMA3} --model.rope.fast_turns 19": angles(1, (0.1 + 0.1 / 4) / 2, 0.01 / 4, 0.001 / 4),
        f"{LLAMA3} --model.rope.slow_turns 0.4": angles(1, 0.1, (0.01 + 5 * 0.01 / 4) / 6, 0.001 / 4),
        f"{LLAMA3} --model.rope.scaling yarn": angles(1, (0.1 + 0.1 / 4) / 2, 0.01 / 4, 0.001 / 4)
        | {"lengths": approx([1 + log(4) / 10] * 4)},
        # The ramp runs from pair 0.495 to pair 2, and so stretches the second by 0.336 of the way.
        f"{LLAMA3} --model.rope.scaling yarn --model.rope.truncate false": angles(1, 0.1 * 0.748, 0.01 / 4, 0.001 / 4),
        "--model.rope.fraction 0.5": angles(1, 0.1, 0, 0),
        f"{DYNAMIC} --model.rope.factor 7": angles(1, 0.1 / 2, 0.01 / 4, 0.001 / 8),
        f"{LONGROPE} 1 --model.rope.long_factors 2 2 4 8": angles(1 / 2, 0.1 / 2, 0.01 / 4, 0.001 / 8),
        f"{LONGROPE} 2 --model.rope.short_factors 2 2 4 8": angles(1 / 2, 0.1 / 2, 0.01 / 4, 0.001 / 8),
        "--model.rope.scaling linear --model.rope.factor 4": angles(1 / 4, 0.1 / 4, 0.01 / 4, 0.001 / 4),
    },
    f"{TINY} --model.heads 2 --model.positions rope",
)
def test_positions(case):
    case.assert_shown(second_token)


@cache
def routing(*words):
    """Of a token whose scores under softmax are 0.4, 0.05, 0.3 and 0.25."""
    router = build(resolved(*words)).layers[0].ffn.router
    bound = bind(router, {"kernel": np.log(np.float32([[0.4, 0.05, 0.3, 0.25]])), "balance_bias": np.zeros(4, "f4")})
    choices, gates, _ = jax.device_get(jax.jit(lambda: bound(np.ones((1, 1, 1), "f4"), np.ones((1, 1), bool)))())
    return dict(enumerate([0] * 4)) | dict(zip(choices[0, 0].tolist(), gates[0, 0].tolist(), strict=True))


def gates(*values):
    return {expert: approx(value) for expert, value in enumerate(values)}


@cases(
    {
        "--model.moe.top_k 3": gates(0.4, 0, 0.3, 0.25),
        "--model.moe.scaling_factor 2": gates(0.8, 0, 0.6, 0),
        "--model.moe.normalize true": gates(4 / 7, 0, 3 / 7, 0),
        "--model.moe.normalize false --model.moe.router sigmoid": gates(0.4 / 1.4, 0, 0.3 / 1.3, 0),
        "--model.moe.top_groups 2 --model.moe.groups 2 --model.moe.top_groups 1": gates(0.4, 0.05, 0, 0),
        "--model.moe.top_groups 1 --model.moe.groups 2": gates(0.4, 0.05, 0, 0),
    },
    f"{TINY} {MOE}",
)
def test_routing(case):
    case.assert_shown(routing)
