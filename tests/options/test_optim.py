"""optim.*: the rate at each step, what an update does, and what trains."""

from functools import cache

import jax
import numpy as np
from pytest import approx

from lmc.model.parameters import ZEROS, Spec, specs
from lmc.training.state import trainable_names
from lmc.training.update import Optimizer, learning_rate
from tests.options.cases import TINY, cases, resolved, shown_by
from tests.support import build

shown_by("test_adamw_equals_optax", "optim.beta1", "optim.beta2", "optim.eps")
shown_by("test_sgd_equals_optax_with_decay_outside_the_momentum", "optim.sgd_momentum")
shown_by("test_decay_spares_gains_biases_and_ia3_vectors", "optim.weight_decay")
shown_by("test_a_step_clips_balances_donates_and_compiles_once", "optim.clip_norm")
shown_by("test_a_bad_step_is_counted_and_many_end_the_run_with_the_last_good_checkpoint", "optim.max_bad_steps")
shown_by("test_probes_log_numbers_and_change_no_bit_of_training", "run.probes", "run.probe_every")
shown_by("test_an_objective_serves_the_step_and_evaluation", "objective.name")
shown_by("test_dpo_is_its_formula", "objective.beta", "objective.loss_type")
shown_by("test_dpo_trains_without_dropout_unless_asked", "objective.disable_dropout")
shown_by("test_distillation_is_its_formula", "objective.alpha", "objective.temperature")
shown_by("test_a_student_keeps_its_teacher", "objective.teacher")
shown_by("test_an_edited_plug_in_makes_another_run", "run.plugin_code")
shown_by(
    "test_the_auxiliary_losses_have_the_gradients_of_their_definitions_and_stay_out_of_the_logged_loss",
    *("optim.z_loss", "model.moe.z_loss", "model.mtp_depth", "model.mtp_weight"),
)
shown_by("test_a_run_with_all_of_them_resumes_exactly_and_exports_its_main_model", "optim.qk_clip")
shown_by("test_under_mup_activations_move_as_far_at_16_times_the_width", "optim.mup_base_width")
shown_by("test_an_upcycled_model_starts_with_its_bases_logits", "init.upcycle")

RATE = "--optim.learning_rate 1 --optim.min_learning_rate 0 --optim.warmup_steps 0"


@cases(
    {
        "--optim.steps 20": {0: 1, 10: 0.5, 20: 0},
        "--optim.epochs 0.5": {0: 1, 10: 0.5, 20: 0},
        "--optim.steps 20 --optim.learning_rate 3": {0: 3, 10: 1.5},
        "--optim.steps 20 --optim.warmup_steps 4": {0: 0, 1: 0.25, 4: 1, 12: 0.5},
        "--optim.steps 20 --optim.min_learning_rate 0.5": {10: 0.75, 20: 0.5},
        "--optim.steps 20 --optim.min_learning_rate 1e-8 --optim.warmup_steps 4 --optim.schedule constant": {
            1: 0.25,
            4: 1,
            20: 1,
        },
        "--optim.steps 20 --optim.schedule wsd": {16: 1, 19: 0.25, 20: 0},
        "--optim.steps 20 --optim.schedule wsd --optim.decay_fraction 0.5": {10: 1, 15: 0.5},
    },
    RATE,
)
def test_the_rate_by_step(case):
    def rates(*words):
        optim = resolved(*words).optim
        return {step: round(float(learning_rate(optim, step)), 9) for step in range(21)}

    case.assert_shown(rates)


@cache
def first_update(*words):
    """Of a matrix and a table, whose gradients are all 1. AdamW moves each value by its rate. Muon's step has about its
    rate as its only singular value, and so moves each of 4 x 4 values by a quarter of that."""
    roles = {"matrix": "kernel", "table": "embedding"}
    wanted = {name: Spec((4, 4), (None, None), role, ZEROS, (0,)) for name, role in roles.items()}
    optim = resolved(*words).optim
    optimizer, zeros = Optimizer(optim, wanted), dict.fromkeys(roles, np.zeros((4, 4), np.float32))
    grads, state = jax.tree.map(np.ones_like, zeros), optimizer.init(zeros)
    after, state = jax.device_get(jax.jit(optimizer.update)(zeros, grads, state, learning_rate(optim, 0)))
    return {name: -float(after[name].mean()) for name in roles} | {"momentum": float(state["mu"]["matrix"].mean())}


@cases(
    {
        "--optim.name muon": {"matrix": approx(0.015 / 4, rel=0.35), "table": approx(1, rel=1e-4)},
        "--optim.name muon --optim.muon_learning_rate 0.4": {"matrix": approx(0.4 / 4, rel=0.35)},
        "--optim.name muon --optim.muon_momentum 0.75": {"momentum": 0.25},
        "--optim.rate_scales table=3": {"matrix": approx(1, rel=1e-4), "table": approx(3, rel=1e-4)},
    },
    RATE,
)
def test_updates(case):
    case.assert_shown(first_update)


@cases(
    {
        "--optim.freeze embed attention": {"embed": False, "attention": False, "ffn": True, "final_norm": True},
        "--init.base base --adapter.kind ia3 --optim.train final_norm": {"embed": False, "final_norm": True},
    },
    TINY,
)
def test_what_trains(case):
    def parts(*words):
        config = resolved(*words)
        every = specs(build(config))
        trained = {part for name in trainable_names(config, every) for part in name.split(".")}
        return {part: part in trained for name in every for part in name.split(".")}

    case.assert_shown(parts)
