import base64
import json
import re
from collections import Counter

import numpy as np
import pytest

from lmc.config import Config
from lmc.data.media.audio import wav_bytes
from lmc.data.options import format_context
from lmc.data.records import BadRecord, map_fields
from lmc.data.tokenizers import BYTES, END
from tests.data.media.making import chat, tone
from tests.modalities import tower, whisper

SYSTEM = "Answer the questions."


def example(fields, senses=tower("siglip") | whisper(), **options):  # noqa: B008
    config = Config().replace(senses | {f"data.{name}": value for name, value in options.items()})
    return format_context(config.data, config.model, BYTES.with_tokens([END]), asking=False).example(fields, "chat")[0]


def said(fields, *senses, **options):
    """The turns, with each medium as {its path}."""
    spans = example(fields, *senses, **options).spans
    text = "".join(f"{{{span.medium.file.path}}}" if span.medium else span.text for span in spans).replace(END, "")
    return re.split(r"\n(?:System|User|Assistant):\n", f"\n{text[:-1]}")[1:]


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        (chat("<image>\nQ", "A", image="a"), ["{a}\nQ", "A"]),
        (chat("Q", "A", images=["a", "b"], audio="c", video=None), ["{a}\n{b}\n{c}\nQ", "A"]),
        (chat("Q <image>", "A", image=["a", "b"]), ["{a}\nQ {b}", "A"]),
        (chat("<image-2><image-1>", "A", "<image-2>", "B", images=["a", "b"]), ["{b}{a}", "A", "{b}", "B"]),
        (chat("<image-2>", "A", images=["a", "b"]), ["{a}\n{b}", "A"]),
        (chat("<image> or <image>", "A", image="a"), ["{a} or {a}", "A"]),
        (chat("<audio>Q<audio>", "A", audio="a"), ["{a}Q", "A"]),
        (chat("<image>\nQ", "A", video="v"), ["{v}\nQ", "A"]),
        (chat("Q", "use <video> or <audio>"), ["Q", "use <video> or <audio>"]),
        (chat("Is \\<video> a tag? <image>", "A", image="x\\a"), ["Is <video> a tag? {x/a}", "A"]),
        ({"image": "a", "caption": "C"}, ["{a}\nDescribe the image.\n", "C"]),
        ({"audio": {"bytes": None, "path": "a"}, "sentence": "C"}, ["{a}\nTranscribe the audio.\n", "C"]),
        ({"image": "a", "label": 0}, ["{a}\nDescribe the image.\n", "0"]),
        ({"image": "a", "context": "Q", "answers": "A"}, [SYSTEM, "{a}\nQ", "A"]),
        ({"image": "a", "question": "Q", "answers": ["A", "B"], "answer_weights": [0, 2]}, [SYSTEM, "{a}\nQ", "B"]),
        ({"image": "a", "context": "Q", "answers": "A", "is_llava_training": True}, ["{a}\n", "A"]),
        ({"image": "a", "context": ["<image>Q", "R"], "answers": ["A", "B"]}, ["{a}Q", "A", "R", "B"]),
        ({"image": "a", "question": ["Q", "R"], "answers": ["A", "B"]}, ["{a}\nQ", "A", "R", "B"]),
        ({"image": "a", "context": "C", "question": "Q", "answer": "A"}, [SYSTEM, "{a}\nC\nQ", "A"]),
        ({"image": "a", "context": "Q", "question": "Q", "answer": "A"}, [SYSTEM, "{a}\nQ", "A"]),
        ({"images": ["a"], "texts": chat("Q", "A")["conversations"]}, [SYSTEM, "{a}\nQ", "A"]),
        ({"images": ["a"], "texts": [{"user": "Q", "assistant": "A"}]}, ["{a}\nQ", "A"]),
        (
            {"image": "a", "context": "Q", "choices": ["x", 5], "correct_choice_idx": 1.0},
            [SYSTEM, "{a}\nQ\nA. x\nB. 5\nReply with the letter of the right option.", "B"],
        ),
    ],
)
def test_each_kind_of_sample_becomes_turns(record, turns):
    assert said(record) == turns


