"""DPO and distillation compute their formulas from whole logits, however a batch is cut."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.model.parameters import bind
from lmc.parallel.mesh import build_mesh, to_devices
from lmc.training.step import Trainer
from tests.parallel.layouts import options
from tests.support import LLAMA, MOE, as_batch, assert_close, build, randomized, tiny_config

SMALL = {"model.layers": 1, "data.length": 12}
DPO = {"objective.name": "dpo", "objective.beta": 0.7}
CAPPED = {"model.logit_cap": 1.5}
IPO = DPO | CAPPED | {"objective.loss_type": "ipo"}
DISTILL = {"objective.name": "distill", "objective.teacher": "unused", "model.dropout": 0}
DISTILL |= {"objective.alpha": 0.3, "objective.temperature": 2}
TEACHER = LLAMA | {"model.layers": 1, "model.width": 24, "model.head_bias": True}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a batch has several, of which some hold no target."""
    monkeypatch.setattr("lmc.ops.loss.CHUNK_LOGITS", 0)
    monkeypatch.setattr("lmc.ops.loss.MIN_CHUNK", 10)


def pairs():
    """Rows of one pair, two pairs or none. The first place of each side is its prompt."""
    sides = [[5, 6], [2, 3, 3, 2], [4, 2], [], [3, 3], [2, 2, 2, 6], [6, 6], [2, 5]]
    segments, positions = np.zeros((2, 8, 12), np.int32)
    for row, sizes in enumerate(sides):
        segments[row, : sum(sizes)] = [number for number, size in enumerate(sizes, 1) for _ in range(size)]
        positions[row, : sum(sizes)] = [place for size in sizes for place in range(size)]
    batch = as_batch(np.random.default_rng(0).integers(0, 37, (8, 12)), segments, positions)
    targets = np.where(positions == 2, batch.tokens, batch.targets)  # which a tied head tends to find likeliest
    return batch._replace(targets=targets, weights=batch.weights * (positions > 0))


def trainer_of(layout, *changes, teacher_rows=37, teacher=TEACHER):
    config = tiny_config(SMALL, *changes, options(layout))
    compute = {"compute.dtype": config.compute.dtype}
    teacher = build(tiny_config(teacher, compute, vocab_size=teacher_rows)) if config.objective.teacher else None
    return Trainer(config, build(config), build_mesh(config.mesh), teacher)


def gradients(trainer):
    """With a reference or a teacher whose weights are unlike the model's."""
    abstract = trainer.abstract_state

    def placed(values, wanted):
        return {name: jax.device_put(values[name], leaf.sharding) for name, leaf in wanted.items()}

    state = trainer.initial_state(placed(randomized(trainer.model), abstract.params))
    others = randomized(trainer.teacher or trainer.model, seed=1)
    state = state._replace(beside={name: placed(others, wanted) for name, wanted in abstract.beside.items()})
    if trainer.model.dtype == jnp.float16:
        state = state._replace(loss_scale=state.loss_scale / 32)
    with jax.set_mesh(trainer.mesh):
        grads, metrics = jax.device_get(jax.jit(trainer.gradients)(state, to_devices(pairs(), trainer.mesh)))
    return grads, {name: total / count for name, (total, count) in metrics.items()}


def logits_of(model, params):
    bound = bind(model, params)
    return bound.logits(bound(pairs())[0])


def at_targets(logits):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), pairs().targets[..., None], 2)[..., 0] * pairs().weights


def assert_is_formula(trainer, formula):
    expected = jax.jit(jax.grad(formula, has_aux=True))(randomized(trainer.model))
    grads, metrics = gradients(trainer)
    assert_close(grads, expected[0])
    assert metrics == pytest.approx({name: float(value) for name, value in expected[1].items()}, rel=2e-5)
    return metrics


