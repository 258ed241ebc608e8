"""data.* on text. Each fact is what the loader gives, with the targets in brackets."""

import json
import string
from pathlib import Path

import pytest

from lmc.data.loader import open_data
from tests.data.samples import chat, everything, marked, steps, write
from tests.options.cases import Has, cases, shown_by
from tests.support import load_config

shown_by("test_a_subset_is_chosen_by_name", "data.subset")
shown_by("test_splits_with_other_names_are_chosen", "data.splits")
shown_by("test_a_revision_of_a_data_set_is_kept_or_chosen", "data.revisions")
shown_by("test_a_table_with_a_text_holds_documents_unless_a_format_is_named", "data.format")
shown_by("test_the_tail_can_be_asked_for", "data.holdout")
shown_by("test_no_file_is_left_out_unless_that_is_asked_for", "data.skip_other_files")
shown_by("test_samples_that_a_loader_would_make_are_not_guessed_at", "data.skip_sample_loader")
shown_by("test_records_under_another_ending_are_read_as_records", "data.raw_text")
shown_by("test_a_length_from_a_recipe_or_a_base_grows_and_one_that_is_given_does_not", "data.fit_length")

FILES = {
    "letters/train.txt": string.ascii_letters,
    "letters/valid.txt": "0123456789",
    "dots.txt": "." * 99,
    "dashes.txt": "-" * 99,
    "notes.jsonl": [{"text": "ab", "title": "XY"} | chat("Q", "A")] * 60,
    "pairs.jsonl": [{"taskname": "pair", "text": "ab", "title": "XY"}] * 9,
    "faulty.jsonl": [{"text": "abcd"}, {"txet": "?"}] + [{"text": "abcd"}] * 9,
    "stream/train.jsonl": [{"text": letter * 4} for letter in string.ascii_lowercase],
    "stream/valid.jsonl": [{"text": "0123"}],
}
TASK = json.dumps({"taskname": "pair", "prompt_template": "{title}={text}"})
NOTES, STREAM = "--data.path notes.jsonl", "--data.path stream --data.dataset hf"
MIXED = "--data.mixture dots.txt=1 dashes.txt=1"
CHATS = f"{NOTES} --data.length 50 --data.dataset chat"
CHATML = "--data.special_tokens <|im_start|> <|im_end|>"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        write(tmp_path / name, content)


def loaded(*words):
    config, before = load_config(words), sorted(Path().rglob("*"))
    data = open_data(config.data, config.seed)
    batches = steps(data, 6)
    rows = [text.replace("<|endoftext|>", "$") for text in marked(data, batches)]
    return {
        "first": rows[0],
        "second step": marked(data, batches[1:2]),
        "rows": rows,
        "every row": sorted(set(rows)),
        "in order": rows[::2] == sorted(rows[::2]),
        "begins among a to j": max(row[0] for row in rows[:10]) <= "j",
        "records in a row": int(batches[0].segments.max()),
        "valid": marked(data, everything(data)),
        "tokens": data.tokenizer.vocab_size,
        "last token": data.tokenizer.decode([data.tokenizer.vocab_size - 1]),
        "steps in an epoch": data.steps_per_epoch,
        "cached here": sorted(Path().rglob("*")) != before and any(Path("cache").glob("*")),
    }


@cases(
    {
        "--data.path dots.txt": {"first": ".[....]"},
        "--data.batch_size 4": {"second step": ["e[fghi]", "r[stuv]", "E[FGHI]", "R[STUV]"]},
        "--data.length 3": {"second step": ["d[efg]", "D[EFG]"]},
        "--data.context 2": {"second step": ["cde[fghi]", "CDE[FGHI]"]},
        "--data.shuffle true": {"in order": False},
        "--data.eval_length 5": {"valid": ["0[12345]", "5[6789]"], "first": "a[bcde]"},
        "--data.eval_stride 3": {"valid": ["0[1234]", "34[567]", "67[89]"]},
        "--data.tokenizer char": {"tokens": 52 + 10},
        "--data.special_tokens <a> <b>": {"tokens": 256 + 2, "last token": "<b>"},
        "--data.cache_dir cache": {"cached here": True},
        f"{NOTES} --data.text_field title": {"first": "X[Y$]"},
        f"{NOTES} --data.length 6 --data.shuffle true --data.packing_buffer 9": {"every row": ["a[b$]"]},
        "--data.path faulty.jsonl --data.skip_bad 1": {"refused": None, "first": "a[bcd$]"},
        CHATS: {"first": "User:\nQ\nAssistant:\n[A$]"},
        f"{CHATS} --data.packing_buffer 9": {"records in a row": 2},
        f"{CHATS} {CHATML} --data.prompt_format chatml": {"first": Has("<|im_start|>assistant\n[A<|im_end|>]")},
        f"--data.path pairs.jsonl --data.length 9 --data.dataset tasks --data.task_templates '{TASK}'": {
            "refused": None,
            "first": "X[Y=ab$]",
        },
        f"{STREAM} --data.streaming": {"steps in an epoch": None, "first": "a[aaa$]"},
        f"{STREAM} --data.streaming --data.shuffle true --data.stream_buffer 10": {"begins among a to j": True},
    },
    "--data.dataset text --data.path letters --data.length 4 --data.batch_size 2 --data.shuffle false",
)
def test_rows(case):
    case.assert_shown(loaded)


@cases(
    {f"{MIXED} --data.mixture dots.txt=3 dashes.txt=1": {"dots": 9, "dashes": 3}},
    "--data.dataset text --data.length 4 --data.batch_size 2",
)
def test_a_mixture_draws_by_weight(case):
    def counted(*words):
        rows = loaded(*words)["rows"]
        return {"dots": rows.count(".[....]"), "dashes": rows.count("-[----]")}

    case.assert_shown(counted)


@cases({"--seed 1": {}}, "--data.dataset text --data.path letters --data.length 4 --data.batch_size 2")
def test_the_seed_decides_the_order(case):
    assert loaded(*case.words)["rows"] == loaded(*case.words)["rows"] != loaded(*case.control)["rows"]


shown_by("test_an_export_prompts_with_tools_as_its_run_was_trained", "data.extend_template")
shown_by("test_each_file_can_be_a_document", "data.documents")
shown_by("test_lanes_give_the_same_rows_on_any_hosts_and_after_any_resume", "data.stream_lanes")
shown_by("test_further_sets_are_scored_and_change_nothing_else", "data.valid")
shown_by("test_the_cache_loses_what_was_used_longest_ago_but_nothing_in_use", "data.cache_gb")
shown_by("test_further_sets_are_scored_and_change_nothing_else", "lmc inspect --valid-set")
