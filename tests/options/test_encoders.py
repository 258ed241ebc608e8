"""What model.image.* and model.audio.* do to the model. test_media.py has what they do to the data."""

from functools import cache

import jax
import numpy as np
from pytest import approx

from lmc.model.parameters import bind
from tests.options.cases import TINY, cases, resolved, shown_by
from tests.options.probes import KEYS, calls, shapes, zeros
from tests.support import build

shown_by("test_a_pooled_frame_is_the_mean_of_the_same_tile_s_patches", "model.video.pool")
shown_by(
    "test_each_part_is_rematerialised_alone", "compute.remat_image", "compute.remat_audio", "compute.remat_projectors"
)

EYE, EAR = "--model.image.encoder", "--model.audio.encoder"
SIZES = "{0}.layers 1 {0}.width 8 {0}.heads 2 {0}.ffn_width 12"
MORE = "layers: 1, width: 8, heads: 2, ffn_width: 5"
TOWER = f"{EYE}.kind clip {SIZES.format(EYE)} {EYE}.patch 4 --model.image.height 8"  # 2 x 2 patches and a class token
WHISPER = f"{EAR}.kind whisper {SIZES.format(EAR)} --model.audio.seconds 0.08"
T, W = "image.encoders.0.", "audio.encoders.0."


def shared_parameters(part):
    encoder, projector, block = f"--model.{part}.encoder", f"--model.{part}.projector", f"{part}.encoders.0.blocks"
    hidden, last = f"{part}.projector.hidden", f"{part}.projector.output"
    return {
        f"{encoder}.layers 2": {f"{block}.1.ffn.up.kernel": (8, 12), f"{block}.2.ffn.up.kernel": None},
        f"{encoder}.width 6": {f"{block}.0.ffn.up.kernel": (6, 12), f"{hidden}.kernel": (6, 16)},
        f"{encoder}.heads 4": {f"{block}.0.attention.query.kernel": (8, 4, 2)},
        f"{encoder}.ffn_width 5": {f"{block}.0.ffn.up.kernel": (8, 5)},
        f"{projector}.kind affine": {f"{hidden}.kernel": None, f"{last}.kernel": (8, 16)},
        f"{projector}.width 5": {f"{hidden}.kernel": (8, 5), f"{last}.kernel": (5, 16)},
        f"{projector}.bias false": {f"{hidden}.bias": None, f"{last}.bias": None},
    }


@cases(
    shared_parameters("image")
    | shared_parameters("audio")
    | {
        f"{EYE}.kind siglip": {T + "class_tokens": None, T + "first_norm.scale": None, T + "last_norm.scale": (8,)},
        f"{EYE}.patch 2": {T + "patches.kernel": (3 * 2 * 2, 8), T + "position_table": (1 + 4 * 4, 8)},
        f"{EYE}.class_tokens 3": {T + "class_tokens": (3, 8), T + "position_table": (3 + 2 * 2, 8)},
        f"{EYE}.position_grid 5": {T + "position_table": (1 + 5 * 5, 8)},
        f"{EYE}.first_norm false": {T + "first_norm.scale": None},
        f"{EYE}.final_norm true": {T + "last_norm.scale": (8,)},
        f"{EYE}.patch_bias true": {T + "patches.bias": (8,)},
        f"{EYE}.qkv_bias false": {T + "blocks.0.attention.key.bias": None, T + "blocks.0.attention.out.bias": (8,)},
        f"{EYE}.qk_norm true": {T + f"blocks.0.attention.{name}_norm.scale": (2, 4) for name in ("query", "key")},
        f"{EYE}.layer_scale true": {T + "blocks.0.attention_gain": (8,), T + "blocks.0.ffn_gain": (8,)},
        f"{EYE}.drop_class_tokens --model.image.pixel_shuffle 2": {"image.projector.hidden.kernel": (2 * 2 * 8, 16)},
        f"--model.image.more_encoders '{{kind: dinov2, patch: 8, {MORE}}}'": {
            "image.encoders.1.blocks.0.ffn.up.kernel": (8, 5)
        },
        f"--model.audio.more_encoders '{{kind: whisper, {MORE}}}'": {"audio.encoders.1.blocks.0.ffn.up.kernel": (8, 5)},
        f"{EAR}.positions 7": {W + "position_table": (7, 8)},
        "--model.audio.mels 5": {W + "first_conv.kernel": (3 * 5, 8)},
    },
    f"{TINY} {TOWER} {WHISPER}",
)
def test_parameters(case):
    case.assert_shown(shapes)


