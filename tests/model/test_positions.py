import jax
import numpy as np
import pytest

from lmc.config import RopeConfig
from lmc.model.parameters import bind
from lmc.ops.positions import rotate, rotation
from tests.support import MLA, as_batch, assert_close, build, randomized, tiny_config


@pytest.mark.parametrize("size", [4, 6], ids=["partial", "whole"])
@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
def test_each_pair_turns_like_a_complex_number(pairing, size):
    rope = RopeConfig(pairing=pairing, base=50, amplitude=1.5)
    x, positions = np.random.default_rng(0).standard_normal((2, 3, 4, 6), np.float32), np.array([[0, 1, 2], [7, 0, 30]])
    ours = jax.jit(lambda: rotate(x, rotation(positions, rope, size), pairing))()

    pair, expected = np.arange(size // 2), x.copy()
    first, second = (2 * pair, 2 * pair + 1) if pairing == "adjacent" else (pair, pair + size // 2)
    turned = (
        (x[..., first] + 1j * x[..., second]) * 1.5 * np.exp(1j * positions[..., None, None] / 50 ** (2 * pair / size))
    )
    expected[..., first], expected[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_scaling_that_follows_the_length_takes_that_of_each_packed_text():
    rope = RopeConfig(scaling="dynamic", factor=4, original_length=3)
    packed = rotation(np.array([[0, 1, 0, 1, 2, 3, 4, 0]]), rope, 8, np.array([[1, 1, 2, 2, 2, 2, 2, 0]])).sin[0]
    short, long = (rotation(np.arange(length)[None], rope, 8).sin[0] for length in (2, 5))
    np.testing.assert_allclose(packed[:7], np.concatenate([short, long]), atol=1e-6)
    assert np.abs(short - long[:2]).max() > 0.01


def test_with_no_positions_one_latent_layer_cannot_tell_the_order_of_earlier_tokens():
    model = build(tiny_config(MLA, {"model.positions": "none", "model.layers": 1, "model.mla.layers": None}))
    batch = as_batch([[1, 2, 3, 4], [3, 1, 2, 4]])
    hidden = jax.jit(lambda params: bind(model, params)(batch)[0])(randomized(model))
    assert_close(hidden[0, -1], hidden[1, -1])
    assert np.abs(hidden[0, -2] - hidden[1, -2]).max() > 0.01
