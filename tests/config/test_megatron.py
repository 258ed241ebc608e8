"""The flags of Megatron's LLaVA and MIMO trainers, and the checks on media options."""

import logging

import pytest

from lmc.config.files import dump_config, parse_saved_config
from lmc.config.megatron import LANGUAGE_MODELS
from lmc.config.resolve import resolve
from lmc.errors import UserError
from tests.support import load_config

INTERN = "--vision-model-type internvit --img-h 448 --img-w 448 --patch-dim 14 --disable-vision-class-token"


def load(line):
    return load_config(line.split())


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("--vision-model-type clip --img-h 336 --patch-dim 14", {"image": 577, "video": 577}),
        ("--vision-model-type radio --img-h 224 --img-w 448", {"image": 400, "video": 400}),
        (f"{INTERN} --pixel-shuffle", {"image": 256, "video": 256}),
        ("--model-provider mock --image-seq-length 197", {"image": 197, "video": 197}),
        ("--model-provider video_llava_vlm", {"image": 576, "video": 144}),
        ("--model-provider llava_avlm", {"image": 576, "video": 576, "audio": 1500}),
    ],
)
def test_slots_take_the_reference_s_numbers_of_tokens(line, tokens):
    assert load(line).model.slot_tokens == tokens


def test_a_clip_keeps_the_features_that_its_length_needs_and_no_more_than_its_window():
    audio = load("--model-provider llava_avlm").model.audio
    assert [len(audio.kept(16000 * seconds)) for seconds in (1, 10, 30)] == [51, 501, 1500]


def test_the_flags_of_a_llava_script_set_their_options():
    config = load(
        f"--language-model-type llama3.1_8b {INTERN} --pixel-shuffle --use-tiling --max-num-tiles 6 --use-thumbnail "
        "--use-tile-tags --num-frames 4 --seq-length 261 --decoder-seq-length 3200 --max-position-embeddings 1024 "
        "--freeze-LM --freeze-ViT --recompute-granularity selective --recompute-vision --position-embedding-type rope "
        "--rotary-base 600000 --rotary-percent 0.5 --use-rope-scaling --untie-embeddings-and-output-weights "
        "--special-tokens <image> --save out --allow-missing-vision-projection-checkpoint --image-tag-type nvlm "
        "--tensor-model-parallel-size 4 --encoder-tensor-model-parallel-size 2 "
        "--encoder-pipeline-model-parallel-size 1"
    )
    wanted = {
        "model.ffn_width": 14336,
        "model.image.projector.norm": "layer",
        "model.image.tiling": "aspect",
        "model.image.max_tiles": 6,
        "model.image.wrapper": "nvlm",
        "model.video.frames": 4,
        "model.max_positions": 3200,
        "model.rope.dim": 64,
        "model.rope.base": 6e5,
        "model.rope.factor": 8,
        "model.tie_embeddings": False,
        "data.length": 3200,
        "optim.freeze": ("decoder", "image.encoders"),
        "compute.remat": "matmuls",
        "compute.remat_image": "matmuls",
        "run.dir": "out",
    }
    assert {name: config.flat()[name] for name in wanted} == wanted


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_every_decoder_type_has_a_projector_and_survives_being_saved(kind):
    config = resolve(load(f"--language-model-type {kind}"), vocab_size=9, steps_per_epoch=None, accelerator=False)
    assert config.model.image.projector.width and config.model.image.encoder.layers == 24
    assert parse_saved_config(dump_config(config), "config.yaml").model.flat() == config.model.flat()


def test_a_model_of_text_alone_saves_no_options_of_media():
    assert "encoder:" not in dump_config(load(""))


def test_sizes_and_schedules_override_a_provider_s():
    config = load("--model-provider llava_vlm --num-layers 2 --hidden-size 64 --train-iters 5 --no-freeze-LM")
    assert (config.model.layers, config.model.width, config.optim.warmup_steps) == (2, 64, None)
    assert (config.data.dataset, config.optim.freeze) == ("mock", ("image.encoders",))
    assert load("--model-provider llava_vlm --dataset-provider llava_vlm --data-path x").data.dataset == "webdataset"


