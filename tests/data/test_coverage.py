"""The rows of an evaluation hold every target once, and a sample of them reaches all through every source."""

import itertools
import random

import pytest

from lmc.data.sampling import consecutive, sample
from tests.data.samples import chat, counts, everything, marked, opened, sentence, targets, write

TASK = {"taskname": "t", "prompt_template": "{text} = {label}", "answer_field": "label"}
KINDS = {
    "chats": ("chat", {}),
    "packed chats": ("chat", {"packing_buffer": 4}),
    "tasks": ("tasks", {"task_templates": [TASK]}),
    "answers of tasks": ("tasks", {"task_templates": [TASK | {"answer_only_loss": True}]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_any_length_score_the_same_targets(tmp_path, kind):
    rng, (dataset, options) = random.Random(0), KINDS[kind]
    texts = [[sentence(rng, high=20) for _ in range(4)] for _ in range(12)]
    records = [chat(*own) if dataset == "chat" else {"taskname": "t", "text": own[0], "label": own[1]} for own in texts]
    for split in ("train", "valid"):
        write(tmp_path / f"{split}.jsonl", records)
    whole, *others = (opened(tmp_path, dataset, length=512, eval_length=n, **options) for n in (512, 1, 2, 7, 32, 64))
    assert counts(whole, "valid") == {"records read": 12}
    for data in others:
        assert sorted(targets(everything(data))) == sorted(targets(everything(whole)))
        assert counts(data, "valid")["records scored in several windows"] and not data.left_out("valid")


def test_each_later_window_of_a_chat_has_half_a_row_of_context(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / f"{split}.jsonl", [chat("Why?", "abcdefghij")])
    data = opened(tmp_path, "chat", length=64, eval_length=8)
    assert marked(data, everything(data)) == ["ant:\n[abcd]", "\nabcd[efgh]", "cdefgh[ij<|endoftext|>]"]


def test_a_sample_has_some_of_every_source_in_proportion():
    for sizes, most in itertools.product(itertools.product([0, 1, 3, 100], repeat=3), [None, 1, 2, 5, 50, 1000]):
        sources = consecutive(sizes)
        chosen = sample(sources, most)
        assert chosen == sorted(set(chosen) & set(range(sum(sizes))))
        assert len(chosen) == min(sum(sizes), max(most or sum(sizes), sum(map(bool, sizes))))
        for numbers in filter(None, sources):
            own = sum(number in numbers for number in chosen)
            assert own >= 1 and abs(own - len(chosen) * len(numbers) / sum(sizes)) < len(sizes)


def test_a_sample_meets_every_label_whether_they_are_sorted_or_take_turns():
    chosen = sample([range(1000)], 100)
    assert {number // 100 for number in chosen} == {number % 10 for number in chosen} == set(range(10))
