"""Z-losses, multi-token prediction, QK-clip and muP."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lmc.errors import UserError
from lmc.model.mtp import ahead
from lmc.model.parameters import bind
from lmc.model.routing import Router
from lmc.ops.local_attention import Mask
from lmc.ops.peak_scores import peak_scores
from lmc.parallel.mesh import to_devices
from lmc.training import qk_clip
from lmc.weights.init_params import initial_params
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from tests.parallel.layouts import placed, trainer_on
from tests.runs import STEP, checksums, metrics, signal_at
from tests.support import LLAMA, MLA, MOE, as_batch, assert_close, build, random_batch, randomized, tiny_config

ONE_LAYER = {"model.layers": 1, "model.dropout": 0}


def test_the_router_z_loss_is_the_mean_over_a_rows_real_tokens():
    router = Router(tiny_config(MOE, {"model.moe.z_loss": 1}).model)
    params, real = randomized(router), np.arange(8) < np.array([[3], [8]])
    x = np.random.default_rng(0).standard_normal((2, 8, 16), np.float32)
    squares = np.log(np.exp(x @ params["kernel"]).sum(-1)) ** 2
    assert_close(
        jax.jit(lambda p: bind(router, p)(x, real)[2].z)(params), np.array([squares[0, :3].mean(), squares[1].mean()])
    )


@pytest.mark.slow
@pytest.mark.parametrize("cap", [None, pytest.param(1.5, marks=pytest.mark.full)])
def test_the_auxiliary_losses_have_the_gradients_of_their_definitions_and_stay_out_of_the_logged_loss(cap):
    weights = {"optim.z_loss": 0.3, "model.moe.z_loss": 0.2, "model.mtp_depth": 2, "model.mtp_weight": 0.6}
    shape = {"model.moe.experts": 2, "model.logit_cap": cap}
    trainer, batch = trainer_on("", ONE_LAYER, shape, weights), random_batch()

    def defined(params):
        model = bind(trainer.model, params)
        states, notes = model.for_training(batch, None)
        logits, rows = [model.logits(x) for x in states], [batch, ahead(batch, 1), ahead(batch, 2)]
        nats = optax.softmax_cross_entropy_with_integer_labels
        main, first, second = ((nats(x, own.targets) * own.weights).sum() for x, own in zip(logits, rows, strict=True))
        z = (jax.nn.logsumexp(logits[0], -1) ** 2 * batch.weights).sum()
        routers = sum(noted["routing"].z @ batch.weights.sum(1) for noted in notes)
        total = main + 0.3 * z + 0.2 * routers + 0.6 * (first + second) / 2
        return total / batch.weights.sum(), {
            "loss": main,
            "z_loss": z,
            "router_z_loss": routers / 3,
            "mtp_loss/2": second,
        }

    expected, sums = jax.jit(jax.grad(defined, has_aux=True))(params := placed(trainer))
    grads, found = jax.jit(trainer.gradients)(trainer.initial_state(params), batch)
    assert_close(grads, expected)
    assert {name: float(found[name][0]) for name in sums} == pytest.approx(jax.tree.map(float, sums), rel=1e-5)


def test_no_further_target_lies_beyond_a_documents_end_or_an_untrained_token():
    batch = as_batch([np.arange(10)], [[1, 1, 1, 2, 2, 2, 2, 2, 2, 2]])
    batch.weights[0, 5] = 0
    first, second = jax.jit(lambda batch: (ahead(batch, 1), ahead(batch, 2)))(batch)
    assert first.weights[0].tolist() == [1, 1, 0, 1, 0, 0, 1, 1, 1, 0]
    assert second.weights[0].tolist() == [1, 0, 0, 0, 0, 0, 1, 1, 0, 0]
    assert (second.tokens[0, 6], second.targets[0, 6], second.tokens[0, 2]) == (8, 9, 2)


def test_each_depth_sees_one_more_token_and_never_its_target():
    model = build(tiny_config(ONE_LAYER, {"model.mtp_depth": 2}))
    batch = as_batch([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 5, 9, 7, 8]])
    states = jax.jit(lambda params: bind(model, params).for_training(batch, None)[0])(randomized(model))
    assert [np.flatnonzero(np.abs(x[0] - x[1]).max(-1) > 1e-6)[0] for x in jax.device_get(states)] == [5, 4, 3]


def test_peak_scores_are_those_of_the_pairs_that_attend_and_no_whole_matrix_is_made():
    rng, length = np.random.default_rng(0), 300
    q, k = (rng.standard_normal((1, length, heads, 2), np.float32) for heads in (4, 2))
    segments = np.repeat([[1, 2, 0]], 100, axis=1)
    q[:, 200:] *= 100
    mask = Mask(segments, segments, window=20)
    scores = np.einsum("bthk,bshk->bhts", q, k.repeat(2, axis=2)) * 0.5
    seen = np.asarray(mask.dense()) & (segments > 0)[..., None]
    program = jax.jit(lambda q, k: peak_scores(q, k, mask, 0.5))
    assert_close(program(q, k), np.where(seen[:, None], scores, -np.inf).max((2, 3)))
    assert program.lower(q, k).compile().memory_analysis().temp_size_in_bytes < scores.nbytes


@pytest.mark.parametrize("attention", [{"model.positions": "rope"}, LLAMA, MLA], ids=["ordinary", "grouped", "latent"])
def test_qk_clip_brings_the_heads_above_the_limit_down_to_it_and_leaves_the_others(attention):
    model = build(tiny_config(ONE_LAYER, attention))
    peaks = jax.jit(lambda p: qk_clip.peak_metrics(bind(model, p).for_training(random_batch(), None, peaks=True)[1]))
    before = peaks(params := randomized(model))
    limit = float(np.median(before[qk_clip.PEAKS][0]))
    after, summary = jax.jit(lambda p: qk_clip.clipped(model, p, before, limit))(params)
    assert_close(peaks(after)[qk_clip.PEAKS][0], np.minimum(before[qk_clip.PEAKS][0], limit))
    assert summary["heads_clipped"][0] == 2


def movement(width, options):
    """How far three steps move each activation, as a root mean square."""
    sizes = {"model.width": width, "model.ffn_width": width, "model.heads": 2, "model.init_std": 0.1}
    trainer, batch = trainer_on("", ONE_LAYER, sizes, {"optim.learning_rate": 0.003}, options), random_batch()
    state = trainer.initial_state(initial_params(trainer.config, trainer.model, None, trainer.abstract_state.params))
    observe = jax.jit(lambda params: bind(trainer.model, params).activations(batch))
    before = jax.device_get(observe(state.params))
    for _ in range(3):
        state = trainer.step(state, batch)[0]
    after = jax.device_get(observe(state.params))
    names = ("embed.output", "layers.0.attention.output", "layers.0.ffn.units", "layers.0.ffn.output", "logits")
    return np.array([np.sqrt(np.mean((after[name] - before[name]) ** 2)) for name in names])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "steady"),
    [
        ({"optim.mup_base_width": 32}, True),
        pytest.param({"optim.mup_base_width": 32, "optim.name": "muon"} | LLAMA, True, marks=pytest.mark.full),
        ({}, False),
    ],
    ids=["adamw", "muon", "standard"],
)
def test_under_mup_activations_move_as_far_at_16_times_the_width(options, steady):
    growth = movement(512, options) / movement(32, options)
    assert (growth.min() > 0.5 and growth.max() < 2) if steady else growth[1:].min() > 3  # all but the embeddings


EVERYTHING = {"optim.z_loss": 0.1, "model.moe.z_loss": 0.1, "model.mtp_depth": 1, "optim.qk_clip": 1.5}
EVERYTHING |= MOE | LLAMA | {"optim.mup_base_width": 8, "optim.eps": 1.0, "optim.learning_rate": 1}


def one_step(layout, *changes):
    trainer = trainer_on(layout, EVERYTHING, *changes)
    with jax.set_mesh(trainer.mesh):
        state, found = trainer.step(trainer.initial_state(placed(trainer)), to_devices(random_batch(), trainer.mesh))
    return jax.device_get((state.params, found))


@pytest.fixture(scope="module")
def on_one_device():
    return one_step("")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "scan"),
    [("data tensor context accumulate remat", True), pytest.param("stage expert", False, marks=pytest.mark.full)],
)
def test_no_mesh_or_accumulation_changes_a_step_with_all_of_them(on_one_device, layout, scan):
    params, found = one_step(layout, {"compute.scan_layers": scan})
    assert 0 < found["heads_clipped"][0] < 12 and "expert_load/2" in found
    assert_close(params, on_one_device[0])
    assert_close(found, on_one_device[1])


@pytest.mark.slow
def test_a_run_with_all_of_them_resumes_exactly_and_exports_its_main_model(train_tiny, command, tmp_path, monkeypatch):
    flags = "--optim.z_loss=0.01 --model.mtp_depth=1 --optim.qk_clip=0.01 --optim.mup_base_width=8".split()  # noqa: SIM905
    flags.append("--model.positions=learned")
    whole, cut, out = (tmp_path / name for name in ("whole", "cut", "out"))
    assert train_tiny(whole, *flags).status == 0
    with monkeypatch.context() as patch:
        signal_at(STEP, 5, 15, patch.setattr)
        assert train_tiny(cut, *flags).status == 143
    assert train_tiny(cut, *flags).status == 0
    assert checksums(cut) == checksums(whole) and metrics(cut) == metrics(whole)
    last = metrics(whole)[-1]
    assert {"z_loss", "mtp_loss/1", "attention_score_max"} <= last.keys() and last["heads_clipped"] > 0

    assert command("export", f"{whole}@last", out).status == 0
    assert json.loads((out / "config.json").read_text())["model_type"] == "gpt2"
    source = open_model(f"{whole}@last")
    jax.tree.map(np.testing.assert_array_equal, load_weights(open_model(out))[1], load_weights(source)[1])
    scored = json.loads(command("eval", f"{whole}@last", "--mesh.data=1", "--json").out)
    assert scored["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)

    again = trainer_on("", {f"model.{name}": value for name, value in source.config.model.flat().items()})
    name, like = "mtp.1.join.kernel", again.abstract_state.params
    assert jnp.array_equal(initial_params(again.config, again.model, source, like)[name], source.read(like)[name])


ADAPTER = {"init.base": "base", "adapter.kind": "lora"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (ADAPTER | {"model.mtp_depth": 1}, "mtp_depth cannot be used with an adapter"),
        (ADAPTER | {"optim.qk_clip": 1}, "qk_clip cannot be used with an adapter"),
        (ADAPTER | {"optim.mup_base_width": 8}, "mup_base_width cannot be used with an adapter"),
        (MLA | {"optim.mup_base_width": 8, "optim.name": "muon"}, "both muon and latent"),
        ({"optim.mup_base_width": 8, "model.attention_scale": 0.1}, "cannot be used with model.attention_scale"),
        ({"optim.qk_clip": 1, "model.qk_norm": True}, "qk_clip cannot shrink"),
        ({"optim.qk_clip": 1, "optim.freeze": ["key"]}, "key.kernel, which is frozen"),
        ({"model.mtp_weight": 1}, "needs model.mtp_depth"),
    ],
)
def test_what_does_not_go_together_is_refused_by_name(options, message):
    with pytest.raises((UserError, ValueError), match=message):
        tiny_config(options).check_against_model()
        trainer_on("", options)
