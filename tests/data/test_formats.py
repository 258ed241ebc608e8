"""Which format reads a record, and formats that a plug-in brings."""

import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

from lmc import plugins
from lmc.config.data import DataConfig
from lmc.config.identity import identity
from lmc.data.loader import open_data
from lmc.data.tokenizers import BYTES
from lmc.errors import UserError
from lmc.extend import Example, Span, Turn, medium, register
from tests.data.kinds import prepared
from tests.data.media import making
from tests.data.samples import chat, counts, everything, marked, opened, prompt_of, stream_of, write
from tests.support import load_config

FLASHCARDS = Path(__file__).parents[2] / "examples/plugin/lmc_example/flashcards.py"
CARDS = [{"front": f"{number} + 1", "back": str(number + 1)} for number in range(20)]
ASKED = "System:\nAnswer the questions.\nUser:\nWhy?\nAssistant:\n[So.$]"


@pytest.fixture(autouse=True)
def tables(monkeypatch):
    """What a test registers is forgotten after it."""
    plugins.everything("format")
    monkeypatch.setitem(plugins.TABLES, "format", plugins.TABLES["format"].copy())
    with mock.patch.dict(plugins.OPTIONS):
        runpy.run_path(str(FLASHCARDS), run_name="lmc_example.flashcards")
        yield


def both(tmp_path, records):
    for split in ("train", "valid"):
        write(tmp_path / "data" / f"{split}.jsonl", records)
    return tmp_path / "data"


def rows(data):
    return [text.replace("<|endoftext|>", "$") for text in marked(data, everything(data))]


@pytest.mark.parametrize("dataset", ["chat", "hf"])
@pytest.mark.parametrize(
    ("record", "field_map"),
    [({"question": "Why?", "answer": "So."}, []), ({"q": "Why?", "a": ["So."]}, ["question=q", "answer=a[0]"])],
)
def test_questions_need_no_encoder(tmp_path, dataset, record, field_map):
    data = opened(both(tmp_path, [record]), dataset, length=99, field_map=field_map)
    assert rows(data) == [ASKED] and next(data.reports()).formats == ["questions"]
    prompt = prompt_of({"question": "Why?"}, data.tokenizer, data.config)
    assert data.tokenizer.decode(prompt.ids) == ASKED.partition("[")[0]


def test_a_field_map_finds_a_document(tmp_path):
    assert rows(opened(both(tmp_path, [{"page": {"body": "ab"}}] * 4), field_map=["text=page[body]"]))[0] == "a[b$]"


def test_a_table_with_a_text_holds_documents_unless_a_format_is_named(tmp_path):
    path = both(tmp_path, [{"text": "ab" * 99, "question": "Why?", "answer": "So."}])
    assert rows(opened(path, "hf"))[0] == "a[babababa]"
    assert rows(opened(path, "hf", length=99, format="questions")) == [ASKED]


def test_a_model_of_text_refuses_a_questions_image(tmp_path):
    with pytest.raises(UserError, match="line 1: it has image, but the model reads only text"):
        opened(both(tmp_path, [{"question": "Why?", "answer": "So.", "img": "a.png"}]), "chat")


def test_a_chat_gives_the_same_rows_whether_or_not_the_model_reads_media(tmp_path):
    path = both(tmp_path, [chat("a", "b", "c", "d") | {"system": "s"}])
    assert rows(opened(path, "chat", length=128)) == making.texts(making.opened(path))


def test_inspect_names_the_formats_that_it_took(command, tmp_path):
    words = [
        "inspect",
        "--dataset=chat",
        f"--data-path={both(tmp_path, [chat('a', 'b'), {'question': 'c', 'answer': 'd'}])}",
    ]
    assert "format chat and questions" in command(*words).out
    assert json.loads(command(*words, "--json").out)["splits"][0]["formats"] == ["chat", "questions"]


@pytest.mark.parametrize("dataset", ["wt103", "text", "chat", "hf"])
def test_a_named_format_reads_any_source_of_records(tmp_path, dataset):
    data = opened(write(tmp_path / "cards.jsonl", CARDS), dataset, length=32, format="flashcards")
    assert set(rows(data)) < {f"Q: {card['front']}\nA:[ {card['back']}$]" for card in CARDS}
    assert counts(data)["records read"] + len(rows(data)) == len(CARDS) and data.prompt_format is None


def test_a_formats_options_reach_it_and_make_another_run(tmp_path):
    words = [f"--data-path={both(tmp_path, CARDS[:1])}", "--data.format=flashcards", "--batch-size=8"]
    (plain, first), (flipped, second) = prepared(words), prepared([*words, "--data.flip_cards"])
    assert (rows(first), rows(second)) == (["Q: 0 + 1\nA:[ 1$]"], ["Q: 1\nA:[ 0 + 1$]"])
    assert identity(flipped) == identity(plain) | {"data.format": "flashcards", "data.flip_cards": True}
    assert "data.format" not in identity(load_config([]))