@pytest.mark.parametrize("chosen", [DPO, pytest.param(IPO, marks=pytest.mark.slow)], ids=["sigmoid", "ipo"])
def test_dpo_is_its_formula(chosen):
    trainer, batch = trainer_of("", chosen), pairs()
    sides = [(np.arange(8) == row)[:, None] & (batch.segments == n) for row in range(8) for n in range(1, 5)]
    masks = np.reshape([side * batch.weights for side in sides if side.any()], (-1, 2, 8, 12))

    def formula(params):
        ours, theirs = (
            (masks * at_targets(logits_of(trainer.model, own))).sum((2, 3)).T
            for own in (params, randomized(trainer.model, seed=1))
        )
        good, bad = 0.7 * (ours - theirs)
        average = (ours - theirs) / masks.sum((2, 3)).T
        losses = (average[0] - average[1] - 1 / 1.4) ** 2 if chosen is IPO else jnp.log1p(jnp.exp(bad - good))
        values = {"loss": losses, "rewards/chosen": good, "rewards/rejected": bad, "rewards/margins": good - bad}
        values |= {"rewards/accuracies": good > bad, "preference_accuracy": ours[0] > ours[1]}
        values |= {"logps/chosen": ours[0], "logps/rejected": ours[1]}
        right = logits_of(trainer.model, params).argmax(2) == batch.targets
        values["mean_token_accuracy"] = (masks[:, 0] * right).sum() / masks[:, 0].sum()
        return losses.mean(), {name: value.mean() for name, value in values.items()}

    assert 0 < assert_is_formula(trainer, formula)["mean_token_accuracy"] < 1


@pytest.mark.slow
def test_dpo_trains_without_dropout_unless_asked():
    assert outcome("dpo", "")[1]["loss"] != outcome("dpo with dropout", "")[1]["loss"]


@pytest.mark.parametrize(
    ("rows", "both"),
    [
        (40, {}),
        pytest.param(37, {}, marks=pytest.mark.slow),
        pytest.param(37, CAPPED | {"model.head_bias": False}, marks=pytest.mark.slow),
    ],
    ids=["teacher", "student", "capped"],
)
def test_distillation_is_its_formula(rows, both):
    """One of the two has a padded table."""
    trainer = trainer_of("", DISTILL, both, {"model.vocab_size": 77 - rows}, teacher_rows=rows, teacher=TEACHER | both)
    weights = pairs().weights / pairs().weights.sum()

    def formula(params):
        student = logits_of(trainer.model, params)
        teacher = jax.nn.softmax(logits_of(trainer.teacher, randomized(trainer.teacher, seed=1))[..., :37] / 2)
        kl = ((teacher * jnp.log(teacher / jax.nn.softmax(student / 2)[..., :37])).sum(2) * weights).sum()
        nats = -(at_targets(student) * weights).sum()
        loss = 0.3 * 4 * kl + 0.7 * nats
        return loss, {"loss": loss, "kl": kl, "cross_entropy": nats}

    assert_is_formula(trainer, formula)


CASES = {
    "dpo": DPO,
    "dpo with dropout": DPO | {"objective.disable_dropout": False},
    "distill": DISTILL,
    "routed dpo": DPO | MOE | {"model.layers": 2, "compute.scan_layers": True},
}


@functools.cache
def outcome(case, layout):
    return gradients(trainer_of(layout, CASES[case]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("dpo", "data context tensor accumulate"),
        ("distill", "data fsdp tensor accumulate"),
        pytest.param("dpo", "data=4 accumulate remat", marks=pytest.mark.full),
        pytest.param("dpo", "tensor sequence", marks=pytest.mark.full),
        pytest.param("distill", "context fsdp", marks=pytest.mark.full),
        pytest.param("routed dpo", "stage expert", marks=pytest.mark.full),
    ],
)
def test_meshes_and_accumulation_change_nothing(case, layout):
    for ours, expected in zip(outcome(case, layout), outcome(case, ""), strict=True):
        assert_close(ours, expected)


@pytest.mark.full
@pytest.mark.parametrize("case", ["dpo", "distill"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_16_bits_change_little(case, dtype, tolerance):
    assert_close(outcome(case, dtype)[0], outcome(case, "")[0], tolerance)
