"""`lmc eval`, against scores worked out token by token."""

import json
import math

import jax
import numpy as np
import pytest

from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from tests.runs import metrics, write_text
from tests.support import as_batch, logits


@pytest.fixture
def score(command, tiny_run):
    def run(*flags, model=tiny_run):
        status, out, err = command("eval", model, "--json", "--mesh.data=1", *flags)
        assert status == 0, err
        return json.loads(out) | {"said": err}

    return run


def test_a_run_scores_what_it_did_in_training(score, command, tiny_run, tiny_text):
    result, loss = score(), metrics(tiny_run)[-1]["eval_loss"]
    assert "held-out last tenth" in result.pop("said")
    bits = pytest.approx(loss / math.log(2))
    assert result == {
        "step": 12, "split": "valid", "loss": loss, "ppl": math.exp(loss), "bpc": bits, "bits_per_byte": bits,
        "tokens": 98, "vocab_size": 256, "held_out": True, "whole": True, "covers": f"the last tenth of {tiny_text}",
        "left_out": {}, "source_losses": {}, "objective": "next_token", "metrics": {},
    }  # fmt: skip
    assert f"loss           {loss:.6g}\n" in command("eval", tiny_run, "--checkpoint=last", "--mesh.data=1").out


def test_all_of_a_new_file_is_scored_but_only_the_held_out_part_of_the_runs_own(score, tmp_path):
    new, renamed = write_text(tmp_path / "new.txt", 200, seed=1), write_text(tmp_path / "renamed.txt")
    results = [score("--data-path", *flags) for flags in ([new], [new, "--split=valid"], [renamed])]
    assert [(result["split"], result["tokens"]) for result in results] == [("all", 199), ("valid", 19), ("valid", 98)]
    assert f"Scoring all of {new}" in results[0]["said"]


def test_the_score_depends_on_neither_the_batch_nor_the_mesh(score, tmp_path):
    text = write_text(tmp_path / "new.txt", 170, seed=1)  # 11 rows, the last one short
    flags = (["--data.eval_batch_size=2"], ["--data.eval_batch_size=16"], ["--mesh.data=2", "--mesh.tensor=2"])
    first, *others = (score(f"--data-path={text}", *each) for each in flags)
    assert first["tokens"] == 169
    for other in others:
        assert (other["tokens"], other["loss"]) == (169, pytest.approx(first["loss"], rel=1e-6))


@pytest.mark.parametrize("stride", [16, 4, 1])
def test_a_sliding_window_gives_each_target_the_context_that_it_should(score, tiny_run, tmp_path, stride):
    ids = np.frombuffer(write_text(tmp_path / "new.txt", 49, seed=1).read_bytes(), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(ids[:-1], 16)
    scores = jax.nn.log_softmax(logits(*load_weights(open_model(str(tiny_run))), as_batch(windows))).tolist()
    losses = []
    for place in range(48):
        start = max(0, math.ceil((place - 15) / stride) * stride)  # of the first window to reach this place
        losses.append(-scores[start][place - start][ids[place + 1]])
    result = score(f"--data-path={tmp_path}/new.txt", f"--data.eval_stride={stride}")
    assert (result["tokens"], result["loss"]) == (48, pytest.approx(np.mean(losses), rel=1e-6))


@pytest.mark.slow
def test_bits_per_byte_count_the_bytes_of_wide_characters(train_tiny, score, tmp_path):
    (tmp_path / "greek.txt").write_text("αβγδε" * 200, encoding="utf-8")
    flags = [f"--data-path={tmp_path}/greek.txt", "--tokenizer=char", "--max_step=2"]
    assert train_tiny(tmp_path / "run", *flags).status == 0
    result = score(model=tmp_path / "run")
    assert (result["vocab_size"], result["bits_per_byte"]) == (5, pytest.approx(result["bpc"] / 2))


@pytest.mark.parametrize(
    ("suffix", "flags", "message"),
    [
        ("@7", [], "It has best, last, 12"),
        ("@last", ["--checkpoint=best"], "--checkpoint chooses within a run folder"),
        ("/missing", [], "missing"),
        ("", ["--split=test"], "no test split"),
        ("", ["--data.mixture=absent.txt=1"], "absent.txt"),
        ("", ["--no-adapter"], "is not an adapter"),
        ("", ["--tokenizer=char"], "its own tokenizer"),
        ("", ["--learning-rate=1"], "does not apply"),
        ("", ["--data.eval_stride=17"], "would skip text"),
    ],
)
def test_a_mistake_is_named(command, tiny_run, suffix, flags, message):
    status, out, err = command("eval", f"{tiny_run}{suffix}", *flags)
    assert (status, out) == (2, "") and message in err


def test_ids_beyond_the_models_rows_are_refused(command, tiny_run, monkeypatch, tmp_path):
    tokenizer = open_model(str(tiny_run)).tokenizer.with_tokens(["<one>", "<two>"])
    monkeypatch.setattr("lmc.weights.run_source.load_tokenizer", lambda folder: tokenizer)
    for text, expected in (("the cat sat", 0), ("the <two> sat", 2)):
        (tmp_path / "a.txt").write_text(text)
        status, _, err = command("eval", tiny_run, f"--data-path={tmp_path / 'a.txt'}")
        assert status == expected
    assert "token id 257" in err and "only 256" in err
