"""MIMO's providers: planned at full size, and trained with their sizes overridden."""

import json

import pytest

from tests.runs import metrics

SMALL = """--num-layers 1 --hidden-size 32 --num-attention-heads 2 --ffn-hidden-size 32 --model.vocab_size 264
--image-size 8 --patch-dim 4 --model.image.encoder.layers 1 --model.image.encoder.width 16
--model.image.encoder.heads 2 --model.image.encoder.ffn_width 16 --total-seq-length 64 --global-batch-size 8
--mesh.data 1 --lr 0.01 --dropout 0""".split()  # noqa: SIM905
SMALL_AUDIO = [f"--model.audio.{name}" for name in ("seconds=0.24", "encoder.layers=1", "encoder.width=16")]
full = pytest.mark.full


@pytest.mark.parametrize(
    ("provider", "trainable"),
    [
        ("llava_vlm", 1025 * 4096 + 4097 * 4096),
        pytest.param("video_llava_vlm", 1025 * 4096 + 4097 * 4096, marks=full),
        ("llava_avlm", (1025 + 513) * 4096 + 2 * 4097 * 4096),
    ],
)
def test_a_full_size_provider_is_planned_with_only_its_projectors_training(command, provider, trainable):
    plan = json.loads(command("plan", "--model-provider", provider, "--json").out)
    vicuna, clip, whisper = 6_738_415_616 + 2 * 256 * 4096, 303_507_456 - 2 * 1024, 20_590_592 - 1500 * 512
    assert plan["trainable_parameters"] == trainable
    assert plan["parameters"] == vicuna + clip + trainable + whisper * (provider == "llava_avlm")
    assert plan["flops_per_token"] > 4 * (vicuna - 32256 * 4096)


@pytest.mark.parametrize(
    ("provider", "flags"),
    [
        pytest.param("llava_vlm", [], marks=full),
        pytest.param("video_llava_vlm", ["--num-frames=2"], marks=full),
        pytest.param("llava_avlm", SMALL_AUDIO, marks=full),
    ],
)
def test_a_provider_trains_at_a_smaller_size(command, tmp_path, provider, flags):
    steps = ["--train-iters=20", "--eval-frequency=5", "--optim.freeze"]
    outcome = command("train", "--model-provider", provider, *SMALL, *flags, *steps, "--save", tmp_path / "run")
    assert outcome.status == 0, outcome.err
    losses = [line["eval_loss"] for line in metrics(tmp_path / "run") if "eval_loss" in line]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("provider", ["llava_vlm", "video_llava_vlm", "llava_avlm"])
def test_a_provider_without_weights_is_refused(command, tmp_path, provider):
    flags = {"video_llava_vlm": ["--num-frames=2"], "llava_avlm": SMALL_AUDIO}.get(provider, [])
    status, _, err = command("train", "--model-provider", provider, *SMALL, *flags, "--save", tmp_path / "run")
    assert status == 2 and "at random values" in err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_mock_provider_learns_answers_that_only_its_pictures_give(command, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    flags = ["--train-iters=150", "--model.image.projector.width=16", "--save", tmp_path / "run"]
    outcome = command("train", "--model-provider=mock", "--dataset-provider=mock", *SMALL, *flags)
    assert outcome.status == 0, outcome.err
    # Guessing among four colours costs 1.39 nats for an answer of about 5.5 targets.
    assert metrics(tmp_path / "run")[-1]["eval_loss"] < 0.1
