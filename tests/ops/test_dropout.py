import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.ops.dropout import dropout, fold, row_keys

SHAPE = (8, 128, 256)


@jax.jit
def survivors(seed=0, step=0, site=0, first_row=0):
    key = fold(row_keys(seed, step, first_row + jnp.arange(SHAPE[0])), site)
    return dropout(jnp.ones(SHAPE), 0.5, key) > 0


def assert_independent(a, b):
    """Two fair masks agree on half their elements, within 4.5 standard deviations."""
    assert abs(np.mean(a == b) - 0.5) < 4.5 * 0.5 / np.sqrt(a.size)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_drops_the_given_share_and_keeps_the_mean(rate):
    out = np.asarray(jax.jit(lambda: dropout(jnp.ones(SHAPE), rate, row_keys(2**32 - 1, 7, jnp.arange(8))))())
    assert abs(np.mean(out == 0) - rate) < 4.5 * np.sqrt(rate * (1 - rate) / out.size)
    np.testing.assert_allclose(out[out != 0], 1 / (1 - rate), rtol=1e-6)


@pytest.mark.parametrize("changed", ["seed", "step", "site", "first_row"])
def test_each_part_of_the_key_gives_an_independent_mask(changed):
    masks = [np.asarray(survivors(**{changed: value})) for value in (0, 1, 2, 2**16)]
    for other in masks[1:]:
        assert_independent(masks[0], other)


def test_parts_of_the_key_are_not_interchangeable():
    assert_independent(np.asarray(survivors(seed=1, step=2)), np.asarray(survivors(seed=2, step=1)))
    assert_independent(np.asarray(survivors(step=1, site=2)), np.asarray(survivors(step=2, site=1)))


def test_elements_are_independent_at_every_distance():
    signs = np.where(survivors(), 1.0, -1.0)
    correlations = np.fft.ifftn(np.abs(np.fft.fftn(signs)) ** 2).real.ravel()[1:] / signs.size
    assert np.abs(correlations).max() < 5.5 / np.sqrt(signs.size)
    # The counts in a token's vector vary as much as true coin flips would.
    assert signs.sum(-1).var() == pytest.approx(SHAPE[-1], rel=0.2)


def test_a_mask_depends_on_the_row_and_not_on_its_batch():
    np.testing.assert_array_equal(survivors(first_row=3)[:5], survivors()[3:])


def test_no_key_or_no_rate_changes_nothing():
    x = jnp.ones((2, 3))
    assert dropout(x, 0.5, fold(None, 1)) is x
    assert dropout(x, 0.0, jnp.zeros((2, 2), jnp.uint32)) is x
