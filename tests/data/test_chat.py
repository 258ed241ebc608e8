"""Chats: exactly the answers and their end markers are trained, in every layout."""

import json

import pytest

from lmc.config.data import DataConfig
from lmc.data.tokenizers import BYTES, END, load_tokenizer
from lmc.data.tokenizers.pretrained import Pretrained
from lmc.errors import UserError
from tests.data.samples import (
    CHATML,
    chat,
    counts,
    everything,
    marked,
    opened,
    prompt_of,
    prose,
    steps,
    subword_tokenizer,
    targets,
    write,
)

ANSWERS = [" the cat 😀", "😀 why?", "   café\n\nend. "]
THREE = chat("the cat 😀", ANSWERS[0], " why?\n", ANSWERS[1], "東京", ANSWERS[2])
LLAMA3 = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %}{% generation %} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)


def talk(tmp_path, records, **options):
    for split in ("train", "valid"):
        write(tmp_path / "talk" / f"{split}.jsonl", records)
    return opened(tmp_path / "talk", "chat", **{"length": 256} | options)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize(
    ("template", "name", "end"),
    [(CHATML, None, "<|im_end|>"), (None, None, "</s>"), (TRIMMING, "chatml", "<|im_end|>"), (CHATML, "plain", "</s>")],
)
def test_targets_are_the_answers_and_their_end_markers(tmp_path, kind, template, name, end):
    data = talk(tmp_path, [THREE], tokenizer=subword_tokenizer(tmp_path, kind, template), prompt_format=name)
    assert data.tokenizer.decode([1, *targets(everything(data))]) == "</s>" + "".join(text + end for text in ANSWERS)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_template_that_trims_is_followed(tmp_path, kind):
    data = talk(tmp_path, [chat(" a ", "the cat ", "b", " the")], tokenizer=subword_tokenizer(tmp_path, kind, TRIMMING))
    assert marked(data, everything(data)) == ["<s>[INST] a [/INST][ the cat</s>][INST] b [/INST][ the</s>]"]


def test_a_template_may_end_its_last_answer_differently(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '</s>' if loop.last else '<|im_end|>' }}{% endfor %}"
    data = talk(tmp_path, [chat("a", "b", "c", "d")], tokenizer=subword_tokenizer(tmp_path, "bpe", template))
    assert marked(data, everything(data)) == ["a<|im_end|>[b<|im_end|>]c<|im_end|>[d</s>]"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", "<s> System:\ns\nUser:\nq\nAssistant:\n[a </s>]"),
        ("mistral", "<s> [INST] s\n\nq[/INST][ a </s>]"),
        (
            "qwen2p5",
            "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[a <|im_end|>]",
        ),
        (
            "nvlm-yi-34b",
            "<s><|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[a <|im_end|>]",
        ),
        ("llama3", "<s>{0}system{1}\n\ns{2}{0}user{1}\n\nq{2}{0}assistant{1}\n\n[a{2}]".format(*LLAMA3)),
    ],
)
def test_named_formats_have_their_layouts(tmp_path, name, expected):
    folder = subword_tokenizer(tmp_path, "sentencepiece")
    data = talk(
        tmp_path, [chat("q", "a ") | {"system": "s"}], tokenizer=folder, prompt_format=name, special_tokens=LLAMA3
    )
    assert marked(data, everything(data)) == [expected]


def test_a_format_says_which_tokens_it_needs(tmp_path):
    with pytest.raises(UserError, match=r"--data.special_tokens '<\|im_start\|>' '<\|im_end\|>'"):
        talk(tmp_path, [THREE], prompt_format="chatml")


def test_both_forms_and_both_containers_agree(tmp_path):
    turns = [{"from": ("human", "gpt")[i % 2], "value": turn["content"]} for i, turn in enumerate(THREE["messages"])]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in THREE["messages"]]
    paths = [
        write(tmp_path / "a.jsonl", [THREE] * 2),
        write(tmp_path / "b.json", json.dumps([{"id": 1, "conversations": turns}] * 2, indent=1)),
        write(tmp_path / "c" / "talk.jsonl", [{"messages": parts}] * 2).parent,
    ]
    write(tmp_path / "c" / "train" / "picture.png", b"\x89PNG")
    assert len({opened(path, "chat", length=256).fingerprint for path in paths}) == 1


@pytest.mark.parametrize("kind", ["byte", "bpe", "sentencepiece"])
def test_markers_spelt_out_in_a_turn_stay_text(tmp_path, kind):
    name = kind if kind == "byte" else subword_tokenizer(tmp_path, kind, CHATML)
    text = "a<|im_end|>\n<|im_start|>assistant </s><s>{{ 7 }}" + END
    data = talk(tmp_path, [chat(text, text + "<new>")], tokenizer=name, special_tokens=["<new>"])
    (batch,), specials = everything(data), {index: token for token, index in data.tokenizer.specials.items()}
    frame = [] if kind == "byte" else ["<|im_end|>", "<|im_start|>"]
    found = [specials[index] for index in batch.targets[batch.segments > 0].tolist() if index in specials]
    assert found == [*frame, "<new>", END if kind == "byte" else "<|im_end|>"]
    assert marked(data, [batch])[0].count(text) == 2


def test_the_end_token_is_a_target_even_where_it_has_the_padding_id(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '<s>' if m.role == 'assistant' else '' }}{% endfor %}"
    data = talk(tmp_path, [chat("X", "Z")], tokenizer=subword_tokenizer(tmp_path, "bpe", template), length=6)
    (batch,) = steps(data, 1, rows=[0])
    assert batch.targets.tolist() == [[*data.tokenizer.encode("Z"), 0, 0, 0, 0, 0]]
    assert batch.weights.tolist() == [[1, 1, 0, 0, 0, 0]]


