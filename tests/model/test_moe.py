import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.model.context import Context
from lmc.model.parameters import bind
from lmc.model.routing import Router, rebalanced
from tests.support import assert_close, build, randomized, tiny_config


def route(logits, real=None, bias=None, **options):
    """The routing of one row whose router logits are given."""
    logits = jnp.asarray([logits], jnp.float32)
    experts = logits.shape[-1]
    moe = {f"model.moe.{name}": value for name, value in options.items()}
    router = Router(tiny_config(moe, {"model.moe.experts": experts}).model)
    params = {"kernel": np.eye(experts, dtype="f4"), "balance_bias": np.float32(bias or [0] * experts)}
    real = np.array([real or [True] * logits.shape[1]])
    return jax.tree.map(lambda x: np.asarray(x)[0], jax.jit(lambda p: bind(router, p)(logits, real))(params))


@pytest.mark.parametrize("router", ["softmax", "sigmoid"])
def test_the_layer_equals_its_definition_and_drops_no_token(router):
    options = {"model.moe.experts": 4, "model.moe.shared_experts": 2, "model.moe.scaling_factor": 2.5}
    layer = build(tiny_config(options, {"model.moe.router": router, "model.activation": "relu"})).layers[0].ffn
    p, x = randomized(layer), np.random.default_rng(0).normal(size=(1, 40, 16)).astype("f4")
    x[..., 0], p["router.kernel"][0, 3] = 1, 4  # nearly every token wants expert 3

    def run(p):
        context = Context(np.ones((1, 40), np.int32), {})
        return bind(layer, p)(x, context), context.notes["routing"]

    y, stats = jax.jit(run)(p)

    raw = np.exp(x[0] @ p["router.kernel"])
    scores = raw / raw.sum(-1, keepdims=True) if router == "softmax" else raw / (1 + raw)
    ranked = scores + p.get("router.balance_bias", 0)
    gates = scores * (ranked >= np.sort(ranked)[:, -2:-1])
    gates /= gates.sum(-1, keepdims=True) if router == "sigmoid" else 1
    outputs = np.maximum(x[0] @ p["experts.up.kernel"], 0) @ p["experts.down.kernel"]
    shared = np.maximum(x[0] @ p["shared.up.kernel"], 0) @ p["shared.down.kernel"]
    assert p["shared.up.kernel"].shape == (16, 48) and stats.load[0, 3] > 35 and stats.load.sum() == 80
    assert_close(y[0], shared + 2.5 * np.einsum("te,etd->td", gates, outputs))


def test_groups_rank_by_their_best_score_or_their_best_two():
    logits = [[3, -3, 2, 1]]
    assert route(logits, groups=2, top_groups=1)[0].tolist() == [[0, 1]]
    assert route(logits, groups=2, top_groups=1, router="sigmoid")[0].tolist() == [[2, 3]]


def test_the_balancing_bias_changes_the_choice_but_not_the_weight():
    choices, gates, _ = route([[1, 0]], bias=[0, 0.5], top_k=1, router="sigmoid")
    assert (choices.item(), gates.item()) == (1, 0.5)
    biases = {"layers.3.ffn.router.balance_bias": np.float32([1, 1])}
    for _ in range(100):
        biases = rebalanced(biases, {"expert_load/3": (np.float32([0, 8]), 8)}, 0.001)
    np.testing.assert_allclose(*biases.values(), [1.1, 0.9], atol=1e-5)


def test_close_scores_do_not_tie_in_bfloat16():
    router = Router(tiny_config({"model.moe.experts": 2, "model.moe.top_k": 1}).model)
    bound = bind(router, {"kernel": np.float32([[1.0, 1.002]])})
    assert jax.jit(bound.__call__)(jnp.ones((1, 1, 1), jnp.bfloat16), np.ones((1, 1), bool))[0].item() == 1


def test_the_balance_loss_is_1_when_even_and_ignores_padding():
    assert route([[0, 0, 0, 0]] * 3)[2].balance == pytest.approx(1)
    assert route([[0, 0, 0, 0]] * 3)[2].entropy == pytest.approx(3 * np.log(4))
    stats = route([[30, 0], [30, 0], [0, 30]], real=[True, True, False], top_k=1)[2]
    assert stats.balance == pytest.approx(2) and stats.load.tolist() == [2, 0]
