"""Barriers and ways to merge, on numbers that can be checked by hand."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from lmc.connectivity.barriers import barrier
from lmc.connectivity.merge_methods import average, keep_largest, keep_random, slerp, task_arithmetic, ties
from lmc.connectivity.merging.options import PerArray
from lmc.connectivity.merging.routers import correction


def model(*values):
    return {"w": np.array(values, np.float32), "frozen": np.array([0.1, 0.7], np.float32)}


def assert_is(merged, *values):
    np.testing.assert_allclose(merged["w"], values, atol=1e-6)
    assert merged["w"].dtype == np.float32 and merged["frozen"].tobytes() == model()["frozen"].tobytes()


def test_a_barrier_is_measured_from_the_chord_and_is_never_negative():
    assert barrier([1.0, 2.25, 2.5, 2.75, 3.0]) == pytest.approx(0.75)
    assert barrier([1.0, 0.5, 2.0]) == 0


def test_an_average_is_weighted():
    assert_is(average([model(0, 6), model(6, 0), model(6, 6)], [1, 2, 3]), 5, 4)


def test_slerp_follows_the_arc_or_else_the_line():
    assert_is(slerp(model(2, 0), model(0, 2), [2, 1]), 3**0.5, 1)
    assert_is(slerp(model(1, 1), model(3, 3), [1, 1]), 2, 2)
    assert_is(slerp(model(0, 0), model(4, 2), [1, 1]), 2, 1)


def test_task_arithmetic_adds_and_subtracts_differences():
    assert_is(task_arithmetic(model(1, 1), [model(3, 1), model(1, 5)], [1, -0.5]), 3, -1)


def test_ties_trims_elects_and_averages_those_who_agree():
    base = model(1, 1, 1, 1)
    tuned = [model(5, 3, 1.1, 1), model(3, -4, 1, 1.2)]  # differences 4, 2, 0.1, 0 and 2, -5, 0, 0.2
    assert_is(ties(base, tuned, [1, 1], 1, keep_largest([0.5, 0.5])), 4, -4, 1, 1)
    assert_is(ties(base, tuned, [3, 1], 2, keep_largest([0.5, 0.5])), 8, 5, 1, 1)
    assert_is(ties(base, tuned, [1, 1], 1, keep_largest([1, 1])), 4, -4, 1.1, 1.2)
    assert_is(ties(base, [model(3, 1, 1, 1), model(-1, 1, 1, 1)], [1, 1], 1, keep_largest([1, 1])), 1, 1, 1, 1)


def test_dare_keeps_its_share_and_the_mean_with_masks_of_each_seed_model_and_array():
    base = {name: np.zeros(20_000, np.float32) for name in "uv"}
    tuned = {name: np.ones(20_000, np.float32) for name in "uv"}

    def dare(factors, seed=0, model=tuned):
        return task_arithmetic(base, [model, model], factors, 1, keep_random([0.25, 0.25], seed))

    first = dare([1, 0])
    assert set(first["u"]) == {0, 4} and first["u"].mean() == pytest.approx(1, abs=0.05)
    np.testing.assert_equal(dare([1, 0], model=dict(reversed(tuned.items()))), first)
    for other in (first["v"], dare([0, 1])["u"], dare([1, 0], seed=1)["u"]):
        assert np.mean(other * first["u"] > 0) == pytest.approx(0.25**2, abs=0.01)


def test_a_gradient_runs_from_the_embeddings_to_the_head_and_the_last_pattern_wins():
    names = ["embed.table", *(f"layers.{layer}.ffn.up.kernel" for layer in range(5)), "final_norm.scale", "head.table"]
    rows = PerArray.parse("--weights", 2, ["1:0", (0, 4, 2)], []).by_name(names, 5)
    assert list(rows.values()) == [[1, 0], [1, 0], [0.75, 2], [0.5, 4], [0.25, 3], [0, 2], [0, 2], [0, 2]]
    rows = PerArray.parse("--weights", 1, [1], [("ffn", ["0:8"]), ("layers.3", [7])]).by_name(names, 5)
    assert [weight for (weight,) in rows.values()] == [1, 0, 2, 4, 7, 8, 1, 1]


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_router_is_corrected_to_the_scores_that_it_should_give_and_a_right_one_stays(sigmoid):
    rng, scores = np.random.default_rng(0), expit if sigmoid else lambda logits: softmax(logits, 1)
    inputs = rng.standard_normal((500, 8), np.float32)
    right, wrong = (inputs @ rng.standard_normal((8, 4), np.float32) / 3 for _ in range(2))
    fitted = wrong + inputs @ correction(inputs, wrong, scores(right), sigmoid)
    assert np.abs(scores(fitted) - scores(right)).mean() < 0.02 * np.abs(scores(wrong) - scores(right)).mean()
    assert not correction(inputs, right, scores(right), sigmoid).any()
