"""Replayed routing equals a model's own where the ends agree, and an ensemble's where only the routers differ."""

import numpy as np
import pytest
from scipy.special import log_softmax

from lmc.connectivity.alignment.plan import make_plan
from lmc.connectivity.measurement import mean_loss
from lmc.connectivity.options import Alignment
from lmc.connectivity.routing import replay
from lmc.model.decoder import shared_decoder
from tests.connectivity.cases import BATCH, logits, planned
from tests.support import MOE, randomized, tiny_config

ROUTER = "layers.0.ffn.router.kernel"


def test_a_model_replayed_on_itself_keeps_its_loss():
    plan, a = planned("moe")
    found = replay(plan, [a, a], [BATCH])
    assert found == {"loss": pytest.approx(mean_loss(plan.model, a, [BATCH]), abs=1e-5), "agreement": 1}


@pytest.mark.slow
def test_layers_of_one_form_each_replay_their_own_routing():
    config = tiny_config(MOE, {"model.layers": 2})
    model = shared_decoder(config.model, config.adapter)
    a = randomized(model)
    found = replay(make_plan(model, [a, a], Alignment()), [a, a], [BATCH])
    assert found["loss"] == pytest.approx(mean_loss(model, a, [BATCH]), abs=1e-5)


def test_with_opposite_routers_the_middle_is_still_the_mean_of_the_ends():
    """The experts write so little that the logits are linear in their output."""
    plan, a = planned("moe")
    down = "layers.0.ffn.experts.down.kernel"
    a = a | {down: a[down] * 0.05}
    ends = [a, a | {ROUTER: -a[ROUTER]}]
    mean = log_softmax(np.mean([logits(plan.model, end) for end in ends], 0), -1)
    real = BATCH.segments > 0
    expected = -np.average(mean[np.arange(real.sum()), BATCH.targets[real]], weights=BATCH.weights[real])
    found = replay(plan, ends, [BATCH])
    own = mean_loss(plan.model, plan.mix(ends, [1, 1]), [BATCH])
    assert abs(found["loss"] - expected) < abs(own - expected) / 5
    assert found["agreement"] < 0.5