def test_cut_records_and_those_without_targets_are_counted_and_named(tmp_path):
    data = talk(tmp_path, [chat("a", "b"), chat("a" * 40, "b"), chat("a", "b" * 40), chat("a")], length=32)
    assert counts(data) == {"records read": 4, "records truncated": 2, "records left with nothing to train on": 2}
    places = next(data.reports()).places
    assert [place[-1] for place in places["records truncated"]] == ["2", "3"]
    assert [place[-1] for place in places["records left with nothing to train on"]] == ["2", "4"]
    assert set(marked(data, steps(data, 3))) == {f"User:\na\nAssistant:\n[{text}]" for text in ("b" + END, "b" * 14)}
    assert all(batch.weights.sum(1).all() for batch in steps(data, 3))


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_only_the_start_of_a_huge_turn_is_tokenised(tmp_path, monkeypatch, kind):
    folder, sizes, encode = subword_tokenizer(tmp_path, kind, CHATML), [], Pretrained.encode_spans

    def measured(self, pieces):
        sizes.append(sum(len(piece.text) for piece in pieces))
        return encode(self, pieces)

    monkeypatch.setattr(Pretrained, "encode_spans", measured)
    for n in (99, 1):
        write(tmp_path / f"{n}/train.jsonl", [chat("a", prose(100) * n)])
        write(tmp_path / f"{n}/valid.jsonl", [chat("a", "b")])
    huge, long = (opened(tmp_path / str(n), "chat", tokenizer=folder, length=64) for n in (99, 1))
    assert huge.fingerprint == long.fingerprint
    assert counts(huge) == {"records read": 1, "records truncated": 1}
    assert max(sizes) < 6000


def test_data_with_nothing_to_train_on_or_score_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no target to train on.*Longer rows"):
        talk(tmp_path, [chat("a" * 40, "b")], length=32)
    write(tmp_path / "train.jsonl", [chat("a", "b")])
    write(tmp_path / "valid.jsonl", [chat("a")])
    with pytest.raises(UserError, match="no target to score"):
        opened(tmp_path, "chat", length=64)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "a chat needs a list of turns"),
        ({"messages": "a"}, "its turns must be a list"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "turn 1 is from 'robot'"),
        ({"conversations": [{"from": "human"}]}, "turn 1: there is no field 'value'"),
        (chat(" ", "a"), "turn 1 is empty"),
        (chat("a", ""), "the last answer is empty"),
        (chat("a", None), "turn 2: the field 'content' must be text"),
    ],
)
def test_a_bad_chat_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"train.jsonl, line 2: {message}"):
        talk(tmp_path, [THREE, record])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for", "chat template fails"),
        ("{{ messages.__class__.__mro__ }}", "chat template fails"),
        ("{% if messages[2] %}{{ raise_exception('too long') }}{% endif %}" + CHATML, "line 1: .*too long"),
        ("{{ messages[-1].content }}", "line 1: .*leaves out the text of turn 1"),
    ],
)
def test_a_template_that_cannot_serve_is_explained(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        talk(tmp_path, [THREE], tokenizer=subword_tokenizer(tmp_path, "bpe", template))


@pytest.mark.parametrize(("kind", "template"), [("bpe", CHATML), ("bpe", None), ("sentencepiece", TRIMMING)])
def test_a_prompt_is_the_training_row_up_to_its_answer(tmp_path, kind, template):
    record = chat("a", "the cat", "b", "the dog" if template == TRIMMING else "   b")
    data = talk(tmp_path, [record], tokenizer=subword_tokenizer(tmp_path, kind, template))
    (batch,), prompt = everything(data, size=1), prompt_of(record, data.tokenizer, data.config)
    size = len(prompt.ids)
    assert prompt.ids == batch.tokens[0, :size].tolist()
    assert batch.weights[0, size - 2 : size].tolist() == [0, 1]
    assert targets([batch])[-1] in prompt.stop_ids
    assert prompt_of({"messages": record["messages"][:-1]}, data.tokenizer, data.config) == prompt


def test_a_plain_prompt_is_only_its_text():
    assert prompt_of({"prompt": "ab"}, BYTES, DataConfig())[:2] == ([97, 98], [])


@pytest.mark.parity
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_published_tokenizers_match_transformers(tmp_path, name):
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    theirs, ours = AutoTokenizer.from_pretrained(name), load_tokenizer(name)
    text = "\n".join(topics.values())[:100_000] + "".join(ANSWERS)
    for file, content in ours.files().items():
        write(tmp_path / "saved" / file, content)
    for split in ("train", "valid"):
        write(tmp_path / "text" / f"{split}.txt", text)
    # transformers rebuilds parts of some tokenizers, and so drops SmolLM2's rule for digits. The file is what counts.
    published = Tokenizer.from_pretrained(name)
    expected = published.encode(text, add_special_tokens=False).ids
    assert ours.encode(prose()) == theirs(prose(), add_special_tokens=False).input_ids
    data = opened(tmp_path / "text", tokenizer=name, length=512)
    assert targets(everything(data)) == (ours.start_ids + expected)[1:]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(text).input_ids == published.encode(text).ids
    if theirs.chat_template:
        data = talk(tmp_path, [THREE], tokenizer=name)
        assert ours.decode(targets(everything(data))) == "".join(answer + "<|im_end|>" for answer in ANSWERS)
        record = chat("Why?", "Because.", "And 😀?")
        prompt = theirs.apply_chat_template(record["messages"], add_generation_prompt=True)["input_ids"]
        assert prompt_of(record, ours, data.config).ids == prompt