@cases({f"{EAR}.kind whisper": {W + "blocks.5.ffn.up.kernel": (512, 2048), W + "position_table": (1500, 512)}}, TINY)
def test_a_kind_turns_its_sense_on(case):
    case.assert_shown(shapes)


# Each list has the encoder's calls, then the projector's, then the decoder's.
@cases(
    {
        f"{EYE}.activation relu": {"activation": ["relu", "gelu", "gelu_tanh"]},
        "--model.image.projector.activation relu": {"activation": ["quick_gelu", "relu", "gelu_tanh"]},
        f"{EYE}.norm rms": {"norm": ["rms"] * 3 + ["layer"] * 3},
        "--model.image.projector.norm rms": {"norm": ["layer"] * 3 + ["rms"] + ["layer"] * 3},
        "--compute.encoder_attention plain": {"kernel": ["plain", "blockwise"]},
        f"{EYE}.norm_eps 0.5": {"eps": [0.5] * 3 + [1e-5] * 3},
        f"{EYE}.dropout 0.3": {"attention dropout": [0.3, 0], "branch dropout": [0.3, 0.3, 0, 0]},
        f"{EYE}.layers 3 {EYE}.feature_layer -2": {"activation": ["quick_gelu"] * 2 + ["gelu", "gelu_tanh"]},
    },
    f"{TINY} {TOWER}",
)
def test_operations_of_sight(case):
    case.assert_shown(calls)


@cases(
    {
        "--model.audio.projector.activation relu": {"activation": ["gelu"] * 3 + ["relu", "gelu_tanh"]},
        "--model.audio.projector.norm rms": {"norm": ["layer"] * 3 + ["rms"] + ["layer"] * 3},
        f"{EAR}.dropout 0.3": {"attention dropout": [0.3, 0], "branch dropout": [0.3, 0.3, 0, 0]},
        f"{EAR}.feature_layer 0": {"norm": ["layer"] * 3, "attention dropout": [0]},
    },
    f"{TINY} {WHISPER}",
)
def test_operations_of_hearing(case):
    case.assert_shown(calls)


@cache
def embedded(*words):
    """Of two orange tiles. A patch holds its place in a table of 3 x 3, and then its colour."""
    model = build(resolved(*words))
    params = zeros(model)
    params[T + "position_table"][1:, 0] = range(9)
    params[T + "patches.kernel"][[0, 16, 32], [1, 2, 3]] = 1
    tiles = np.full((2, 8, 8, 3), [255, 102, 0], np.uint8)
    first, second = jax.device_get(jax.jit(lambda: bind(model, params).image.tiles(tiles, KEYS[:2]))())
    facts = {"places": first[-4:, 0].tolist(), "colour": first[-1, 1:4].tolist()}
    return facts | {"tokens": len(first), "alike in training": bool((first == second).all())}


@cases(
    {
        f"{EYE}.std 1 1 1 {EYE}.mean 0.5 0.1 0.2": {"colour": approx([0.5, 0.3, -0.2])},
        f"{EYE}.mean 0 0 0 {EYE}.std 2 4 1": {"colour": approx([0.5, 0.1, 0])},
        f"{EYE}.position_resize corners": {"places": approx([0, 2, 6, 8])},
        f"{EYE}.position_resize bilinear": {"places": approx([1, 2.5, 5.5, 7])},
        f"{EYE}.position_jitter true": {"alike in training": False},
        f"{EYE}.drop_class_tokens": {"tokens": 4},
    },
    f"{TINY} {TOWER} {EYE}.feature_layer 0 {EYE}.first_norm false {EYE}.position_grid 3",
)
def test_patches(case):
    case.assert_shown(embedded)
