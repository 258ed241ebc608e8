"""Records as other trainers take them: what each shape, role, part and flag makes of the row."""

import json
import math
import re

import pytest

from lmc.data.example import REJECTED
from lmc.data.tokenizers import END
from lmc.errors import UserError
from tests.data.kinds import prepared
from tests.data.media import making
from tests.data.samples import chat, counts, everything, marked, opened, prompt_of, subword_tokenizer, write


def said(role, content, **more):
    return {"role": role, "content": content} | more


def shared(*pairs):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs]}


def text(words, **more):
    return {"type": "text", "text": words} | more


def short(row):
    """The plain layout, with a letter for each header."""
    return (
        re.sub(r"\n?(System|User|Assistant|Tool):\n", lambda match: f" {match[1][0]}:", row).replace(END, "$").strip()
    )


def both(tmp_path, records):
    for split in ("train", "valid"):
        write(tmp_path / "data" / f"{split}.jsonl", records)
    return tmp_path / "data"


def read(tmp_path, *records, **options):
    return opened(both(tmp_path, list(records)), "chat", **{"length": 512} | options)


def rows(data):
    return [short(row) for row in marked(data, everything(data))]


Q, A, BAD = said("user", "q"), said("assistant", "a"), said("assistant", "bad")
EARLIER = [said("user", "p"), said("assistant", "b")]
FUNCTION = {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "f", "arguments": {"x": "é"}}
CALLED = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
LISTED = 'S:<tools>\n{"name":"f","parameters":{"properties":{"x":{"type":"string"}}}}\n</tools>'
USED = f"{LISTED} U:q A:[{CALLED}$] T:r A:[a$]"
THOUGHT = "U:q A:[<think>\nt\n</think>\n\na$]"
ASKED = "S:Answer the questions."
PICK = "Reply with the letter of the right option."
SHAPES = {
    "alpaca": ({"instruction": "i", "input": "n", "output": "a"}, "U:i\nn A:[a$]"),
    "alpaca without input": ({"instruction": "i", "input": "", "output": "a", "text": "?"}, "U:i A:[a$]"),
    "alpaca in full": (
        {"instruction": "i", "output": "a", "system": "s", "history": [["p", "b"]]},
        "S:s U:p A:[b$] U:i A:[a$]",
    ),
    "dolly": ({"instruction": "i", "context": "c", "response": "a"}, "U:i\nc A:[a$]"),
    "orca": ({"system_prompt": "s", "question": "q", "response": "a"}, "S:s U:q A:[a$]"),
    "input and output": ({"input": "q", "output": 7}, "U:q A:[7$]"),
    "turns as input": ({"input": [Q], "output": "a", "reasoning": "on"}, "U:q A:[a$]"),
    "problem": ({"problem": "q", "solution": "a", "answer": "1"}, "U:q A:[a$]"),
    "instructed question": ({"instruction": "i", "question": "q", "answer": "a"}, "U:i\nq A:[a$]"),
    "squad": (
        {"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}},
        f"{ASKED} U:c\nq A:[a$]",
    ),
    "arc": (
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
        f"{ASKED} U:q\nA. x\nB. y\n{PICK} A:[A$]",
    ),
    "options": ({"question": "q", "options": ["x", "y"], "answer": "y"}, f"{ASKED} U:q\nA. x\nB. y\n{PICK} A:[B$]"),
    "questions in turn": ({"question": ["p", "q"], "answer": ["b", "a"], "system": "s"}, "S:s U:p A:[b$] U:q A:[a$]"),
    "completion": ({"prompt": "q", "completion": " a"}, "q[ a$]"),
    "completion that ends itself": ({"prompt": "q", "completion": f"a{END}\n"}, "q[a$]"),
    "completion with a system": ({"prompt": "q", "completion": "a", "system": "s"}, "S:s U:q A:[a$]"),
    "completion of turns": ({"prompt": [*EARLIER, Q], "completion": [A]}, "U:p A:b$ U:q A:[a$]"),
    "pair of texts": ({"prompt": "q", "chosen": "a", "rejected": "bad"}, "q[a$]"),
    "pair of turns": ({"prompt": [Q], "chosen": [A], "rejected": [BAD]}, "U:q A:[a$]"),
    "pair of chats": (
        {"prompt": "q", "chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, BAD], "messages": [Q, BAD]},
        "U:p A:b$ U:q A:[a$]",
    ),
    "pair in sharegpt": (
        shared(("human", "q")) | {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "bad"}},
        "U:q A:[a$]",
    ),
    "pair in alpaca": ({"instruction": "q", "output": "bad", "chosen": "a", "rejected": "bad"}, "U:q A:[a$]"),
    "pair of transcripts": (
        {"chosen": "H\n\nAssistant: I do", "rejected": "H\n\nAssistant: I don't"},
        "H\n\nAssistant:[ I do$]",
    ),
    "pair as openai's": (
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [BAD]},
        "U:q A:[a$]",
    ),
    "roles": (shared(("developer", "s"), ("Prompter", "q"), ("model", "a")), "S:s U:q A:[a$]"),
    "conversation": ({"conversation": [Q, A]}, "U:q A:[a$]"),
    "system twice": ({"system": "s", "messages": [said("system", "s"), Q, A]}, "S:s U:q A:[a$]"),
    "nulls of a table": ({"messages": [Q | {"from": None, "tool_calls": None}, A | {"weight": None}]}, "U:q A:[a$]"),
    "json in a cell": ({"messages": json.dumps([Q, A])}, "U:q A:[a$]"),
    "pandas' cell": ({"messages": repr([Q, A])}, "U:q A:[a$]"),
    "parts": (
        {"messages": [said("user", [{"type": "input_text", "text": "q"}]), said("assistant", [text(None, value="a")])]},
        "U:q A:[a$]",
    ),
    "openai's tools": (
        {
            "tools": [TOOL],
            "messages": [
                Q,
                said("assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"x":"\\u00e9"}'}}]),
                said("tool", "r", tool_call_id="1"),
                A,
            ],
        },
        USED,
    ),
    "openai's functions": (
        {
            "functions": [FUNCTION],
            "messages": [Q, {"role": "assistant", "function_call": CALL}, said("function", "r"), A],
        },
        USED,
    ),
    "sharegpt's tools": (
        shared(("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "a"))
        | {"tools": json.dumps([FUNCTION])},
        USED,
    ),
    "tools from parquet": (
        {
            "tools": [TOOL | {"function": FUNCTION | {"description": None}}],
            "messages": [
                Q,
                said("assistant", "", tool_calls=[CALL | {"arguments": {"x": "é", "y": None}}]),
                said("ipython", [text("r")]),
                A,
            ],
        },
        USED,
    ),
    "tools as parts": (
        {
            "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
            "messages": [
                Q,
                said("assistant", [{"type": "tool_use", "name": "f", "input": {"x": "é"}}]),
                said("user", [{"type": "tool_result", "content": "r"}]),
                A,
            ],
        },
        USED,
    ),
    "words and two calls": (
        {"messages": [Q, A, said("tool_call", CALL), said("tool_call", CALLED), said("tool", {"r": 1}), A]},
        f'U:q A:[a\n{CALLED}\n{CALLED}$] T:{{"r": 1}} A:[a$]',
    ),
    "hermes": (
        shared(
            ("system", "<tools>f</tools>"),
            ("human", "q"),
            ("gpt", CALLED),
            ("tool", "<tool_response>\nr\n</tool_response>\n<tool_response>\ns\n</tool_response>"),
            ("gpt", "a"),
        )
        | {"tools": json.dumps([TOOL])},
        f"S:<tools>f</tools> U:q A:[{CALLED}$] T:r T:s A:[a$]",
    ),
    "xlam": ({"query": "q", "answers": json.dumps([CALL]), "tools": [FUNCTION]}, f"{LISTED} U:q A:[{CALLED}$]"),
    "words beside a call": (shared(("human", "q"), ("function_call", f"a\n{CALLED}")), f"U:q A:[a\n{CALLED}$]"),
    "a result of null": (
        {"messages": [Q, said("tool_call", CALL), said("tool", None), A]},
        f"U:q A:[{CALLED}$] T: A:[a$]",
    ),
    "a default of null": (
        {"messages": [Q, A], "tools": [{"name": "f", "parameters": {"x": {"default": None}}}]},
        'S:<tools>\n{"name":"f","parameters":{"x":{"default":null}}}\n</tools> U:q A:[a$]',
    ),
    "an argument that parquet filled in": (
        {"tools": [TOOL], "messages": [Q, said("tool_call", {"name": "f", "arguments": {"x": None}})]},
        f'{LISTED} U:q A:[<tool_call>\n{{"name": "f", "arguments": {{}}}}\n</tool_call>$]',
    ),
    "structs of nulls": (
        {
            "messages": [Q | {"function_call": {"name": None}}, A | {"tool_calls": "null"}],
            "tools": "null",
            "image": {"bytes": None, "path": None},
            "videos": "[]",
        },
        "U:q A:[a$]",
    ),
    "pandas' nan": ({"instruction": "q", "input": math.nan, "system": math.nan, "output": "a"}, "U:q A:[a$]"),
    "numpy's arrays": (
        {
            "history": "[array(['p', 'array(b)'], dtype=object)\n array(['p', 'b'],\n  dtype=object)]",
            "question": "q",
            "answers": "{'text': array(['a'], dtype=object), 'answer_start': array([1])}",
        },
        f"{ASKED} U:p A:[array(b)$] U:p A:[b$] U:q A:[a$]",
    ),
    "numpy's cell": ({"conversation": f"[{Q}\n {A}]"}, "U:q A:[a$]"),
    **{
        f"choices as {choices}": (
            {"question": "q", "choices": choices, "answer": "B"},
            f"{ASKED} U:q\nA. x\nB. y\n{PICK} A:[B$]",
        )
        for choices in ('["x", "y"]', "['x' 'y']", {"A": "x", "B": "y", "C": None})
    },
    "a choice that is a number": (
        {"question": "q", "options": ["1", "5"], "answer": "1"},
        f"{ASKED} U:q\nA. 1\nB. 5\n{PICK} A:[A$]",
    ),
    "choices of a prompt": ({"prompt": "q", "choices": ["x", "y"], "answer": 1}, f"U:q\nA. x\nB. y\n{PICK} A:[B$]"),
    "choices and a response": ({"question": "q", "choices": ["x"], "response": "a"}, "U:q\nA. x A:[a$]"),
    "json as an input": ({"instruction": "i", "input": '[{"x": 1}]', "output": "a"}, 'U:i\n[{"x": 1}] A:[a$]'),
    "json as a prompt": ({"prompt": '[{"x": 1}] q', "completion": "a"}, '[{"x": 1}] q[a$]'),
    "completion with an empty system": ({"prompt": "q", "completion": "a", "system": ""}, "U:q A:[a$]"),
    "turns and a response": ({"messages": [Q], "response": "a"}, "U:q A:[a$]"),
    "a prompt of turns and an answer": ({"prompt": [Q], "answer": "a"}, "U:q A:[a$]"),
    "texts in turn": ({"conversations": ["q", "a"]}, "U:q A:[a$]"),
    "xtuner": ({"conversation": [{"system": "s", "input": "q", "output": "a"}]}, "S:s U:q A:[a$]"),
    "system in parts": ({"system": [text("s")], "messages": [Q, A]}, "S:s U:q A:[a$]"),
    "pair with a history": (
        {"instruction": "q", "history": [["p", "b"]], "chosen": "a", "rejected": "bad"},
        "U:p A:b$ U:q A:[a$]",
    ),
    "pair under a system turn": (
        {"prompt": [said("system", "s")], "chosen": [Q, A], "rejected": [Q, BAD]},
        "S:s U:q A:[a$]",
    ),
    "pair after a call": (
        {"prompt": [Q, said("tool_call", CALL)], "chosen": [said("tool", "r"), A], "rejected": [BAD]},
        f"U:q A:{CALLED}$ T:r A:[a$]",
    ),
    "reasoning twice": ({"messages": [Q, said("assistant", "<think>\nt\n</think>\n\na", reasoning="t")]}, THOUGHT),
    "reasoning": ({"messages": [Q, A | {"reasoning_content": "t"}]}, THOUGHT),
    "thinking": ({"messages": [Q, said("assistant", [{"type": "thinking", "thinking": "t"}, text("a")])]}, THOUGHT),
    "reasoning in a column": ({"instruction": "q", "reasoning": "t", "output": "a"}, THOUGHT),
    **{
        f"{name} off": ({"messages": [Q, BAD | {name: off}, Q, A]}, "U:q A:bad$ U:q A:[a$]")
        for name, off in {"weight": 0.0, "train": False, "trainable": False, "loss": False, "masked": True}.items()
    },
    "a question that trains": ({"messages": [Q | {"train": True}, A]}, "U:[q] A:[a$]"),
    "parts that do not train": (
        {"messages": [Q, said("assistant", [text(" no ", weight=0), text("a"), text(" no", train=False)])]},
        "U:q A: no [a] no[$]",
    ),
    "no part trains": ({"messages": [Q, said("assistant", [text("b", weight=0)]), Q, A]}, "U:q A:b$ U:q A:[a$]"),
    "train_detail": (
        {
            "messages": [
                Q,
                said(
                    "assistant",
                    "xay",
                    reasoning="t",
                    train_detail=[{"begin_offset": 1, "end_offset": 1, "train": True}],
                ),
            ]
        },
        "U:q A:[<think>\nt\n</think>\n\n]x[a]y[$]",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_record_gives_its_row(tmp_path, shape):
    record, expected = SHAPES[shape]
    data = read(tmp_path, record)
    assert rows(data) == [expected]
    if expected.count("[") == expected.count("$]") and not shape.startswith("train"):
        config = data.config.replace({name.removeprefix("data."): value for name, value in data.layout.items()})
        before = expected[: expected.rindex("[")].replace("$]", "$").replace(":[", ":")
        assert short(data.tokenizer.decode(prompt_of(record, data.tokenizer, config).ids)) == before


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "q", "output": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": "q", "answer": "a"},
        {"prompt": "q", "caption": "a"},
        {"query": "q", "label": ["a"]},
        {"messages": [said("user", [{"type": "image", "source": {"url": "a.png"}}, text("\nq")]), A], "image": None},
        {"messages": [said("user", [{"type": "image", "image": "a.png"}, text("\nq")]), A]},
        {"prompt": [Q], "completion": [A]},
        {"prompt": "q", "chosen": "a", "rejected": "bad"},
    ],
)
def test_each_shape_may_have_a_medium_and_a_system_message(tmp_path, record):
    path = making.folder(tmp_path, [{"image": "a.png", "system": "s"} | record], a_png=making.grey(9))
    assert [short(row) for row in making.texts(making.opened(path))] == ["S:s U:<image: 4 tokens>\nq A:[a$]"]


@pytest.mark.parametrize(
    "bad",
    [
        chat("q", "bad") | {"label": False},
        chat("q", "bad") | {"kto_tag": False},
        {"prompt": "q", "completion": "bad", "label": "False"},
        {"prompt": [Q], "completion": [BAD], "label": False},
        {"prompt": "q", "completion": "bad", "options": ["x"], "label": False},
        {"instruction": "q", "output": "bad", "kto_tag": 0},
        {"question": "q", "answer": "bad", "label": 0},
    ],
)
def test_a_bad_example_is_left_out_and_counted(tmp_path, bad):
    data = read(tmp_path, chat("q", "a") | {"label": True}, bad)
    assert rows(data) == ["U:q A:[a$]"] and counts(data) == {"records read": 2, REJECTED: 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, A | {"weight": 0.5}]}, "turn 2: 'weight' is 0.5"),
        ({"messages": [Q, said("assistant", [{"type": "file"}])]}, "turn 2: .*part of type file"),
        ({"messages": [Q | {"tool_calls": [CALL]}, A]}, "turn 1: only an answer may have tool calls"),
        ({"messages": [Q, A | {"tool_calls": [CALL | {"arguments": "{x"}]}]}, "turn 2: '{x' is not valid JSON"),
        ({"messages": [Q, A | {"tool_calls": [{"arguments": {}}]}]}, "turn 2: a tool call must be"),
        ({"messages": [Q, A | {"function_calls": "f()"}]}, "turn 2 has the field 'function_calls'"),
        ({"messages": [Q, A], "tools": [7]}, "a tool must be a JSON object"),
        (
            {"messages": [Q, A], "chat_template_kwargs": {"xml_tools": ["f"]}},
            "its chat_template_kwargs set 'xml_tools'",
        ),
        ({"instruction": "q", "output": ["a", "bad"]}, "it has several outputs"),
        ({"instruction": "q", "output": "a", "history": ["p"]}, "its history must list pairs"),
        ({"instruction": "q"}, "it has no answer"),
        ({"instruction": "q", "output": {"answer": "a", "why": "t"}}, "the field 'output' must be text, not {'answer'"),
        ({"prompt": "q", "chosen": "", "rejected": "bad", "response": "bad"}, "it has no answer in chosen"),
        ({"messages": [Q, A], "loss_mask": [0, 0]}, "its field 'loss_mask' says what is trained"),
        (chat("q", "<bbox>") | {"objects": {"bbox": [[1, 2]]}}, "its field 'objects' is not read"),
        ({"messages": [Q, A], "weight": 0}, "its field 'weight' says what is trained"),
        ({"messages": [Q, A], "mask": "Assistant"}, "its field 'mask' says what is trained"),
        ({"messages": [Q, A | {"mask": True}]}, "turn 2 has the field 'mask'"),
        ({"messages": [Q, A | {"channel": "analysis"}, A]}, "turn 2: its channel is analysis"),
        ({"messages": [Q, A, {"role": "tool", "output": "r"}, A]}, "turn 3: there is no field 'content'"),
        ({"messages": [Q, said("tool_call", '{"name": "f", "args": {"x": "\\ud800"}}')]}, ".* are not valid Unicode"),
        ({"messages": [Q, A], "tools": '{"name": ' * 700 + "1" + "}" * 700}, "it nests too deeply"),
        ({"prompt": "q", "completions": ["a"], "labels": [False]}, "a chat needs a list of turns"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 1: {message}"):
        read(tmp_path, record)


@pytest.mark.parametrize(
    ("record", "expected"),
    [({"problem": "q"}, "U:q A:"), ({"input": [Q]}, "U:q A:"), ({"prompt": "q", "system": "s"}, "S:s U:q A:")],
)
def test_a_request_without_its_answer_is_asked_as_in_training(tmp_path, record, expected):
    data = read(tmp_path, record | {"response": "a"})
    assert rows(data) == [f"{expected}[a$]"]
    assert short(data.tokenizer.decode(prompt_of(record, data.tokenizer, data.config).ids)) == expected


def test_no_bad_example_is_held_out(tmp_path):
    records = [chat("q", f"{number}") | {"label": number < 2} for number in range(40)]
    assert len(rows(opened(write(tmp_path / "talk.jsonl", records), "chat", length=64))) == 1


def test_a_chat_reads_from_a_table(tmp_path):
    cell = json.dumps([Q, A]).replace('"', '""')
    write(tmp_path / "talk.csv", f'messages\n"{cell}"\n"{cell}"\n')
    assert rows(opened(tmp_path / "talk.csv", "chat", length=64)) == ["U:q A:[a$]"]


def test_inspect_names_the_fields_that_had_no_say(command, tmp_path):
    records = [
        {"messages": [Q | {"name": "Ann"}, A], "id": 1, "empty": None, "label": True},
        {"instruction": "q", "meta": {"best": "a"}, "prompt": "?"},
    ]
    records[0]["meta"] = records[1]["meta"]
    words = [
        "inspect",
        "--dataset=chat",
        f"--data-path={both(tmp_path, records)}",
        "--data.field_map=output=meta[best]",
    ]
    assert "fields left unused: id, output, a turn's name, prompt" in command(*words).out
    assert json.loads(command(*words, "--json").out)["splits"][0]["unused_fields"][0] == "id"


def test_a_run_on_completions_continues_its_prompts(tmp_path):
    words = ["--dataset=chat", f"--data-path={both(tmp_path, [SHAPES['completion'][0]])}", "--batch-size=8"]
    data = prepared(words)[0].data
    assert (data.prompt_format, data.chats) == ("none", False)
    assert prepared([*words, "--data.field_map=instruction=prompt"])[0].data.chats
    with pytest.raises(UserError, match="prompt_format plain does not apply"):
        prepared([*words, "--data.prompt_format=plain"])


@pytest.mark.parametrize("words", ["the cat", "<s>the cat", "<s>the cat</s>\n", "the cat</s>"])
def test_a_text_that_spells_its_markers_gets_one_of_each(tmp_path, words):
    folder = subword_tokenizer(tmp_path, "sentencepiece")
    for record in ({"text": words}, {"prompt": words[:6], "completion": words[6:]}):
        kind = "text" if "text" in record else "chat"
        data = opened(both(tmp_path, [record]), kind, tokenizer=folder, length=32, packing_buffer=1)
        (row,) = marked(data, everything(data))
        assert re.sub(r"[\[\] ]", "", row) == "<s>thecat</s>"
    assert prompt_of({"prompt": words}, data.tokenizer, data.config).ids.count(data.tokenizer.start_ids[0]) == 1
