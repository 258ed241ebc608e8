"""A tiny model that has learned two shades and two pitches, asked in every way."""

import json
import struct
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from PIL import Image

from lmc.cli.main import main
from lmc.config import Config
from lmc.config.loading import flatten
from lmc.data.media.audio import wav_bytes
from lmc.data.questions import BRIEFLY
from lmc.data.tokenizers import BYTES, END
from lmc.errors import UserError
from lmc.inference.answers import AnswerEvaluator
from tests.data.media.making import SENSES, chat, folder, grey, opened, tone
from tests.runs import metrics

FILES = {"d_png": grey(0), "w_png": grey(255)}
FILES |= {"l_wav": wav_bytes(tone(0.07, 200), 16000), "h_wav": wav_bytes(tone(0.07, 6000), 16000)}
RECORDS = [chat("?", name, image=f"{name}.png") for name in "dw"]
RECORDS += [chat("?", name, audio=f"{name}.wav", id=name) for name in "lh"]
OPTIONS = """--dataset chat --n_layer 1 --n_head 2 --n_embd 32 --n_inner 32 --dropout 0 --tgt_len 32 --batch-size 4
--max_step 150 --warmup_step 5 --learning-rate 0.01 --eval-frequency 75 --mesh.data 1 --position-embeddings learned
--answers.best exact_match --answers.scores wer --answers.max_new_tokens 2 --answers.shuffle_media""".split()  # noqa: SIM905
TEXTVQA = [
    {"question_id": 7, "image_id": "d", "question": "?", "answers": ["d"] * 2 + ["x"] * 8},
    {"question_id": 8, "image_id": "w.png", "question": "?", "answers": ["w"] * 10},
]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return folder(tmp_path_factory.mktemp("data"), RECORDS, **FILES)


@pytest.fixture(scope="module")
def wandb():
    return Mock()


