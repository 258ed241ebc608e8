"""Decoders, encoders and projectors that come from different models."""

import json
import shutil

import numpy as np
import pytest

from lmc.config import Config
from lmc.config.patterns import matches
from lmc.config.resolve import resolve
from lmc.data.tokenizers import BYTES
from lmc.errors import UserError
from lmc.model.parameters import specs
from lmc.training.state import trainable_names
from lmc.training.update import Optimizer
from lmc.weights.huggingface.export import export
from lmc.weights.init_base import apply_base
from lmc.weights.init_media import find_parts, usable
from lmc.weights.init_params import initial_params
from lmc.weights.loading import abstract_params, load_weights
from lmc.weights.opening import open_model
from lmc.weights.run_folder import write_run
from tests.modalities import media_batch, tower, whisper
from tests.runs import checksums, metrics
from tests.support import LLAMA, assert_close, build, load_config, logits, randomized, tiny_config

DECODER = LLAMA | {"model.layers": 1}
SEEING = DECODER | tower("clip", feature_layer=-1)
MODELS = {
    "text": DECODER,
    "seeing": SEEING,
    "other": SEEING | whisper(),
    "wide": DECODER | tower("siglip", width=12) | {"model.image.resample": "bilinear"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of each of MODELS, and its weights."""
    folders, weights = {}, {}
    for seed, (name, options) in enumerate(MODELS.items()):
        config = tiny_config(options, {"model.max_positions": 64}, vocab_size=256)
        folders[name], weights[name] = str(tmp_path_factory.mktemp(name)), randomized(build(config), seed)
        write_run(folders[name], config, BYTES, weights[name])
    return folders, weights


@pytest.fixture
def start(saved):
    """The resolved config of a run, and the model in which each of its parts was found."""

    def run(options):
        named = {key: saved[0].get(value, value) for key, value in options.items() if isinstance(value, str)}
        lists = {
            key: [saved[0][name] for name in options[key]] for key in ("init.image", "init.audio") if key in options
        }
        config, base = apply_base(Config().replace(options | named | lists))
        config = resolve(config, vocab_size=256, steps_per_epoch=None, accelerator=False)
        model = build(config)
        origins = {}
        for name, value in initial_params(config, model, base, abstract_params(model, None)).items():
            own = name.replace("encoders.1", "encoders.0")
            found = [key for key, weights in saved[1].items() if np.array_equal(weights.get(own), value)]
            part = "decoder" if matches("decoder", name) else ".".join(name.split(".")[: 2 + matches("encoders", name)])
            origins.setdefault(part, set()).update(found or ["new"])
        return config, {part: " ".join(sorted(names)) for part, names in origins.items()}

    return run


def test_each_part_comes_from_the_model_named_for_it(start):
    _, origins = start({"init.base": "text", "init.image": ["seeing"], "init.projector": "other"})
    assert origins == {"decoder": "text", "image.encoders.0": "seeing", "image.projector": "other"}


def test_a_base_supplies_the_parts_that_no_other_model_does(start):
    _, origins = start({"init.base": "other", "init.image": ["seeing", "other"]})
    assert origins.pop("image.encoders.0") == "seeing"
    assert set(origins.values()) == {"other"} and len(origins) == 5


def test_a_base_can_lend_its_decoder_alone(start):
    assert start({"init.base": "other", "init.base_media": False})[1] == {"decoder": "other"}


def test_a_missing_projector_is_drawn_only_when_asked_for(start):
    options = {"init.base": "seeing", "init.image": ["wide"]}
    with pytest.raises(UserError, match=r"image\.projector of .* does not fit.*allow_missing_projector"):
        start(options)
    config, origins = start(options | {"init.allow_missing_projector": True})
    assert origins == {"decoder": "seeing", "image.encoders.0": "wide", "image.projector": "new"}
    assert (config.model.image.encoder.kind, config.model.image.resample) == ("siglip", "bilinear")
    assert apply_base(config)[0].flat() == config.flat()


def test_a_pretrained_tower_keeps_its_positions_on_larger_tiles(start):
    config, origins = start({"init.base": "seeing", "model.image.height": 16, "model.image.encoder.feature_layer": 0})
    assert set(origins.values()) == {"seeing"} and config.model.slot_tokens["image"] == 17


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init.base": "text", "init.image": ["seeing"]}, "No model under init has image.projector"),
        ({"init.base": "text"} | whisper(), "No model under init has audio.projector"),
        ({"init.image": ["text"]}, "has no image encoder"),
        ({"init.base": "seeing", "init.projector": "text"}, "has no projector"),
        ({"init.base": "seeing", "init.projector": "wide", "init.allow_missing_projector": True}, "does not fit"),
        ({"init.base": "seeing", "model.image.encoder.patch": 2}, "model.image.encoder.patch is 2, but 4 in"),
        ({"init.base": "other", "model.audio.mels": 80}, "model.audio.mels is 80, but 5 in"),
        ({"init.base": "other", "model.audio.seconds": 1}, "exceeds the encoder's positions"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(start, options, message):
    with pytest.raises(UserError, match=message):
        start(options)


def test_a_provider_takes_a_llava_with_another_tower_as_its_refusal_advises(saved, command, tmp_path):
    assert "AutoModelForImageTextToText" in command("export", saved[0]["seeing"], tmp_path / "out").out
    flags = ["--model-provider=video_llava_vlm", f"--init-from={tmp_path / 'out'}"]
    with pytest.raises(UserError, match=r"patch is 14, but 4 .* with --init.image too"):
        apply_base(load_config(flags))
    config, base = apply_base(load_config([*flags, f"--init.image={tmp_path / 'out'}"]))
    assert config.model.slot_tokens == {"image": 4, "video": 1}
    assert "image.projector" in usable(config.model, find_parts(config, base))


def test_each_part_is_frozen_and_given_its_rate_by_name():
    options = {"optim.freeze": ["image.encoders"], "optim.rate_scales": ["decoder=0.1", "audio.projector=3"]}
    config = tiny_config(MODELS["other"], options)
    every = specs(build(config))
    factors = Optimizer(config.optim, {name: every[name] for name in trainable_names(config, every)}).rates
    by_part = {("decoder" if matches("decoder", name) else name[:15], factor) for name, factor in factors.items()}
    assert by_part == {("decoder", 0.1), ("image.projector", 1), ("audio.encoders.", 1), ("audio.projector", 3)}
    assert "audio.encoders.0.position_table" not in factors


@pytest.mark.parametrize(("name", "kind", "lacking"), [("seeing", "transformers", ""), ("other", "lmc", "model.audio")])
def test_an_export_lends_the_same_parts_as_its_run(saved, start, tmp_path, name, kind, lacking):
    result = export(open_model(saved[0][name]), tmp_path / "out")
    assert (result.format, " ".join(result.lacking)) == (kind, lacking)
    saved[0]["export"] = result.folder
    origins = start({"init.base": "text", "init.image": ["export"], "init.projector": "export"})[1]
    assert origins == {"decoder": "text", "image.encoders.0": name, "image.projector": name}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["vision_config"].update(num_hidden_layers=2), r"Missing .*encoder\.layers\.1\."),
        (lambda config: config["vision_config"].update(model_type="pixtral"), 'model_type is "pixtral"'),
        (lambda config: config["vision_config"].update(patch_size="big"), "wrong kind"),
        (lambda config: config.update(vision_feature_layer=[-1, -2]), "vision_feature_layer"),
    ],
)
def test_a_llava_that_lmc_would_misread_is_refused_whole_and_as_a_tower(saved, tmp_path, edit, message):
    export(open_model(saved[0]["seeing"]), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    edit(config)
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    for option, value in (("init.base", str(tmp_path / "out")), ("init.image", [str(tmp_path / "out")])):
        with pytest.raises(UserError, match=message):
            apply_base(Config().replace({option: value}))


@pytest.mark.slow
def test_an_adapter_s_save_holds_its_new_tower_projector_and_tokens(saved, command, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    lender, run = shutil.copytree(saved[0]["seeing"], tmp_path / "tower"), tmp_path / "run"
    flags = [
        *f"train --init-from {saved[0]['text']} --init.image {lender} --init.allow_missing_projector".split(),
        *f"--adapter lora --special-tokens <a> <|endoftext|> --dataset mock --tgt_len 48 --run-dir {run}".split(),
        "--mesh.data=1",
        *["--batch-size=8", "--max_step=4", "--learning-rate=0.01", "--keep-every=2", "--logging-frequency=2"],
    ]
    assert (outcome := command(*flags)).status == 0, outcome.err
    finished, lines = checksums(run, 4), metrics(run)

    shutil.rmtree(run / "checkpoints/4")
    assert command(*flags).status == 0
    assert checksums(run, 4) == finished

    shutil.rmtree(lender)
    source = open_model(f"{run}@2")
    assert not any(matches("decoder", name) and "lora" not in name and "added" not in name for name in source.names)
    model, params = load_weights(source)
    later = load_weights(open_model(f"{run}@4"))[1]
    for name in params:
        held = matches("encoders", name) or name not in source.names
        assert np.array_equal(params[name], later[name]) == held, name
    scored = command("eval", f"{run}@4", "--json", "--mesh.data=1")
    assert json.loads(scored.out)["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-6)

    export(source, tmp_path / "merged", merge=True)
    batch, (whole, weights) = media_batch(model.config, ["image"]), load_weights(open_model(str(tmp_path / "merged")))
    assert_close(logits(whole, weights, batch)[..., :258], logits(model, params, batch))
