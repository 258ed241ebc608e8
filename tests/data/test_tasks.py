"""NeMo's task records."""

import pytest

from lmc.config.data import DataConfig
from lmc.data.tokenizers import END
from lmc.errors import UserError
from tests.data.samples import counts, everything, marked, opened, prompt_of, subword_tokenizer, targets, write

QA = {"taskname": "qa", "prompt_template": "{story} Q: {q} A: {a}", "answer_field": "a", "answer_only_loss": True}
ECHO = {"taskname": "echo", "prompt_template": "Say {word} {more}"}
RECORD = {"taskname": "qa", "story": "the cat sat", "q": "why {a}?", "a": "the mat"}


def tasks(tmp_path, records, templates=(QA, ECHO), **options):
    for split in ("train", "valid"):
        write(tmp_path / "tasks" / f"{split}.jsonl", records)
    return opened(tmp_path / "tasks", "tasks", task_templates=templates, **{"length": 64} | options)


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_each_task_fills_its_template(tmp_path, tokenizer):
    data = tasks(tmp_path, [RECORD, {"taskname": "echo", "word": "hi"}], tokenizer=tokenizer)
    assert marked(data, everything(data)) == [f"the cat sat Q: why {{a}}? A:[ the mat{END}]", f"S[ay hi{END}]"]


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_the_prompt_stops_where_the_trained_answer_starts(tmp_path, kind):
    data = tasks(tmp_path, [RECORD], tokenizer=subword_tokenizer(tmp_path, kind))
    (batch,) = everything(data, size=1)
    assert data.tokenizer.decode([1, *targets([batch])]) == "</s> the mat</s>"
    for record in (RECORD, {name: value for name, value in RECORD.items() if name != "a"}):
        ids = prompt_of(record, data.tokenizer, data.config).ids
        assert ids == batch.tokens[0, : batch.weights.argmax() + 1].tolist()


def test_a_long_prompt_fits_a_row_with_its_start_token(tmp_path):
    name = subword_tokenizer(tmp_path, "sentencepiece")
    data = tasks(tmp_path, [RECORD], [QA | {"truncate_field": "story"}], tokenizer=name)
    long = RECORD | {"story": "the cat sat " * 900}
    assert 0 <= data.config.length - len(prompt_of(long, data.tokenizer, data.config).ids) <= 1


@pytest.mark.parametrize("kind", ["byte", "bpe", "sentencepiece"])
def test_a_long_record_loses_the_end_of_its_truncation_field(tmp_path, kind):
    name, story = kind if kind == "byte" else subword_tokenizer(tmp_path, kind), "the naïve 😀 cat sat " * 900
    records = [RECORD | {"story": story}, RECORD | {"q": story}, RECORD]
    data = tasks(tmp_path, records, [QA | {"truncate_field": "story"}], tokenizer=name)
    assert counts(data) == {"records read": 3, "records truncated": 1, "records left out as too long": 1}
    (batch,) = everything(data)
    kept, rest = marked(data, [batch])[0].removeprefix("<s> ").split(" Q:")
    assert story.startswith(kept) and rest.startswith(" why {a}? A:[ the mat<")
    assert 60 <= (batch.segments[0] > 0).sum() <= 64


def test_a_long_record_with_no_truncation_field_is_left_out(tmp_path):
    data = tasks(tmp_path, [RECORD | {"story": "a" * 99}, RECORD])
    assert counts(data) == {"records read": 2, "records left out as too long": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (RECORD | {"taskname": "eccho"}, "no task 'eccho'. Did you mean echo"),
        (RECORD | {"storey": "a"}, "no slot {storey}"),
        (RECORD | {"a": 7}, "'a' must be text"),
        ({"taskname": "qa", "q": "a"}, "no field 'a'"),
    ],
)
def test_a_record_that_does_not_fit_its_template_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        tasks(tmp_path, [record])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_template": "{a} then {q}"}, "slot ends prompt_template"),
        ({"truncate_field": "other"}, "must have the slot {other} once"),
        ({"prompt_template": "<|VIRTUAL_PROMPT_0|> {a}"}, "remove the virtual prompt"),
        ({"total_virtual_tokens": 10}, "total_virtual_tokens"),
    ],
)
def test_an_impossible_template_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        DataConfig().replace({"task_templates": [QA | change]})