@pytest.fixture(scope="module")
def run(tmp_path_factory, data, wandb):
    path, senses = tmp_path_factory.mktemp("run"), [f"--{name}={value}" for name, value in SENSES.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
        patch.setitem(sys.modules, "wandb", wandb)
        trackers = [f"--wandb-run-dir={tmp_path_factory.mktemp('wandb')}"]
        assert main(["train", *OPTIONS, *senses, *trackers, f"--data-path={data}", f"--run-dir={path}"]) == 0
    return path


@pytest.mark.slow
def test_training_scores_each_kind_and_keeps_each_steps_answers(run, data):
    last = [line for line in metrics(run) if "eval_loss" in line][-1]
    assert last["eval_questions"] == 4 and last["eval_wer"] == 0
    assert [last[f"eval_exact_match{kind}"] for kind in ("", "_image", "_audio")] == [100] * 3
    assert [last[f"eval_exact_match{kind}_shuffled"] for kind in ("", "_image", "_audio")] == [0] * 3
    assert sorted(path.name for path in (run / "answers").iterdir()) == ["step-150.jsonl", "step-75.jsonl"]
    written = lines(run / "answers/step-150.jsonl")
    assert "".join(line["answer"] for line in written) == "dwlh" + "wdhl"
    asked = {"id": "l", "question": "<audio>\n?", "references": ["l"]}
    assert written[2] == asked | {"media": [f"{data}/l.wav"], "answer": "l", "shuffled": False}
    assert written[6] == asked | {"media": [f"{data}/h.wav"], "answer": "h", "shuffled": True}


@pytest.mark.slow
def test_the_scores_go_to_wandb_too(run, wandb):
    sent = [call.args[0] for call in wandb.init.return_value.log.call_args_list if "eval_wer" in call.args[0]]
    assert [line["step"] for line in sent] == [75, 150]
    assert sent[-1].items() >= {name: value for name, value in metrics(run)[-1].items() if "eval" in name}.items()


@pytest.mark.slow
def test_the_score_and_not_the_loss_chooses_the_best_checkpoint(run, command):
    first, second = [line for line in metrics(run) if "eval_loss" in line]
    assert first["eval_exact_match"] == second["eval_exact_match"] and second["eval_loss"] < first["eval_loss"]
    result = json.loads(command("eval", run, "--mesh.data=1", "--json").out)
    assert (result["step"], result["exact_match"], result["exact_match_shuffled"]) == (75, 100, 0)
    assert "exact_match" not in command("eval", run, "--mesh.data=1", "--answers.scores").out


@pytest.mark.slow
def test_eval_asks_another_file_without_the_runs_data(run, data, tmp_path, command):
    (file := tmp_path / "new.json").write_text(json.dumps([*RECORDS[:3], chat("?", "wrong", audio="h.wav")]))
    flags = [f"--answers.{name}={value}" for name, value in (("path", file), ("media_root", data), ("dir", tmp_path))]
    result = json.loads(command("eval", run, "--mesh.data=1", "--json", "--answers.max_new_tokens=2", *flags).out)
    assert result == {"step": 75, "questions": 4, "exact_match": 75, "exact_match_image": 100, "exact_match_audio": 50}
    assert lines(tmp_path / "eval-step-75.jsonl")[3]["answer"] == "h"


@pytest.mark.slow
def test_answers_replace_no_others_in_a_folder_that_was_named(run, data, tmp_path, command):
    flags = [f"--answers.path={tmp_path}/new.json", f"--answers.media_root={data}", f"--answers.dir={tmp_path}/out"]
    for count in (4, 3, 4):
        (tmp_path / "new.json").write_text(json.dumps(RECORDS[:count]))
        status, _, err = command("eval", run, "--mesh.data=1", "--answers.max_new_tokens=2", *flags)
        assert status == 0 and ("eval-step-75-2.jsonl" in err) == (count == 3)
    written = {file.name: len(lines(file)) for file in (tmp_path / "out").iterdir()}
    assert written == {"eval-step-75.jsonl": 4, "eval-step-75-2.jsonl": 3}


@pytest.mark.slow
def test_a_question_that_is_too_long_counts_as_wrong_and_a_bad_one_is_counted(run, data, tmp_path, command):
    records = [chat("?" * 40, "d", image="d.png"), *RECORDS[1:], chat("?", "d", image="gone.png")]
    (file := tmp_path / "new.json").write_text(json.dumps(records))
    flags = [f"--answers.path={file}", f"--answers.media_root={data}", "--answers.max_new_tokens=2"]
    result = json.loads(command("eval", run, "--mesh.data=1", "--json", "--data.skip_bad=1", *flags).out)
    assert (result["questions"], result["questions_too_long"], result["questions_bad"]) == (4, 1, 1)
    assert (result["exact_match"], result["exact_match_image"]) == (75, 50)


@pytest.mark.slow
def test_the_loss_counts_records_with_media_that_it_cannot_score(run, tmp_path, command):
    broken = FILES["d_png"][:41] + bytes(8) + FILES["d_png"][49:]  # only decoding finds it
    records = [*RECORDS, chat("?", "w" * 40, image="w.png"), chat("?", "ddd", image="broken.png")]
    new = folder(tmp_path, records, broken_png=broken, **FILES) / "valid.jsonl"
    flags = [f"--data-path={new}", "--data.skip_bad=1", "--answers.scores"]
    result = json.loads(command("eval", run, "--mesh.data=1", "--json", *flags).out)
    assert result["left_out"] == {"records truncated": 1, "targets skipped for damaged media": 4}
    assert (result["whole"], result["bits_per_byte"]) == (False, None)


@pytest.mark.slow
def test_generate_takes_media_from_records_and_from_flags(run, data, command):
    both = ["--mesh.data=1", "--max-new-tokens=2"]
    assert command("generate", run, "--input", data / "valid.jsonl", *both).out.split() == list("dwlh")
    assert command("generate", run, "--prompt=?", "--audio", data / "h.wav", *both).out == "h\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--prompt=?", "--image=gone.png"], "The prompt: the image gone.png does not exist"),
        (["--prompt=?", "--image=d.png", "--data.max_pixels=63"], "more than 63 pixels"),
        (["--prompt=<image>"], "1 <image> tag(s) but 0"),
        (["--prompt=?", *["--image=d.png"] * 3], "the model reads 32 at most"),
        (["--input=valid.jsonl", "--image=d.png"], "go with --prompt"),
    ],
)
def test_generate_explains_a_mistake_with_media(run, data, command, monkeypatch, flags, why):
    monkeypatch.chdir(data)
    status, _, err = command("generate", run, "--mesh.data=1", *flags)
    assert status == 2 and why in err


