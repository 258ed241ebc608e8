"""Prompts and pixels as transformers' processors make them, for templates that take a turn as a list of parts."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lmc.config import Config
from lmc.config.media import CLIP_COLOURS, AudioConfig
from lmc.data.media.spectrogram import spectrograms
from lmc.data.prompts import Prompter
from lmc.data.records import Record
from lmc.data.tokenizers import load_tokenizer
from lmc.inference.generation import prefill_batch
from tests.data.media.making import beep, chat, encoded, folder, grey, opened, texts
from tests.data.samples import subword_tokenizer
from tests.modalities import tower

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Lays a chat out as LLaVA 1.5 does: pictures first, a space after each turn, and neither start nor end token.
LLAVA = (
    "{% for turn in messages %}{{ turn.role | upper }}: "
    "{% for part in turn.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


def ours(options, tokenizer, picture, question):
    """The ids, with the tokenizer's <image> wherever a feature stands, and the tiles."""
    config = Config().replace(options | {"model.max_positions": 4096})
    record = Record("", chat(question, image=encoded(picture)))
    batch = prefill_batch([Prompter(config.model, config.data, tokenizer).prompt(record, Path())])
    ids = np.where(batch.media["image"].index >= 0, tokenizer.specials["<image>"], batch.tokens)[batch.segments > 0]
    return ids.tolist(), batch.media["image"].slots[0]


def theirs(processor, picture, question):
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    made = processor(text=text, images=[picture], return_tensors="np")
    pixels = made["pixel_values"]
    return made["input_ids"][0].tolist(), pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)


def test_a_template_places_the_pictures_and_answers_learn_to_end(tmp_path):
    tokenizer = load_tokenizer(subword_tokenizer(tmp_path / "tokenizer", "bpe", LLAVA))
    records = [chat("the cat\n<image>", "sat", "<audio>on", "a mat", image="a.png", audio="a.wav"), chat("the", "cat")]
    data = opened(folder(tmp_path / "data", records, a_png=grey(1), a_wav=beep()), given=tokenizer)
    start, end = tokenizer.decode(tokenizer.start_ids), tokenizer.decode([tokenizer.eos_id])
    assert [text.replace(end, "$").replace("[ ", " [").removeprefix(start) for text in texts(data)] == [
        "USER: <image: 4 tokens>\nthe cat ASSISTANT: [sat$]USER: <audio: 3 tokens>on ASSISTANT: [a mat$]",
        "USER: the ASSISTANT: [cat$]",
    ]


@pytest.mark.parity
@pytest.mark.parametrize("size", [(64, 48), (37, 91), (28, 28)])
def test_llava_prompts_and_pixels_match_transformers(tmp_path, size):
    import transformers

    tokenizer = load_tokenizer(subword_tokenizer(tmp_path, "sentencepiece", LLAVA)).with_tokens(["<image>"])
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    processor = transformers.LlavaProcessor(
        pictures, transformers.AutoTokenizer.from_pretrained(tmp_path), 14, "default", LLAVA, "<image>", 1
    )
    options = tower(patch=14, drop_class_tokens=True) | {"model.image.height": 28, "model.image.resize": "crop"}
    ids, tiles = ours(options, tokenizer, noise(size), "<image>\nthe cat")
    expected, pixels = theirs(processor, noise(size), "the cat")
    assert ids == expected and tokenizer.start_ids
    np.testing.assert_allclose((tiles / 255 - CLIP_COLOURS["mean"]) / CLIP_COLOURS["std"], pixels, atol=1e-5)


@pytest.mark.parity
@pytest.mark.parametrize(("size", "side"), [((640, 480), 4), ((101, 333), 2), ((1001, 3), 2), ((300, 200), 1)])
def test_smolvlm_prompts_and_pixels_match_transformers(size, side):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": side * 512})
    image = {"height": 512, "pixel_shuffle": 4, "resample": "lanczos", "thumbnail": True, "max_tiles": side**2}
    image |= {"tiling": "smolvlm", "wrapper": "smolvlm"}
    options = tower("siglip", patch=16) | {f"model.image.{name}": value for name, value in image.items()}
    ids, tiles = ours(options, load_tokenizer(SMOLVLM), noise(size), "What is this?")
    expected, pixels = theirs(processor, noise(size), "What is this?")
    assert ids == expected
    np.testing.assert_allclose(tiles / 127.5 - 1, pixels, atol=1e-5)


@pytest.mark.parity
@pytest.mark.parametrize("mels", [80, 128])
def test_spectrograms_match_whispers(mels):
    import transformers

    samples = (np.random.default_rng(0).standard_normal(24_000) * np.linspace(0, 0.3, 24_000)).astype(np.float32)
    expected = transformers.WhisperFeatureExtractor(mels)(samples, sampling_rate=16000, return_tensors="np")
    features = spectrograms(samples, len(samples), AudioConfig(mels=mels))
    np.testing.assert_allclose(features.swapaxes(1, 2), expected["input_features"], atol=1e-4)
