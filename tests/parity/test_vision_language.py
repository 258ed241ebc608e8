"""SmolVLM and LLaVA go back to transformers, whole or as adapters."""

import dataclasses
import json

import numpy as np
import pytest

import lmc
from lmc.data.records import Record
from lmc.data.tokenizers import BYTES, END
from lmc.inference.serving import Served
from lmc.model.adapters import is_adapter
from lmc.weights.huggingface.export import export
from lmc.weights.opening import open_model
from lmc.weights.source import BaseRef
from tests.exports import edit_json, edit_tensors, in_memory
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


def their_adapter(tmp_path, options, settings):
    """Saved by PEFT to `adapter`, on a base in `base`, with trained-looking values."""
    import peft
    import torch
    import transformers

    export(in_memory(options, tokenizer=TOKENIZER)[0], tmp_path / "base")
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.get_peft_config({"peft_type": "LORA"} | settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    return model


ALL = {"target_modules": "all-linear", "r": 2}
IA3 = {"peft_type": "IA3", "target_modules": ["k_proj", "v_proj", "fc2"], "feedforward_modules": ["fc2"]}
THEIRS = {
    "smolvlm-dora": (WHOLE, ALL | {"use_dora": True}),
    "llava-bias": (LLAVA, ALL | {"lora_bias": True, "bias": "all", "rank_pattern": {"fc1": 3}}),
    "llava-ia3": (LLAVA, IA3 | {"modules_to_save": ["multi_modal_projector"]}),
    "dinov2": (DECODER | tower("dinov2", ffn_width=16, feature_layer=1), ALL),
    "whole-tower": (LLAVA, {"target_modules": ["up_proj"], "modules_to_save": ["vision_tower"]}),
}


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("case", THEIRS)
def test_adapters_on_the_tower_and_the_projector_come_in_and_go_out(tmp_path, picture, case):
    import peft
    import transformers

    theirs, base = their_adapter(tmp_path, *THEIRS[case]), tmp_path / "base"
    assert_alike(tmp_path / "adapter", theirs, base, picture)
    assert export(open_model(tmp_path / "adapter"), tmp_path / "again")[1:] == ("peft", [])
    again = transformers.AutoModelForImageTextToText.from_pretrained(base)
    assert_alike(tmp_path / "adapter", peft.PeftModel.from_pretrained(again, tmp_path / "again"), base, picture)


def test_a_llava_adapter_may_have_the_names_of_transformers_4(tmp_path, picture):
    def renamed(name):
        name = name.replace("model.language_model.", "language_model.model.").replace("model.multi", "multi")
        return name.replace("model.vision_tower.", "vision_tower.vision_model.")

    theirs = their_adapter(tmp_path, LLAVA, {"target_modules": ["q_proj", "v_proj", "linear_1"]})
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", lambda held: {renamed(n): held[n] for n in held})
    assert_alike(tmp_path / "adapter", theirs, tmp_path / "base", picture)


def test_an_adapter_keeps_its_own_tiles_and_names_what_peft_cannot_change(tmp_path, picture):
    theirs = their_adapter(tmp_path, TILED, ALL)
    source = open_model(tmp_path / "adapter")

    def exported(name, source, changes):
        return export(dataclasses.replace(source, model=source.model.replace(changes)), tmp_path / name)[1:]

    assert exported("nine", source, {"image.max_tiles": 9}) == ("peft", [])
    assert open_model(tmp_path / "nine").model.image.max_tiles == 9
    assert_alike(tmp_path / "nine", theirs, tmp_path / "nine", picture)
    assert exported("eps", source, {"image.encoder.norm_eps": 0.1}) == (
        "lmc",
        ["another vision_config than its base's"],
    )
    noted = {"video.frames": 3, "max_positions": 200}
    assert exported("noted", source, noted) == ("peft", [])
    export(open_model(tmp_path / "noted"), tmp_path / "merged", merge=True)
    for name in ("noted", "merged"):
        assert open_model(tmp_path / name).model.flat().items() >= noted.items()
    on_text = dataclasses.replace(source, base_model=in_memory(DECODER)[0].model)
    assert exported("text", on_text, {}) == ("lmc", ["a vision tower that its base lacks"])


@pytest.mark.parametrize("options", [TILED, LLAVA], ids=["smolvlm", "llava"])
def test_the_processor_of_a_model_in_a_named_format_takes_lists_of_parts(tmp_path, picture, options):
    import transformers

    source, out = in_memory(options, tokenizer=TOKENIZER)[0], tmp_path / "out"
    export(dataclasses.replace(source, prompting={"dataset": "chat", "prompt_format": "plain"}), out)
    parts = [{"type": "text", "text": "a"}, {"type": "image", "path": picture}, {"type": "text", "text": "b"}]
    turns = [{"role": "system", "content": [{"type": "text", "text": "c"}]}, {"role": "user", "content": parts}]
    processor = transformers.AutoProcessor.from_pretrained(out)
    [ids] = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True)
    record = Record("the question", {"messages": turns})
    (out / "vocabulary.json").unlink()  # which has no template
    for layout in ("plain", "template"):
        prompt = Served(open_model(out), {"mesh.data": 1, "data.prompt_format": layout}).prompt(record)
        assert list(prompt.ids) == [0 if n == processor.image_token_id else n for n in ids]
    assert processor.apply_chat_template([{"role": "user", "content": "a"}]) == "User:\na\n"
