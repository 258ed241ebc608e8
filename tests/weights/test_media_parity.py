"""Encoders and whole vision-language models give what transformers gives."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmc.batch import Media
from lmc.config import Config
from lmc.config.resolve import resolve
from lmc.data.records import Record
from lmc.data.tokenizers import BYTES
from lmc.inference.generation import Decoding
from lmc.inference.serving import Served
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.tokenizer import tokenizer_files
from lmc.weights.init_base import apply_base
from lmc.weights.init_params import initial_params
from lmc.weights.loading import abstract_params, load_weights
from lmc.weights.opening import open_model
from lmc.weights.source import Source
from tests.modalities import tower
from tests.support import LLAMA, TINY, as_batch, build, logits, randomized, tiny_config

parity = pytest.mark.parity
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 12, "patch_size": 4}
WIDE = VIT | {"intermediate_size": 24}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 260}
INTERN = {"use_qk_norm": True, "norm_type": "rms_norm"}
RADIO = {"max_img_size": 20, "num_cls_tokens": 2, "num_registers": 1}
TOWERS = {
    "clip": ("CLIPVisionModel", WIDE),
    "siglip": ("SiglipVisionModel", WIDE),
    "internvit": ("InternVLVisionModel", WIDE | INTERN),
    "internvit-300m": ("InternVLVisionModel", WIDE | {"attention_bias": True, "use_mean_pooling": False}),
    "radio": ("RadioModel", VIT | RADIO),
    "dinov2": ("Dinov2Model", VIT | {"mlp_ratio": 2}),
}


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def photograph():
    """Grace Hopper's portrait, which matplotlib ships."""
    from matplotlib import cbook

    return str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


@pytest.fixture
def saved(torch, transformers, tmp_path):
    """Builds a model of transformers with no weight at 0 or 1, and saves it in `tmp_path`."""

    def make(name, settings, **saving):
        kind = getattr(transformers, name)
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings)).eval()
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
        model.save_pretrained(tmp_path, **saving)
        return model

    return make


def encoder_of(modality, ref, **options):
    """The config of a run that takes an encoder from `ref`, and that encoder as a function of its slots."""
    options = {f"model.{modality}.{name.replace('__', '.')}": value for name, value in options.items()}
    config = Config().replace(TINY | options | {f"init.{modality}": [str(ref)], "init.allow_missing_projector": True})
    config = resolve(apply_base(config)[0], vocab_size=8, steps_per_epoch=None, accelerator=False)
    model = build(config)
    params = initial_params(config, model, None, abstract_params(model, None))

    def features(slots, dtype="float32"):
        """lmc has no float64, so for that the name float32 is made to stand for it while the encoder is traced."""
        run = jax.jit(lambda params, slots: bind(model, params).readers()[modality][0](slots, None))
        with jax.enable_x64(dtype == "float64"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(jnp, "float32", getattr(jnp, dtype))
            patch.setattr(getattr(model, modality).encoders[0], "dtype", jnp.dtype(dtype))
            return np.asarray(run({name: value.astype(dtype) for name, value in params.items()}, slots))

    return getattr(config.model, modality), features


def pixel_values(torch, pixels, image, dtype="float32"):
    """RADIO normalises its input itself."""
    encoder = image.encoders[0]
    values = pixels / 255 if encoder.kind == "radio" else (pixels / 255 - encoder.mean) / encoder.std
    return torch.tensor(values.astype(dtype)).permute(0, 3, 1, 2)


def random_pixels(image, count=2):
    return np.random.default_rng(0).integers(0, 256, (count, *image.shape, 3), np.uint8)


def assert_within(ours, theirs, tolerance):
    error = np.abs(ours - theirs.numpy()).max()
    print(f"largest error {error:.1e}")
    assert ours.shape == theirs.shape and error <= tolerance


@parity
@pytest.mark.parametrize("name", TOWERS)
def test_a_tiny_tower_gives_transformers_features(name, saved, torch, tmp_path):
    theirs = saved(*TOWERS[name])
    image, ours = encoder_of("image", tmp_path)
    pixels = random_pixels(image)
    assert_within(ours(pixels), theirs(pixel_values(torch, pixels, image)).last_hidden_state, 1e-4)


@parity
@pytest.mark.parametrize("name", ["clip", "dinov2", "radio"])
def test_an_inner_layer_agrees_on_tiles_of_another_shape(name, saved, torch, tmp_path):
    theirs = saved(*TOWERS[name])
    image, ours = encoder_of("image", tmp_path, height=8, width=28, encoder__feature_layer=-2)
    pixels, resizing = random_pixels(image), {"interpolate_pos_encoding": True} if name == "clip" else {}
    layers = theirs(pixel_values(torch, pixels, image), output_hidden_states=True, **resizing).hidden_states
    assert_within(ours(pixels), layers[-2], 1e-4)


@parity
def test_radio_loads_without_the_layer_scales_that_its_published_files_lack(saved, torch, transformers, tmp_path):
    saved(*TOWERS["radio"])
    file = tmp_path / "model.safetensors"
    save_file({name: value for name, value in load_file(file).items() if "layer_scale" not in name}, file)
    theirs, (image, ours) = transformers.RadioModel.from_pretrained(tmp_path), encoder_of("image", tmp_path)
    pixels = random_pixels(image)
    assert_within(ours(pixels), theirs(pixel_values(torch, pixels, image)).last_hidden_state, 1e-4)


@parity
def test_a_tower_is_found_beside_clip_s_text_encoder(saved, torch, tmp_path):
    theirs = saved("CLIPModel", {"vision_config": WIDE, "text_config": TEXT}).vision_model
    image, ours = encoder_of("image", tmp_path)
    pixels = random_pixels(image)
    assert_within(ours(pixels), theirs(pixel_values(torch, pixels, image)).last_hidden_state, 1e-4)


@parity
def test_a_tiny_whisper_gives_transformers_features(saved, torch, tmp_path):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 24}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    theirs = saved("WhisperModel", settings | {"d_model": 16, "num_mel_bins": 6, "max_source_positions": 10}).encoder
    audio, ours = encoder_of("audio", tmp_path)
    spectrograms = np.random.default_rng(0).standard_normal((2, audio.frames, 6), np.float32)
    assert_within(ours(spectrograms), theirs(torch.tensor(spectrograms).transpose(1, 2)).last_hidden_state, 1e-4)


