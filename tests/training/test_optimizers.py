import jax
import numpy as np
import optax
import pytest

from lmc.model.parameters import specs
from lmc.training.update import Optimizer, learning_rate
from tests.support import MLA, MOE, assert_close, build, randomized, tiny_config

RATE = {"optim.learning_rate": 0.1, "optim.weight_decay": 0.1, "model.layers": 1}


def updated(config, grads_of, steps=1):
    """Parameters before and after some steps with the same gradients."""
    model = build(config)
    params, optimizer = randomized(model), Optimizer(config.optim, specs(model))
    after, state = params, optimizer.init(params)
    update = jax.jit(optimizer.update)
    for _ in range(steps):
        after, state = update(after, grads_of(model), state, learning_rate(config.optim, 0))
    return params, jax.device_get(after)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, {0: 0, 5: 0.5, 10: 1, 35: 0.1 + 0.9 * (2 + 2**0.5) / 4, 60: 0.55, 110: 0.1}),
        ({"optim.schedule": "wsd", "optim.decay_fraction": 0.5}, {0: 0, 10: 1, 55: 1, 99: 0.28, 110: 0.1}),
    ],
)
def test_schedules(options, rates):
    shape = {"optim.learning_rate": 1, "optim.min_learning_rate": 0.1, "optim.warmup_steps": 10, "optim.steps": 110}
    optim = tiny_config(shape, options).optim
    assert {step: learning_rate(optim, step) for step in rates} == pytest.approx(rates)
    traced = jax.jit(lambda steps: learning_rate(optim, steps))(np.array(list(rates)))
    np.testing.assert_allclose(traced, list(rates.values()), atol=1e-6)


def test_decay_spares_gains_biases_and_ia3_vectors():
    config = tiny_config(RATE, MLA, MOE, {"model.attention_bias": True, "init.base": "base", "adapter.kind": "ia3"})
    before, after = updated(config, lambda model: jax.tree.map(np.zeros_like, randomized(model)))
    for name, value in before.items():
        if name.endswith((".kernel", ".table")):
            np.testing.assert_allclose(after[name], 0.99 * value, rtol=1e-6)
        else:
            np.testing.assert_array_equal(after[name], value)


def test_adamw_equals_optax():
    config = tiny_config(RATE, {"optim.beta1": 0.5, "optim.beta2": 0.7, "optim.eps": 0.1, "model.bias": False})
    params, after = updated(config, lambda model: randomized(model, 1), steps=2)
    peer = optax.adamw(0.1, 0.5, 0.7, 0.1, weight_decay=0.1, mask={name: "norm" not in name for name in params})
    state, grads, update = peer.init(params), randomized(build(config), 1), jax.jit(peer.update)
    for _ in range(2):
        change, state = update(grads, state, params)
        params = {name: value + np.asarray(change[name]) for name, value in params.items()}
    assert_close(after, params)


def test_sgd_equals_optax_with_decay_outside_the_momentum():
    options = {"optim.name": "sgd", "optim.sgd_momentum": 0.5, "optim.schedule": "constant", "model.bias": False}
    config = tiny_config(RATE, options)
    params, after = updated(config, lambda model: randomized(model, 1), steps=3)
    decay = optax.add_decayed_weights(0.1, {name: "norm" not in name for name in params})
    peer = optax.chain(optax.trace(0.5), decay, optax.scale(-0.1))
    state, grads, update = peer.init(params), randomized(build(config), 1), jax.jit(peer.update)
    for _ in range(3):
        change, state = update(grads, state, params)
        params = {name: value + np.asarray(change[name]) for name, value in params.items()}
    assert_close(after, params)


def test_muon_orthogonalises_each_matrix_and_adamw_trains_the_rest():
    options = {"optim.name": "muon", "optim.weight_decay": 0, "optim.rate_scales": ["embed=3"]}
    before, after = updated(tiny_config(RATE, MOE, options), lambda model: randomized(model, 1))
    change = {name.removeprefix("layers.0."): before[name] - after[name] for name in before}
    matrices = [change["attention.query.kernel"].reshape(16, 16), *change["ffn.experts.down.kernel"]]
    for matrix in [*matrices, change["ffn.shared.up.kernel"] / (24 / 16) ** 0.5]:
        values = np.linalg.svd(matrix / 0.015, compute_uv=False)
        assert 0.6 < values[13] < values[0] < 1.25
    np.testing.assert_allclose(np.abs(change["ffn.router.kernel"]), 0.1, rtol=1e-3)
    np.testing.assert_allclose(np.abs(change["embed.table"]), 0.3, rtol=1e-3)


def test_muon_equals_optax_over_steps_with_different_gradients():
    config = tiny_config(RATE, {"optim.name": "muon", "optim.weight_decay": 0, "optim.steps": 10**6})
    model, steps = build(config), iter(range(1, 4))
    before, after = updated(config, lambda model: randomized(model, next(steps)), steps=3)
    name, muon = (
        "layers.0.ffn.down.kernel",
        optax.contrib.scale_by_muon(weight_dimension_numbers=optax.contrib.MuonDimensionNumbers()),
    )
    total, state, update = 0, muon.init(before[name]), jax.jit(muon.update)
    for seed in range(1, 4):
        direction, state = update(randomized(model, seed)[name], state)
        total += direction
    assert_close((before[name] - after[name]) / 0.015, total, 1e-4)
