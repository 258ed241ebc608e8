"""A figure says what it covers: all of a split, a fair sample of it, or what it lacks."""

import json
import shutil

import pytest

import lmc
from lmc.config import Config
from lmc.data.tokenizers import BYTES, END
from lmc.inference.answers import AnswerEvaluator
from lmc.weights.checkpoints import Checkpoint
from tests.data.samples import chat, opened, write
from tests.runs import metrics, write_text

DOCUMENTS = [{"text": f"the cat sat on mat {number}"} for number in range(60)]
CHATS = [chat(f"{number}?", "the cat " * (number % 5 + 1)) for number in range(30)]


@pytest.fixture
def score(command):
    def run(model, *flags):
        status, out, err = command("eval", model, "--json", "--mesh.data=1", *flags)
        assert status == 0, err
        return json.loads(out) | {"said": err}

    return run


@pytest.mark.slow
def test_a_capped_evaluation_estimates_the_whole_and_gives_each_sources_loss(train_tiny, score, tmp_path):
    easy, hard = write(tmp_path / "a.txt", "a" * 30_000), write_text(tmp_path / "t.txt", 3000)
    flags = ["--data-path=", "--data.mixture", f"{easy}=9", f"{hard}=1", "--run.eval_batches=2"]
    status, out, err = train_tiny(tmp_path / "run", *flags)
    assert status == 0 and "; a.txt " in err and "On all of valid" in out
    last, whole = metrics(tmp_path / "run")[-1], score(tmp_path / "run")
    assert last["eval_tokens"] <= 2 * 8 * 16 and (last["eval_capped_batches"], whole["tokens"]) == (2, 2999 + 299)
    for name, path in (("a.txt", easy), ("t.txt", hard)):
        alone = score(tmp_path / "run", f"--data-path={path}", "--dataset=text")
        assert whole["source_losses"][name] == last[f"best_eval_loss/{name}"] == pytest.approx(alone["loss"])
        assert last[f"eval_loss/{name}"] == pytest.approx(alone["loss"], rel=0.02) and alone["held_out"]
    assert last["eval_loss"] == pytest.approx(whole["loss"], rel=0.01)
    assert last["eval_loss"] != pytest.approx(last["eval_loss/a.txt"], rel=0.01)


def test_a_capped_evaluation_reaches_the_end_of_a_sorted_split(train_tiny, tmp_path):
    write(tmp_path / "data/train.txt", "a" * 1000)
    write(tmp_path / "data/valid.txt", "a" * 1024 + "z" * 1025)
    assert train_tiny(tmp_path / "run", f"--data-path={tmp_path}/data", "--run.eval_batches=1").status == 0
    last = metrics(tmp_path / "run")[-1]
    assert last["eval_loss"] == pytest.approx(last["best_eval_loss"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "cap", "flags", "alike"),
    [
        (1, [], ["--data.eval_batch_size=4"], True),
        (1, ["--run.eval_batches=1"], [], True),
        (2, [], [], False),
        (2, ["--run.eval_batches=1"], [], False),
        (1, [], ["--run.eval_batches=1"], False),
        (1, ["--run.eval_batches=1"], ["--run.eval_batches=2"], False),
        (1, [], ["--eval_tgt_len=8"], False),
    ],
)
def test_only_scores_of_the_same_targets_compete_to_be_best(train_tiny, tmp_path, seed, cap, flags, alike):
    for place, own in (("data", 1), ("moved", seed)):
        (tmp_path / place).mkdir()
        write_text(tmp_path / place / "train.txt"), write_text(tmp_path / place / "valid.txt", 400, own)
    run = tmp_path / "run"
    assert train_tiny(run, f"--data-path={tmp_path}/data", "--max_step=4", *cap).status == 0
    status, _, err = train_tiny(run, f"--data-path={tmp_path}/moved", "--max_step=8", *cap, *flags)
    assert status == 0 and ("'best' starts again" not in err) == alike
    before, after = (Checkpoint.open(run / "checkpoints" / step).measure for step in ("4", "8"))
    assert before and (before == after) == alike