def test_a_run_answers_chats_only_if_its_format_made_them(tmp_path):
    words = ["--dataset=chat", f"--data-path={both(tmp_path, [CARDS[0] | chat('a', 'b')])}", "--batch-size=8"]
    assert [prepared([*words, f"--data.format={name}"])[0].data.chats for name in ("flashcards", "chat")] == [
        False,
        True,
    ]


def test_a_prompt_is_a_formats_example_up_to_its_answer(tmp_path):
    data = opened(both(tmp_path, CARDS), length=32, format="flashcards")
    for card in (CARDS[0], {"front": "0 + 1"}):
        prompt = prompt_of(card, data.tokenizer, data.config)
        assert (data.tokenizer.decode(prompt.ids), prompt.stop_ids) == ("Q: 0 + 1\nA:", [data.tokenizer.eos_id])


@pytest.mark.slow
def test_a_run_scores_its_formats_answers_and_takes_a_plain_prompt(train_tiny, command, tmp_path):
    flags = [f"--data-path={both(tmp_path, CARDS[:2])}", "--data.format=flashcards", "--answers.scores=exact_match"]
    assert (
        train_tiny(tmp_path / "run", *flags, "--tgt_len=16", "--max_step=4", "--answers.max_new_tokens=4").status == 0
    )
    line = json.loads(next((tmp_path / "run/answers").iterdir()).read_text().splitlines()[0])
    assert (line["question"], line["references"]) == ("Q: 0 + 1\nA:", [" 1"])
    del plugins.TABLES["format"]["flashcards"]
    result = command("generate", tmp_path / "run", "--prompt=Q: 1", "--max-new-tokens=4", "--mesh.data=1", "--json")
    assert json.loads(result.out)["prompt_tokens"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["--data.format=flashcards", "--data.flip_cards"], "Q: 1\nA:"),
        (["--data.format=questions", "--data.question_system=Hm."], "System:\nHm.\nUser:\nWhy?\nAssistant:\n"),
    ],
    ids=["flashcards", "questions"],
)
def test_an_export_lays_records_out_as_its_run_does(train_tiny, command, tmp_path, flags, prompt):
    path = both(tmp_path, [CARDS[0] | {"text": "?", "question": "Why?", "answer": "So."}])
    assert train_tiny(tmp_path / "run", f"--data-path={path}", *flags, "--tgt_len=48", "--max_step=2").status == 0
    assert command("export", tmp_path / "run", tmp_path / "out").status == 0
    words = [f"--input={path / 'valid.jsonl'}", "--max-new-tokens=1", "--mesh.data=1", "--json"]
    assert json.loads(command("generate", tmp_path / "out", *words).out)["prompt_tokens"] == len(prompt)


def test_plain_text_is_scored_without_the_formats_plug_in(tmp_path):
    config = DataConfig(path=str(write(tmp_path / "a.txt", "some text")), format="absent")
    assert bytes(stream_of(open_data(config, 0, BYTES, ["valid"], whole_file=True), "valid")) == b"some text"


def test_tokens_follow_whatever_changes_a_formats_examples(tmp_path):
    marks, path = ["a"], both(tmp_path, CARDS[:1])
    register("format", "marked")(lambda fields, _: Example([Span("?"), Span(fields["back"] + marks[-1], True)]))
    before = opened(path, format="marked")
    marks.append("b")
    after = opened(path, format="marked")
    assert (rows(before), rows(after)) == (["?[1a]"], ["?[1b]"]) and before.fingerprint != after.fingerprint


def test_a_format_may_use_the_chat_template_or_place_media(tmp_path):
    @register("format", "turns")
    def turns(fields, context):
        return context.chat([Turn("user", "<image>?"), Turn("assistant", fields["back"])], {"image": [fields["file"]]})

    register("format", "spans")(
        lambda fields, _: Example([Span(medium=medium("image", fields["file"])), Span("a", True)])
    )
    path = making.folder(tmp_path, [{"file": "a.png", "back": "B"}], a_png=making.grey(9))
    data = making.opened(path, format="turns")
    assert (making.texts(data), data.prompt_format) == (["User:\n<image: 4 tokens>?\nAssistant:\n[B$]"], "plain")
    assert making.texts(making.opened(path, format="spans")) == ["<image: 4 tokens>[a]"]
    with pytest.raises(UserError, match="line 1: it has image, which the model does not read"):
        opened(path, "chat", format="spans")


@pytest.mark.parametrize(
    ("name", "content", "format", "message"),
    [
        ("a.jsonl", CARDS, "flashcard", "no format called flashcard.*Did you mean flashcards"),
        ("a.jsonl", [*CARDS, {"front": "?"}], "flashcards", "line 21: there is no field 'back'.*skip_bad"),
        ("a.jsonl", CARDS, "texts", "line 1: The format texts must return an Example of one or more Spans, not '1'"),
        ("a.txt", "text", "flashcards", "data.format does not apply to this data: it needs records"),
    ],
)
def test_a_format_that_cannot_serve_is_explained(tmp_path, name, content, format, message):
    register("format", "texts")(lambda fields, _: fields["back"])
    with pytest.raises(UserError, match=message):
        opened(write(tmp_path / name, content), length=32, format=format, holdout="tail")
