"""No default length cuts an answer off."""

import shlex

import pytest

from lmc.data.loader import open_data
from lmc.errors import UserError
from tests.data.kinds import SIGHT, TASKS, prepared
from tests.data.media.making import grey
from tests.data.samples import assert_same, chat, marked, steps, write
from tests.support import load_config

FORMS = {
    "--dataset chat": lambda answer: chat("?", answer),
    "--dataset hf --packing-buffer-size 4": lambda answer: chat("?", answer),
    f"--dataset chat {SIGHT}": lambda answer: {"image": "a.png", "caption": answer},
    TASKS: lambda answer: {"taskname": "echo", "text": "?", "label": answer},
}


def loaded(folder, form, longest, *flags):
    write(folder / "a.png", grey(0))
    for split in ("train", "valid"):
        write(folder / f"{split}.jsonl", [FORMS[form]("a" * size) for size in (1, 20, longest)])
    config = load_config([*shlex.split(form), f"--data-path={folder}", "--batch-size=3", *flags])
    return open_data(config.data, 0, model=config.model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("longest", "length"), [(30, 256), (300, 384), (5000, 5120)])
def test_every_answer_trains_with_its_end_marker(tmp_path, form, longest, length):
    data = loaded(tmp_path, form, longest)
    assert data.config.length == length
    assert any(text.endswith("a" * longest + "<|endoftext|>]") for text in marked(data, steps(data, 1)))
    given = loaded(tmp_path, form, longest, f"--tgt_len={length}")
    assert given.fingerprint == data.fingerprint
    assert_same(steps(data, 2), steps(given, 2))


@pytest.mark.parametrize("form", FORMS)
def test_a_record_that_no_row_can_hold_is_refused_until_a_length_is_given(tmp_path, form):
    with pytest.raises(UserError, match=r"1 record.* 300 tokens.*line 3.*--tgt_len N"):
        loaded(tmp_path, form, 400, "--model.max_positions=300")
    assert loaded(tmp_path, form, 400, "--tgt_len=300").config.length == 300


def test_a_stream_of_chats_needs_a_length(tmp_path):
    with pytest.raises(UserError, match=r"it is a stream.*--tgt_len N"):
        loaded(tmp_path, "--dataset hf --packing-buffer-size 4", 30, "--data.streaming")


def test_a_length_from_a_recipe_or_a_base_grows_and_one_that_is_given_does_not(tmp_path, tiny_run):
    assert load_config(["lora"]).data.fits_length and not load_config(["lora", "--tgt_len=9"]).data.fits_length
    path = write(tmp_path / "a.jsonl", [chat("?", "a" * size) for size in range(1, 20)])
    words = [f"--init-from={tiny_run}", "--dataset=chat", f"--data-path={path}", "--special-tokens=<|endoftext|>"]
    with pytest.raises(UserError, match="do not fit a row of 16 tokens"):
        prepared(words)
    config, _ = prepared([*words, "--model.max_positions=999", "--tgt_len=8", "--data.fit_length"])
    assert config.data.length == 128