def test_pretrained_parts_replace_a_provider_s_sizes():
    config = load("--model-provider llava_vlm --language-model-checkpoint a --vision-huggingface-model-name-or-path b")
    given = {"image.encoder.feature_layer": -2, "image.encoder.drop_class_tokens": True}
    assert config.model.flat(given=True) == given
    assert (config.init.base, config.init.base_media, config.init.image) == ("a", False, ("b",))


def test_a_flag_outranks_an_earlier_file_and_yields_to_a_later_option(tmp_path):
    (tmp_path / "a.yaml").write_text("vision-model-type: siglip\nuse-tiling: true\nmodel.image.pixel_shuffle: 7\n")
    image = load(f"{tmp_path}/a.yaml --pixel-shuffle --model.image.tiling area").model.image
    assert (image.encoder.kind, image.tiling, image.pixel_shuffle) == ("siglip", "area", 2)


@pytest.fixture
def online(tmp_path):
    def load_with(keys, flags=""):
        (tmp_path / "a.yaml").write_text(f"{{gt_path: q.json, input_image_path: pictures, {keys}}}")
        return load(f"--online-evaluation-config {tmp_path}/a.yaml {flags}").answers

    return load_with


def test_an_online_evaluation_file_becomes_options_that_flags_outrank(online):
    answers = online("task: TextVQA, top_p: 0.5, out_seq_length: 9", "--answers.max_new_tokens 5")
    assert (answers.path, answers.media_root, answers.max_new_tokens) == ("q.json", "pictures", 5)
    assert (answers.temperature, answers.top_k, answers.top_p) == (1, None, 0.5)
    greedy = online("task: TextVQA, top_k: 1, num_partitions: 1")
    assert (greedy.temperature, greedy.top_k, greedy.max_new_tokens) == (None, None, 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("task: MMMU", "task: input should be 'TextVQA'"),
        ("task: TextVQA, top_kk: 1", "top_kk: no such key"),
        ("task: TextVQA, num_partitions: 2", "--answers.limit"),
    ],
)
def test_a_faulty_online_evaluation_file_is_named(online, keys, message):
    with pytest.raises(UserError, match=rf"a\.yaml: .*{message}"):
        online(keys)


def test_an_assigned_token_is_added_with_a_note_about_its_id(caplog):
    with caplog.at_level(logging.INFO, "lmc"):
        config = load("--model-provider llava_avlm --hf-assign-unused-tokens <audio>,32002 --special-tokens <x>")
    assert config.data.special_tokens == ("<x>", "<audio>") and "not 32002" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--use-te", "--compute.attention"),
        ("--image-token-id 7", "has no id"),
        ("--model-provider llava", "llava_vlm"),
        ("--model-provider llava_vlm --dataset-provider llava_avlm", "cannot hear"),
        ("--model-provider mock --image-size 64 --image-seq-length 197", "take 17 tokens"),
        ("--language-model-type gpt", "mistral_7b"),
        ("--vision-model-type huggingface", "--vision-huggingface-model-name-or-path"),
        ("--vision-model-type siglip --disable-vision-class-token", "none to drop"),
        ("--vision-model-type clip --pixel-shuffle", "--disable-vision-class-token"),
        ("--vision-model-type siglip --pixel-shuffle --img-h 48", "3 x 3 patches"),
        ("--vision-model-type clip --use-tiling --img-w 448", "square"),
        ("--vision-model-type clip --max-num-tiles 6", "need model.image.tiling"),
        ("--vision-model-type clip --model.image.encoder.feature_layer 25", "24 layers"),
        ("--vision-model-type clip --model.image.more_encoders {kind:_siglip}", "one width"),
        ("--vision-model-type clip --image-tag-type smolvlm --use-tile-tags", "marks the tiles itself"),
        ("--img-h 336", "would change nothing"),
        ("--recompute-vision", "a vision tower"),
        ("--model.audio.encoder.kind whisper --model.audio.seconds 1.01", "multiple of 0.02"),
        ("--encoder-tensor-model-parallel-size 2", "exceeds"),
        ("--hf-assign-unused-tokens <x>,5", "--special-tokens"),
    ],
)
def test_a_mistake_is_refused_while_parsing(line, message):
    with pytest.raises(UserError, match=message):
        load_config([word.replace(":_", ": ") for word in line.split()])
