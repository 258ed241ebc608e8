"""Preference records as rows of pairs."""

import json

import pytest

from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.report import read_row
from lmc.data.tally import TOO_LONG, TRUNCATED
from lmc.errors import UserError
from tests.data.media import making

END = "<|endoftext|>"
ASK, YES, NO = ({"role": r, "content": c} for r, c in [("user", "Up?"), ("assistant", "Yes"), ("assistant", "No")])


def opened(tmp_path, records, **options):
    for split in ("train", "valid"):
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = DataConfig(dataset="chat", path=str(tmp_path), tokenizer="byte", batch_size=1, **options)
    return open_data(config, 0, pairs=True)


def rows(data):
    """Each row's sides, as a prompt and an answer."""
    return [
        [
            tuple("".join(span.text for span in side if span.trained == trained) for trained in (False, True))
            for side in read_row(batch, 0, data.tokenizer)
        ]
        for batch in data.eval_batches("valid", 1, [0])
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Up?", "chosen": " Yes", "rejected": " No"},
        {"chosen": "Up? Yes", "rejected": "Up? No"},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Up?", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"chosen": [ASK, NO, ASK, YES], "rejected": [ASK, NO, ASK, NO]},
        {"chosen": [ASK, YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": "No"},
        {"instruction": "Up?", "chosen": "Yes", "rejected": "No"},
        {"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]},
    ],
)
def test_every_shape_gives_one_prompt_with_two_answers(tmp_path, record):
    [[(prompt, chosen), (same, rejected)]] = rows(opened(tmp_path, [record]))
    assert prompt == same and "Up?" in prompt
    assert (chosen.strip(), rejected.strip()) == (f"Yes{END}", f"No{END}")


def test_each_side_has_half_a_row_and_keeps_its_start(tmp_path):
    records = [
        {"prompt": "ab", "chosen": "cdefghij", "rejected": "k"},
        {"prompt": "abcdefg", "chosen": "h", "rejected": "i"},
    ]
    data = opened(tmp_path, records, length=10)
    assert rows(data) == [[("ab", "cdef"), ("ab", f"k{END}")]]
    assert data.left_out("valid") == {TRUNCATED: 1, TOO_LONG: 1}


def test_by_default_rows_hold_the_longest_pair(tmp_path):
    data = opened(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": "c" * 150}])
    assert data.config.length == 384 and rows(data) == [[("a", f"b{END}"), ("a", "c" * 150 + END)]]


def test_packing_never_parts_a_pair(tmp_path):
    records = [{"prompt": f"{n}:", "chosen": "y" * (1 + n % 7), "rejected": "n" * (1 + n % 3)} for n in range(40)]
    packed = rows(opened(tmp_path, records, length=40, packing_buffer=16))
    found = [(*row[n], *row[n + 1]) for row in packed for n in range(0, len(row), 2)]
    assert sorted(found) == sorted((r["prompt"], r["chosen"] + END, r["prompt"], r["rejected"] + END) for r in records)
    assert len(packed) < 20


def test_both_sides_see_their_pair_s_picture(tmp_path):
    records = [{"image": f"{name}.png", "prompt": "<image>Dark?", "chosen": "Yes", "rejected": "No"} for name in "abc"]
    path = making.folder(tmp_path, records, a_png=making.grey(10), b_png=making.grey(50), c_png=making.grey(90))
    batch = making.valid_batch(making.opened(path, pairs=True, length=256, packing_buffer=4, image_slots=5), rows=2)
    assert sorted(making.shades(batch, row) for row in (0, 1)) == [[10, 10, 50, 50], [90, 90]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [ASK, YES]}, "line 1: the objective needs pairs"),
        ({"prompt": "a", "completion": "b", "label": False}, "the objective needs pairs"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "no answer in rejected"),
        ({"prompt": "a", "chosen": "b", "rejected": [NO]}, "a text and the other a list"),
        ({"chosen": [ASK, YES], "rejected": [ASK]}, "ends before any answer"),
    ],
)
def test_what_is_no_pair_is_refused(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, [record])
