import jax
import numpy as np
import pytest

from lmc.errors import UserError
from lmc.parallel.mesh import build_mesh, to_devices
from lmc.training.step import INITIAL_LOSS_SCALE, Trainer
from tests.support import MLA, MOE, as_batch, assert_close, build, logits, random_batch, randomized, tiny_config

SMALL = {"mesh.data": 1, "model.layers": 1}
ADAPTED = SMALL | MOE | {"init.base": "base", "adapter.kind": "lora", "adapter.targets": ["ffn"]}


class Run:
    def __init__(self, *changes):
        self.config = tiny_config(*changes)
        self.model, self.mesh = build(self.config), build_mesh(self.config.mesh)
        self.trainer, self.params = Trainer(self.config, self.model, self.mesh), randomized(self.model)

    def state(self):
        wanted = self.trainer.abstract_state.params
        placed = {n: jax.device_put(self.params[n].astype(leaf.dtype), leaf.sharding) for n, leaf in wanted.items()}
        return self.trainer.initial_state(placed)

    def step(self, state, batch):
        with jax.set_mesh(self.mesh):
            return self.trainer.step(state, to_devices(batch, self.mesh))

    def gradients(self, batch):
        with jax.set_mesh(self.mesh):
            return jax.device_get(jax.jit(self.trainer.gradients)(self.state(), to_devices(batch, self.mesh)))


def copied(tree):
    return jax.tree.map(np.array, tree)


@pytest.fixture(scope="module")
def routed():
    return Run(SMALL, MOE, MLA, {"optim.clip_norm": 0.01, "optim.beta1": 0})


@pytest.fixture(scope="module")
def whole(routed):
    return routed.gradients(random_batch())


@pytest.mark.slow
@pytest.mark.parametrize(
    "cut",
    [
        {"optim.accumulate": 4, "compute.remat": "full"},
        {"mesh.data": 2, "optim.accumulate": 2, "compute.remat": "matmuls"},
        {
            "compute.remat": "full",
            "compute.remat_keep": ("attention", "mlp"),
            "compute.remat_offload": ("input", "qkv"),
        },
    ],
)
def test_gradients_do_not_depend_on_how_the_batch_is_cut(whole, cut):
    grads, metrics = Run(SMALL, MOE, MLA, cut).gradients(random_batch())
    assert_close(grads, whole[0])
    for name, value in whole[1].items():
        assert_close(metrics[name], value)


def test_each_target_counts_once_however_short_its_row():
    run = Run(SMALL, {"model.dropout": 0, "data.batch_size": 2, "data.length": 9, "optim.accumulate": 2})
    batch = as_batch(np.arange(18).reshape(2, 9))._replace(weights=np.float32([[1] + [0] * 8, [1] * 9]))
    scores = logits(run.model, run.params, batch)
    losses = np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, batch.targets[..., None], -1)[..., 0]
    assert run.gradients(batch)[1]["loss"] == pytest.approx((losses[0, 0] + losses[1].sum(), 10), rel=1e-5)


@pytest.mark.slow
def test_the_balance_loss_reaches_a_top_1_router_in_proportion_and_is_taken_layer_by_layer():
    def router(weight):
        run = Run({"mesh.data": 1, "model.moe.experts": 2, "model.moe.top_k": 1, "model.moe.balance_loss": weight})
        for layer in range(2):  # each layer sends every token to the expert with its own number
            run.params[f"layers.{layer}.ffn_norm.scale"][0], run.params[f"layers.{layer}.ffn_norm.bias"][0] = 0, 1
            run.params[f"layers.{layer}.ffn.router.kernel"] *= 0
            run.params[f"layers.{layer}.ffn.router.kernel"][0, layer] = 3
        grads, metrics = run.gradients(random_batch())
        assert np.divide(*metrics["balance_loss"]) == pytest.approx(2 / (1 + np.exp(-3)), rel=1e-5)
        return grads["layers.0.ffn.router.kernel"]

    plain, once, twice = router(0), router(1), router(2)
    assert np.linalg.norm(plain) > 1e-6 and np.linalg.norm(once - plain) > 1e-3
    assert_close(twice - plain, 2 * (once - plain))


def test_a_step_clips_balances_donates_and_compiles_once(routed, whole):
    first = routed.state()
    state, metrics = routed.step(first, random_batch())
    assert all(value.is_deleted() for value in first.trainable.values())
    norm = np.sqrt(sum((grad**2).sum() for grad in whole[0].values()))
    assert metrics["grad_norm"][0] == pytest.approx(norm, rel=1e-5)
    assert_close(copied(state.opt_state["mu"]), {name: grad * 0.01 / norm for name, grad in whole[0].items()})
    load, name = np.asarray(metrics["expert_load/0"][0]), "layers.0.ffn.router.balance_bias"
    assert_close(state.buffers[name], routed.params[name] + 0.01 * np.sign(load.mean() - load))
    for seed in range(9):
        state, _ = routed.step(state, random_batch(seed=seed))
    assert state.step == 10 and routed.trainer.step._cache_size() == 1