def test_parts_of_a_turn_place_their_media():
    parts = [{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": "a"}}, {"type": "audio"}]
    assert said({"messages": [{"role": "user", "content": parts}], "audio": "b"}) == ["Q{a}{b}"]


def held(record):
    return next(span.medium.file.content for span in example(record).spans if span.medium)


def test_a_data_uri_holds_its_own_bytes():
    uri = "data:image/png;base64," + base64.b64encode(b"bytes").decode()
    assert held(chat("Q", "A", image=uri)) == b"bytes"


def heard(array):
    record = chat("Q", "A", audio={"array": array, "sampling_rate": 16000})
    return held(record)


def test_an_array_of_sound_may_have_its_channels_first_or_last():
    stereo = np.stack([tone(0.1), tone(0.1, 880)], axis=1)
    assert heard(stereo.T) == heard(stereo) == wav_bytes(stereo, 16000)


@pytest.mark.parametrize("array", [[0, 2**20], [0.0, 900.0], [0.0, np.nan], np.uint8([128, 200]), [[[0.0]]], None])
def test_an_array_of_sound_on_another_scale_is_refused_rather_than_clipped(array):
    with pytest.raises(BadRecord, match="signed 16-bit values or of floats within"):
        heard(array)


def test_a_tag_is_text_to_a_model_without_that_sense():
    assert said(chat("What is <audio>?", "A"), tower()) == ["What is <audio>?", "A"]


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (chat("What is <video>?", "A"), r"1 <video> tag\(s\) but 0 video file.*write \\<video>"),
        (chat("<image><image><image>", "A", images=["a", "b"]), "3 <image> tag"),
        (chat("<image-3>", "A", images=["a", "b"]), "N from 1 to 2"),
        (chat("<image-1><image>", "A", images=["a", "b"]), "all of its <image-N> tags or none"),
        (chat("Q", "A", audio="a"), "it has audio, but the model reads only text, image, video"),
        (chat("Q", "A", image="https://example.invalid/a.png"), "nothing is ever fetched"),
        (chat("Q", "A", image=7), "must be a path"),
        (chat("Q", "A", image="a\0b"), "must be a path"),
        (chat("Q" + "\ufdd3", "A"), "noncharacter"),
        (chat("Q", [{"type": "image", "image": "a"}]), "an answer holds a medium"),
        ({"image": "a", "context": "Q", "choices": ["x"], "correct_choice_idx": 1}, "correct_choice_idx"),
        ({"image": "a", "context": "Q", "answers": ["A"], "answer_weights": [1, 1]}, "a weight for each answer"),
        ({"image": "a", "context": ["Q"], "answers": ["A", "B"]}, "1 turns of questions, but 2 answers"),
        ({"image": "a", "question": ["Q", "R"], "answer": "A"}, "2 turns of questions, but 1 answers"),
    ],
)
def test_a_fault_in_a_sample_is_explained(record, why):
    with pytest.raises(BadRecord, match=why):
        said(record, tower())


def test_answers_are_drawn_by_weight_and_all_are_references():
    records = [{"question": f"Q{n}", "answers": ["A", "B"], "answer_weights": [3, 1]} for n in range(400)]
    assert 270 < Counter(said(record)[-1] for record in records)["A"] < 330
    assert example(records[0]).references == ["A", "B"]


def test_captions_are_requested_from_megatrons_prompt_file(tmp_path):
    (path := tmp_path / "prompts.json").write_text(json.dumps({"CaptioningPretraining": {"raw": ["P", "R"]}}))
    asked = {said({"image": "a", "caption": f"C{n}"}, caption_prompts=str(path))[0] for n in range(20)}
    assert asked == {"{a}\nP\n", "{a}\nR\n"}


def test_a_field_map_indexes_into_json():
    fields = {"png": "a", "json": [{"value": "Q"}, {"value": "A"}]}
    mapped = map_fields(fields, {"image": "jpg,png", "answers": "json[1][value]"})
    assert (mapped["image"], mapped["answers"]) == ("a", "A")
    with pytest.raises(BadRecord, match=r"names json\[2\]"):
        map_fields(fields, {"answers": "json[2]"})