@parity
def test_a_new_whisper_starts_with_whisper_s_sinusoids(transformers):
    model = build(tiny_config({"model.audio.encoder.kind": "whisper"}))
    name = "audio.encoders.0.position_table"
    table = initial_params(Config(), model, None, {name: abstract_params(model, None)[name]})[name]
    assert_within(np.asarray(table), transformers.models.whisper.modeling_whisper.sinusoids(1500, 512), 2e-4)


def two_pictures(model, placeholder):
    """Ids as transformers takes them, and the same row as a batch of ours."""
    count, pixels = model.slot_tokens["image"], random_pixels(model.image)
    ids = np.array([[5, *[placeholder] * count, 6, 7, *[placeholder] * count, 8, 9]])
    index = np.where(ids == placeholder, np.cumsum(ids == placeholder) - 1, -1).astype(np.int32)
    return ids, pixels, as_batch(ids)._replace(media={"image": Media(pixels[None], index)})


@parity
@pytest.mark.parametrize(
    ("vision", "settings", "saving"),
    [
        ("clip_vision_model", {}, {}),
        (
            "siglip_vision_model",
            {"vision_feature_select_strategy": "full", "vision_feature_layer": -1, "multimodal_projector_bias": False},
            {"save_original_format": False},
        ),
    ],
)
def test_a_tiny_llava_gives_transformers_logits(vision, settings, saving, saved, torch, tmp_path):
    parts = {"vision_config": WIDE | {"model_type": vision}, "text_config": TEXT | {"model_type": "llama"}}
    theirs = saved("LlavaForConditionalGeneration", parts | settings | {"image_token_index": 259}, **saving)
    for name, content in tokenizer_files(BYTES, None).items():
        (tmp_path / name).write_bytes(content)
    model, params = load_weights(open_model(str(tmp_path)))
    ids, pixels, batch = two_pictures(model.config, 259)
    wanted = theirs(input_ids=torch.tensor(ids), pixel_values=pixel_values(torch, pixels, model.config.image)).logits
    assert_within(logits(model, params, batch), wanted, 1e-4)


