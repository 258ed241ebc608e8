"""SmolVLM and LLaVA go back to transformers, whole or as adapters."""

import dataclasses
import json

import numpy as np
import pytest

import lmc
from lmc.data.tokenizers import BYTES, END
from lmc.model.adapters import is_adapter
from lmc.weights.huggingface.export import export
from lmc.weights.loading import open_model
from lmc.weights.source import BaseRef
from tests.exports import edit_json, in_memory
from tests.modalities import tower
from tests.parity.reference import assert_match
from tests.support import LLAMA

pytestmark = pytest.mark.parity

TOKENIZER = BYTES.with_tokens([END, "<image>", "<fake_token_around_image>", "<end_of_utterance>"])
DECODER = LLAMA | {"model.layers": 1, "model.max_positions": 128}
WHOLE = DECODER | tower("siglip") | {"model.image.wrapper": "smolvlm", "model.image.pixel_shuffle": 2}
WHOLE |= {"model.image.projector.kind": "affine", "model.image.projector.bias": False}
TILED = WHOLE | {"model.image.tiling": "smolvlm", "model.image.max_tiles": 4, "model.image.thumbnail": True}
LLAVA = DECODER | tower("clip", feature_layer=-1, drop_class_tokens=True)
LORA = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.targets": ("attention", "ffn")}


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    from PIL import Image

    path = tmp_path_factory.mktemp("picture") / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(path)
    return str(path)


def assert_alike(ours, theirs, folder, picture):
    """Each side makes its own tokens and tiles."""
    import torch
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text="User:\na<image>b\nAssistant:\n", images=[Image.open(picture)], return_tensors="pt")
    record = {"conversations": [{"from": "human", "value": "a<image>b"}], "image": picture}
    with torch.no_grad():
        expected = theirs.eval()(**inputs).logits[0].numpy()
    assert_match(lmc.forward(lmc.load_model(ours, {"mesh.data": 1}), record).logits, expected)


@pytest.mark.parametrize("options", [TILED, WHOLE | {"model.tie_embeddings": True}], ids=["tiled", "whole"])
def test_transformers_loads_an_exported_smolvlm(tmp_path, picture, options):
    import transformers

    source, folder = in_memory(options, tokenizer=TOKENIZER)[0], tmp_path / "out"
    assert export(source, folder)[1:] == ("transformers", [])
    theirs, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert theirs.generation_config.eos_token_id == TOKENIZER.eos_id
    assert_alike(folder, theirs, folder, picture)

    edit_json(folder / "config.json", model_type="smolvlm")
    edit_json(folder / "processor_config.json", video_processor={"num_frames": 3})
    export(open_model(folder), tmp_path / "second")
    second = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "second")
    assert type(second).__name__ == "SmolVLMForConditionalGeneration"
    assert json.loads((tmp_path / "second/video_preprocessor_config.json").read_text()) == {"num_frames": 3}
    assert_alike(folder, second, folder, picture)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("options", [TILED, LLAVA], ids=["smolvlm", "llava"])
def test_peft_loads_an_adapter_on_a_vision_language_model(tmp_path, monkeypatch, picture, options):
    import peft

    export(in_memory(options, tokenizer=TOKENIZER)[0], tmp_path / "base")
    base, out = open_model(tmp_path / "base"), tmp_path / "adapter"
    source, params = in_memory(options, LORA, {"init.base": base.name}, tokenizer=TOKENIZER)
    own = frozenset(filter(is_adapter, params))
    source = dataclasses.replace(source, base=BaseRef(base.name, None, base.fingerprint()), names=own)
    assert export(source, out)[1:] == ("peft", [])
    export(source, tmp_path / "merged", merge=True)
    monkeypatch.chdir(out)  # from where PEFT follows the base's relative path
    theirs = peft.AutoPeftModel.from_pretrained(out)
    assert_alike(tmp_path / "merged", theirs, out, picture)
    assert_alike(out, theirs, out, picture)