def test_inspect_draws_the_media_and_marks_what_trains(data, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    senses = [f"--{name}={value}" for name, value in SENSES.items()]
    out = command("inspect", "--dataset=chat", "--data-path", data, "--split=valid", "--rows=4", *senses).out
    assert "<audio: 4 tokens>\\n?\\nAssistant:\\n⟦l<|endoftext|>⟧" in out
    with Image.open("lmc-batch.png") as picture:
        areas = {colour: count for count, colour in picture.getcolors(2**20)}
    assert areas[0, 0, 0] > 96 * 96 and areas[0x7F, 0xD6, 0x9A] > 4000


def exam(tmp_path, data, file=None, **options):
    if file is not None:
        (tmp_path / "q.json").write_text(json.dumps({"dataset_name": "textvqa", "data": TEXTVQA * 3}, indent=1))
        file = {"task": "TextVQA", "gt_path": str(tmp_path / "q.json"), "input_image_path": str(data)} | file
        (tmp_path / "eval.yaml").write_text(yaml.safe_dump(file))
    online = flatten({"online-evaluation-config": file and tmp_path / "eval.yaml"})
    config = Config().replace(SENSES | online | {f"answers.{name}": value for name, value in options.items()})
    return AnswerEvaluator(config, BYTES.with_tokens([END]), None if file else opened(data))


def test_megatrons_file_gives_textvqa_questions_in_its_layout(tmp_path, data):
    asked = exam(tmp_path, data, {"out_seq_length": 12, "top_k": 1})
    assert [(each.id, Path(each.files[0]).name) for each in asked.questions] == [(7, "d.png"), (8, "w.png")] * 3
    assert BYTES.decode(asked.questions[1].prompt.ids) == (
        "System:\nAnswer the questions.\nUser:\n\0\0\0\0\n?\nAnswer the question using a single word or phrase.\n"
        "Assistant:\n"
    )
    assert list(asked.scores) == ["vqa_official", "vqa_megatron"]
    assert (asked.options.max_new_tokens, asked.options.temperature, asked.options.top_k) == (12, None, None)


def test_by_default_there_is_room_for_the_longest_right_answer(tmp_path):
    def room(length, **options):
        data = folder(tmp_path / str(length), [chat("?", "a"), chat("?", "b" * length)])
        return exam(tmp_path, data, scores=["wer"], **options).max_new_tokens

    assert room(2) == 32 and 50 < room(50) < 55 and room(50, max_new_tokens=32) == 32


def test_a_limit_spreads_over_the_questions(tmp_path, data):
    assert [each.kind for each in exam(tmp_path, data, scores=["wer"], limit=2).questions] == ["image", "audio"]


@pytest.mark.parametrize(
    ("file", "options", "why"),
    [
        ({"input_image_path": "/"}, {}, r"question 1: the image /d.jpg does not exist"),
        (None, {"scores": ["vqa"]}, "several people's answers"),
        (None, {"limit": 3}, "answers.limit.* needs answers.scores"),
        (None, {"shuffle_media": True, "limit": 2}, "two or more questions"),
    ],
)
def test_faulty_questions_are_refused_before_anything_is_generated(tmp_path, data, file, options, why):
    with pytest.raises(UserError, match=why):
        exam(tmp_path, data, file, **options)


@pytest.mark.full
def test_a_model_answers_megatrons_textvqa_file_in_training_and_from_eval(tmp_path, command):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    records = [{"image": f"{name}.png", "question": f"?\n{BRIEFLY}", "answer": name} for name in "dw"]
    data, run = folder(tmp_path / "data", records, **FILES), tmp_path / "run"
    exam(tmp_path, data, {"top_k": 1, "out_seq_length": 2})
    senses = [f"--{name}={value}" for name, value in SENSES.items()]
    flags = [*OPTIONS[: OPTIONS.index("--answers.best")], *senses, "--tgt_len=128", "--answers.best=vqa_official"]
    online = ["--online-evaluation-config", tmp_path / "eval.yaml"]
    outcome = command("train", *flags, *online, "--tensorboard", "--data-path", data, "--save", run)
    assert outcome.status == 0, outcome.err

    wanted = {"questions": 6, "vqa_official": (60 + 100) / 2, "vqa_megatron": (200 / 3 + 100) / 2}
    assert {name: metrics(run)[-1][f"eval_{name}"] for name in wanted} == pytest.approx(wanted)
    assert [(line["id"], line["answer"]) for line in lines(run / "answers/step-150.jsonl")] == [(7, "d"), (8, "w")] * 3
    rest, board = next((run / "tensorboard").iterdir()).read_bytes(), {}
    while rest:  # a length, its checksum, an event and its checksum
        [size] = struct.unpack("<Q", rest[:8])
        event, rest = events.Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
        board |= {value.tag: value.simple_value for value in event.summary.value}
    assert {name: board[f"eval_{name}"] for name in wanted} == pytest.approx(wanted)
    for asked in ([], online, ["--answers.path", tmp_path / "q.json", "--answers.media_root", data]):
        result = json.loads(command("eval", run, "--mesh.data=1", "--json", *asked).out)
        assert {name: result[name] for name in wanted} == pytest.approx(wanted)
        assert ("loss" in result) == (not asked)


@pytest.mark.full
def test_two_hosts_train_and_answer_as_one_does_when_one_or_both_have_no_media(tmp_path, command, children):
    # In file order, the first host's rows of a step have media and the second's none, and then neither's have.
    records = [RECORDS[0], RECORDS[2], *(chat(letter, letter) for letter in "abcefg")]
    data, senses = folder(tmp_path / "data", records, RECORDS, **FILES), [f"--{n}={v}" for n, v in SENSES.items()]
    words = ["train", *OPTIONS, *senses, f"--data-path={data}", "--data.shuffle=false", "--max_step=6"]
    assert command(*words, f"--run-dir={tmp_path / 'one'}").status == 0
    outcomes = children.job(*words, "--mesh.data=2", f"--run-dir={tmp_path / 'two'}")
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert metrics(tmp_path / "two")[-1] == pytest.approx(metrics(tmp_path / "one")[-1], rel=1e-4)
    assert metrics(tmp_path / "two")[-1]["skipped"] == 0
    assert lines(tmp_path / "two/answers/step-6.jsonl") == lines(tmp_path / "one/answers/step-6.jsonl")
