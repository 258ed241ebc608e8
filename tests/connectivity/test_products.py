"""The path of products joins the same two functions, and on it the heads' products are linear in t."""

import numpy as np
import pytest

from lmc.connectivity.alignment.plan import make_plan
from lmc.connectivity.measurement import TOLERANCE, output_change
from lmc.connectivity.options import Alignment
from lmc.errors import UserError
from lmc.model.decoder import shared_decoder
from lmc.symmetry.groups import General
from tests.connectivity.cases import BATCH, CASES, gap, logits, model_of, planned, scrambled, two_runs
from tests.support import LLAMA, MLA, randomized, tiny_config

PART = "layers.0.attention"
MIXED = MLA | {"model.mla.layers": (1,), "model.positions": "rope", "model.attention_scale": 0.4}
ROPES = {"model.rope_layers": (1,), "model.window": 4, "model.window_layers": (1,), "model.attention_sinks": True}
ROPES |= {"model.rope.scaling": "yarn", "model.rope.factor": 4, "model.rope.original_length": 4}
NO_POSITIONS = {"model.layers": 1, "model.positions": "none", "model.qk_norm": True, "model.qk_norm_all_heads": True}
MODELS = {case: CASES[case] for case in ("dense", "rope", "qk_norm", "mla")} | {"mixed": MIXED}
RARER = {"ropes": LLAMA | ROPES, "no_positions": NO_POSITIONS}


@pytest.mark.parametrize(
    "options",
    [*MODELS.values(), *(pytest.param(x, marks=pytest.mark.slow) for x in RARER.values())],
    ids=MODELS | RARER,
)
def test_the_ends_are_the_two_models(options):
    config = tiny_config(options)
    model = shared_decoder(config.model, config.adapter)
    runs = [randomized(model, seed) for seed in (0, 1)]
    plan = make_plan(model, runs, Alignment(parameterization="products"))
    assert plan.parameterization == "folded, products"
    ends = [plan.fold(run) for run in runs]
    for run, shares in zip(runs, ([1, 0], [0, 1]), strict=True):
        assert gap(logits(plan.path_model, plan.mix(ends, shares)), logits(model, run)) < 2e-5


def test_the_products_are_interpolated_and_so_no_map_between_the_factors_matters():
    plan, a = planned("dense", parameterization="products")
    b = plan.fold(two_runs("dense")[1])

    def products(weights):
        query, key, value, out = (weights[f"{PART}.{name}.kernel"] for name in ("query", "key", "value", "out"))
        scores = np.einsum("dhk,ehk->hde", query, key) / query.shape[-1] ** 0.5
        return np.stack([scores, np.einsum("dhk,hke->hde", value, out)])

    point = plan.mix([a, b], [3, 1])
    assert gap(products(point), 0.75 * products(a) + 0.25 * products(b)) < 1e-5
    maps = [s for s in plan.symmetries if isinstance(s.group, General)]
    moved = plan.mix([a, scrambled(maps, b)], [3, 1])
    assert gap(logits(plan.path_model, moved), logits(plan.path_model, point)) < 2e-5


def test_a_model_that_rounds_coarsely_is_held_to_its_own_rounding():
    runs = [run | {"head.table": run["head.table"] + np.float32(2e4)} for run in two_runs("grouped")]
    plan = make_plan(model_of("grouped"), runs, Alignment(parameterization="products"))
    ends = [plan.fold(run) for run in runs]
    change, _ = output_change((plan.model, ends[1]), (plan.path_model, plan.mix(ends, [0, 1])), BATCH)
    assert TOLERANCE < change < 0.1
    plan.check_products(ends, BATCH)


@pytest.mark.parametrize(("case", "cause"), [("lora", "to adapters"), ("clamped", "cannot widen")])
def test_what_has_no_products_is_refused(case, cause):
    with pytest.raises(UserError, match=cause):
        make_plan(model_of(case), two_runs(case), Alignment(parameterization="products"))
