"""Encoders, projectors and the way their features enter the decoder."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.batch import Media
from lmc.config import ComputeConfig
from lmc.config.patterns import matches
from lmc.model.accounting import count_parameters, flops_per_slot, flops_per_token
from lmc.model.media import squares
from lmc.model.parameters import bind, initialize, specs
from lmc.model.vision import _random_window
from lmc.ops.dropout import row_keys
from tests.modalities import SIZES, media_batch, random_slots, tower, whisper
from tests.support import LLAMA, VOCAB, as_batch, assert_close, build, logits, random_batch, randomized, tiny_config

ONE_LAYER = {"model.layers": 1}
SECOND_TOWER = {"model.image.more_encoders": [SIZES | {"kind": "siglip", "patch": 2}]}


def features(model, params, modality, slots):
    def run(params):
        bound = bind(model, params)
        return bound.readers()[modality][0](slots, None)

    return np.asarray(jax.jit(run)(params))


@pytest.fixture(scope="module")
def joined():
    config = tiny_config(ONE_LAYER, LLAMA, tower(), whisper(), {"model.video.pool": True})
    model = build(config)

    @jax.jit
    def forward(params, batch):
        bound = bind(model, params)
        return bound.logits(bound(batch)[0])

    params = randomized(model)
    return model, params, lambda batch: np.asarray(forward(params, batch))


@pytest.mark.parametrize(
    "options",
    [
        tower("clip") | {"model.image.height": 19, "model.image.width": 9, "model.video.pool": True},
        tower("radio") | {"model.image.height": 12, "model.video.pool": True},
        tower("internvit", drop_class_tokens=True) | {"model.image.height": 24, "model.image.pixel_shuffle": 2},
        tower("siglip") | {"model.image.height": 24, "model.image.pixel_shuffle": 2, "model.video.pool": True},
        tower("dinov2", feature_layer=0) | SECOND_TOWER,
        whisper() | {"model.audio.more_encoders": [SIZES | {"kind": "whisper"}]},
    ],
)
def test_encoders_give_as_many_features_as_the_data_leaves_places_for(options):
    model = build(tiny_config(options))
    for name, count in model.config.slot_tokens.items():
        slots = random_slots(model.config, name, 1, 3)[0]

        def run(params, name=name, slots=slots):
            encode, projector = bind(model, params).readers()[name]
            return projector(encode(slots, None))

        assert jax.eval_shape(run, randomized(model)).shape == (3, count, 16)


def test_pixel_shuffle_joins_each_square_row_by_row():
    cells = squares(np.arange(16).reshape(1, 4, 4, 1), 2).reshape(4, 4)
    assert cells.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


def test_a_pooled_frame_is_the_mean_of_the_same_tile_s_patches(joined):
    model, params, _ = joined
    slots = random_slots(model.config, "image", 1, 2)[0]
    patches = features(model, params, "image", slots)[:, 1:]
    assert_close(features(model, params, "video", slots), patches.mean(1, keepdims=True))


def test_the_tokens_of_several_encoders_follow_one_another():
    both, second = build(tiny_config(tower(), SECOND_TOWER)), build(tiny_config(tower("siglip", patch=2)))
    params, slots = randomized(both), random_slots(both.config, "image", 1, 2)[0]
    alone = {name: params[name.replace("encoders.0", "encoders.1")] for name in specs(second)}
    assert_close(features(both, params, "image", slots)[:, 5:], features(second, alone, "image", slots))


@pytest.mark.slow
def test_a_row_of_text_among_media_gives_what_the_bare_decoder_gives(joined):
    model, params, forward = joined
    batch = media_batch(model.config)
    bare = logits(build(tiny_config(ONE_LAYER, LLAMA)), params, batch._replace(media=None))
    assert_close(forward(batch)[0], bare[0])
    assert np.abs(forward(batch)[1:] - bare[1:]).max() > 0.1


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
def test_a_slot_reaches_only_the_later_tokens_of_the_sample_that_shows_it(joined, modality):
    model, _, forward = joined
    batch = media_batch(model.config)
    index = np.full((8, 8), -1, np.int32)
    index[:, 1], index[:, 5] = model.config.slot_tokens[modality], 0  # the second slot, then the first
    media = {
        name: Media(part.slots, index if name == modality else index * 0 - 1) for name, part in batch.media.items()
    }
    batch = as_batch(batch.tokens, np.tile([1, 1, 1, 1, 2, 2, 2, 2], (8, 1)))._replace(media=media)
    slots = media[modality].slots.copy()
    slots[3, 1] = slots[0, 0]
    moved = np.abs(forward(batch._replace(media=media | {modality: Media(slots, index)})) - forward(batch)).max(-1)
    assert np.argwhere(moved > 0).tolist() == [[3, 1], [3, 2], [3, 3]]


def test_the_id_of_a_placeholder_is_never_looked_up(joined):
    model, _, forward = joined
    batch = media_batch(model.config)
    filled = np.any([part.index >= 0 for part in batch.media.values()], axis=0)
    outside = batch._replace(tokens=np.where(filled, VOCAB + 32000, batch.tokens))
    np.testing.assert_array_equal(forward(outside), forward(batch))


def test_an_index_past_a_row_s_features_does_not_borrow_another(joined):
    model, _, forward = joined
    batch = media_batch(model.config)
    batch.media["image"].index[0, 0] = 2 * model.config.slot_tokens["image"]
    result = forward(batch)
    assert np.isnan(result[0, 0]).all() and np.isfinite(result[1:]).all()


def test_decoding_after_a_prompt_with_media_equals_one_pass(joined):
    model, params, forward = joined
    batch = media_batch(model.config)
    media = {name: Media(part.slots, np.where(np.arange(8) < 6, part.index, -1)) for name, part in batch.media.items()}
    whole = as_batch(batch.tokens)._replace(media=media)
    prompt = as_batch(batch.tokens[:, :6])._replace(media={n: Media(p.slots, p.index[:, :6]) for n, p in media.items()})

    @jax.jit
    def cached(params):
        bound = bind(model, params)
        cache = bound(prompt, bound.empty_cache(8, 8))[1]
        return bound.logits(bound(as_batch(batch.tokens[:, 6:], positions=whole.positions[:, 6:]), cache)[0])

    assert_close(cached(params), forward(whole)[:, 6:])


def _gradient(model, batch):
    return jax.grad(lambda params: jnp.square(bind(model, params)(batch)[0] - 1).sum())


@pytest.mark.slow
def test_a_batch_with_empty_slots_gives_its_encoders_zero_gradients_and_no_nan():
    model = build(tiny_config(ONE_LAYER, tower("internvit")))
    empty = Media(np.zeros((8, 1, 8, 8, 3), np.uint8), np.full((8, 8), -1, np.int32))
    grads = jax.jit(_gradient(model, random_batch()._replace(media={"image": empty})))(initialize(specs(model), 0))
    for name, grad in grads.items():
        assert np.isfinite(grad).all() if matches("decoder", name) else not np.any(grad), name


@pytest.mark.parametrize(
    ("option", "value", "shape"),
    [
        ("remat_image", "full", "f32[16,5,12]"),
        ("remat_audio", "full", "f32[16,4,12]"),
        ("remat_projectors", True, "f32[16,5,20]"),
    ],
)
def test_each_part_is_rematerialised_alone(option, value, shape, capsys):
    config = tiny_config(ONE_LAYER, tower(), whisper(), {"model.image.projector.width": 20})
    batch, hidden_units = (
        media_batch(config.model, ["image", "audio"]),
        ("f32[16,5,12]", "f32[16,4,12]", "f32[16,5,20]"),
    )
    model = build(config.replace({"compute": ComputeConfig().replace({option: value})}))
    jax.ad_checkpoint.print_saved_residuals(lambda params: bind(model, params)(batch)[0].sum(), randomized(model))
    kept = capsys.readouterr().out
    assert [units for units in hidden_units if units not in kept] == [shape]


def test_radio_s_random_windows_lie_within_its_table_and_differ_by_tile():
    rows, columns = jax.jit(lambda: _random_window(row_keys(0, 0, jnp.arange(2000)), (2, 2), (101, 101)))()
    heights, widths = np.diff(rows)[:, 0] / 100, np.diff(columns)[:, 0] / 100
    assert min(rows.min(), columns.min()) >= 0 and max(rows.max(), columns.max()) <= 100.001
    assert 0.1**0.5 * 0.75 <= heights.min() < 0.28 and heights.max() == pytest.approx(1)
    assert 9 / 16 <= (widths / heights).min() < 0.6 and 1.7 < (widths / heights).max() <= 16 / 9


def test_radio_stretches_its_table_corner_to_corner_and_jitters_only_in_training():
    model = build(tiny_config(tower("radio", position_grid=5), {"model.image.width": 12}))
    radio = bind(model, randomized(model)).image.encoders[0]
    table = np.arange(25, dtype=np.float32)[:, None]
    still, jittered = jax.jit(lambda: [radio._positions(table, key) for key in (None, row_keys(0, 0, jnp.arange(2)))])()
    np.testing.assert_allclose(still[0, :, 0], [0, 2, 4, 10, 12, 14], atol=1e-5)
    assert jittered.shape == (2, 6, 1) and not np.allclose(*jittered)


def test_the_costs_of_a_tile_are_counted_by_what_trains():
    model, bare = build(tiny_config(tower(layers=3, feature_layer=-2))), build(tiny_config())
    patches, block, scores, projector = 48 * 8, 4 * 8 * 8 + 2 * 8 * 12, 2 * 8 * 5 * 5, 8 * 16 + 16 * 16
    forward = 2 * (4 * patches + 2 * (5 * block + scores))
    assert flops_per_slot(model, "image") == 3 * forward - 2 * 4 * patches + 6 * 5 * projector
    trainable = {name for name in specs(model) if matches("projector", name)}
    assert flops_per_slot(model, "image", trainable) == forward + 6 * 5 * projector
    assert flops_per_token(model, 8) == flops_per_token(bare, 8)
    assert flops_per_token(model, 8, slots={"image": 8}) == flops_per_token(bare, 8) + flops_per_slot(model, "image")
    assert count_parameters(model)[0] > count_parameters(bare)[0]