@parity
@pytest.mark.parametrize(
    "options",
    [
        LLAMA | tower("clip", layers=2, feature_layer=-2, drop_class_tokens=True) | {"model.rope.pairing": "adjacent"},
        LLAMA | tower("siglip", feature_layer=-1) | {"model.tie_embeddings": True, "model.image.resize": "crop"},
        LLAMA | tower("dinov2", ffn_width=16, feature_layer=1, position_grid=3),
    ],
    ids=["clip", "siglip", "dinov2"],
)
def test_an_exported_llava_answers_alike_in_transformers(options, torch, transformers, photograph, tmp_path):
    from PIL import Image

    config = tiny_config(options, {"model.layers": 1, "model.max_positions": 64}, vocab_size=256)
    model = Decoder(config.model)
    params = randomized(model)
    source = Source("ours", config.model, config.adapter, BYTES, lambda wanted: {n: params[n] for n in wanted}, str)
    assert export(source, tmp_path / "out").format == "transformers"
    theirs, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())

    inputs = transformers.AutoProcessor.from_pretrained(tmp_path / "out")(
        text="a<image>bc", images=Image.open(photograph), return_tensors="pt"
    )
    ids, image = inputs["input_ids"].numpy(), config.model.image
    assert (ids == json.loads((tmp_path / "out/config.json").read_text())["image_token_index"]).sum() == image.tokens()
    index = np.where(ids == 256, np.cumsum(ids == 256) - 1, -1).astype(np.int32)
    batch = as_batch(ids)._replace(media={"image": Media(tile_of(photograph, image)[None], index)})
    assert_within(logits(model, params, batch), theirs(**inputs).logits[..., :256], 1e-4)


def tile_of(path, image):
    from PIL import Image

    from lmc.data.media.image import fit

    return fit(Image.open(path), image)[None]


def assert_only_rounding_differs(ours, slots, exact):
    """Trained encoders magnify rounding: in a few tokens, either library's float32 is off by about 1e-3, and by how
    much depends on the CPU. So the functions are compared in float64, and float32 is held to its average error."""
    assert_within(ours(slots, "float64"), exact, 1e-9)
    error = np.sqrt(np.mean((ours(slots) - exact.numpy()) ** 2))
    print(f"root mean square error in float32 {error:.1e}")
    assert error <= 1e-4


@parity
def test_real_siglip_gives_transformers_features_of_a_photograph(torch, transformers, photograph):
    from PIL import Image

    name = "google/siglip-base-patch16-224"
    inputs = transformers.SiglipImageProcessorPil.from_pretrained(name)(Image.open(photograph), return_tensors="pt")
    image, ours = encoder_of("image", name)
    pixels = pixel_values(torch, tile := tile_of(photograph, image), image, "float64")
    assert_within(pixels.numpy(), inputs["pixel_values"], 1e-6)
    theirs = transformers.SiglipVisionModel.from_pretrained(name, dtype=torch.float64)
    assert_only_rounding_differs(ours, tile, theirs(pixels).last_hidden_state)


@parity
def test_real_whisper_gives_transformers_features_of_a_clip_and_its_padding(torch, transformers):
    from lmc.data.media.spectrogram import spectrograms

    name, time = "openai/whisper-tiny", np.arange(32000) / 16000
    clip = 0.3 * np.sin(2 * np.pi * 300 * time * (1 + time)) + 0.01 * np.random.default_rng(0).standard_normal(32000)
    clip = clip.astype(np.float32)
    inputs = transformers.WhisperFeatureExtractor.from_pretrained(name)(clip, sampling_rate=16000, return_tensors="pt")
    audio, ours = encoder_of("audio", name)
    window = spectrograms(clip, len(clip), audio)
    assert_within(window, inputs["input_features"].transpose(1, 2), 1e-4)
    theirs = transformers.WhisperModel.from_pretrained(name, dtype=torch.float64).encoder
    assert_only_rounding_differs(ours, window, theirs(torch.tensor(window).double().transpose(1, 2)).last_hidden_state)


@parity
def test_smolvlm_gives_transformers_greedy_answer_about_a_photograph(torch, transformers, photograph):
    from PIL import Image

    across = 2  # four tiles and the whole picture cost a third of SmolVLM's own setting
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is this person wearing?"
    processor = transformers.AutoProcessor.from_pretrained(name)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text, size = processor.apply_chat_template([turn], add_generation_prompt=True), {"longest_edge": 512 * across}
    inputs = processor(text=text, images=[Image.open(photograph)], images_kwargs={"size": size}, return_tensors="pt")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    wanted = theirs.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    del theirs

    source = open_model(name)
    assert source.model.image.max_tiles == 16
    source = dataclasses.replace(source, model=source.model.replace({"image.max_tiles": across**2}))
    served = Served(source, {"mesh.data": 1})
    turns = [{"from": "human", "value": f"<image>{question}"}]
    prompt = served.prompt(Record("the question", {"conversations": turns, "image": photograph}))
    assert list(prompt.ids) == [0 if n == processor.image_token_id else n for n in inputs["input_ids"][0].tolist()]
    [reply] = served.generate([prompt], Decoding(max_new_tokens=16))
    print(reply.text)
    assert reply.text.strip() == processor.decode(wanted, skip_special_tokens=True).strip()
