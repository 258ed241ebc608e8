"""Barriers and ways to merge, on numbers that can be checked by hand."""

import numpy as np
import pytest

from lmc.connectivity.barriers import barrier
from lmc.connectivity.merge_methods import average, slerp, task_arithmetic, ties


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
    assert_is(slerp(model(2, 0), model(0, 2), 1 / 3), 3**0.5, 1)
    assert_is(slerp(model(1, 1), model(3, 3), 0.5), 2, 2)
    assert_is(slerp(model(0, 0), model(4, 2), 0.5), 2, 1)


def test_task_arithmetic_adds_and_subtracts_differences():
    assert_is(task_arithmetic(model(1, 1), [model(3, 1), model(1, 5)], [1, -0.5]), 3, -1)


def test_ties_trims_elects_and_averages_those_who_agree():
    base = model(1, 1, 1, 1)
    tuned = [model(5, 3, 1.1, 1), model(3, -4, 1, 1.2)]  # differences 4, 2, 0.1, 0 and 2, -5, 0, 0.2
    assert_is(ties(base, tuned, [1, 1], density=0.5, scale=1), 4, -4, 1, 1)
    assert_is(ties(base, tuned, [3, 1], density=0.5, scale=2), 8, 5, 1, 1)
    assert_is(ties(base, tuned, [1, 1], density=1, scale=1), 4, -4, 1.1, 1.2)