def test_only_scores_of_the_same_questions_compete_to_be_best(tmp_path):
    def measure(name, records, **options):
        answers = {"path": str(write(tmp_path / name, records)), "scores": ["wer"]} | options
        config = Config().replace({f"answers.{key}": value for key, value in answers.items()})
        return AnswerEvaluator(config, BYTES.with_tokens([END]), None).measure("wer")

    first = measure("a.jsonl", CHATS[:4])
    assert measure("moved.jsonl", CHATS[:4]) == first
    changes = [{"max_new_tokens": 3}, {"temperature": 0.5}, {"limit": 2}]
    others = [measure("a.jsonl", CHATS[1:5]), *(measure("a.jsonl", CHATS[:4], **change) for change in changes)]
    assert len({first, *others}) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.txt", []), ("a.jsonl", []), ("a.jsonl", ["--data.holdout=tail"]), ("folder/a.txt", [])],
    ids=["text", "by hash", "by place", "a folder"],
)
def test_data_is_called_held_out_only_while_the_rest_is_what_trained(train_tiny, score, command, tmp_path, name, flags):
    content = DOCUMENTS if name.endswith("jsonl") else "".join(record["text"] for record in DOCUMENTS)
    file, run = write(tmp_path / name, content), tmp_path / "run"
    assert train_tiny(run, f"--data-path={tmp_path / name.partition('/')[0]}", "--max_step=2", *flags).status == 0
    result = score(run, "--eval_tgt_len=8")
    assert result["held_out"] is True and "Scoring the held-out" in result["said"]
    if name.endswith("jsonl"):
        status, _, err = command("eval", run, "--mesh.data=1", f"--data.holdout={'hash' if flags else 'tail'}")
        assert status == 2 and "may have been trained on" in err

    copy = shutil.copy(file, tmp_path / f"copy{file.suffix}")
    write(file, content[len(content) // 2 :] + content[: len(content) // 2])
    status, _, err = command("eval", run, "--mesh.data=1")
    assert status == 2 and "may have been trained on" in err
    result = score(run, "--split=valid")
    assert result["held_out"] is None and "Scoring the valid split" in result["said"]
    assert score(run, f"--data-path={copy}")["held_out"] is True


@pytest.mark.slow
def test_every_target_of_a_long_chat_is_scored_and_what_is_not_is_counted(train_tiny, score, command, tmp_path):
    write(tmp_path / "data/train.jsonl", CHATS[:20])
    faulty = write(tmp_path / "data/test.jsonl", [*CHATS, {"messages": []}])
    flags = ["--dataset=chat", f"--data-path={tmp_path}/data", "--tgt_len=32", "--max_step=2", "--data.skip_bad=1"]
    status, out, _ = train_tiny(run := tmp_path / "run", *flags)
    assert status == 0 and "On part of test" in out and "1 bad record skipped" in out
    assert metrics(run)[-1]["test_left_out/bad_records_skipped"] == 1

    answers = sum(len(record["messages"][1]["content"]) + 1 for record in CHATS)
    whole, part = (score(run, f"--data-path={path}") for path in (write(tmp_path / "new.jsonl", CHATS[::-1]), faulty))
    assert (whole["tokens"], whole["whole"], whole["left_out"]) == (answers, True, {})
    assert (part["tokens"], part["whole"], part["left_out"]) == (answers, False, {"bad records skipped": 1})
    assert "left_out/bad records skipped  1" in command("eval", run, "--split=test", "--mesh.data=1").out


@pytest.mark.slow
def test_the_start_of_a_stream_is_not_called_all_of_it(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.data.sources.streams.EVAL_RECORDS", 20)
    for split in ("train", "test"):
        write(tmp_path / f"data/{split}.jsonl", DOCUMENTS)
    flags = ["--dataset=hf", f"--data-path={tmp_path}/data", "--data.streaming", "--max_step=2"]
    assert "On part of test (the first 20 records of" in train_tiny(tmp_path / "run", *flags).out
    assert lmc.evaluate(lmc.load_model(tmp_path / "run"), {"mesh.data": 1}, split="test")["whole"] is False


def test_a_limit_on_questions_takes_some_of_every_source(tmp_path):
    for name, records in (("many", CHATS), ("few", [chat("?", "rare")])):
        write(tmp_path / name / "train.jsonl", records), write(tmp_path / name / "valid.jsonl", records)
    data = opened("", "chat", length=64, mixture=[f"{tmp_path}/many=1", f"{tmp_path}/few=1"])
    exam = AnswerEvaluator(Config().replace({"answers.scores": ["wer"], "answers.limit": 3}), data.tokenizer, data)
    assert exam.questions[-1].references == ["rare"] and exam.counts == {"questions": 3, "questions_unsampled": 28}