def test_runs_that_differ_in_seed_rate_or_length_have_one_program():
    def program(changes):
        run = Run({"model.layers": 1, "model.dropout": 0.1}, changes)
        with jax.set_mesh(run.mesh):
            return run.trainer.step.lower(run.trainer.abstract_state, random_batch()).as_text()

    schedule = {"optim.learning_rate": 0.3, "optim.min_learning_rate": 0.1, "optim.steps": 77, "optim.warmup_steps": 3}
    assert program({}) == program(schedule | {"seed": 2**32 - 1})


def test_dropout_changes_with_the_step(routed):
    state = routed.state()
    later = routed.state()._replace(step=jax.device_put(np.int32(1), state.step.sharding))
    assert routed.step(state, random_batch())[1]["loss"][0] != routed.step(later, random_batch())[1]["loss"][0]


def test_a_non_finite_step_is_skipped_and_counted(routed):
    state, _ = routed.step(routed.state(), random_batch())
    before, broken = copied(state), random_batch()
    broken.weights[0, 0] = np.inf
    for count in (1, 2):
        state, metrics = routed.step(state, broken)
        assert (state.step, state.bad_steps, metrics["skipped"][0]) == (1 + count, count, 1)
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.opt_state), (before.params, before.opt_state))
    state, _ = routed.step(state, random_batch())
    assert (state.opt_state["count"], state.bad_steps) == (2, 0)


def test_a_batch_with_no_targets_leaves_the_weights_finite(routed):
    state, metrics = routed.step(routed.state(), random_batch()._replace(weights=np.zeros((8, 8), "f4")))
    assert metrics["loss"][1] == 0 and all(np.isfinite(value).all() for value in copied(state.params).values())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_keeps_float32_weights_and_nearly_the_same_gradients(dtype):
    options = SMALL | {"optim.clip_norm": 0, "optim.beta1": 0}
    run = Run(options, {"compute.dtype": dtype})
    state, _ = run.step(run.state(), random_batch())
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.trainable, state.opt_state["mu"]))} == {"float32"}
    grads, exact = copied(state.opt_state["mu"]), Run(options).gradients(random_batch())[0]
    assert_close(grads, exact, 0.03 if dtype == "bfloat16" else 0.003)
    assert np.abs(grads["embed.table"] - exact["embed.table"]).max() > 1e-6

    if dtype == "float16":

        def scale_after(**values):
            start = run.state()
            placed = {name: jax.device_put(value, start.step.sharding) for name, value in values.items()}
            return run.step(start._replace(**placed), random_batch())[0].loss_scale

        assert state.loss_scale == INITIAL_LOSS_SCALE
        assert scale_after(loss_scale=np.float32(2**24)) == 2**23
        assert scale_after(step=np.int32(1999)) == 2 * INITIAL_LOSS_SCALE


@pytest.mark.slow
def test_an_adapter_trains_every_expert_and_leaves_a_bfloat16_base_alone():
    run = Run(ADAPTED, {"compute.frozen_dtype": "bfloat16", "optim.train": ["final_norm"], "optim.weight_decay": 0})
    before = copied(run.state())
    state, metrics = run.step(run.state(), random_batch())
    assert all("lora" in name or name.startswith("final_norm") for name in state.trainable)
    assert state.opt_state["mu"].keys() == state.trainable.keys() and not state.buffers
    assert state.frozen["layers.0.ffn.experts.up.kernel"].dtype == "bfloat16"
    jax.tree.map(np.testing.assert_array_equal, copied(state.frozen), before.frozen)
    assert metrics["expert_load/0"][0].min() > 0
    for name, value in copied(state.trainable).items():
        changed = value != before.trainable[name]
        assert changed.reshape(4 if "experts" in name else 1, -1).any(1).all(), name


def test_freezing_by_pattern():
    state = Run(SMALL, {"optim.freeze": ["embed", "attention"]}).trainer.abstract_state
    assert {name.split(".")[-3] for name in state.frozen if name != "embed.table"} == {"attention"}
    assert "embed.table" in state.frozen and "layers.0.attention_norm.scale" in state.trainable
    with pytest.raises(UserError, match="nothing to train"):
        Run(SMALL, {"optim.freeze": ["*"]})
